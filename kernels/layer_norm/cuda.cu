#include "kernels/cuda/bands.cuh"
#include "kernels/cuda/columns.cuh"
#include "kernels/layer_norm/calls.h"

namespace fsdp::kernels::cuda {
namespace {

struct RowStatistics {
  FSDP_DEVICE float normalize(float x) const { return (x - mean) * inverse_deviation; }

  float mean, inverse_deviation;
};

FSDP_DEVICE RowStatistics statistics_of(const call::LayerNormBackward& c, int64_t row) {
  return {c.statistics[2 * row], c.statistics[2 * row + 1]};
}

/// Takes the variance about the mean, in a second pass over registers, so that a large mean cancels nothing.
template <class T>
FSDP_DEVICE RowStatistics measure(const RowShare<T>& row, float epsilon) {
  const auto count = static_cast<float>(row.columns);
  float sum = 0;
  const auto add = [&](int64_t, const Pack<T>& x) { unroll<kWidth<T>>([&](int i) { sum += x[i]; }); };
  for_each_pack(row.columns, add, row);
  const float mean = team_reduce(sum, Sum{}) / count;

  float squares = 0;
  const auto add_to_norm = [&](int64_t column, const Pack<T>& x) {
    const int present = clamp_to_pack<T>(row.columns - column);
    unroll<kWidth<T>>([&](int i) {
      if (i < present) squares = fmaf(x[i] - mean, x[i] - mean, squares);
    });
  };
  for_each_pack(row.columns, add_to_norm, row);
  return {mean, 1 / sqrtf(team_reduce(squares, Sum{}) / count + epsilon)};
}

template <class T>
FSDP_KERNEL layer_norm(call::LayerNorm c) {
  const int64_t row = team_row();
  if (row >= c.rows) return;
  const RowShare<T> xs(as<T>(c.x) + row * c.columns, c.columns);
  const RowStatistics statistics = measure(xs, c.epsilon);
  if (threadIdx.x == 0) {
    c.statistics[2 * row] = statistics.mean;
    c.statistics[2 * row + 1] = statistics.inverse_deviation;
  }
  const auto write = [&](int64_t column, const Pack<T>& x) {
    const int64_t left = c.columns - column;
    const Pack<T> weight = load(as<T>(c.weight) + column, left);
    const Pack<T> bias = load(as<T>(c.bias) + column, left);
    const auto y = [&](int i) { return fmaf(statistics.normalize(x[i]), weight[i], bias[i]); };
    store(as<T>(c.y) + row * c.columns + column, left, generate<kWidth<T>>(y));
  };
  for_each_pack(c.columns, write, xs);
}

/// With g = dy * weight and n the normalized x: dx = (g - mean(g) - n * mean(g * n)) / deviation.
template <class T>
FSDP_DEVICE void write_input_gradient(const call::LayerNormBackward& c, int64_t row, const RowShare<T>& xs,
                                      const RowShare<T>& dys) {
  const RowShare<T> weights(as<T>(c.weight), c.columns);
  const RowStatistics statistics = statistics_of(c, row);

  float sum = 0;
  float projection = 0;
  const auto add = [&](int64_t, const Pack<T>& x, const Pack<T>& dy, const Pack<T>& weight) {
    unroll<kWidth<T>>([&](int i) {
      sum += dy[i] * weight[i];
      projection = fmaf(dy[i] * weight[i], statistics.normalize(x[i]), projection);
    });
  };
  for_each_pack(c.columns, add, xs, dys, weights);
  const float mean = team_reduce(sum, Sum{}) / static_cast<float>(c.columns);
  const float slope = team_reduce(projection, Sum{}) / static_cast<float>(c.columns);

  const auto write = [&](int64_t column, const Pack<T>& x, const Pack<T>& dy, const Pack<T>& weight) {
    const auto dx = [&](int i) {
      return fmaf(statistics.normalize(x[i]), -slope, dy[i] * weight[i] - mean) * statistics.inverse_deviation;
    };
    store(as<T>(c.dx) + row * c.columns + column, c.columns - column, generate<kWidth<T>>(dx), c.dx.add);
  };
  for_each_pack(c.columns, write, xs, dys, weights);
}

template <class T>
FSDP_KERNEL layer_norm_input_gradient(call::LayerNormBackward c) {
  const int64_t row = team_row();
  if (row >= c.rows) return;
  write_input_gradient<T>(c, row, {as<T>(c.x) + row * c.columns, c.columns},
                          {as<T>(c.dy) + row * c.columns, c.columns});
}

template <class T>
FSDP_BAND_KERNEL layer_norm_all_gradients(call::LayerNormBackward c, int64_t bands) {
  if (team_row() >= bands) return;
  HeldSums<T> dweight, dbias;
  for_each_row_of_band<T>(c, bands, [&](int64_t row, const RowShare<T>& xs, const RowShare<T>& dys) {
    const RowStatistics statistics = statistics_of(c, row);
    dweight.add([&](int slot, int i) { return dys.held[slot][i] * statistics.normalize(xs.held[slot][i]); });
    dbias.add([&](int slot, int i) { return dys.held[slot][i]; });
    write_input_gradient(c, row, xs, dys);
  });
  dweight.store(c.dweight, c.columns);
  dbias.store(c.dbias, c.columns);
}

template <class T>
FSDP_KERNEL layer_norm_parameter_gradients(call::LayerNormBackward c) {
  struct Row {
    Pack<T> x, dy;
    RowStatistics statistics;
  };
  Floats<kWidth<T>> dweight{};
  Floats<kWidth<T>> dbias{};
  const auto read = [&](int64_t row, int64_t left) {
    const int64_t at = row * c.columns + first_column<T>();
    return Row{load(as<T>(c.x) + at, left), load(as<T>(c.dy) + at, left), statistics_of(c, row)};
  };
  for_each_row<T>(c.rows, c.columns, read, [&](int64_t, const Row& row) {
    unroll<kWidth<T>>([&](int i) {
      dweight[i] = fmaf(row.dy[i], row.statistics.normalize(row.x[i]), dweight[i]);
      dbias[i] += row.dy[i];
    });
  });
  if (c.dweight.data != nullptr) store_column_sums<T>(c.dweight, c.columns, dweight);
  if (c.dbias.data != nullptr) store_column_sums<T>(c.dbias, c.columns, dbias);
}

void run_parameter_gradients(const Queue& queue, call::LayerNormBackward c) {
  const ColumnSums dweight(queue, c.dweight, c.rows, c.columns, c.x.dtype);
  const ColumnSums dbias(queue, c.dbias, c.rows, c.columns, c.x.dtype);
  c.dweight = dweight.target();
  c.dbias = dbias.target();
  launch_columns(FSDP_BY_TYPE(layer_norm_parameter_gradients)[c.x.dtype], dweight.threads(), queue, c);
  dweight.finish();
  dbias.finish();
}

void run_in_bands(const Queue& queue, call::LayerNormBackward c, int64_t bands) {
  const BandSums dweight(queue, c.dweight, bands, c.columns);
  const BandSums dbias(queue, c.dbias, bands, c.columns);
  c.dweight = dweight.target();
  c.dbias = dbias.target();
  launch_rows(FSDP_BY_TYPE(layer_norm_all_gradients)[c.x.dtype], bands, c.columns, c.x.dtype, queue, c, bands);
  dweight.finish();
  dbias.finish();
}

}  // namespace

void run(const Queue& queue, const call::LayerNorm& c) {
  launch_rows(FSDP_BY_TYPE(layer_norm)[c.x.dtype], c.rows, c.columns, c.x.dtype, queue, c);
}

void run(const Queue& queue, const call::LayerNormBackward& c) {
  const int64_t bands = row_bands(c.rows, c.columns, c.x.dtype);
  if (bands > 0 && c.dx.data != nullptr && c.dweight.data != nullptr) return run_in_bands(queue, c, bands);
  // The parameters go first, in case dx replaces dy.
  if (c.dweight.data != nullptr || c.dbias.data != nullptr) run_parameter_gradients(queue, c);
  if (c.dx.data == nullptr) return;
  launch_rows(FSDP_BY_TYPE(layer_norm_input_gradient)[c.x.dtype], c.rows, c.columns, c.x.dtype, queue, c);
}

void load_layer_norm(KernelTable& table) {
  add_kernels(table, call::LayerNormCalls());
  preload(FSDP_BY_TYPE(layer_norm), FSDP_BY_TYPE(layer_norm_input_gradient), FSDP_BY_TYPE(layer_norm_all_gradients),
          FSDP_BY_TYPE(layer_norm_parameter_gradients));
}

}  // namespace fsdp::kernels::cuda
