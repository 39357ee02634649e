// Table look-ups and their gradient.
#include "kernels/embedding/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

inline void check_ids(std::string_view kernel, const int32_t* ids, int64_t count, int64_t table_rows) {
  for (int64_t position = 0; position < count; ++position) {
    require(ids[position] >= 0 && ids[position] < table_rows, "{}: id {} at position {} is outside a table of {} rows",
            kernel, ids[position], position, table_rows);
  }
}

inline void run(const Context& context, const call::Embedding& call) {
  check_ids("embedding", call.ids, call.count, call.table_rows);
  for_rows(context, call.count, call.columns, [=](int64_t row) {
    std::memcpy((call.y + row * call.columns).data, (call.table + call.ids[row] * call.columns).data,
                call.columns * size_of(call.y.dtype));
  });
}

/// Sorting by id gives each row of the table one thread, one order of addition and one rounding.
inline void run(const Context& context, const call::EmbeddingBackward& call) {
  check_ids("embedding_backward", call.ids, call.count, call.table_rows);
  struct Lookup {
    int64_t id;
    int64_t position;
  };
  const Scratch<Lookup> scratch(context.device, call.count);
  Lookup* lookups = scratch.data();
  for (int64_t position = 0; position < call.count; ++position) lookups[position] = {call.ids[position], position};
  std::sort(lookups, lookups + call.count,
            [](Lookup a, Lookup b) { return a.id != b.id ? a.id < b.id : a.position < b.position; });

  for_rows(context, call.count, call.columns, [=](int64_t first) {
    const int64_t id = lookups[first].id;
    if (id == call.padding || (first > 0 && lookups[first - 1].id == id)) return;
    for_vectors(0, call.columns, [&](auto at) {
      Floats sum = 0.0f;
      for (int64_t each = first; each < call.count && lookups[each].id == id; ++each) {
        sum = sum + load(call.dy + lookups[each].position * call.columns, at);
      }
      store(call.dtable + id * call.columns, at, sum);
    });
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
