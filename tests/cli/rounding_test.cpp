// How an export narrows its weights.
#include <cmath>
#include <limits>

#include "kernels/cpu/host_math.h"
#include "sharding/weights_writer.h"
#include "tests/cli/command.h"

namespace fsdp::test {
namespace {

/// Exports `values` in pieces of `piece`, and returns what the file holds.
std::vector<float> exported(std::vector<float> values, const ExportOptions& options, int64_t piece) {
  const ScratchFolder folder;
  const int64_t count = std::ssize(values);
  WeightsWriter writer(folder.path(), {{"w", DType::kFloat32, {count}}}, options);
  for (int64_t first = 0; first < count; first += piece) {
    writer.append("w", Tensor::borrow(values.data() + first, std::min(piece, count - first), DType::kFloat32));
  }
  writer.commit();
  const std::string file = file_contents(folder / kWeightsFile);
  std::vector<uint16_t> halves(count);
  file.copy(reinterpret_cast<char*>(halves.data()), 2 * count, file.size() - 2 * count);
  kernels::cpu::scale_now({values.data()}, {halves.data(), options.dtype}, count);
  return values;
}

TEST(ExportRounding, KeepsAnUpdateThatIsSmallerThanTheGapBetweenValues) {
  constexpr int64_t kCount = 40'001;
  // Each gap is that from 1.5 to its neighbours in the type.
  for (const auto& [dtype, gap] : {std::pair{DType::kBFloat16, 0x1p-7F}, std::pair{DType::kFloat16, 0x1p-10F}}) {
    for (const float base : {1.5F, -1.5F}) {
      for (const float step : {gap, -gap}) {
        const std::vector<float> tuned(kCount, base + step / 8);
        const std::vector<float> found = exported(tuned, {.dtype = dtype}, kCount);
        const int64_t moved = std::ranges::count(found, base + step);
        EXPECT_EQ(moved + std::ranges::count(found, base), kCount);
        EXPECT_NEAR(static_cast<double>(moved), kCount / 8.0, 300);  // The standard deviation is 66.
        EXPECT_TRUE(found == exported(tuned, {.dtype = dtype}, 777));
        EXPECT_EQ(exported({tuned[0]}, {.dtype = dtype, .rounding = Rounding::kNearest}, 1)[0], base);
      }
    }
  }
}

TEST(ExportRounding, ChangesNoValueThatTheTypeHoldsAndMakesNoInfinity) {
  for (const float value : {0.0F, -0.25F, 0x1p-24F, std::numeric_limits<float>::infinity()}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      EXPECT_EQ(exported(std::vector(50, value), {.dtype = dtype}, 50), std::vector(50, value));
    }
  }
  EXPECT_EQ(exported(std::vector(50, 65519.0F), {.dtype = DType::kFloat16}, 50), std::vector(50, 65504.0F));
}

using ExportCommand = CommandTest;

TEST_F(ExportCommand, RoundsAsTheRunDoesOnAnyNumberOfRanks) {
  ASSERT_TRUE(succeeded(train(3, "--save-every 9 --export-dtype bf16")));
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export run same/model --dtype bf16")));
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export run nearest/model --dtype bf16 --rounding nearest")));
  EXPECT_TRUE(weights("same") == weights("run"));
  EXPECT_FALSE(weights("nearest") == weights("run"));
}

TEST_F(ExportCommand, EvaluationInHalfPrecisionScoresTheWeightsOfTheExport) {
  ASSERT_TRUE(succeeded(train(kNoLauncher, "")));
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export run same --dtype bf16")));
  ASSERT_TRUE(succeeded(fsdp(kNoLauncher, "export run nearest --dtype bf16 --rounding nearest")));
  const auto score = [&](const std::string& model) {
    return fsdp(3, "eval --json --device cpu --threads 1 --param-dtype bf16 --data text.txt --model " + model).output;
  };
  const std::string scored = score("run/model");
  EXPECT_EQ(scored, score("same"));
  EXPECT_NE(scored, score("nearest"));
}

}  // namespace
}  // namespace fsdp::test
