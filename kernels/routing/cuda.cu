// Each element of a result has one writer, so none of these kernels uses atomics.
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/run.h"
#include "kernels/routing/calls.h"

namespace fsdp::kernels::cuda {
namespace {

/// Each expert has a block, which reads all the choices twice, a range for each warp. The first pass counts the choices
/// that sort before the range's own, and the second numbers those. No block needs another's result.
FSDP_KERNEL sort_choices(call::SortChoices c) {
  __shared__ std::array<int32_t, kWarps> lower_in, own_in;
  const auto expert = static_cast<int32_t>(blockIdx.x);
  const unsigned warp = threadIdx.x / kLanes;
  const unsigned lane = threadIdx.x % kLanes;
  const int64_t length = round_up(ceil_div(c.count, kWarps), kLanes);
  const int64_t begin = warp * length;
  const int64_t end = std::min(begin + length, c.count);

  int32_t lower = 0, own = 0;
#pragma unroll 8
  for (int64_t choice = begin + lane; choice < end; choice += kLanes) {
    lower += c.expert_of(choice) < expert ? 1 : 0;
    own += c.expert_of(choice) == expert ? 1 : 0;
  }
  lower = warp_reduce(lower, Sum());
  own = warp_reduce(own, Sum());
  if (lane == 0) {
    lower_in[warp] = lower;
    own_in[warp] = own;
  }
  __syncthreads();

  int32_t first = 0, count = 0, next = 0;
  for (unsigned other = 0; other < kWarps; ++other) {
    first += lower_in[other];
    count += own_in[other];
    next += lower_in[other] + (other < warp ? own_in[other] : 0);
  }
  if (threadIdx.x == 0) {
    if (expert == 0) c.offsets[0] = 0;
    c.offsets[expert + 1] = first + count;
    c.counts[expert] = static_cast<float>(count);
  }
  if (own == 0) return;
  for (int64_t choice = begin + lane; choice - lane < end; choice += kLanes) {
    const bool chosen = choice < end && c.expert_of(choice) == expert;
    const unsigned lanes = __ballot_sync(~0U, chosen ? 1 : 0);
    if (chosen) c.positions[choice] = next + __popc(lanes & ((1U << lane) - 1));
    next += __popc(lanes);
  }
}

/// A thread reads one pack of a token, and writes it to all of the token's rows.
template <class T>
FSDP_KERNEL dispatch_rows(call::DispatchRows c) {
  const Place at = place_in_matrix(c.map.columns, kWidth<T>);
  if (at.row >= c.map.tokens) return;
  const Pack<T> x = load(as<T>(c.x) + at.offset, at.left);
#pragma unroll 1
  for (int64_t choice = at.row * c.map.per_token; choice < (at.row + 1) * c.map.per_token; ++choice) {
    const float weight = c.map.weight(choice);
    store(as<T>(c.rows) + c.map.start(choice) + at.column, at.left,
          generate<kWidth<T>>([&](int i) { return x[i] * weight; }), c.rows.add);
  }
}

template <class T>
FSDP_KERNEL combine_rows(call::CombineRows c) {
  const Place at = place_in_matrix(c.map.columns, kWidth<T>);
  if (at.row >= c.map.tokens) return;
  Floats<kWidth<T>> sum{};
#pragma unroll 2
  for (int64_t choice = at.row * c.map.per_token; choice < (at.row + 1) * c.map.per_token; ++choice) {
    const Pack<T> row = load(as<T>(c.rows) + c.map.start(choice) + at.column, at.left);
    const float weight = c.map.weight(choice);
    unroll<kWidth<T>>([&](int i) { sum[i] = fmaf(row[i], weight, sum[i]); });
  }
  store(c.y, at.offset, at.left, sum);
}

/// Each choice has a warp.
template <class T>
FSDP_KERNEL choice_weight_gradient(call::CombineRowsBackwardWeights c) {
  const int64_t choice = thread_index() / kLanes;
  if (choice >= c.map.tokens * c.map.per_token) return;
  const T* dy = as<T>(c.dy) + choice / c.map.per_token * c.map.columns;
  const float sum = warp_dot_product(dy, as<T>(c.rows) + c.map.start(choice), c.map.columns);
  float& gradient = as<float>(c.dweights)[choice];
  if (threadIdx.x % kLanes == 0) gradient = c.dweights.add ? gradient + sum : sum;
}

}  // namespace

void run(const Queue& queue, const call::SortChoices& c) {
  launch(sort_choices, static_cast<unsigned>(c.experts), kThreads, queue, c);
}

void run(const Queue& queue, const call::DispatchRows& c) {
  launch_threads(FSDP_BY_TYPE(dispatch_rows)[c.x.dtype], c.map.tokens * packs_in(c.map.columns, c.x.dtype), queue, c);
}

void run(const Queue& queue, const call::CombineRows& c) {
  const DType dtype = c.rows.dtype;
  launch_threads(FSDP_BY_TYPE(combine_rows)[dtype], c.map.tokens * packs_in(c.map.columns, dtype), queue, c);
}

void run(const Queue& queue, const call::CombineRowsBackwardWeights& c) {
  launch_threads(FSDP_BY_TYPE(choice_weight_gradient)[c.dy.dtype], c.map.tokens * c.map.per_token * kLanes, queue, c);
}

void load_routing(KernelTable& table) {
  add_kernels(table, call::RoutingCalls());
  preload(sort_choices, FSDP_BY_TYPE(dispatch_rows), FSDP_BY_TYPE(combine_rows), FSDP_BY_TYPE(choice_weight_gradient));
}

}  // namespace fsdp::kernels::cuda
