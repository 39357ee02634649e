#include <nlohmann/json.hpp>

#include <cmath>

#include "fsdp/models.h"
#include "io/json.h"
#include "nn/fully_shard.h"
#include "sharding/weights_writer.h"
#include "tests/support/jobs.h"
#include "tests/support/state.h"

namespace fsdp::models {
namespace {

using test::fails_with;

std::map<std::string, ParameterSpec> parameters_of(const ResNet& model) {
  std::map<std::string, ParameterSpec> specs;
  for (const nn::Parameter& parameter : model.parameters()) specs[parameter.name()] = nn::ModuleAccess::spec(parameter);
  return specs;
}

int64_t count_parameters(const ResNetOptions& options) {
  int64_t count = 0;
  for (const auto& [name, spec] : parameters_of(ResNet(options))) count += spec.shape.numel();
  return count;
}

ImageConfig read(const char* text) { return ImageConfig::read(Config::parse(text, "config.json")); }

TEST(HostResNet, HasTorchvisionsSizesNamesAndInitialisation) {
  EXPECT_EQ(count_parameters(*find_resnet("resnet18")), 11'689'512);
  EXPECT_EQ(count_parameters(*find_resnet("resnet50")), 25'557'032);
  ResNetOptions small = *find_resnet("resnet8");
  small.channels = 1;
  small.classes = 10;
  EXPECT_EQ(count_parameters(small), 77'754);

  const ResNet model(*find_resnet("resnet50"));
  EXPECT_EQ(model.blocks().size(), 16);
  EXPECT_EQ(model.stride(), 32);
  const auto specs = parameters_of(model);
  EXPECT_EQ(specs.at("conv1.weight").shape, (Shape{64, 3, 7, 7}));
  EXPECT_EQ(specs.at("layer1.0.downsample.0.weight").shape, (Shape{256, 64, 1, 1}));
  EXPECT_EQ(specs.at("layer4.2.bn3.bias").shape, Shape{2048});
  EXPECT_FLOAT_EQ(specs.at("layer3.5.conv2.weight").init.value, std::sqrt(2.0F / (256 * 9)));
  EXPECT_FLOAT_EQ(specs.at("fc.bias").init.value, 1 / std::sqrt(2048.0F));
}

TEST(HostResNet, AnExportedConfigReadsBackAndDropsWhatNoLongerHolds) {
  const Config original =
      Config::parse(R"({"architecture": "resnet18", "num_classes": 2, "note": "kept", "pretrained_cfg":
      {"input_size": [1, 20, 30], "test_input_size": [1, 99, 99], "crop_pct": 0.95, "interpolation": "bilinear",
       "mean": [0.1], "std": [0.3]}})",
                    "config.json");
  ASSERT_TRUE(is_image_model(original));
  ImageConfig config = ImageConfig::read(original);
  config.class_names = {"cat", "dog"};
  const std::string text = config.exported(original);
  EXPECT_NE(text.find("kept"), std::string::npos);
  EXPECT_EQ(text.find("test_input_size"), std::string::npos);
  const ImageConfig again = read(text.c_str());
  EXPECT_EQ(again.class_names, config.class_names);
  const ImageInput& input = *again.input;
  EXPECT_EQ(std::tie(input.channels, input.height, input.width, input.crop_fraction, input.bicubic),
            std::tuple(1, 20, 30, 0.95, false));
  EXPECT_EQ(input.mean, std::vector{0.1});
  EXPECT_EQ(input.deviation, std::vector{0.3});
  EXPECT_FALSE(ImageConfig::read(*find_preset("resnet8")).input);
}

TEST(HostResNet, RefusesByNameWhatItCouldOnlyApproximate) {
  for (const auto& [changes, named] : std::vector<std::pair<const char*, std::string_view>>{
           {R"({"architecture": "resnet18d"})", "'resnet18d'"},
           {R"({"global_pool": "max"})", "global_pool"},
           {R"({"model_args": {"stem_type": "deep"}})", "model_args"},
           {R"({"label_names": ["one"]})", "label_names"},
           {R"({"num_classes": 0})", "num_classes"},
           {R"({"pretrained_cfg": {"input_size": [4, 8, 8]}})", "pretrained_cfg.input_size"},
           {R"({"pretrained_cfg": {"input_size": [3, 8, 1e9]}})", "input_size"},
           {R"({"pretrained_cfg": {"std": [1, 0, 1]}})", "std"},
           {R"({"pretrained_cfg": {"mean": []}})", "mean"},
           {R"({"pretrained_cfg": {"crop_pct": 2}})", "crop_pct"},
           {R"({"pretrained_cfg": {"crop_mode": "squash"}})", "squash"},
           {R"({"pretrained_cfg": {"interpolation": "lanczos"}})", "lanczos"}}) {
    Json json{{"architecture", "resnet18"}};
    json.update(Json::parse(changes));
    EXPECT_TRUE(fails_with([&] { read(json.dump().c_str()); }, {named}));
  }
}

/// A tiny ResNet, saved after one forward pass in bf16 has moved its running statistics.
class ResNetFiles : public testing::Test {
 protected:
  static nn::Handle<ResNet> declare(int64_t classes) {
    return nn::make<ResNet>(
        ResNetOptions{.stages = {1}, .width = 2, .small_images = true, .channels = 1, .classes = classes});
  }

