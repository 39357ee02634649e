// Stacked experts, and the files that hold a tensor for each of them.
#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "sharding/weight_files.h"
#include "sharding/weights_writer.h"
#include "tests/support/ranks.h"
#include "tests/support/state.h"

namespace fsdp {
namespace {

using test::fails_with;

/// Twelve experts, so that the order of their names is not that of their numbers. Each element holds its own index.
class ExpertFiles : public testing::Test {
 protected:
  static constexpr int64_t kExperts = 12, kWidth = 5, kHidden = 3, kEach = kWidth * kHidden;
  static constexpr const char* kGateUp = "mlp.experts.gate_up_proj";
  static constexpr const char* kDown = "mlp.experts.down_proj";
  using Stored = std::map<std::string, std::pair<Shape, std::vector<float>>>;

  static std::vector<float> counting(int64_t first, int64_t count) {
    std::vector<float> values(count);
    std::iota(values.begin(), values.end(), static_cast<float>(first));
    return values;
  }

  static Stored stacked() {
    return {{kGateUp, {{kExperts, 2 * kHidden, kWidth}, counting(0, kExperts * 2 * kEach)}},
            {kDown, {{kExperts, kWidth, kHidden}, counting(0, kExperts * kEach)}}};
  }

  static Stored apart() {
    Stored stored;
    for (int64_t e = 0; e < kExperts; ++e) {
      const auto name = [e](const char* part) { return fmt::format("mlp.experts.{}.{}_proj.weight", e, part); };
      stored[name("gate")] = {{kHidden, kWidth}, counting(2 * e * kEach, kEach)};
      stored[name("up")] = {{kHidden, kWidth}, counting((2 * e + 1) * kEach, kEach)};
      stored[name("down")] = {{kWidth, kHidden}, counting(e * kEach, kEach)};
    }
    return stored;
  }

  static test::State values_of(const Stored& stored) {
    test::State state;
    for (const auto& [name, tensor] : stored) state[name] = tensor.second;
    return state;
  }

  /// Deals the tensors to two files in turn, since a file of the Hub may end in the middle of an expert.
  std::vector<Path> write(const Stored& stored) const {
    std::vector<Path> paths{folder / "first", folder / "second"};
    for (size_t file = 0; file < paths.size(); ++file) {
      std::vector<TensorInfo> infos;
      size_t index = 0;
      for (const auto& [name, tensor] : stored) {
        if (index++ % 2 == file) infos.push_back({name, DType::kFloat32, tensor.first});
      }
      SafetensorsWriter writer(paths[file], infos, {});
      for (const TensorInfo& info : infos) writer.append(info.name, Tensor::borrow(stored.at(info.name).second));
      writer.commit();
    }
    return paths;
  }

  /// Runs `body` on a model of zeros that has the names and shapes of `model`.
  static void with_model(int ranks, const Stored& model, const std::function<void(Engine&)>& body) {
    std::vector<ParameterSpec> parameters;
    for (const auto& [name, tensor] : model) parameters.push_back({name, tensor.first, Init::constant(0)});
    test::run_ranks(ranks, [&](const test::Rank& rank) {
      Engine engine(rank.backend, rank.communicator, {.alignment = 1});
      engine.add_unit({"unit", parameters});
      body(engine);
    });
  }

  /// Loads the model's own tensors, and returns what an export of it holds.
  Stored exported(const Stored& model) const {
    const std::vector<Path> files = write(model);
    const test::ScratchFolder out;
    with_model(2, model, [&](Engine& engine) {
      WeightFiles(files).load(engine);
      save_weights(engine, out.path(), {.max_file_bytes = 500});
    });
    Stored found;
    for (const Path& path : weight_files_in(out.path())) {
      const SafetensorsReader file(path);
      for (const auto& [name, tensor] : file.tensors()) {
        found[name] = {tensor.shape, std::vector<float>(tensor.shape.numel())};
        file.read(name, 0, Tensor::borrow(found[name].second));
      }
    }
    return found;
  }

