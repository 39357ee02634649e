#include "kernels/axis/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE float element_at(In x, int64_t offset) {
  if (HWY_LIKELY(x.dtype == DType::kFloat32)) return static_cast<const float*>(x.data)[offset];
  return hn::GetLane(load(x, Part{offset, 1}).v);
}

/// For lines whose elements are neighbours: a vector holds several of one line.
inline void sum_dense_segments(const Context& context, const call::SumAlong& call) {
  const int64_t segments = call.segments();
  for_rows(context, call.lines.outer * segments, std::min(call.segment(), call.lines.length), [=](int64_t item) {
    const int64_t first = item % segments * call.segment();
    const In x = call.x + (item / segments * call.lines.length + first);
    const float sum =
        sum_over(std::min(call.segment(), call.lines.length - first), [&](auto at) { return load(x, at); });
    store(call.y, Part{item, 1}, sum / call.divisor);
  });
}

/// For other lines: a vector holds one element of each of several lines, and an item is a strip of such vectors.
inline void sum_strided_segments(const Context& context, const call::SumAlong& call) {
  constexpr int64_t kStrip = 256;
  const call::Lines lines = call.lines;
  const int64_t segments = call.segments();
  const int64_t strips = ceil_div(lines.inner, kStrip);
  const int64_t cost = std::min(call.segment(), lines.length) * std::min(kStrip, lines.inner);
  for_rows(context, lines.outer * segments * strips, cost, [=](int64_t item) {
    const int64_t result_row = item / strips;
    const int64_t column = item % strips * kStrip;
    const int64_t width = std::min(kStrip, lines.inner - column);
    const int64_t first = result_row % segments * call.segment();
    std::array<float, kStrip> sums{};
    for (int64_t row = first; row < std::min(first + call.segment(), lines.length); ++row) {
      const In x = call.x + ((result_row / segments * lines.length + row) * lines.inner + column);
      for_vectors(0, width, [&](auto at) {
        store(sums.data(), Whole{at.index}, load(sums.data(), Whole{at.index}) + load(x, at));
      });
    }
    const Out y = call.y + (result_row * lines.inner + column);
    for_vectors(0, width, [&](auto at) { store(y, at, load(sums.data(), Whole{at.index}) / call.divisor); });
  });
}

HWY_NOINLINE void sum_segments(const Context& context, const call::SumAlong& call) {
  call.lines.inner == 1 ? sum_dense_segments(context, call) : sum_strided_segments(context, call);
}

inline void run(const Context& context, const call::SumAlong& call) {
  if (call.segments() == 1) return sum_segments(context, call);
  const Scratch<float> sums(context.device, call.lines.count() * call.segments());
  sum_segments(context, call.first_pass(sums.data()));
  run(context, call.later_passes(sums.data()));
}

/// Keeps the best keys so far in a heap, whose top is the worst of them.
inline void select_from_line(const call::TopK& call, int64_t line, uint64_t* heap) {
  const call::Lines lines = call.lines;
  const In x = call.x + lines.start(line);
  const auto key_at = [&](int64_t position) { return call.key(element_at(x, position * lines.inner), position); };
  const auto worst = [&] { return element_at(x, call::TopK::position_of(heap[0]) * lines.inner); };
  uint64_t* end = heap + call.k;
  for (int64_t position = 0; position < call.k; ++position) heap[position] = key_at(position);
  std::make_heap(heap, end, std::greater());
  const float sign = call.largest ? 1 : -1;
  float bar = worst() * sign;
  for (int64_t first = call.k; first < lines.length; first += kLanes) {
    const int64_t last = std::min(first + kLanes, lines.length);
    // Most vectors of a long line have nothing that beats the heap.
    const bool whole = lines.inner == 1 && last - first == kLanes;
    if (whole && hn::AllTrue(FloatTag(), load(x, Whole{first}) * sign <= bar)) continue;
    for (int64_t position = first; position < last; ++position) {
      const uint64_t key = key_at(position);
      if (key < heap[0]) continue;
      std::pop_heap(heap, end, std::greater());
      end[-1] = key;
      std::push_heap(heap, end, std::greater());
    }
    bar = worst() * sign;
  }
  std::sort_heap(heap, end, std::greater());
  int32_t* indices = call.indices + lines.with_length(call.k).start(line);
  for (int64_t rank = 0; rank < call.k; ++rank) indices[rank * lines.inner] = call::TopK::position_of(heap[rank]);
}

inline void run(const Context& context, const call::TopK& call) {
  const Scratch<uint64_t> heaps(context.device, context.workers(call.lines.count(), call.lines.length) * call.k);
  context.parallel(call.lines.count(), call.lines.length, [&](Share share) {
    for (int64_t line = share.begin; line < share.end; ++line) {
      select_from_line(call, line, heaps.data() + share.worker * call.k);
    }
  });
}

/// Calls `body(pick, chosen)` with the offsets of each element of the index and of the element that it names. One
/// thread takes a whole line, in order.
template <class Call, class Body>
HWY_INLINE void for_picks(const Context& context, const Call& call, const Body& body) {
  const call::Lines lines = call.lines;
  for (int64_t pick = 0; pick < lines.count() * call.picks; ++pick) {
    require(call.index[pick] >= 0 && call.index[pick] < lines.length,
            "{}: element {} of the index is {}, which is outside a dimension of {} entries", Call::kName, pick,
            call.index[pick], lines.length);
  }
  context.parallel(lines.count(), call.picks * kLanes, [&](Share share) {
    // Neighbouring lines advance together, so that memory is read in order.
    for (int64_t line = share.begin; line < share.end;) {
      const int64_t width = std::min(lines.inner - line % lines.inner, share.end - line);
      const int64_t start = lines.start(line);
      int64_t pick = lines.with_length(call.picks).start(line);
      for (int64_t row = 0; row < call.picks; ++row, pick += lines.inner) {
        for (int64_t i = 0; i < width; ++i) body(pick + i, start + call.index[pick + i] * lines.inner + i);
      }
      line += width;
    }
  });
}

inline void run(const Context& context, const call::GatherElements& call) {
  for_picks(context, call, [&](int64_t pick, int64_t chosen) {
    const auto move = [&](int64_t bytes) {  // A constant size makes the copy one instruction.
      std::memcpy(static_cast<std::byte*>(call.y) + pick * bytes,
                  static_cast<const std::byte*>(call.x) + chosen * bytes, bytes);
    };
    call.element_bytes == 4 ? move(4) : call.element_bytes == 2 ? move(2) : move(1);
  });
}

inline void run(const Context& context, const call::ScatterAdd& call) {
  for_picks(context, call, [&](int64_t pick, int64_t chosen) {
    const float term = element_at(call.x, pick);
    if (call.y.dtype != DType::kFloat32) return store(call.y, Part{chosen, 1}, term);
    static_cast<float*>(call.y.data)[chosen] += term;
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
