// Loads and saves models through the installed headers alone.
#include <cmath>
#include <fstream>

#include "fsdp/models.h"
#include "fsdp/nn.h"
#include "tests/models/llama_reference.h"
#include "tests/support/jobs.h"

namespace fsdp::models {
namespace {

using test::fails_with;
using test::run_jobs;

constexpr int32_t kVocabulary = 29;

nn::Handle<Decoder> small_llama() {
  const Config config = Config::parse(
      R"({"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
          "hidden_size": 12, "head_dim": 6, "intermediate_size": 19, "max_position_embeddings": 9, "vocab_size": 29,
          "rope_theta": 30, "rms_norm_eps": 0.01, "initializer_range": 0.4, "tie_word_embeddings": true})",
      "config");
  return make_decoder(config, *find_family(config));
}

/// Has a folder with a small Llama, whose weights come from another seed than those of the jobs that load it.
class PretrainedModel : public testing::Test {
 protected:
  using Shard = std::function<void(const nn::Handle<LanguageModel>&, nn::JobContext&)>;

  void SetUp() override {
    const auto make_and_save = [&](Job& job) {
      nn::JobContext context(job);
      const auto model = small_llama();
      model->files["tokenizer.json"] = "passed on";
      model->shard(context);
      save(*model, job, name());
      test::State weights = test::weights_of(job);
      if (job.rank() == 0) saved_ = std::move(weights);
    };
    run_jobs(2, make_and_save, {.seed = 7});
  }

  std::string name() const { return folder_ / "saved"; }
  const test::ScratchFolder& folder() const { return folder_; }
  const test::State& saved() const { return saved_; }

  /// Each rank scores a sequence of its own. The tolerance is relative.
  void expect_saved_model(int ranks, const Shard& shard, const fsdp_options& options = {},
                          double tolerance = 2e-6) const {
    const auto load_and_score = [&](Job& job) {
      nn::JobContext context(job);
      const auto model = load(name());
      shard(model, context);
      EXPECT_TRUE(test::states_identical(test::weights_of(job), saved_));

      const std::vector<int32_t> tokens = test::random_ids(8, kVocabulary, job.rank());
      const nn::Variable inputs(context, std::span(tokens).first(7), {1, 7});
      const nn::Variable targets(context, std::span(tokens).last(7), {1, 7});
      const nn::NoGrad no_grad(context);
      const double loss = nn::cross_entropy_sum(model(inputs), targets).item();
      EXPECT_NEAR(loss / test::llama_reference_loss(small_llama()->options(), test::widen(saved_), tokens), 1,
                  tolerance);
    };
    run_jobs(ranks, load_and_score, options);
  }

 private:
  test::ScratchFolder folder_;
  test::State saved_;
};

void wrap_blocks(const nn::Handle<LanguageModel>& model, nn::JobContext& context) {
  nn::auto_wrap(model, context, nn::by_type<DecoderBlock>());
}

TEST_F(PretrainedModel, MatchesTheReferenceAfterAutoWrap) {
  for (const int ranks : {1, 3}) expect_saved_model(ranks, wrap_blocks);
}

TEST_F(PretrainedModel, HasItsWeightsHoweverItIsShardedAndWhereverTheyLie) {
  expect_saved_model(2, [](const auto& model, auto& context) { nn::fully_shard(model, context, {.flatten = false}); });
  expect_saved_model(4, [](const auto& model, auto& context) { model->shard(context); }, {.shard_size = 2});
  expect_saved_model(2, wrap_blocks, {.offload_folder = folder().path().c_str(), .offload = FSDP_OFFLOAD_DISK});
  const Shard frozen_in_bf16 = [](const auto& model, auto& context) {
    model->parameters().front().freeze();
    model->shard(context, {{DType::kBFloat16}});
  };
  expect_saved_model(2, frozen_in_bf16, {}, 3 * 0x1p-8);  // A few roundings of the logits, which mostly cancel.
}

struct Classifier : nn::Module {
  explicit Classifier(const nn::Handle<LanguageModel>& pretrained) : body(adopt("body", pretrained)) {}

  nn::Handle<LanguageModel> body;
  nn::Handle<nn::Linear> head = add_module<nn::Linear>("head", kVocabulary, 2);
};

