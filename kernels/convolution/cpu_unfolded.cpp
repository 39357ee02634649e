#include "kernels/convolution/cpu_unfolded.h"

#include <algorithm>

#include "kernels/cpu/context.h"
#include "kernels/matmul/calls.h"

namespace fsdp::kernels::cpu {
namespace {

using Pass = call::Convolution::Pass;

/// The workspace is the unfolded input: a row for each output pixel, which has [channel, tap] as a filter does.
class UnfoldedPlan final : public ConvolutionPlan {
 public:
  UnfoldedPlan(const call::ConvolutionShape& shape, Pass pass, const Context& context)
      : shape_(shape),
        pass_(pass),
        taps_(shape.down.taps * shape.across.taps),
        rows_(shape.y_numel() / shape.out_channels),
        columns_(shape.in_channels * taps_),
        matmul_bytes_(matmul(nullptr, nullptr, nullptr).cpu_workspace(context)) {}

  int64_t workspace_bytes() const override { return rows_ * columns_ * int64_t{sizeof(float)}; }
  int64_t nested_workspace_bytes() const override { return matmul_bytes_; }

  void run(const Context& context, void* x, void* weight, void* y, std::byte* workspace) const override {
    auto* images = static_cast<float*>(x);
    auto* unfolded = reinterpret_cast<float*>(workspace);
    const int64_t pixels = rows_ / shape_.batch, image_numel = shape_.x_numel() / shape_.batch;
    if (pass_ != Pass::kBackwardInput) {
      context.parallel(rows_, columns_, [&](Share share) {
        for (int64_t row = share.begin; row < share.end; ++row) {
          std::fill_n(unfolded + row * columns_, columns_, 0.0F);
          for_each_pair(images, unfolded, row, [](float& pixel, float& entry) { entry = pixel; });
        }
      });
    }
    context.run(matmul(unfolded, weight, y));
    if (pass_ != Pass::kBackwardInput) return;
    context.parallel(shape_.batch, pixels * columns_, [&](Share share) {
      std::fill(images + share.begin * image_numel, images + share.end * image_numel, 0.0F);
      for (int64_t row = share.begin * pixels; row < share.end * pixels; ++row)
        for_each_pair(images, unfolded, row, [](float& pixel, float& entry) { pixel += entry; });
    });
  }

 private:
  call::Matmul matmul(void* unfolded, void* weight, void* y) const {
    const int64_t filters = shape_.out_channels;
    if (pass_ == Pass::kForward)
      return {.c = {y}, .a = {unfolded}, .b = {weight}, .m = rows_, .n = filters, .k = columns_, .transpose_b = true};
    if (pass_ == Pass::kBackwardInput)
      return {.c = {unfolded}, .a = {y}, .b = {weight}, .m = rows_, .n = columns_, .k = filters};
    return {.c = {weight}, .a = {y}, .b = {unfolded}, .m = filters, .n = columns_, .k = rows_, .transpose_a = true};
  }

  /// Visits each entry in a row of the unfolded input that is not padding, with the element that it stands for.
  template <class Visit>
  void for_each_pair(float* images, float* unfolded, int64_t row, const Visit& visit) const {
    const auto& [batch, channels, filters, groups, down, across] = shape_;
    const int64_t image = row / (down.outputs * across.outputs);
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const int64_t top =
          row / across.outputs % down.outputs * down.stride + tap / across.taps * down.dilation - down.padding;
      const int64_t left = row % across.outputs * across.stride + tap % across.taps * across.dilation - across.padding;
      if (top < 0 || top >= down.inputs || left < 0 || left >= across.inputs) continue;
      float* pixel = images + ((image * down.inputs + top) * across.inputs + left) * channels;
      float* entries = unfolded + row * columns_ + tap;
      for (int64_t channel = 0; channel < channels; ++channel) visit(pixel[channel], entries[channel * taps_]);
    }
  }

  call::ConvolutionShape shape_;
  Pass pass_;
  int64_t taps_, rows_, columns_, matmul_bytes_;
};

}  // namespace

int64_t most_unfolded_images(const call::ConvolutionShape& shape) {
  constexpr int64_t kMostPixels = 256;
  constexpr int64_t kLeastWeightNumel = 1 << 17;
  constexpr int64_t kMostColumns = 16;  // The seam of a wide image that is split must round as the rest of it does.
  const bool pays =
      shape.groups == 1 && shape.across.outputs <= kMostColumns && shape.weight_numel() >= kLeastWeightNumel;
  return pays ? kMostPixels / (shape.down.outputs * shape.across.outputs) : 0;
}

std::unique_ptr<ConvolutionPlan> try_unfolded_plan(const call::ConvolutionShape& shape, Pass pass,
                                                   const Context& context) {
  return shape.batch <= most_unfolded_images(shape) ? std::make_unique<UnfoldedPlan>(shape, pass, context) : nullptr;
}

}  // namespace fsdp::kernels::cpu
