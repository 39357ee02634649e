#include "kernels/convolution/cpu_unfolded.h"

#include <algorithm>

#include "kernels/cpu/gemm.h"

namespace fsdp::kernels::cpu {
namespace {

using Pass = call::Convolution::Pass;

/// The workspace is the unfolded input: a row for each output pixel, which has [channel, tap] as a filter does.
class UnfoldedPlan final : public ConvolutionPlan {
 public:
  UnfoldedPlan(const call::ConvolutionShape& shape, Pass pass, int threads)
      : shape_(shape),
        pass_(pass),
        threads_(threads),
        taps_(shape.down.taps * shape.across.taps),
        rows_(shape.y_numel() / shape.out_channels),
        columns_(shape.in_channels * taps_) {}

  int64_t workspace_bytes() const override { return rows_ * columns_ * int64_t{sizeof(float)}; }

  void run(void* x, void* weight, void* y, std::byte* workspace) const override {
    auto* images = static_cast<float*>(x);
    auto* unfolded = reinterpret_cast<float*>(workspace);
    const int64_t filters = shape_.out_channels;
    if (pass_ == Pass::kBackwardInput) {
      multiply({unfolded, columns_, {y, filters}, {weight, columns_}, rows_, columns_, filters}, threads_);
      std::fill_n(images, shape_.x_numel(), 0.0F);
      return for_each_pair(images, unfolded, [](float& pixel, float& entry) { pixel += entry; });
    }
    std::fill_n(unfolded, rows_ * columns_, 0.0F);
    for_each_pair(images, unfolded, [](float& pixel, float& entry) { entry = pixel; });
    auto* result = static_cast<float*>(pass_ == Pass::kForward ? y : weight);
    if (pass_ == Pass::kForward) {
      multiply({result, filters, {unfolded, columns_}, {weight, columns_, true}, rows_, filters, columns_}, threads_);
    } else {
      multiply({result, columns_, {y, filters, true}, {unfolded, columns_}, filters, columns_, rows_}, threads_);
    }
  }

 private:
  /// Visits each entry of the unfolded input that is not padding, with the element that it stands for.
  template <class Visit>
  void for_each_pair(float* images, float* unfolded, const Visit& visit) const {
    const auto& [batch, channels, filters, groups, down, across] = shape_;
    for (int64_t row = 0; row < rows_; ++row) {
      const int64_t image = row / (down.outputs * across.outputs);
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const int64_t top =
            row / across.outputs % down.outputs * down.stride + tap / across.taps * down.dilation - down.padding;
        const int64_t left =
            row % across.outputs * across.stride + tap % across.taps * across.dilation - across.padding;
        if (top < 0 || top >= down.inputs || left < 0 || left >= across.inputs) continue;
        float* pixel = images + ((image * down.inputs + top) * across.inputs + left) * channels;
        float* entries = unfolded + row * columns_ + tap;
        for (int64_t channel = 0; channel < channels; ++channel) visit(pixel[channel], entries[channel * taps_]);
      }
    }
  }

  call::ConvolutionShape shape_;
  Pass pass_;
  int threads_;
  int64_t taps_, rows_, columns_;
};

}  // namespace

std::unique_ptr<ConvolutionPlan> try_unfolded_plan(const call::ConvolutionShape& shape, Pass pass, int threads) {
  constexpr int64_t kMostPixels = 128;
  constexpr int64_t kLeastWeightNumel = 1 << 17;
  constexpr int64_t kMostColumns = 16;  // The seam of a wide image that is split must round as the rest of it does.
  const bool pays = shape.groups == 1 && shape.y_numel() <= kMostPixels * shape.out_channels &&
                    shape.across.outputs <= kMostColumns && shape.weight_numel() >= kLeastWeightNumel;
  return pays ? std::make_unique<UnfoldedPlan>(shape, pass, threads) : nullptr;
}

}  // namespace fsdp::kernels::cpu
