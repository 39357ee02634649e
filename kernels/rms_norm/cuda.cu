#include "kernels/cuda/bands.cuh"
#include "kernels/cuda/columns.cuh"
#include "kernels/rms_norm/calls.h"

namespace fsdp::kernels::cuda {
namespace {

/// A row such as one head of the queries has at most a pack for each lane. Kernels that hold no more than that need
/// fewer registers, so more rows are in flight.
bool is_short(int64_t columns, DType dtype) { return packs_in(columns, dtype) <= kLanes; }

template <class T, int kHeld = kHeldPacks>
FSDP_KERNEL rms_norm(call::RmsNorm c) {
  const int64_t row = team_row();
  if (row >= c.rows) return;
  const RowShare<T, kHeld> xs(as<T>(c.x) + row * c.columns, c.columns);
  float squares = 0;
  const auto add = [&](int64_t, const Pack<T>& x) {
    unroll<kWidth<T>>([&](int i) { squares = fmaf(x[i], x[i], squares); });
  };
  for_each_pack(c.columns, add, xs);
  const float inverse_rms = 1 / sqrtf(team_reduce(squares, Sum{}) / static_cast<float>(c.columns) + c.epsilon);
  if (threadIdx.x == 0) c.inverse_rms[row] = inverse_rms;

  const auto write = [&](int64_t column, const Pack<T>& x) {
    const int64_t left = c.columns - column;
    const Pack<T> weight = load(as<T>(c.weight) + column, left);
    const auto y = [&](int i) { return x[i] * inverse_rms * (weight[i] + c.offset); };
    store(as<T>(c.y) + row * c.columns + column, left, generate<kWidth<T>>(y));
  };
  for_each_pack(c.columns, write, xs);
}

/// With g = dy * (weight + offset) and n the normalized x: dx = (g - n * mean(g * n)) * inverse_rms.
template <class T, int kHeld>
FSDP_DEVICE void write_input_gradient(const call::RmsNormBackward& c, int64_t row, const RowShare<T, kHeld>& xs,
                                      const RowShare<T, kHeld>& dys) {
  const RowShare<T, kHeld> weights(as<T>(c.weight), c.columns);
  const float inverse_rms = c.inverse_rms[row];

  float projection = 0;
  const auto add = [&](int64_t, const Pack<T>& x, const Pack<T>& dy, const Pack<T>& weight) {
    unroll<kWidth<T>>(
        [&](int i) { projection = fmaf(dy[i] * (weight[i] + c.offset), x[i] * inverse_rms, projection); });
  };
  for_each_pack(c.columns, add, xs, dys, weights);
  const float slope = team_reduce(projection, Sum{}) / static_cast<float>(c.columns);

  const auto write = [&](int64_t column, const Pack<T>& x, const Pack<T>& dy, const Pack<T>& weight) {
    const auto dx = [&](int i) {
      return fmaf(x[i] * inverse_rms, -slope, dy[i] * (weight[i] + c.offset)) * inverse_rms;
    };
    store(as<T>(c.dx) + row * c.columns + column, c.columns - column, generate<kWidth<T>>(dx), c.dx.add);
  };
  for_each_pack(c.columns, write, xs, dys, weights);
}

template <class T, int kHeld = kHeldPacks>
FSDP_KERNEL rms_norm_input_gradient(call::RmsNormBackward c) {
  const int64_t row = team_row();
  if (row >= c.rows) return;
  write_input_gradient<T, kHeld>(c, row, {as<T>(c.x) + row * c.columns, c.columns},
                                 {as<T>(c.dy) + row * c.columns, c.columns});
}

template <class T>
FSDP_BAND_KERNEL rms_norm_all_gradients(call::RmsNormBackward c, int64_t bands) {
  if (team_row() >= bands) return;
  HeldSums<T> dweight;
  for_each_row_of_band<T>(c, bands, [&](int64_t row, const RowShare<T>& xs, const RowShare<T>& dys) {
    const float inverse_rms = c.inverse_rms[row];
    dweight.add([&](int slot, int i) { return dys.held[slot][i] * (xs.held[slot][i] * inverse_rms); });
    write_input_gradient(c, row, xs, dys);
  });
  dweight.store(c.dweight, c.columns);
}

template <class T>
FSDP_KERNEL rms_norm_weight_gradient(call::RmsNormBackward c) {
  struct Row {
    Pack<T> x, dy;
    float inverse_rms;
  };
  Floats<kWidth<T>> dweight{};
  const auto read = [&](int64_t row, int64_t left) {
    const int64_t at = row * c.columns + first_column<T>();
    return Row{load(as<T>(c.x) + at, left), load(as<T>(c.dy) + at, left), c.inverse_rms[row]};
  };
  for_each_row<T>(c.rows, c.columns, read, [&](int64_t, const Row& row) {
    unroll<kWidth<T>>([&](int i) { dweight[i] = fmaf(row.dy[i], row.x[i] * row.inverse_rms, dweight[i]); });
  });
  store_column_sums<T>(c.dweight, c.columns, dweight);
}

void run_weight_gradient(const Queue& queue, call::RmsNormBackward c) {
  const ColumnSums dweight(queue, c.dweight, c.rows, c.columns, c.x.dtype);
  c.dweight = dweight.target();
  launch_columns(FSDP_BY_TYPE(rms_norm_weight_gradient)[c.x.dtype], dweight.threads(), queue, c);
  dweight.finish();
}

void run_in_bands(const Queue& queue, call::RmsNormBackward c, int64_t bands) {
  const BandSums dweight(queue, c.dweight, bands, c.columns);
  c.dweight = dweight.target();
  launch_rows(FSDP_BY_TYPE(rms_norm_all_gradients)[c.x.dtype], bands, c.columns, c.x.dtype, queue, c, bands);
  dweight.finish();
}

}  // namespace

void run(const Queue& queue, const call::RmsNorm& c) {
  const auto kernels = is_short(c.columns, c.x.dtype) ? FSDP_BY_TYPE(rms_norm, 1) : FSDP_BY_TYPE(rms_norm);
  launch_rows(kernels[c.x.dtype], c.rows, c.columns, c.x.dtype, queue, c);
}

void run(const Queue& queue, const call::RmsNormBackward& c) {
  const int64_t bands = row_bands(c.rows, c.columns, c.x.dtype);
  if (bands > 0 && c.dx.data != nullptr && c.dweight.data != nullptr) return run_in_bands(queue, c, bands);
  // The weight goes first, in case dx replaces dy.
  if (c.dweight.data != nullptr) run_weight_gradient(queue, c);
  if (c.dx.data == nullptr) return;
  const auto kernels =
      is_short(c.columns, c.x.dtype) ? FSDP_BY_TYPE(rms_norm_input_gradient, 1) : FSDP_BY_TYPE(rms_norm_input_gradient);
  launch_rows(kernels[c.x.dtype], c.rows, c.columns, c.x.dtype, queue, c);
}

void load_rms_norm(KernelTable& table) {
  add_kernels(table, call::RmsNormCalls());
  preload(FSDP_BY_TYPE(rms_norm), FSDP_BY_TYPE(rms_norm, 1), FSDP_BY_TYPE(rms_norm_input_gradient, 1),
          FSDP_BY_TYPE(rms_norm_input_gradient), FSDP_BY_TYPE(rms_norm_all_gradients),
          FSDP_BY_TYPE(rms_norm_weight_gradient));
}

}  // namespace fsdp::kernels::cuda
