// A check sets up one operation on a bench. Done on two benches with equal inputs, its outputs can be compared.
#pragma once

#include <algorithm>
#include <functional>
#include <string_view>
#include <vector>

#include "kernels/operation.h"
#include "runtime/arithmetic.h"

namespace fsdp::selftest {

namespace k = kernels;

/// Makes the tensors of one check. The same calls give the same values on any bench with the same `precision` and rank.
class Bench {
 public:
  /// Random values are rounded to `precision`, and tensors have the type `dtype` unless they ask for another.
  Bench(Backend& on, Backend& cpu, DType dtype, DType precision, int64_t row_count, int rank)
      : backend(on), rows(row_count), cpu_(cpu), dtype_(dtype), precision_(precision), rank_(rank) {}

  Tensor random(const Shape& shape, float deviation = 1) { return random_as(dtype_, shape, deviation); }
  Tensor random_floats(const Shape& shape, float deviation = 1) { return random_as(DType::kFloat32, shape, deviation); }
  Tensor ids(int64_t count, int64_t bound);
  Tensor zeros(const Shape& shape) { return zeros_as(dtype_, shape); }
  Tensor floats(const Shape& shape) { return zeros_as(DType::kFloat32, shape); }
  Tensor zeros_as(DType dtype, const Shape& shape);

  /// Returns a tensor's values, once the device has written them.
  std::vector<float> read(const Tensor& tensor);

  Backend& backend;
  const int64_t rows;  // It sets the size of every check.

 private:
  Tensor random_as(DType dtype, const Shape& shape, float deviation);
  uint64_t next_key();

  Backend& cpu_;
  DType dtype_;
  DType precision_;
  int rank_;
  uint64_t keys_ = 0;
};

/// One operation, set up with its tensors.
struct Operation {
  std::function<void()> enqueue;
  std::vector<Tensor> outputs;
  std::vector<Tensor> inputs;  // The rate counts the bytes of the inputs and the outputs.
  double flops = 0;            // If it is set, the rate counts this instead.
};

/// Runs a forward operation once, and returns what its backward needs.
inline Operation done(Operation forward) {
  forward.enqueue();
  return forward;
}

struct Check {
  std::string_view name;
  std::function<Operation(Bench&)> prepare;
  bool fp32_only = false;
};

/// Each operation defines one of these, as OP_checks.
using CheckList = std::vector<Check>();

/// Returns the checks of all operations.
std::vector<Check> kernel_checks();

// The shapes of a GPT-2 124M block where there are enough rows, and narrower ones otherwise.

inline constexpr int64_t kHeadSize = 64;
inline constexpr k::DropoutMask kMask{.probability = 0.1F, .key = 1};

inline int64_t width(const Bench& b) { return std::min<int64_t>(round_up(b.rows, kHeadSize), 768); }
inline Shape narrow(const Bench& b) { return {b.rows, width(b)}; }
inline Shape wide(const Bench& b) { return {b.rows, 4 * width(b)}; }
/// The vocabulary's size is odd, like GPT-2's.
inline int64_t vocabulary(const Bench& b) { return 8 * width(b) + 17; }

/// The rows as a batch of sequences, `widths` times as wide as the model.
inline Shape sequences(const Bench& b, int64_t widths) {
  const int64_t length = std::min<int64_t>(b.rows, 1024);
  return {b.rows / length, length, widths * width(b)};
}

/// Positions for those sequences, which make each a long document and a short one.
inline Tensor document_positions(Bench& b) {
  const Shape shape = sequences(b, 1);
  std::vector<int32_t> positions(shape.rows());
  for (int64_t i = 0; i < shape.rows(); ++i) positions[i] = static_cast<int32_t>(i % shape[1] % (shape[1] * 7 / 8 + 1));
  return to_device(b.backend.device(), positions, {shape[0], shape[1]});
}

// Likewise, the shapes of a ResNet's first stage.

inline int64_t channels(const Bench& b) { return std::clamp<int64_t>(round_up(b.rows / 4, 16), 16, 64); }
inline int64_t side(const Bench& b) { return std::clamp<int64_t>(b.rows / 8, 4, 56); }
inline Shape images(const Bench& b) { return {std::max<int64_t>(b.rows / 256, 2), side(b), side(b), channels(b)}; }

}  // namespace fsdp::selftest