  void SetUp() override {
    test::run_ranks(2, [&](const test::Rank& rank) {
      Job job = test::open_engine_job(rank, {.seed = 1});
      nn::JobContext context(job);
      const auto model = declare(3);
      model->shard(context, {{DType::kBFloat16}});
      for (const NamedTensor& buffer : nn::engine_of(context).buffers())
        EXPECT_NE(buffer.values.dtype(), DType::kBFloat16);
      const nn::NoGrad no_grad(context);
      model(nn::Variable(context, test::random_floats(4, rank.index()), {1, 2, 2, 1}));
      save_weights(nn::engine_of(context), folder_.path());
      StateDict state = full_state_dict(nn::engine_of(context), GatherTo::kRankZero);
      if (rank.index() == 0) saved_ = std::move(state);
    });
  }

  StateDict load(int64_t classes, const WeightOptions& options = {}) const {
    StateDict state;
    test::run_ranks(1, [&](const test::Rank& rank) {
      Job job = test::open_engine_job(rank, {.seed = 2});
      nn::JobContext context(job);
      const auto model = declare(classes);
      const ModelSource source{.config = *find_preset("resnet8"), .weights = {folder_ / kWeightsFile}};
      load_weights(model, source, options);
      model->shard(context, {});
      state = full_state_dict(nn::engine_of(context));
    });
    return state;
  }

  /// The names whose values are not those that were saved.
  std::vector<std::string> changed_in(const StateDict& state) const {
    std::vector<std::string> names;
    const auto bytes = [](const StateEntry& entry) { return entry.bytes(); };
    for (const auto& [name, entry] : saved_) {
      if (!std::ranges::equal(bytes(entry), bytes(state.at(name)))) names.push_back(name);
    }
    return names;
  }

 private:
  test::ScratchFolder folder_;
  StateDict saved_;
};

auto without(std::string_view suffix) {
  return [suffix](const std::string& name) { return name.ends_with(suffix) ? std::nullopt : std::optional(name); };
}

TEST_F(ResNetFiles, LoadWithTheirStatisticsAndMayLackCountersOrGetANewHead) {
  using Names = std::vector<std::string>;
  const StateDict whole = load(3);
  EXPECT_EQ(changed_in(whole), Names());
  EXPECT_EQ(whole.at("layer1.0.bn2.num_batches_tracked").values<int64_t>()[0], 1);
  EXPECT_NE(whole.at("bn1.running_var").values()[0], 1);

  const StateDict tuned = load(5, {without("bn2.num_batches_tracked"), {ResNet::kHead.begin(), ResNet::kHead.end()}});
  EXPECT_EQ(changed_in(tuned), (Names{"fc.bias", "fc.weight", "layer1.0.bn2.num_batches_tracked"}));
  EXPECT_TRUE(fails_with([&] { load(5); }, {"fc.weight", "shape"}));
  EXPECT_TRUE(fails_with([&] { load(3, {without("running_var")}); }, {"no weights for 'bn1.running_var'"}));
}

}  // namespace
}  // namespace fsdp::models
