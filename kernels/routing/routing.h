// Moves tokens to the experts that they chose, and back. Each of a token's k choices gets a row of a matrix that is
// sorted by expert, so that matrix has tokens * k rows whatever was chosen.
#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// Sorts the int32 `choices` by expert, and keeps the order of those that are equal. `positions` gets each choice's
/// row. `offsets` gets each expert's first row and then the number of rows, and the fp32 `counts` each expert's number
/// of rows. A choice that names no expert counts as the last one, so no two positions are equal and all are in range.
void sort_choices(Executor on, const Tensor& positions, const Tensor& offsets, const Tensor& counts,
                  const Tensor& choices);

// Below, `positions` comes from sort_choices and has a row of k for each token. `weights` is optional, and has an fp32
// factor for each position. The first two kernels are each other's backward pass.

/// Each of a token's rows gets the token's row of x, times its weight.
void dispatch_rows(Executor on, const Output& rows, const Tensor& x, const Tensor& positions,
                   const Tensor& weights = {});
/// A token's row of y gets the weighted sum of its rows, in the order of its choices.
void combine_rows(Executor on, const Output& y, const Tensor& rows, const Tensor& positions,
                  const Tensor& weights = {});
void combine_rows_backward_weights(Executor on, const Output& dweights, const Tensor& dy, const Tensor& rows,
                                   const Tensor& positions);

}  // namespace fsdp::kernels