TEST_F(PretrainedModel, KeepsItsWeightsWithinALargerModelThatItsConfigCannotDescribe) {
  run_jobs(2, [&](Job& job) {
    nn::JobContext context(job);
    const auto model = nn::make<Classifier>(load(name()));
    nn::auto_wrap(model, context, nn::by_type<DecoderBlock>());
    const test::State weights = test::weights_of(job);
    for (const auto& [key, values] : saved()) EXPECT_TRUE(test::same_bits(weights.at("body." + key), values)) << key;
    EXPECT_TRUE(fails_with([&] { save(*model->body, job, folder() / "part"); }, {"export_weights"}));
  });
}

TEST_F(PretrainedModel, IsSavedWithItsTokenizerAndTheDtypeOfItsWeights) {
  run_jobs(3, [&](Job& job) {
    nn::JobContext context(job);
    const auto model = load(name());
    EXPECT_TRUE(fails_with([&] { save(*model, job, folder() / "again"); }, {"Shard one first"}));
    model->shard(context);
    save(*model, job, folder() / "again", {.dtype = DType::kBFloat16});
  });
  const ModelSource again = ModelSource::find(folder() / "again");
  EXPECT_EQ(again.config.text("dtype", ""), "bfloat16");
  EXPECT_EQ(again.config.texts("architectures"), std::vector<std::string>{"LlamaForCausalLM"});
  EXPECT_EQ(again.tokenizer_files(), (ModelFiles{{"tokenizer.json", "passed on"}}));
}

TEST_F(PretrainedModel, IsNeverLeftRandom) {
  EXPECT_TRUE(fails_with([] { load("gpt2"); }, {"no weights", "openai-community/gpt2"}));
  folder().write("bare/config.json", ModelSource::find(name()).config.json());
  EXPECT_TRUE(fails_with([&] { load(folder() / "bare"); }, {"bare/config.json", "no weights"}));
  run_jobs(1, [&](Job& job) {
    nn::JobContext context(job);
    const auto model = small_llama();
    nn::fully_shard(*model->blocks().front(), context);
    EXPECT_TRUE(fails_with([&] { load_weights(model, ModelSource::find(name())); }, {"sharded already"}));
  });
}

TEST_F(PretrainedModel, DamageInOneRanksRangeFailsOnAllRanksButNotInADryRun) {
  {
    const float nan = std::nanf("");
    std::fstream file(name() + "/model.safetensors", std::ios::in | std::ios::out | std::ios::binary);
    file.seekp(-static_cast<int>(sizeof nan), std::ios::end).write(reinterpret_cast<const char*>(&nan), sizeof nan);
  }
  run_jobs(3, [&](Job& job) {
    nn::JobContext context(job);
    const auto model = load(name());
    EXPECT_TRUE(fails_with([&] { nn::fully_shard(model, context); }, {"model.safetensors", "NaN"}));
    EXPECT_FALSE(model->sharded());
  });
  Job dry(DryRun{.ranks = 1});
  nn::JobContext context(dry);
  const auto model = load(name());
  model->shard(context);
  EXPECT_TRUE(model->sharded());
}

TEST_F(PretrainedModel, RanksThatHaveNotAllLoadedItAreRefused) {
  const auto load_on_rank_zero = [&](Job& job) {
    nn::JobContext context(job);
    const auto model = job.rank() == 0 ? load(name()) : make_language_model(ModelSource::find(name()).config);
    model->shard(context);
  };
  EXPECT_TRUE(fails_with([&] { run_jobs(2, load_on_rank_zero); }, {"pretrained weights"}));
}

TEST(HostModelOptions, GiveAConfigThatReadsBackOrAreRefused) {
  const auto config_of = [](const Stack& model) { return Config::parse(model.files.at(kConfigFile), "config"); };
  const Gpt2Options gpt2 = read_gpt2_options(config_of(Gpt2({.layers = 1, .activation = Activation::kRelu})));
  EXPECT_EQ(std::tie(gpt2.layers, gpt2.activation, gpt2.residual_dropout), std::tuple(1, Activation::kRelu, 0));

  EXPECT_TRUE(fails_with([] { nn::make<Gpt2>(Gpt2Options{.layers = 0}); }, {"Gpt2Options", "n_layer"}));
}

}  // namespace
}  // namespace fsdp::models
