#pragma once

#include "fsdp/nn/group.h"
#include "fsdp/nn/vision.h"

namespace fsdp::nn {

struct HaloConv2dOptions {
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t groups = 1;  // Of channels.
};

/// A convolution of images whose height is split over a group: its ranks hold equal slices, in order from the top, and
/// each gets its slice of the result. The window is square and odd, zeros around the whole images keep it centred, and
/// there is no bias.
///
/// A slice's *halo* is the rows of its neighbours that its windows reach. They travel while the slice is convolved, in
/// forward and in backward, and recomputation does not fetch them again. The weight's gradient is this slice's term of
/// a sum over the group.
class HaloConv2d : public Module {
 public:
  HaloConv2d(int64_t inputs, int64_t outputs, int64_t size, Group group, const HaloConv2dOptions& options = {});

  /// Collective, as is its backward. Throws on all ranks of the group if their slices differ in shape, or have a height
  /// that the stride does not divide or that is less than the halo's.
  Variable forward(const Variable& x) const;

  Parameter weight;

 private:
  void check_slice(const Variable& x) const;

  Group group_;
  ConvolutionOptions options_;
};

}  // namespace fsdp::nn
