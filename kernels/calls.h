// The contract between kernels.h and the back ends: each kernel's arguments, checked and resolved to addresses.
// kernels.h says what each computes. A back end that lacks one of these does not compile.
#pragma once

#include <variant>

#include "kernels/call_operands.h"
#include "kernels/exact_sum.h"
#include "kernels/types.h"
#include "kernels/vision_calls.h"
#include "runtime/arithmetic.h"

namespace fsdp::kernels::call {

struct Zero {
  void* data;
  int64_t bytes;
};

struct Fill {
  Out y;
  int64_t numel;
  float value;
};

struct FillRandom {
  Out y;
  int64_t numel, first;
  Random random;
};

struct Scale {
  Out y;
  In x;
  int64_t numel;
  float factor;
  const float* device_factor;  // Optional.
};

struct CopyColumns {
  Out y;
  In x;
  int64_t rows, columns;
  int64_t y_stride, x_stride;  // From one row to the next.
  float factor;
};

struct Add {
  Out y;
  In a, b;  // b has `columns` elements.
  int64_t rows, columns;
};

struct SumRows {
  Out y;
  In x;
  int64_t rows, columns;
};

struct Activate {
  Out y;
  In x;
  int64_t numel;
  Activation activation;
};

struct ActivateBackward {
  Out dx;
  In dy, x;
  int64_t rows, columns;
  Activation activation;
  Out dbias;  // Optional.
};

struct Swiglu {
  Out y;
  In gate, up;
  int64_t numel;
};

struct SwigluBackward {
  Out dgate, dup;
  In dy, gate, up;
  int64_t numel;
};

struct Dropout {
  Out y;
  In x;
  int64_t rows, columns;
  DropoutMask mask;
};

/// Row-major: c is m by n, a is m by k (k by m if transposed), b is k by n (n by k if transposed).
struct Matmul {
  Out c;
  In a, b, bias;
  int64_t m, n, k;
  bool transpose_a, transpose_b;
  In residual;    // Optional.
  Out activated;  // Optional.
  Activation activation;
};

struct LayerNorm {
  Out y;
  float* statistics;
  In x, weight, bias;
  int64_t rows, columns;
  float epsilon;
};

struct LayerNormBackward {
  Out dx, dweight, dbias;  // Each optional.
  In dy, x, weight;
  const float* statistics;
  int64_t rows, columns;
};

struct RmsNorm {
  Out y;
  float* inverse_rms;
  In x, weight;
  int64_t rows, columns;
  float epsilon;
};

struct RmsNormBackward {
  Out dx, dweight;  // Each optional.
  In dy, x, weight;
  const float* inverse_rms;
  int64_t rows, columns;
};

/// One part of rope or rope_backward: for each token, `heads` heads of 2 * `pairs` elements.
struct Rotate {
  Out y;  // Never added to.
  In x;
  const float* angles;         // Null for a plain copy.
  int64_t y_stride, x_stride;  // From one token to the next.
  int64_t tokens, length, heads, pairs;
  float direction;  // 1, or -1 to turn back.
};

struct AttentionShape {
  FSDP_HOST_DEVICE int64_t groups() const { return heads / group_size; }
  /// Elements for each token in qkv.
  FSDP_HOST_DEVICE int64_t packed_width() const { return (heads + 2 * groups()) * head_size; }

  int64_t batch, length, heads, head_size;
  int64_t group_size = 1;  // The query heads that share a key and a value.
};

struct Attention {
  Out y;
  float* log_sum_exp;
  In qkv;
  AttentionShape shape;
  DropoutMask mask;
};

struct AttentionBackward {
  Out dqkv;  // Never added to.
  In dy, y, qkv;
  const float* log_sum_exp;
  AttentionShape shape;
  DropoutMask mask;
};

struct Embedding {
  Out y;
  In table;
  const int32_t* ids;
  int64_t count, table_rows, columns;
};

struct EmbeddingBackward {
  Out dtable;  // Always added to.
  In dy;
  const int32_t* ids;
  int64_t count, table_rows, columns;
  int32_t padding;
};

struct CrossEntropy {
  float* losses;
  float* log_sum_exp;
  In logits;
  const int32_t* targets;
  int64_t rows, columns;
};

struct CrossEntropyBackward {
  Out dlogits;  // Never added to.
  In logits;
  const float* log_sum_exp;
  const int32_t* targets;
  const float* dloss;
  int64_t rows, columns;
};

struct SquaredError {
  float* losses;
  In x, target;
  int64_t rows, columns;
};

struct SquaredErrorBackward {
  Out dx;
  In x, target;
  const float* dloss;
  int64_t numel;
};

struct AddExactly {
  ExactSum* total;
  const float* x;
  int64_t numel;
};

struct AddToNorm {
  ExactSum* total;
  const float* x;
  int64_t numel;
  Norm kind;
};

struct Total {
  float* y;
  const float* x;
  int64_t numel;
};

struct ClipFactor {
  float* norm;
  float* factor;
  const ExactSum* total;
  Norm kind;
  float max_norm, loss_scale;
};

/// What both optimizers work on.
struct Update {
  float* weight;
  const float* grad;
  const float* grad_factor;  // Optional.
  Out copy;                  // Optional.
  int64_t numel;
};

/// With g = grad * grad_factor:
///   mean += (g - mean) * mean_rate;  variance = variance * variance_keep + g * g * variance_rate
///   weight = weight * weight_keep - step_size * mean / (sqrt(variance) * deviation_scale + epsilon)
struct AdamWStep {
  Update update;
  float* mean;
  float* variance;
  float mean_rate, variance_keep, variance_rate, weight_keep, step_size, deviation_scale, epsilon;
};

/// With g = grad * grad_factor + weight_decay * weight:
///   velocity = velocity * momentum + g;  weight -= lr * velocity (or g, where velocity is null)
struct SgdStep {
  Update update;
  float* velocity;
  float lr, momentum, weight_decay;
};

using Variant =
    std::variant<Zero, Fill, FillRandom, Scale, CopyColumns, Add, SumRows, Activate, ActivateBackward, Swiglu,
                 SwigluBackward, Dropout, Matmul, LayerNorm, LayerNormBackward, RmsNorm, RmsNormBackward, Rotate,
                 Attention, AttentionBackward, Embedding, EmbeddingBackward, CrossEntropy, CrossEntropyBackward,
                 SquaredError, SquaredErrorBackward, AddExactly, AddToNorm, Total, ClipFactor, AdamWStep, SgdStep,
                 Convolution, Pool, PoolBackward, GateChannels, GateChannelsBackward, ChannelMoments, MergeMoments,
                 FixedStatistics, BatchNorm, BatchNormSums, BatchNormBackward, LogSoftmax, LogSumExpColumns,
                 SoftCrossEntropy, SoftCrossEntropyBackward>;

/// A type of its own, so that backend.h can declare it without this file.
struct Any {
  Variant arguments;
};

}  // namespace fsdp::kernels::call
