// The checks that the front ends of convolution and pooling share.
#pragma once

#include "kernels/convolution/axis.h"
#include "kernels/operands.h"
#include "runtime/check.h"

namespace fsdp::kernels {

inline void require_images(std::string_view kernel, const Shape& shape) {
  require(shape.dims() == 4, "{}: images must be [batch, height, width, channels], not {}", kernel, shape);
}

inline void require_shape(std::string_view kernel, Operands::Named y, const Shape& shape) {
  require(y.tensor.shape() == shape, "{}: {} must be {}, not {}", kernel, y.name, shape, y.tensor.shape());
}

/// Returns `axis` with its count of outputs.
inline call::Axis slide(std::string_view kernel, std::string_view direction, call::Axis axis) {
  require(
      axis.taps >= 1 && axis.stride >= 1 && axis.dilation >= 1 && axis.padding >= 0,
      "{}: a window's {} is {} with stride {}, dilation {} and padding {}. Only the padding may be 0, and none less",
      kernel, direction, axis.taps, axis.stride, axis.dilation, axis.padding);
  const int64_t span = (axis.taps - 1) * axis.dilation + 1;
  require(axis.inputs >= 1 && axis.inputs + 2 * axis.padding >= span,
          "{}: an image's {} of {}, with padding {}, is less than the window's {}. Give it larger images", kernel,
          direction, axis.inputs, axis.padding, span);
  axis.outputs = (axis.inputs + 2 * axis.padding - span) / axis.stride + 1;
  return axis;
}

}  // namespace fsdp::kernels
