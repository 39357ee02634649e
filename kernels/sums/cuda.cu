// Exact sums. They are integers, so atomics in any order give the same bits.
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/run.h"
#include "kernels/elementwise/calls.h"
#include "kernels/sums/calls.h"
#include "kernels/sums/clip.h"
#include "runtime/cuda/cuda_device.h"

namespace fsdp::kernels::cuda {
namespace {

static_assert(kSumBlock == kLanes * kWidth<float>, "a warp sums one block with one load");

constexpr int kPacksInFlight = 4;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int64_t kElementsPerRound = kThreads * kPacksInFlight * kWidth<float>;  // One block takes this many.

/// The only 64-bit integer that atomicAdd takes. It wraps as a signed one does.
using Unsigned = unsigned long long;

/// Calls `body(pack)` for each of this thread's packs of x, and for whole warps alike, with zeros past the end.
template <class Body>
FSDP_DEVICE void for_packs(const float* x, int64_t numel, Body body) {
  for (int64_t first = blockIdx.x * kElementsPerRound; first < numel; first += gridDim.x * kElementsPerRound) {
    const auto packs = generate<kPacksInFlight>([&](int i) {
      const int64_t at = first + (i * kThreads + threadIdx.x) * kWidth<float>;
      return load(x + at, numel - at);
    });
    unroll<kPacksInFlight>([&](int i) { body(packs[i]); });
  }
}

/// Calls `body(pack, add)` as for_packs would. What the body passes to `add` reaches `total`.
template <class Body>
FSDP_DEVICE void accumulate(ExactSum* total, const float* x, int64_t numel, Body body) {
  // A sum for each thread. It lies in shared memory because terms choose its words, and registers cannot be indexed.
  __shared__ std::array<std::array<int64_t, kThreads>, ExactSum::kWords> words;
  for (auto& word : words) word[threadIdx.x] = 0;
  const auto add = [&](float term) {
    ExactSum::split(term, [&](int word, int64_t amount) { words[word][threadIdx.x] += amount; });
  };
  for_packs(x, numel, [&](const Pack<float>& pack) { body(pack, add); });
  __syncthreads();

  const unsigned lane = threadIdx.x % kLanes;
  for (unsigned word = threadIdx.x / kLanes; word < ExactSum::kWords; word += kWarps) {
    int64_t sum = 0;
    for (unsigned thread = lane; thread < kThreads; thread += kLanes) sum += words[word][thread];
    sum = warp_reduce(sum, Sum{});
    if (lane == 0 && sum != 0) atomicAdd(reinterpret_cast<Unsigned*>(&total->words[word]), static_cast<Unsigned>(sum));
  }
}

FSDP_KERNEL add_exactly(call::AddExactly c) {
  accumulate(c.total, c.x, c.numel,
             [](const Pack<float>& x, auto add) { unroll<kWidth<float>>([&](int i) { add(x[i]); }); });
}

FSDP_KERNEL add_to_norm(call::AddToNorm c) {
  accumulate(c.total, c.x, c.numel, [squared = c.kind == Norm::kTwo](const Pack<float>& x, auto add) {
    float sum = 0;
    unroll<kWidth<float>>([&](int i) { sum = squared ? fmaf(x[i], x[i], sum) : sum + fabsf(x[i]); });
    sum = warp_reduce(sum, Sum{});
    if (threadIdx.x % kLanes == 0) add(sum);
  });
}

FSDP_KERNEL raise_to_largest(call::AddToNorm c) {
  const auto larger = [](uint32_t a, uint32_t b) { return a > b ? a : b; };
  uint32_t largest = 0;
  for_packs(c.x, c.numel, [&](const Pack<float>& x) {
    unroll<kWidth<float>>([&](int i) { largest = larger(largest, math::magnitude_bits(x[i])); });
  });
  largest = warp_reduce(largest, larger);
  if (threadIdx.x % kLanes == 0) atomicMax(reinterpret_cast<Unsigned*>(&c.total->words[0]), Unsigned{largest});
}

FSDP_KERNEL round_total(float* y, const ExactSum* total) { *y = static_cast<float>(total->value()); }

FSDP_KERNEL clip_factor(call::ClipFactor c) { math::clip_factor(c); }

/// Returns no more blocks than stay resident, since each ends with atomics on the same words.
unsigned blocks_for(const Queue& queue, int64_t numel) {
  const int64_t resident = queue.device.multiprocessors() * kBlocksPerMultiprocessor;
  return static_cast<unsigned>(std::min(ceil_div(numel, kElementsPerRound), resident));
}

}  // namespace

void run(const Queue& queue, const call::AddExactly& c) {
  launch(add_exactly, blocks_for(queue, c.numel), kThreads, queue, c);
}

void run(const Queue& queue, const call::AddToNorm& c) {
  launch(c.kind == Norm::kMax ? raise_to_largest : add_to_norm, blocks_for(queue, c.numel), kThreads, queue, c);
}

void run(const Queue& queue, const call::Total& c) {
  const Block memory = queue.scratch(sizeof(ExactSum));
  auto* total = reinterpret_cast<ExactSum*>(memory.data());
  queue.run(call::Zero{total, sizeof(ExactSum)});
  run(queue, call::AddExactly{total, c.x, c.numel});
  launch(round_total, 1, 1, queue, c.y, total);
}

void run(const Queue& queue, const call::ClipFactor& c) { launch(clip_factor, 1, 1, queue, c); }

void load_sums(KernelTable& table) {
  add_kernels(table, call::SumsCalls());
  preload(add_exactly, add_to_norm, raise_to_largest, round_total, clip_factor);
}

}  // namespace fsdp::kernels::cuda
