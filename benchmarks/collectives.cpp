// Collectives between two threads, over the rings that the processes of a host use.
#include "benchmarks/limits.h"
#include "collectives/threads.h"

namespace fsdp::benchmarks {
namespace {

constexpr int kRanks = 2;

/// Times `call(communicator, full, shard)` on rank 0, for a whole buffer of range(0) bytes.
template <class Call>
void run_on_two_ranks(benchmark::State& state, const Call& call) {
  const auto run_rank = [&](Communicator& ranks) {
    std::vector<float> full(state.range(0) / sizeof(float), 0);
    std::vector<float> shard(full.size() / kRanks, 0);
    const auto once = [&] { call(ranks, Tensor::borrow(full), Tensor::borrow(shard)).wait(); };
    once();
    // Each rank must read and write a whole buffer's worth.
    if (ranks.rank() == 0) return run_beside_limit(state, {.bytes = 2 * state.range(0)}, once);
    for (benchmark::IterationCount i = 0; i < state.max_iterations; ++i) once();
  };
  run_on_threads(kRanks, run_rank, {.background = false});
}

void all_gather(benchmark::State& state) {
  run_on_two_ranks(state, [](Communicator& ranks, const Tensor& full, const Tensor& shard) {
    return ranks.all_gather(full, shard);
  });
}

void reduce_scatter(benchmark::State& state) {
  run_on_two_ranks(state, [](Communicator& ranks, const Tensor& full, const Tensor& shard) {
    return ranks.reduce_scatter(shard, full);
  });
}

void all_reduce(benchmark::State& state) {
  run_on_two_ranks(
      state, [](Communicator& ranks, const Tensor& full, const Tensor& /*shard*/) { return ranks.all_reduce(full); });
}

// The sizes of a unit of mlp and of gpt2.
BENCHMARK(all_gather)->Arg(160 << 10)->Arg(28 << 20)->UseRealTime();
BENCHMARK(reduce_scatter)->Arg(160 << 10)->Arg(28 << 20)->UseRealTime();
BENCHMARK(all_reduce)->Arg(1 << 10)->Arg(28 << 20)->UseRealTime();

}  // namespace
}  // namespace fsdp::benchmarks
