// A thread for each pack of the product.
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/run.h"
#include "kernels/glu/calls.h"
#include "kernels/math/scalar.h"

namespace fsdp::kernels::math {
#include "kernels/glu/math-inl.h"
}  // namespace fsdp::kernels::math

namespace fsdp::kernels::cuda {
namespace {

template <class T>
FSDP_KERNEL glu(call::Glu c) {
  const Place at = place_in_matrix(c.in.columns, kWidth<T>);
  if (at.row >= c.in.rows) return;
  const int64_t factor = at.row * c.in.stride + at.column;
  const Pack<T> gate = load(as<T>(c.in.gate) + factor, at.left);
  const Pack<T> up = load(as<T>(c.in.up) + factor, at.left);
  const auto y = [&](int i) { return math::glu(c.in.function, gate[i], up[i]); };
  store(as<T>(c.y) + at.offset, at.left, generate<kWidth<T>>(y));
}

template <class T>
FSDP_KERNEL glu_backward(call::GluBackward c) {
  const Place at = place_in_matrix(c.in.columns, kWidth<T>);
  if (at.row >= c.in.rows) return;
  const int64_t factor = at.row * c.in.stride + at.column;
  const Pack<T> dy = load(as<T>(c.dy) + at.offset, at.left);
  const Pack<T> gate = load(as<T>(c.in.gate) + factor, at.left);
  const Pack<T> up = load(as<T>(c.in.up) + factor, at.left);
  const auto both =
      generate<kWidth<T>>([&](int i) { return math::glu_backward(c.in.function, dy[i], gate[i], up[i]); });
  store(as<T>(c.dgate) + factor, at.left, generate<kWidth<T>>([&](int i) { return both[i].gate; }));
  store(as<T>(c.dup) + factor, at.left, generate<kWidth<T>>([&](int i) { return both[i].up; }));
}

int64_t product_packs(const call::GluInputs& in) { return in.rows * packs_in(in.columns, in.gate.dtype); }

}  // namespace

void run(const Queue& queue, const call::Glu& c) {
  launch_threads(FSDP_BY_TYPE(glu)[c.y.dtype], product_packs(c.in), queue, c);
}

void run(const Queue& queue, const call::GluBackward& c) {
  launch_threads(FSDP_BY_TYPE(glu_backward)[c.dy.dtype], product_packs(c.in), queue, c);
}

void load_glu(KernelTable& table) {
  add_kernels(table, call::GluCalls());
  preload(FSDP_BY_TYPE(glu), FSDP_BY_TYPE(glu_backward));
}

}  // namespace fsdp::kernels::cuda
