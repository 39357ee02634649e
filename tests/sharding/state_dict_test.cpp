#include "sharding/state_dict.h"

#include <atomic>
#include <cmath>

#include "sharding/slots.h"
#include "sharding/weight_files.h"
#include "sharding/weights_writer.h"
#include "tests/support/ranks.h"
#include "tests/support/state.h"

namespace fsdp {
namespace {

using test::fails_with;
using test::Rank;
using test::run_ranks;

TEST(StateDict, LoadsOnOtherRanksAndUnitsThanItWasSavedFrom) {
  const test::ScratchFolder folder;
  const Init init = Init::normal(1);
  const ParameterSpec large{"large", {2 * kStatePieceNumel + 77}, init};
  const ParameterSpec matrix{"matrix", {7, 3}, init, true, {"head"}};
  const ParameterSpec frozen{"frozen", {}, init, false};
  const ParameterSpec empty{"empty", {0, 4}, init};
  test::State saved;
  run_ranks(2, [&](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator, {.seed = 1});
    engine.add_unit({"all", {large, matrix, frozen, empty}});
    save_weights(engine, folder.path());
    EXPECT_TRUE(std::filesystem::exists(folder / kWeightsFile));
    test::State mine = test::full_state(engine);
    if (rank.index() == 0) saved = std::move(mine);
  });

  const SafetensorsReader file(folder / kWeightsFile);
  EXPECT_EQ(file.tensors().size(), 4);
  EXPECT_EQ(file.tensors().at("matrix").shape, matrix.shape);
  EXPECT_EQ(file.metadata().at("format"), "pt");
  for (const int ranks : {1, 3}) {
    run_ranks(ranks, [&](const Rank& rank) {
      Engine engine(rank.backend, rank.communicator, {.seed = 2});
      engine.add_unit({"small", {empty, frozen, matrix}});
      engine.add_unit({"large", {large}});
      WeightFiles({folder / kWeightsFile}).load(engine);
      EXPECT_TRUE(test::states_identical(test::full_state(engine), saved));
    });
  }
}

TEST(StateDict, LoadsEachRanksOwnRangeAndStreamsOutInBoundedPieces) {
  constexpr int64_t kNumel = 3 * kStatePieceNumel + 5;
  std::atomic<int64_t> supplied = 0;
  run_ranks(2, [&](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator);
    engine.add_unit({"unit", {{"w", {kNumel}}}});
    const int64_t reserved = rank.device().total_stats().reserved_bytes;
    const StateDict own = sharded_state_dict(engine);
    int64_t next = own.at("w").first();
    for (float& value : own.at("w").values()) value = static_cast<float>(next++);
    supplied += own.at("w").numel();
    load_state_dict(engine, own);
    int64_t right = 0;
    Staging staging;
    broadcast_slot(engine, model_slots(engine).front(), staging, [&](int64_t first, const Tensor& values) {
      EXPECT_LE(values.numel(), kStatePieceNumel);
      for (const float value : values.values<float>()) right += value == static_cast<float>(first++) ? 1 : 0;
    });
    EXPECT_EQ(right, kNumel);
    EXPECT_EQ(rank.device().total_stats().reserved_bytes, reserved);
  });
  EXPECT_EQ(supplied, kNumel);
}

TEST(StateDict, AFailedSaveEndsAllRanksAndLeavesNothing) {
  const test::ScratchFolder folder;
  const auto body = [&](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator);
    engine.add_unit({"unit", {{"w", {1000}}}});
    save_weights(engine, folder / "missing");
  };
  EXPECT_TRUE(fails_with([&] { run_ranks(3, body); }, {"cannot write", "missing"}));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

class WeightFilesTest : public testing::Test {
 protected:
  using Tensors = std::map<std::string, Tensor>;

  /// Into a model with one parameter of two elements, named "w" and "tied".
  void load(const Tensors& tensors, const std::vector<float>& expected = {}) {
    std::vector<TensorInfo> infos;
    for (const auto& [name, tensor] : tensors) infos.push_back({name, tensor.dtype(), tensor.shape()});
    SafetensorsWriter writer(folder_ / "weights", infos, {});
    for (const auto& [name, tensor] : tensors) writer.append(name, tensor);
    writer.commit();
    run_ranks(2, [&](const Rank& rank) {
      Engine engine(rank.backend, rank.communicator, {.alignment = 1});
      engine.add_unit({"unit", {{"w", {2}, {}, true, {"tied"}}}});
      WeightFiles({folder_ / "weights"}).load(engine);
      EXPECT_EQ(test::full_state(engine).at("w"), expected);
    });
  }

 private:
  test::ScratchFolder folder_;
};

TEST_F(WeightFilesTest, TakesHalfTypesAndAnyNameOfATiedParameter) {
  const std::vector<float> values{1, -2.5F};
  const std::vector<uint16_t> bf16{0x3f80, 0xc020};
  const std::vector<uint16_t> fp16{0x3c00, 0xc100};
  load({{"w", Tensor::borrow(bf16.data(), 2, DType::kBFloat16)}}, values);
  load({{"tied", Tensor::borrow(fp16.data(), 2, DType::kFloat16)}}, values);
  load({{"w", Tensor::borrow(values)}, {"tied", Tensor::borrow(values)}}, values);
}

TEST_F(WeightFilesTest, NamesWhatDoesNotMatchTheModel) {
  const std::vector<float> right{1, 2};
  const std::vector<float> other{1, 3};
  const std::vector<float> damaged{1, NAN};
  const std::vector<int32_t> whole{1, 2};
  const Tensor w = Tensor::borrow(right);
  EXPECT_TRUE(fails_with([&] { load({}); }, {"no weights for 'w'"}));
  EXPECT_TRUE(fails_with([&] { load({{"w", w}, {"extra", w}}); }, {"'extra'", "does not have"}));
  EXPECT_TRUE(fails_with([&] { load({{"w", w.reshape({2, 1})}}); }, {"'w'", "[2, 1]", "[2]"}));
  EXPECT_TRUE(fails_with([&] { load({{"w", Tensor::borrow(whole)}}); }, {"'w'", "int32"}));
  EXPECT_TRUE(fails_with([&] { load({{"w", Tensor::borrow(damaged)}}); }, {"'w'", "NaN"}));
  EXPECT_TRUE(fails_with([&] { load({{"w", w}, {"tied", Tensor::borrow(other)}}); }, {"'tied'", "differ"}));
}

}  // namespace
}  // namespace fsdp
