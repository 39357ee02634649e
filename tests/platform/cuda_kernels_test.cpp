// What only the CUDA kernels promise. The suite in tests/kernels checks their arithmetic.
#include <algorithm>
#include <cmath>
#include <sstream>

#include "kernels/any_call.h"
#include "kernels/convolution/calls.h"
#include "kernels/elementwise/calls.h"
#include "kernels/kernels.h"
#include "tests/platform/emulated.h"
#include "tests/support/expect.h"
#include "tests/support/log_book.h"

namespace fsdp::test {
namespace {

class CudaKernels : public Emulated {
 protected:
  /// `body` may use the other members.
  void on_gpu(const std::function<void(Backend&)>& body, bool deterministic = false) {
    const auto on_rank = [&](const Rank& rank) {
      backend_ = &rank.backend;
      body(rank.backend);
    };
    run_on_gpus(1, on_rank, {.deterministic = deterministic, .communication = {.log = log_.logger(0)}});
  }

  int64_t lines_with(std::string_view text) const {
    std::istringstream lines(log_.str());
    int64_t count = 0;
    for (std::string line; std::getline(lines, line);) count += line.find(text) != std::string::npos ? 1 : 0;
    return count;
  }

  Tensor filled(const Shape& shape, float value, DType dtype = DType::kFloat32) const {
    Tensor tensor = Tensor::empty(backend_->device(), shape, dtype);
    kernels::fill(*backend_, tensor, value);
    return tensor;
  }

  Tensor ids(const std::vector<int32_t>& values) const {
    return to_device(backend_->device(), values, {std::ssize(values)});
  }

  /// With -1 for NaN.
  std::vector<float> read(const Tensor& tensor) const {
    std::vector<float> values = to_host<float>(backend_->device(), tensor);
    std::ranges::replace_if(
        values, [](float value) { return std::isnan(value); }, -1.0f);
    return values;
  }

  /// Forward and backward on one head. Returns how many launches that took.
  int64_t attend(int64_t length, DType dtype, const kernels::AttentionSettings& settings = {},
                 int64_t head_size = 8) const {
    const Tensor qkv = filled({1, length, 3 * head_size}, 1, dtype);
    const Tensor dqkv = filled(qkv.shape(), 0, dtype);
    const Tensor y = filled({1, length, head_size}, 0, dtype);
    const Tensor log_sum_exp = filled({1, 1, length}, 0);
    const int64_t before = emulator::counters(0).launches;
    kernels::attention(*backend_, y, log_sum_exp, qkv, settings);
    kernels::attention_backward(*backend_, dqkv, y, y, log_sum_exp, qkv, settings);
    return emulator::counters(0).launches - before;
  }

  /// Three passes from and to 8 channels. Returns how many launches that took.
  int64_t convolve(int64_t batch, int64_t side, int64_t taps) const {
    const ConvolutionOptions options{.stride = side};
    const Tensor x = filled({batch, side, side, 8}, 1);
    const Tensor weight = filled({8, 8, taps, taps}, 1);
    const Tensor y = filled({batch, 1, 1, 8}, 0);
    const int64_t before = emulator::counters(0).launches;
    kernels::convolution(*backend_, y, x, weight, options);
    kernels::convolution_backward_input(*backend_, x, y, weight, options);
    kernels::convolution_backward_weight(*backend_, weight, y, x, options);
    return emulator::counters(0).launches - before;
  }

  int64_t peak_workspace() const { return backend_->device().pool(Use::kWorkspace).stats().peak_live_bytes; }

