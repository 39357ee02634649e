// A thread for each pack of weights. Neighbouring threads look up different codes, which shared memory serves at once
// and constant memory one by one.
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/run.h"
#include "kernels/nf4/calls.h"

namespace fsdp::kernels::cuda {
namespace {

template <class T>
FSDP_KERNEL decode_nf4(call::DecodeNf4 c) {
  constexpr auto kValues = kNf4Values;
  __shared__ float values[kValues.size()];  // NOLINT(modernize-avoid-c-arrays)
  if (threadIdx.x == 0) unroll<kValues.size()>([&](int code) { values[code] = kValues[code]; });
  __syncthreads();

  const Place at = place_in_matrix(Nf4Block::kWeights, kWidth<T>);
  if (at.row >= c.count) return;
  const Nf4Block& block = c.blocks[at.row];
  const auto* words = reinterpret_cast<const uint32_t*>(&block.codes[at.column % Nf4Block::kHalf]);
  const int shift = at.column < Nf4Block::kHalf ? 0 : 4;
  const auto pairs = generate<kWidth<T> / 4>([&](int word) { return words[word] >> shift; });
  const float absmax = block.absmax;
  const auto weight = [&](int i) { return values[pairs[i / 4] >> (i % 4 * 8) & 15] * absmax; };
  store(as<T>(c.y) + at.offset, at.left, generate<kWidth<T>>(weight));
}

}  // namespace

void run(const Queue& queue, const call::DecodeNf4& c) {
  launch_threads(FSDP_BY_TYPE(decode_nf4)[c.y.dtype], c.count * packs_in(Nf4Block::kWeights, c.y.dtype), queue, c);
}

void load_nf4(KernelTable& table) {
  add_kernels(table, call::Nf4Calls());
  preload(FSDP_BY_TYPE(decode_nf4));
}

}  // namespace fsdp::kernels::cuda
