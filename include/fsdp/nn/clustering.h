// Operations for learning by soft assignment to prototypes. functional.h has the conventions.
#pragma once

#include "fsdp/nn/group.h"
#include "fsdp/nn/variable.h"

namespace fsdp::nn {

/// Scales each row to length 1, in fp32. A row of zeros stays so. The result has x's dtype, or under Autocast fp32.
Variable l2_normalize(const Variable& x);

/// Sinkhorn-Knopp: from exp(scores / epsilon), [samples, classes], it scales the classes to equal weight over the
/// samples of the whole group and then each sample to weight 1, `iterations` times. Returns the logarithms, in fp32 and
/// as a constant. Each iteration is one collective, which recomputation does not repeat. Batches may differ in size.
Variable log_sinkhorn(const Variable& scores, float epsilon, int iterations, const Group& group);

/// Returns the sum of -q * log softmax(logits / temperature). `log_targets` is log q, in fp32, and each row of q sums
/// to 1.
Variable soft_cross_entropy_sum(const Variable& logits, const Variable& log_targets, float temperature);

}  // namespace fsdp::nn