  test::ScratchFolder folder;
};

TEST_F(ExpertFiles, LoadStackedOrApartOnRanksWhoseShardsCutAnExpert) {
  for (const Stored& stored : {stacked(), apart()}) {
    const std::vector<Path> files = write(stored);
    with_model(7, stacked(), [&](Engine& engine) {
      WeightFiles(files).load(engine);
      EXPECT_TRUE(test::states_identical(test::full_state(engine), values_of(stacked())));
    });
  }
}

TEST_F(ExpertFiles, ARangeIsReadFromItsOwnExpertsAlone) {
  Stored stored = apart();
  stored.at("mlp.experts.1.down_proj.weight").second.back() = NAN;
  stored.at("mlp.experts.4.down_proj.weight").second.front() = NAN;
  const WeightFiles files(write(stored));
  std::vector<float> values(2 * kEach);
  files.read({kDown}, 2 * kEach, Tensor::borrow(values));
  EXPECT_EQ(values, counting(2 * kEach, 2 * kEach));
  EXPECT_TRUE(fails_with([&] { files.read({kDown}, 2 * kEach + 1, Tensor::borrow(values)); },
                         {"'mlp.experts.4.down_proj.weight'", "NaN"}));
}

TEST_F(ExpertFiles, AnExpertThatIsMissingMisshapenOrExtraIsNamed) {
  const auto refuses = [&](const std::function<void(Stored&)>& damage, const std::vector<std::string_view>& parts) {
    Stored stored = apart();
    damage(stored);
    const WeightFiles files(write(stored));
    return fails_with([&] { with_model(1, stacked(), [&](Engine& engine) { files.load(engine); }); }, parts);
  };
  for (const char* name : {"mlp.experts.0.gate_proj.weight", "mlp.experts.11.up_proj.weight"}) {
    EXPECT_TRUE(refuses([&](Stored& stored) { stored.erase(name); }, {"no weights for", name}));
    const auto transpose = [&](Stored& stored) { stored.at(name).first = {kWidth, kHidden}; };
    EXPECT_TRUE(refuses(transpose, {name, "[5, 3]", "needs [3, 5]"}));
  }
  const auto add = [](Stored& stored) { stored["mlp.experts.12.down_proj.weight"] = stored.begin()->second; };
  EXPECT_TRUE(refuses(add, {"'mlp.experts.12.down_proj.weight'", "does not have"}));
  EXPECT_TRUE(refuses([](Stored& stored) { stored.merge(stacked()); }, {kDown, "Keep one form"}));
}

TEST_F(ExpertFiles, AnArrayThatIsLeftOutOrLacksAnExpertKeepsAllOfItsValues) {
  Stored stored = apart();
  stored.erase("mlp.experts.3.down_proj.weight");
  const std::vector<Path> paths = write(stored);
  test::State expected = values_of(stacked());
  std::ranges::fill(expected.at(kDown), 0);
  for (const bool named : {false, true}) {
    with_model(2, stacked(), [&](Engine& engine) {
      WeightFiles files(paths, {}, named ? WeightFiles::Names{kDown} : WeightFiles::Names{});
      if (!named) {
        const LoadReport report = files.leave_out_misfits(engine);
        EXPECT_EQ(report.missing, (std::vector<std::string>{"mlp.experts.3.down_proj.weight", kDown}));
        EXPECT_TRUE(report.unexpected.empty() && report.other_shape.empty());
      }
      files.load(engine);
      EXPECT_TRUE(test::states_identical(test::full_state(engine), expected));
    });
  }
}

TEST_F(ExpertFiles, AnExportHasEachExpertApart) { EXPECT_TRUE(exported(stacked()) == apart()); }

TEST_F(ExpertFiles, OtherLayoutsUnderTheSameNamesLoadAndExportAsTheyAre) {
  Stored transposed = stacked(), alone = stacked();
  transposed.at(kGateUp).first = {kExperts, kWidth, 2 * kHidden};
  transposed.at(kDown).first = {kExperts, kHidden, kWidth};
  alone.erase(kGateUp);
  const Stored renamed{{"my_experts.gate_up_proj", stacked().at(kGateUp)},
                       {"my_experts.down_proj", stacked().at(kDown)}};
  for (const Stored& model : {transposed, alone, renamed, apart()}) EXPECT_TRUE(exported(model) == model);
}

}  // namespace
}  // namespace fsdp
