// Kernels that work along one dimension of a tensor. The elements that differ only in that dimension form a line.
#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// y has an element for each line of x, and gets its sum over `divisor`. The dtypes of x and y may differ. The order of
/// additions follows from the line's length, and from whether its elements are neighbours.
void sum_along(Executor on, const Output& y, const Tensor& x, int dim, float divisor = 1);

/// Each line of `indices`, which is int32, gets the positions of the largest elements of x's line, or of the smallest,
/// from the best down. NaN is better than any number, and of equal elements the one with the lower position is better.
void top_k(Executor on, const Tensor& indices, const Tensor& x, int dim, bool largest);

/// Each line of y gets the elements of x's line that the line of `index` names. x may be int32 or bool too. An index
/// outside the line never reaches memory: the CPU throws, and a GPU, which cannot, gives NaN, -1 or true.
void gather_elements(Executor on, const Tensor& y, const Tensor& x, const Tensor& index, int dim);

/// The reverse: adds each element of x to the one of y that `index` names, in order and rounding each time. The dtypes
/// of x and y may differ. For an index outside the line the CPU throws, and a GPU adds nothing.
void scatter_add(Executor on, const Tensor& y, const Tensor& x, const Tensor& index, int dim);

}  // namespace fsdp::kernels
