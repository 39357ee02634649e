// None of these kernels uses atomics, so each gives the same bits every time.
#include "kernels/axis/calls.h"
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/run.h"

namespace fsdp::kernels::cuda {
namespace {

/// A warp shares a segment whose elements are neighbours. Otherwise a thread has one to itself, and neighbouring
/// threads have neighbouring lines. Either way a warp's reads coalesce.
FSDP_HOST_DEVICE int threads_per_segment(const call::SumAlong& c) { return c.lines.inner == 1 ? kLanes : 1; }

template <class T>
FSDP_KERNEL sum_segments(call::SumAlong c) {
  const int team = threads_per_segment(c);
  const int64_t result = thread_index() / team;
  if (result >= c.lines.count() * c.segments()) return;
  const int64_t row = result / c.lines.inner;
  const int64_t first = row % c.segments() * c.segment();
  const int64_t end = std::min(first + c.segment(), c.lines.length);
  const T* line = as<T>(c.x) + row / c.segments() * c.lines.length * c.lines.inner + result % c.lines.inner;
  const int member = static_cast<int>(threadIdx.x) % team;
  float sum = 0;
#pragma unroll 8
  for (int64_t position = first + member; position < end; position += team) {
    sum += static_cast<float>(line[position * c.lines.inner]);
  }
  if (team > 1) sum = warp_reduce(sum, Sum());
  if (member == 0) store_element(c.y, result, sum / c.divisor);
}

/// A warp reads its line k times, each time for the best key that it has not yet taken.
template <class T>
FSDP_KERNEL select_top_k(call::TopK c) {
  const int64_t line = thread_index() / kLanes;
  if (line >= c.lines.count()) return;
  const T* x = as<T>(c.x) + c.lines.start(line);
  int32_t* indices = c.indices + c.lines.with_length(c.k).start(line);
  const auto larger = [](uint64_t a, uint64_t b) { return a > b ? a : b; };
  uint64_t limit = ~uint64_t{0};
  for (int64_t rank = 0; rank < c.k; ++rank) {
    uint64_t best = 0;
#pragma unroll 4
    for (int64_t position = threadIdx.x % kLanes; position < c.lines.length; position += kLanes) {
      const uint64_t key = c.key(static_cast<float>(x[position * c.lines.inner]), position);
      if (key <= limit) best = larger(best, key);
    }
    best = warp_reduce(best, larger);
    if (threadIdx.x % kLanes == 0) indices[rank * c.lines.inner] = call::TopK::position_of(best);
    limit = best - 1;
  }
}

/// A thread for each element of y.
template <class Bits>
FSDP_KERNEL pick_elements(call::GatherElements c) {
  const int64_t pick = thread_index();
  if (pick >= c.lines.count() * c.picks) return;
  const int64_t position = c.index[pick];
  const int64_t row = pick / (c.picks * c.lines.inner) * c.lines.length + position;
  const bool inside = position >= 0 && position < c.lines.length;
  constexpr auto kInvalid = static_cast<Bits>(sizeof(Bits) > 1 ? ~0U : 1U);
  static_cast<Bits*>(c.y)[pick] =
      inside ? static_cast<const Bits*>(c.x)[row * c.lines.inner + pick % c.lines.inner] : kInvalid;
}

/// A thread for each line.
FSDP_KERNEL add_to_lines(call::ScatterAdd c) {
  const int64_t line = thread_index();
  if (line >= c.lines.count()) return;
  const int64_t start = c.lines.start(line);
  int64_t pick = c.lines.with_length(c.picks).start(line);
  for (int64_t row = 0; row < c.picks; ++row, pick += c.lines.inner) {
    const int64_t position = c.index[pick];
    if (position < 0 || position >= c.lines.length) continue;
    const float term = with_type(c.x, [&](const auto* x) { return static_cast<float>(x[pick]); });
    store_element(c.y, start + position * c.lines.inner, term);
  }
}

void launch_pass(const Queue& queue, const call::SumAlong& c) {
  launch_threads(FSDP_BY_TYPE(sum_segments)[c.x.dtype], c.lines.count() * c.segments() * threads_per_segment(c), queue,
                 c);
}

}  // namespace

void run(const Queue& queue, const call::SumAlong& c) {
  if (c.segments() == 1) return launch_pass(queue, c);
  const Block sums = queue.scratch(c.lines.count() * c.segments() * int64_t{sizeof(float)});
  launch_pass(queue, c.first_pass(sums.data()));
  run(queue, c.later_passes(sums.data()));
}

void run(const Queue& queue, const call::TopK& c) {
  launch_threads(FSDP_BY_TYPE(select_top_k)[c.x.dtype], c.lines.count() * kLanes, queue, c);
}

void run(const Queue& queue, const call::GatherElements& c) {
  const auto kernel = c.element_bytes == 4   ? pick_elements<uint32_t>
                      : c.element_bytes == 2 ? pick_elements<uint16_t>
                                             : pick_elements<uint8_t>;
  launch_threads(kernel, c.lines.count() * c.picks, queue, c);
}

void run(const Queue& queue, const call::ScatterAdd& c) { launch_threads(add_to_lines, c.lines.count(), queue, c); }

void load_axis(KernelTable& table) {
  add_kernels(table, call::AxisCalls());
  preload(FSDP_BY_TYPE(sum_segments), FSDP_BY_TYPE(select_top_k), pick_elements<uint32_t>, pick_elements<uint16_t>,
          pick_elements<uint8_t>, add_to_lines);
}

}  // namespace fsdp::kernels::cuda