 private:
  LogBook log_;
  Backend* backend_ = nullptr;
};

using Floats = std::vector<float>;

TEST_F(CudaKernels, AnIdOutsideTheTableGivesNaNAndNoGradient) {
  on_gpu([&](Backend& gpu) {
    const Tensor chosen = ids({2, 1, -1, INT32_MAX, INT32_MIN});
    const Tensor y = filled({5, 1}, 0);
    const Tensor around = filled({4, 1}, 0);
    kernels::embedding(gpu, y, filled({2, 1}, 7), chosen);
    kernels::embedding_backward(gpu, around.slice(1, 2), filled({5, 1}, 3), chosen);
    EXPECT_EQ(read(y), (Floats{-1, 7, -1, -1, -1}));
    EXPECT_EQ(read(around), (Floats{0, 0, 3, 0}));
  });
}

TEST_F(CudaKernels, ATargetPastTheLastClassGivesNaN) {
  on_gpu([&](Backend& gpu) {
    const Tensor targets = ids({1, 0, INT32_MAX});
    const Tensor logits = filled({3, 1}, 2);
    const Tensor losses = filled({3}, 5);
    const Tensor log_sum_exp = filled({3}, 5);
    kernels::cross_entropy(gpu, losses, log_sum_exp, logits, targets);
    EXPECT_EQ(read(losses), (Floats{-1, 0, -1}));
    kernels::cross_entropy_backward(gpu, logits, filled({}, 1), logits, log_sum_exp, targets);
    EXPECT_EQ(read(logits), (Floats{-1, 0, -1}));
  });
}

TEST_F(CudaKernels, AttentionIsFusedForHalfTypesAtAnyLength) {
  constexpr int64_t kPaddingCopies = 3 + 5;
  on_gpu([&](Backend&) {
    EXPECT_EQ(attend(128, DType::kFloat16), 2);
    EXPECT_EQ(attend(384, DType::kBFloat16), 2);
    for (const int64_t length : {2, 64, 127, 129}) EXPECT_EQ(attend(length, DType::kBFloat16), 2 + kPaddingCopies);
    EXPECT_EQ(attend(1, DType::kBFloat16),
              2 + 1 + 5);  // Forward takes the two kernels of decoding, and copies nothing.
  });
  EXPECT_EQ(lines_with("tiled"), 0);
}

TEST_F(CudaKernels, AttentionIsFusedWithAScaleOrAWindowOrWithoutCausality) {
  on_gpu([&](Backend&) {
    EXPECT_EQ(attend(128, DType::kBFloat16, {.scale = 0.5f, .window = 9}), 2);
    EXPECT_EQ(attend(128, DType::kBFloat16, {.causal = false}), 2);
    attend(100, DType::kBFloat16, {.causal = false});
  });
  EXPECT_EQ(lines_with("tiled"), 0);
}

TEST_F(CudaKernels, EachReasonForTiledAttentionIsLoggedOnce) {
  const auto twice = [&](Backend&) {
    for (const int64_t extra : {0, 1}) {
      attend(4 + extra, DType::kFloat32);
      attend(4 + extra, DType::kBFloat16, {.dropout = {0.1f}});
      attend(4 + extra, DType::kBFloat16, {}, 12);
      attend(4 + extra, DType::kBFloat16, {}, 136);
      attend(257 + extra, DType::kBFloat16);
      attend(4 + extra, DType::kBFloat16, {.causal = false, .window = 2});
      attend(4 + extra, DType::kBFloat16, {.documents = ids(std::vector<int32_t>(4 + extra)).reshape({1, 4 + extra})});
    }
  };
  on_gpu(twice, true);
  EXPECT_EQ(lines_with("attention runs tiled"), 7);
  for (const char* reason :
       {"fp32", "--dropout 0", "not 12", "cuDNN refused", "--deterministic", "not causal", "document"}) {
    EXPECT_EQ(lines_with(reason), 1) << reason;
  }
}

TEST_F(CudaKernels, TiledAttentionTakesWorkspaceLinearInTheLength) {
  on_gpu([&](Backend&) {
    attend(256, DType::kFloat32);
    const int64_t shorter = peak_workspace();
    attend(512, DType::kFloat32);
    EXPECT_GT(peak_workspace(), shorter);
    EXPECT_LE(peak_workspace(), 2 * shorter);
  });
}

TEST_F(CudaKernels, OnlyALargeHalfMatmulWithOddRowsIsStaged) {
  on_gpu([&](Backend& gpu) {
    const auto launches = [&](int64_t n, DType dtype) {
      const Tensor c = filled({128, n}, 0, dtype);
      const Tensor a = filled({128, 128}, 1, dtype);
      const Tensor b = filled({n, 128}, 1, dtype);
      const Tensor bias = filled({n}, 1, dtype);
      const int64_t before = emulator::counters(0).launches;
      kernels::matmul(gpu, c, a, b, {.transpose_b = true, .bias = bias});
      return emulator::counters(0).launches - before;
    };
    EXPECT_EQ(launches(136, DType::kBFloat16), 1);
    EXPECT_EQ(launches(137, DType::kBFloat16), 3);  // Pad b, multiply, and copy to c.
    EXPECT_EQ(launches(17, DType::kBFloat16), 1);
    EXPECT_EQ(launches(137, DType::kFloat32), 1);
    EXPECT_EQ(launches(139, DType::kBFloat16), 3);
  });
  EXPECT_EQ(lines_with("padded copies"), 1);
}

TEST_F(CudaKernels, AMatmulWithNoAlgorithmAtAllIsAnError) {
  const ScopedVariable mode("FSDP_EMULATOR_CUBLAS", "none");
  on_gpu([&](Backend& gpu) {
    EXPECT_TRUE(fails_with(
        [&] {
          kernels::matmul(gpu, filled({4, 4}, 0), filled({4, 4}, 1), filled({4, 4}, 1));
        },
        {"cuBLASLt has no algorithm"}));
  });
}

TEST_F(CudaKernels, AConvolutionCopiesOnlyWeightsAndCutsOnlyLargeBatches) {
  on_gpu([&](Backend&) {
    EXPECT_EQ(convolve(3, 4, 3), 3 + 3);
    EXPECT_EQ(convolve(3, 4, 1), 3 + 1);          // Only the gradient is copied.
    EXPECT_EQ(convolve(3, 128, 1), 2 * (3 + 1));  // The emulated GPU takes two such images at a time.
  });
}

TEST_F(CudaKernels, AWarmConvolutionNeitherAllocatesNorWaits) {
  on_gpu([&](Backend&) {
    convolve(2, 4, 3);
    const emulator::Counters before = emulator::counters(0);
    convolve(2, 4, 3);
    EXPECT_EQ(emulator::counters(0).allocations, before.allocations);
    EXPECT_EQ(emulator::counters(0).synchronizations, before.synchronizations);
  });
}

TEST_F(CudaKernels, AConvolutionWithNoDeterministicAlgorithmIsAnError) {
  const ScopedVariable mode("FSDP_EMULATOR_CUDNN", "none");
  on_gpu([&](Backend&) {
    EXPECT_TRUE(fails_with([&] { convolve(2, 4, 3); }, {"no deterministic algorithm", "3 by 3", "another precision"}));
  });
}

TEST_F(CudaKernels, AnImageTooLargeForCudnnIsRefused) {
  on_gpu([&](Backend& gpu) {
    // Nothing is enqueued, so the image needs no memory.
    const Tensor one = filled({1, 1, 1, 1}, 0);
    const kernels::call::Axis axis{65536, 1, 1, 65536, 0, 1};
    const kernels::call::Convolution convolution{
        {one.data()}, {one.data()}, {one.data()}, {}, {1, 1, 1, 1, axis, axis}};
    const kernels::call::Any call(convolution);
    EXPECT_TRUE(fails_with([&] { gpu.launch(gpu.device().compute(), call); }, {"2^31", "smaller images"}));
  });
}

TEST_F(CudaKernels, ADTypeWithoutAKernelIsRefused) {
  on_gpu([&](Backend& gpu) {
    const Tensor one = filled({1}, 0);
    const kernels::call::Scale scale{{one.data()}, {one.data(), DType::kInt16}, 1, 1};
    const kernels::call::Any call(scale);
    EXPECT_TRUE(fails_with([&] { gpu.launch(gpu.device().compute(), call); }, {"does not take int16"}));
  });
}

TEST_F(CudaKernels, WorkspaceIsRefusedOffTheComputeStream) {
  on_gpu([&](Backend& gpu) {
    const auto other = gpu.device().make_stream();
    EXPECT_TRUE(fails_with([&] { kernels::total({gpu, *other}, filled({}, 0), filled({4}, 1)); }, {"compute stream"}));
  });
}

}  // namespace
}  // namespace fsdp::test
