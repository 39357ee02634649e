// Stateless arithmetic on tensors. Each function checks its arguments, enqueues, and returns; outputs come first.
//
// Unless a comment says otherwise, tensors are fp32, bf16 or fp16 and arithmetic is fp32. The activations and
// parameters of one call share a dtype, and a parameter's gradient has that dtype or fp32. A tensor is seen as a
// matrix of Shape::rows() by Shape::columns(). Every kernel takes empty tensors: a sum over nothing is zero.
// An element-wise result does not depend on its position. The same arguments give the same bits every time, except in
// attention_backward on a GPU that was not asked to be deterministic.
#pragma once

#include "kernels/backend.h"
#include "kernels/types.h"
#include "runtime/tensor.h"

namespace fsdp::kernels {

/// A tensor to write, and whether to replace its contents or add to them.
struct Output {
  Output() = default;
  Output(Tensor to, Write how = Write::kOverwrite)  // NOLINT(google-explicit-constructor)
      : tensor(std::move(to)), write(how) {}

  Tensor tensor;
  Write write = Write::kOverwrite;
};

// Element-wise. An output may be one of the inputs.

/// Takes any dtype.
void zero(Executor on, const Tensor& y);
void fill(Executor on, const Tensor& y, float value);
/// y, which is fp32, gets elements `first` onwards of the random sequence.
void fill_random(Executor on, const Tensor& y, int64_t first, const Random& random);
/// y = x * factor * device_factor, where the last is an optional fp32 scalar. The dtypes of x and y may differ.
void scale(Executor on, const Output& y, const Tensor& x, float factor, const Tensor& device_factor = {});
inline void copy(Executor on, const Output& y, const Tensor& x) { scale(on, y, x, 1); }
/// Columns `first` onwards of the matrix y get x * factor. The dtypes of x and y may differ.
void pack_columns(Executor on, const Tensor& y, int64_t first, const Tensor& x, float factor);
/// y = a + b, where b's shape is the end of a's.
void add(Executor on, const Tensor& y, const Tensor& a, const Tensor& b);
void activate(Executor on, const Tensor& y, const Tensor& x, Activation activation);
/// `dbias` is optional, and gets the sum of the rows of dx, which must then be overwritten.
void activate_backward(Executor on, const Output& dx, const Tensor& dy, const Tensor& x, Activation activation,
                       const Output& dbias = {});
/// y = silu(gate) * up.
void swiglu(Executor on, const Tensor& y, const Tensor& gate, const Tensor& up);
void swiglu_backward(Executor on, const Tensor& dgate, const Tensor& dup, const Tensor& dy, const Tensor& gate,
                     const Tensor& up);
/// Its own backward.
void dropout(Executor on, const Output& y, const Tensor& x, const DropoutMask& mask);

// Layers.

/// Sums x over the dimensions that come before y's shape: the gradient of a bias.
void sum_rows(Executor on, const Output& y, const Tensor& x);

/// The tensors here are optional, and make up an epilogue, which a GPU computes before c leaves its registers. With any
/// of them, c must be overwritten and have the dtype of a and b.
struct MatmulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
  Tensor bias;       // It is added to each row of c.
  Tensor residual;   // It is added to c, and lies elsewhere.
  Tensor activated;  // It gets the activation of c.
  Activation activation = Activation::kGeluTanh;
};
void matmul(Executor on, const Output& c, const Tensor& a, const Tensor& b, const MatmulOptions& options = {});

/// `statistics` is fp32, [rows, 2], and gets each row's mean and inverse deviation.
void layer_norm(Executor on, const Tensor& y, const Tensor& statistics, const Tensor& x, const Tensor& weight,
                const Tensor& bias, float epsilon);
/// Leave out the gradients that are not wanted.
void layer_norm_backward(Executor on, const Output& dx, const Output& dweight, const Output& dbias, const Tensor& dy,
                         const Tensor& x, const Tensor& statistics, const Tensor& weight);

/// `inverse_rms` is fp32, and gets 1 / sqrt(mean(x^2) + epsilon) for each row.
void rms_norm(Executor on, const Tensor& y, const Tensor& inverse_rms, const Tensor& x, const Tensor& weight,
              float epsilon);
/// Leave out the gradients that are not wanted.
void rms_norm_backward(Executor on, const Output& dx, const Output& dweight, const Tensor& dy, const Tensor& x,
                       const Tensor& inverse_rms, const Tensor& weight);

