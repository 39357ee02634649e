// Trains a LibTorch model through the adapter on a device, beside a twin that is not sharded and sees the whole batch.
// gpu-check builds this on a GPU's machine, against the PyTorch there, so it needs no GoogleTest.
//
//     torch_device_check cpu|cuda FOLDER
#include <torch/nn.h>
#include <torch/optim.h>

#include <cstdio>

#include "fsdp/torch.h"

namespace {

namespace libtorch = fsdp::libtorch;
using torch::Tensor;

constexpr int64_t kChannels = 16, kSide = 4, kWidth = kChannels * kSide * kSide;

struct BlockImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) { return x + torch::gelu(norm(conv(x))); }

  torch::nn::Conv2d conv = register_module(
      "conv", torch::nn::Conv2d(torch::nn::Conv2dOptions(kChannels, kChannels, 3).padding(1).bias(false)));
  torch::nn::BatchNorm2d norm = register_module("norm", torch::nn::BatchNorm2d(kChannels));
};

struct NetImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) { return head(hidden(block(x).flatten(1) * gains).tanh()); }

  libtorch::Shardable<BlockImpl> block = register_module("block", libtorch::Shardable<BlockImpl>());
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(kWidth, kWidth));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kWidth, 3));
  Tensor gains = register_buffer("gains", torch::linspace(0.5, 1, kWidth));
};
using Net = libtorch::Shardable<NetImpl>;

Net make_net() {
  torch::manual_seed(0);
  return libtorch::without_memory([] { return Net(); });
}

Tensor loss_of(Net& net, const Tensor& x) {
  return (net(x).to(torch::kFloat) - x.flatten(1).narrow(1, 0, 3)).square().mean();
}

/// Returns the largest difference between the twins' parameters and buffers.
double largest_gap(Net& sharded, Net& plain) {
  const auto whole = libtorch::summon_full_params(*sharded);
  double gap = 0;
  const auto compare = [&](const std::vector<Tensor>& actual, const std::vector<Tensor>& expected) {
    for (size_t i = 0; i < actual.size(); ++i) {
      gap = std::max(gap, (actual[i] - expected[i]).abs().to(torch::kDouble).nan_to_num(HUGE_VAL).max().item<double>());
    }
  };
  compare(sharded->parameters(), plain->parameters());
  compare(sharded->buffers(), plain->buffers());
  return gap;
}

/// Takes three steps, after those that the folder's checkpoint has, and saves. Returns the gap to the twin.
double train(fsdp_options options, fsdp::DType dtype, const std::string& folder) {
  fsdp::Job job(MPI_COMM_WORLD, options);
  Net net = make_net(), plain = make_net();
  libtorch::auto_wrap(
      *net, job, libtorch::by_size(kWidth * kWidth), {.precision = {dtype}, .synchronize_batch_norms = true},
      [](const std::string& path, libtorch::ShardOptions& own) { own.checkpoint_activations = path == "block"; });
  const torch::Device device = net->gains.device();
  plain->to(device);
  const auto rule = torch::optim::SGDOptions(0.02).momentum(0.9);
  libtorch::Optimizer<torch::optim::SGD> optimizer(net->parameters(), rule);
  torch::optim::SGD plain_optimizer(plain->parameters(), rule);
  const int64_t done = job.load(folder).value_or(fsdp::Job::Saved()).step;
  for (int64_t step = 0; step < done + 3; ++step) {
    torch::manual_seed(step);
    const Tensor x = torch::randn({12, kChannels, kSide, kSide}).to(device);
    plain_optimizer.zero_grad();
    loss_of(plain, x).backward();
    torch::nn::utils::clip_grad_norm_(plain->parameters(), 1);
    plain_optimizer.step();
    if (step < done) continue;
    optimizer.zero_grad();
    loss_of(net, x.tensor_split(job.size())[job.rank()]).backward();
    job.clip_grad_norm(1);
    optimizer.step();
  }
  job.save(folder, done + 3);
  job.wait_for_save();
  return largest_gap(net, plain);
}

}  // namespace

int main(int argc, char** argv) {
  int thread_level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_level);
  try {
    if (argc < 3) throw fsdp::Error("give a device, cpu or cuda, and a folder");
    at::globalContext().setAllowTF32CuDNN(false);
    fsdp_options options{};
    if (std::string_view(argv[1]) == "cuda") options.device = {kDLCUDA, -1};
    const std::string folder = argv[2];
    const double bf16 = train(options, fsdp::DType::kBFloat16, folder + "/bf16");
    double fp32 = train(options, fsdp::DType::kFloat32, folder + "/fp32");
    options.offload = FSDP_OFFLOAD_HOST;
    fp32 = std::max(fp32, train(options, fsdp::DType::kFloat32, folder + "/fp32"));
    // In fp32 only the order of sums differs. In bf16 the statistics are those of activations with 8 bits.
    const bool failed = fp32 > 1e-5 || bf16 > 3e-3;
    std::printf("%son %s, the weights differ by %.1e in fp32 and %.1e in bf16\n", failed ? "error: " : "", argv[1],
                fp32, bf16);
    MPI_Finalize();
    return failed ? 1 : 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return MPI_Abort(MPI_COMM_WORLD, 1);
  }
}
