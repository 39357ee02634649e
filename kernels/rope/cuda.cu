// A thread takes a pack from the first half of a head's rotated elements, and the pack that it is paired with.
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/run.h"
#include "kernels/rope/calls.h"

namespace fsdp::kernels::cuda {
namespace {

template <class T>
FSDP_KERNEL rotate(call::Rotate c) {
  constexpr int kCount = kWidth<T>;
  const Place at = place_in_matrix(c.pairs, kCount);
  const int64_t token = at.row / c.heads;
  if (token >= c.tokens) return;
  const T* x = as<T>(c.x) + at.row * c.head_size + at.column;
  T* y = as<T>(c.y) + at.row * c.head_size + at.column;
  const Pack<T> a = load(x, at.left);
  const Pack<T> b = load(x + c.pairs, at.left);
  const float* angles = c.angles + token % c.positions * 2 * c.pairs + at.column;
  const auto cosine = load<float, kCount>(angles, at.left);
  const auto sine = load<float, kCount>(angles + c.pairs, at.left);
  store(y, at.left, generate<kCount>([&](int i) { return fmaf(b[i], -c.direction * sine[i], a[i] * cosine[i]); }));
  store(y + c.pairs, at.left,
        generate<kCount>([&](int i) { return fmaf(a[i], c.direction * sine[i], b[i] * cosine[i]); }));
}

}  // namespace

void run(const Queue& queue, const call::Rotate& c) {
  launch_threads(FSDP_BY_TYPE(rotate)[c.x.dtype], c.tokens * c.heads * packs_in(c.pairs, c.x.dtype), queue, c);
}

void load_rope(KernelTable& table) {
  add_kernels(table, call::RopeCalls());
  preload(FSDP_BY_TYPE(rotate));
}

}  // namespace fsdp::kernels::cuda
