// An ordinary LibTorch trainer: a CNN with batch norm, RMSprop, a scheduler, clipping and an EMA of the weights. It
// learns which of four patterns a noisy image holds. Without SHARDED, it is one process on the whole batch. With it,
// the ranks split that batch, and a run goes on from its checkpoints on any number of ranks that divides the batch.
//
//     cmake -S . -B build -DTorch_ROOT=LIBTORCH && cmake --build build
//     mpirun -np 2 build/libtorch_cnn [STEPS [CHECKPOINTS]]
#include <torch/nn.h>
#include <torch/optim.h>

#include <cstdio>

#ifdef SHARDED
#include <fsdp/torch.h>
#endif

namespace {

constexpr int64_t kClasses = 4, kSide = 10, kBatch = 24;
constexpr double kDecay = 0.8;

struct StageImpl : torch::nn::Module {
  StageImpl(int64_t inputs, int64_t outputs)
      : conv(register_module("conv", torch::nn::Conv2d(torch::nn::Conv2dOptions(inputs, outputs, 3).bias(false)))),
        norm(register_module("norm", torch::nn::BatchNorm2d(outputs))) {}

  torch::Tensor forward(const torch::Tensor& x) { return torch::gelu(norm(conv(x))); }

  torch::nn::Conv2d conv;
  torch::nn::BatchNorm2d norm;
};
TORCH_MODULE(Stage);

struct NetImpl : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& images) { return head(second(first(images)).mean({2, 3})); }

  Stage first = register_module("first", Stage(1, 8)), second = register_module("second", Stage(8, 16));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(16, kClasses));
};
#ifdef SHARDED
using Net = fsdp::libtorch::Shardable<NetImpl>;
#else
TORCH_MODULE(Net);
#endif

/// Returns images of stripes, and their labels, which tell the stripes' widths.
std::pair<torch::Tensor, torch::Tensor> make_batch(int64_t step) {
  torch::manual_seed(step);
  const torch::Tensor labels = torch::randint(kClasses, {kBatch}, torch::kLong);
  const torch::Tensor stripes = torch::sin((labels.view({-1, 1, 1, 1}) + 1) * 0.7 * torch::arange(kSide));
  return {stripes + 0.5 * torch::randn({kBatch, 1, kSide, kSide}), labels};
}

float validate(Net& model) {
  const torch::NoGradGuard no_grad;
  const auto [images, labels] = make_batch(0);
  model->eval();
  const auto loss = torch::cross_entropy_loss(model(images), labels).item<float>();
  model->train();
  return loss;
}

void train(int64_t steps, [[maybe_unused]] const char* checkpoints) {
  torch::manual_seed(0);
  Net model;
  const auto options = torch::optim::RMSpropOptions(3e-3).momentum(0.5);
#ifdef SHARDED
  fsdp::Job job;
  fsdp::libtorch::auto_wrap(*model, job, fsdp::libtorch::by_type<StageImpl>(), {.synchronize_batch_norms = true});
  fsdp::libtorch::Optimizer<torch::optim::RMSprop> optimizer(model->parameters(), options);
  fsdp::libtorch::Scheduler<torch::optim::StepLR> scheduler(optimizer, 5, 0.5);
  fsdp::Ema ema(job, kDecay);
  const int64_t done = checkpoints ? job.load(checkpoints).value_or(fsdp::Job::Saved()).step : 0;
#else
  torch::optim::RMSprop optimizer(model->parameters(), options);
  torch::optim::StepLR scheduler(optimizer, 5, 0.5);
  Net averaged;
  const int64_t done = 0;
#endif

  for (int64_t step = done + 1; step <= steps; ++step) {
    auto [images, labels] = make_batch(step);
#ifdef SHARDED
    for (torch::Tensor* whole : {&images, &labels}) *whole = whole->tensor_split(job.size())[job.rank()];
#endif
    optimizer.zero_grad();
    torch::cross_entropy_loss(model(images), labels).backward();
#ifdef SHARDED
    job.clip_grad_norm(0.5);
#else
    torch::nn::utils::clip_grad_norm_(model->parameters(), 0.5);
#endif
    optimizer.step();
    scheduler.step();

#ifdef SHARDED
    ema.update();
    if (checkpoints) job.save(checkpoints, step, /*keep=*/1);
    const fsdp::UseEma averaged(ema);
    if (const float loss = validate(model); job.rank() == 0) std::printf("step %ld loss %.6f\n", step, loss);
#else
    for (const auto& each : model->named_parameters()) {
      averaged->named_parameters()[each.key()].data().lerp_(each->data(), step == 1 ? 1 : 1 - kDecay);
    }
    for (const auto& each : model->named_buffers()) averaged->named_buffers()[each.key()].copy_(*each);
    std::printf("step %ld loss %.6f\n", step, validate(averaged));
#endif
  }
#ifdef SHARDED
  job.wait_for_save();
#endif
}

}  // namespace

int main(int argc, char** argv) {
  try {
    train(argc > 1 ? std::stol(argv[1]) : 16, argc > 2 ? argv[2] : nullptr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