/// Packs q, [B, T, H * D], and k and v, [B, T, G * D], for attention. On the way, elements i and i + D / 2 of each
/// query and key turn by their position's angle i. `angles` is fp32, [T, D]: a position's cosines, and then its sines.
void rope(Executor on, const Tensor& qkv, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& angles);
void rope_backward(Executor on, const Tensor& dq, const Tensor& dk, const Tensor& dv, const Tensor& dqkv,
                   const Tensor& angles);

/// Causal self-attention with scale 1 / sqrt(D), in memory linear in T. qkv is [B, T, (H + 2 * G) * D], packed as H
/// queries, G keys, G values, where each of G groups of consecutive queries shares a key and a value. y is
/// [B, T, H * D]; log_sum_exp is fp32, [B, H, T], in natural logarithms. The mask applies to the probabilities, seen as
/// a matrix of B * H * T rows and T columns.
void attention(Executor on, const Tensor& y, const Tensor& log_sum_exp, const Tensor& qkv, const DropoutMask& mask);
void attention_backward(Executor on, const Tensor& dqkv, const Tensor& dy, const Tensor& y, const Tensor& log_sum_exp,
                        const Tensor& qkv, const DropoutMask& mask);

/// Row i of y is row ids[i] of the table; ids are int32. An id outside the table never reaches memory: the CPU throws,
/// and a GPU, which cannot, gives a row of NaN.
void embedding(Executor on, const Tensor& y, const Tensor& table, const Tensor& ids);
/// Nothing is added to the row `padding`.
void embedding_backward(Executor on, const Output& dtable, const Tensor& dy, const Tensor& ids, int32_t padding = -1);

// Losses. `losses` and `log_sum_exp` are fp32 with an element for each row, and `dloss` is an fp32 scalar: the
// gradient of the losses' sum.

/// Targets are int32. One past the last class is treated like an id outside an embedding's table.
void cross_entropy(Executor on, const Tensor& losses, const Tensor& log_sum_exp, const Tensor& logits,
                   const Tensor& targets);
/// dlogits may be the logits.
void cross_entropy_backward(Executor on, const Tensor& dlogits, const Tensor& dloss, const Tensor& logits,
                            const Tensor& log_sum_exp, const Tensor& targets);
/// Each row's sum of (x - target)^2. The target may be fp32 whatever x is.
void squared_error(Executor on, const Tensor& losses, const Tensor& x, const Tensor& target);
void squared_error_backward(Executor on, const Output& dx, const Tensor& dloss, const Tensor& x, const Tensor& target);

// Sums of fp32 tensors. An exact total is an ExactSum, as an int64 tensor: ranks merge theirs by all-reduce.

/// A total of zero, on the back end's device.
Tensor make_exact_total(Backend& backend);
/// Waits for the compute stream.
double read_exact_total(Backend& backend, const Tensor& total);
void add_exactly(Executor on, const Tensor& total, const Tensor& x);
/// Adds the squares or magnitudes of x, in blocks of kSumBlock. For Norm::kMax the total's first word holds the bits of
/// the largest magnitude instead, so ranks merge theirs by maximum.
void add_to_norm(Executor on, const Tensor& total, const Tensor& x, Norm kind = Norm::kTwo);
/// The scalar y is the exact sum of x, rounded.
void total(Executor on, const Tensor& y, const Tensor& x);
/// The scalar `norm` is the one that add_to_norm collected, divided by `loss_scale`. The scalar `factor` is
/// min(1, max_norm / (norm + 1e-6)) / loss_scale, or NaN if the norm is not finite. max_norm may be infinite.
void clip_factor(Executor on, const Tensor& norm, const Tensor& factor, const Tensor& total, float max_norm,
                 Norm kind = Norm::kTwo, float loss_scale = 1);

// Optimizers: one pass that scales the gradient, updates fp32 weights and state, and casts.

struct Update {
  Tensor weight;
  Tensor grad;
  Tensor grad_factor;  // An optional fp32 scalar. If it is NaN, nothing is written.
  Tensor copy;         // Optional: gets the new weights in its own dtype.
};
/// `step` counts from 1.
void adamw_step(Executor on, const Update& update, const Tensor& mean, const Tensor& variance, const AdamW& rule,
                int64_t step);
/// `velocity` starts as zeros, and is left out when there is no momentum.
void sgd_step(Executor on, const Update& update, const Tensor& velocity, const Sgd& rule);

}  // namespace fsdp::kernels
