// Rotary position embeddings (RoPE): the tables of angles, and the rotation.
#include <algorithm>
#include <cmath>

#include "fsdp/nn/transformer.h"
#include "nn/autograd.h"
#include "runtime/check.h"

namespace fsdp::nn {

RopeTable::RopeTable(int64_t head_size, double theta, std::optional<int64_t> rotated) : head_size_(head_size) {
  const int64_t count = rotated.value_or(head_size);
  require(count > 0 && count % 2 == 0 && count <= head_size,
          "RoPE cannot rotate {} elements of a head of size {}. They must be even in number, from 2 to the head size",
          count, head_size);
  require(theta > 0 && std::isfinite(theta), "RoPE needs a theta that is positive and finite, not {}", theta);
  for (int64_t element = 0; element < count; element += 2) {
    rows_.frequencies.push_back(std::pow(theta, -static_cast<double>(element) / static_cast<double>(count)));
  }
}

RopeTable RopeTable::from_frequencies(int64_t head_size, std::vector<double> frequencies, double amplitude) {
  RopeTable table(head_size, 1, 2 * std::ssize(frequencies));
  table.rows_ = {std::move(frequencies)};
  table.amplitude_ = amplitude;
  return table;
}

void RopeTable::use_beyond(int64_t length, std::vector<double> frequencies) {
  require(frequencies.size() == rows_.frequencies.size(),
          "RoPE needs as many frequencies for long sequences as for short ones, which have {}, not {}",
          rows_.frequencies.size(), frequencies.size());
  short_length_ = length;
  long_rows_ = {std::move(frequencies)};
}

std::span<const float> RopeTable::Rows::read(int64_t first, int64_t count, double amplitude) const {
  const int64_t size = 2 * std::ssize(frequencies);
  for (int64_t next = std::ssize(known) / size; next < first + count; ++next) {
    const auto position = static_cast<double>(next);
    for (const double each : frequencies) known.push_back(static_cast<float>(amplitude * std::cos(position * each)));
    for (const double each : frequencies) known.push_back(static_cast<float>(amplitude * std::sin(position * each)));
  }
  return std::span(known).subspan(first * size, count * size);
}

RopeAngles RopeTable::angles(Context& context, int64_t length, int64_t offset) const {
  require(length >= 0 && offset >= 0, "RoPE needs a length and an offset of at least 0, not {} and {}", length, offset);
  const Shape shape{length, row_size()};
  return {Variable(context, rows_for(offset + length).read(offset, length, amplitude_), shape), head_size_};
}

RopeAngles RopeTable::angles(const Variable& positions, int64_t limit) const {
  Context& context = positions.context();
  const Shape& shape = positions.shape();
  require(positions.dtype() == DType::kInt32 && (shape.dims() == 1 || shape.dims() == 2),
          "RoPE takes positions as int32, [batch, length] or [length], not as {}, {}", positions.dtype(), shape);
  const Variable all = angles(context, limit).values_;
  Tensor chosen = Tensor::empty(context.device(), shape.append(row_size()), DType::kFloat32);
  kernels::embedding(context.backend(), chosen, value_of(all), value_of(positions));
  return {make_variable(context, std::move(chosen)), head_size_};
}

RopeAngles RopeTable::angles(const Variable& tokens, const Documents& documents) const {
  if (!documents.defined()) return angles(tokens.context(), tokens.shape()[1]);
  if (agrees(0, documents.longest())) return angles(documents.positions(), documents.longest());
  // A document's frequencies follow from its own length, and not from those of the documents beside it.
  std::vector<float> values;
  for (const int64_t length : documents.lengths()) {
    std::ranges::copy(rows_for(length).read(0, length, amplitude_), std::back_inserter(values));
  }
  return {Variable(tokens.context(), values, tokens.shape().append(row_size())), head_size_};
}

Variable rope(const Variable& x, const RopeAngles& angles) {
  const Tensor& table = value_of(angles.values_);
  Tensor y = x.context().empty(x.shape(), x.dtype());
  kernels::rope(x.context().backend(), y, value_of(x), table, angles.head_size_);
  return record(std::move(y), {x, angles.values_}, [table, size = angles.head_size_](const Gradients& d) {
    Tensor dx = d.context.empty(d.of_output.shape(), d.of_output.dtype());
    kernels::rope_backward(d.backend, dx, d.of_output, table, size);
    d.give(0, std::move(dx));
  });
}

}  // namespace fsdp::nn
