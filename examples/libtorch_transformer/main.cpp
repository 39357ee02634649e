// A LibTorch transformer that learns to continue counting. Without SHARDED, every rank keeps the whole model and
// all-reduces its gradients. With the arguments 768 14 it has 99 million parameters, and with 2048 20 a billion.
// Sharded, no rank ever holds the whole of it, and with a folder its weights and state stay on the disk there.
//
//     cmake -S . -B build -DTorch_ROOT=LIBTORCH && cmake --build build
//     mpirun -np 2 build/libtorch_transformer [WIDTH [LAYERS [STEPS [FOLDER]]]]
#include <mpi.h>
#include <sys/resource.h>
#include <torch/torch.h>

#include <cstdio>

#ifdef SHARDED
#include <fsdp/torch.h>
#endif

namespace {

constexpr int64_t kVocabulary = 256, kHeadSize = 32, kBatch = 2, kLength = 64;

struct BlockImpl : torch::nn::Module {
  explicit BlockImpl(int64_t width)
      : first_norm(register_module("first_norm", torch::nn::LayerNorm(std::vector{width}))),
        second_norm(register_module("second_norm", torch::nn::LayerNorm(std::vector{width}))),
        qkv(register_module("qkv", torch::nn::Linear(width, 3 * width))),
        mix(register_module("mix", torch::nn::Linear(width, width))),
        up(register_module("up", torch::nn::Linear(width, 4 * width))),
        down(register_module("down", torch::nn::Linear(4 * width, width))) {}

  torch::Tensor forward(const torch::Tensor& input) {
    const auto heads = qkv(first_norm(input)).unflatten(2, {3, -1, kHeadSize}).permute({2, 0, 3, 1, 4}).unbind();
    const auto attended = torch::scaled_dot_product_attention(heads[0], heads[1], heads[2], {}, 0, /*is_causal=*/true);
    const torch::Tensor x = input + mix(attended.transpose(1, 2).flatten(2));
    return x + down(torch::gelu(up(second_norm(x))));
  }

  torch::nn::LayerNorm first_norm, second_norm;
  torch::nn::Linear qkv, mix, up, down;
};
#ifdef SHARDED
using Block = fsdp::libtorch::Shardable<BlockImpl>;
#else
TORCH_MODULE(Block);
#endif

struct ModelImpl : torch::nn::Module {
  ModelImpl(int64_t width, int64_t layers)
      : table(register_parameter("table", torch::randn({kVocabulary, width}) * 0.02)),
        positions(register_parameter("positions", torch::randn({kLength, width}) * 0.02)),
        blocks(register_module("blocks", torch::nn::Sequential())),
        norm(register_module("norm", torch::nn::LayerNorm(std::vector{width}))) {
    for (int64_t layer = 0; layer < layers; ++layer) blocks->push_back(Block(width));
  }

  torch::Tensor forward(const torch::Tensor& tokens) {
    return torch::linear(norm(blocks->forward(torch::embedding(table, tokens) + positions)), table);
  }

  torch::Tensor table, positions;
  torch::nn::Sequential blocks;
  torch::nn::LayerNorm norm;
};
#ifdef SHARDED
using Model = fsdp::libtorch::Shardable<ModelImpl>;
#else
TORCH_MODULE(Model);
#endif

void train(int rank, int ranks, int64_t width, int64_t layers, int64_t steps, [[maybe_unused]] const char* folder) {
  torch::manual_seed(0);
#ifdef SHARDED
  fsdp_options options{};
  options.offload = folder != nullptr ? FSDP_OFFLOAD_DISK : FSDP_OFFLOAD_NONE;
  options.offload_folder = folder;
  fsdp::Job job(MPI_COMM_WORLD, options);
  Model model = fsdp::libtorch::without_memory([&] { return Model(width, layers); });
  fsdp::libtorch::fully_shard(*model, job);
  job.add_optimizer(fsdp::AdamW{.lr = 1e-3});
#else
  Model model(width, layers);
  torch::optim::AdamW optimizer(model->parameters(), 1e-3);
#endif

  torch::manual_seed(1 + rank);
  std::vector<double> seconds;
  for (int step = 1; step <= steps; ++step) {
    const double start = MPI_Wtime();
    const torch::Tensor tokens =
        (torch::randint(kVocabulary, {kBatch, 1}, torch::kLong) + torch::arange(kLength + 1)) % kVocabulary;
    const torch::Tensor logits = model(tokens.slice(1, 0, kLength));
    const torch::Tensor loss = torch::cross_entropy_loss(logits.flatten(0, 1), tokens.slice(1, 1).flatten());
    loss.backward();
#ifdef SHARDED
    job.step(/*max_norm=*/1);
    job.zero_grad();
#else
    for (const torch::Tensor& parameter : model->parameters()) {
      const torch::Tensor gradient = parameter.grad().div_(ranks);
      MPI_Allreduce(MPI_IN_PLACE, gradient.data_ptr(), static_cast<int>(gradient.numel()), MPI_FLOAT, MPI_SUM,
                    MPI_COMM_WORLD);
    }
    torch::nn::utils::clip_grad_norm_(model->parameters(), 1);
    optimizer.step();
    optimizer.zero_grad();
#endif

    float mean = loss.item<float>() / static_cast<float>(ranks);
    MPI_Allreduce(MPI_IN_PLACE, &mean, 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    seconds.push_back(MPI_Wtime() - start);
    if (rank == 0) std::printf("step %d loss %.6f\n", step, mean);
  }

  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  MPI_Allreduce(MPI_IN_PLACE, &usage.ru_maxrss, 1, MPI_LONG, MPI_MAX, MPI_COMM_WORLD);
  std::ranges::sort(seconds);
  if (rank == 0)
    std::printf("%.0f ms a step, %ld MiB on a rank\n", 1000 * seconds.at(steps / 2), usage.ru_maxrss >> 10);
}

}  // namespace

int main(int argc, char** argv) {
  int rank = 0, ranks = 1, thread_level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  try {
    const auto argument = [&](int index, int64_t absent) { return index < argc ? std::stol(argv[index]) : absent; };
    train(rank, ranks, argument(1, 64), argument(2, 3), argument(3, 10), argc > 4 ? argv[4] : nullptr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rank %d: %s\n", rank, error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
