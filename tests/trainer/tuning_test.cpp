// LoRA and DPO as a program uses them, through the installed headers.
#include <cmath>

#include "fsdp/models.h"
#include "fsdp/nn.h"
#include "fsdp/trainer.h"
#include "tests/support/jobs.h"

namespace fsdp {
namespace {

constexpr std::string_view kSmallLlama = R"({"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 2,
    "hidden_size": 20, "intermediate_size": 33, "vocab_size": 50, "initializer_range": 0.3})";

nn::Handle<models::LanguageModel> small_llama() {
  return models::make_language_model(models::Config::parse(kSmallLlama, "config"));
}

/// A model of one's own, which can only return logits.
struct OnlyLogits : nn::Module {
  nn::Handle<models::LanguageModel> inner = adopt("inner", small_llama());

  nn::Variable forward(const nn::Variable& tokens, const nn::Documents& documents) const {
    return inner(tokens, documents);
  }
};

struct WithTargets : OnlyLogits {
  using OnlyLogits::forward;
  nn::Variable forward(const nn::Variable& tokens, const nn::Documents& documents, const nn::Targets& targets,
                       nn::EachTarget each) const {
    return inner(tokens, documents, targets, each);
  }
};

struct DrawnPairs : PreferenceDataset {
  int64_t size() const override { return 5; }
  int64_t max_answer_length() const override { return 9; }
  Preference read_pair(int64_t sample) const override {
    const auto answer = [](int64_t seed) {
      Sequence drawn{test::random_ids(2 + seed % 8, 50, seed), test::random_ids(2 + seed % 8, 50, seed + 100)};
      drawn.targets.front() = kIgnoreTarget;
      return drawn;
    };
    return {answer(2 * sample), answer(2 * sample + 1)};
  }
};

template <class Model>
std::vector<double> dpo_losses(int ranks, const std::optional<nn::LoraOptions>& lora) {
  const test::ScratchFolder folder;
  const DrawnPairs pairs;
  std::vector<double> losses;
  test::run_jobs(ranks, [&](Job& job) {
    TrainOptions options{.out = folder / "run",
                         .steps = 3,
                         .global_batch = 5,
                         .micro_batch = 3,
                         .optimizer = Sgd{.lr = 0.3},
                         .lora = lora};
    options.param_dtype = DType::kFloat32;
    options.on_step = [&](const StepMetrics& step) {
      if (job.rank() == 0) losses.push_back(step.loss);
    };
    Trainer(job, nn::make<Model>, pairs, Dpo(), options).run();
  });
  EXPECT_EQ(present(folder / "run/adapter"), lora.has_value());
  return losses;
}

TEST(OwnDpo, AModelThatReturnsLogitsTrainsAsOneWithAChunkedHeadDoes) {
  for (const std::optional<nn::LoraOptions>& lora : {std::optional<nn::LoraOptions>(), {{.rank = 2}}}) {
    const std::vector<double> chunked = dpo_losses<WithTargets>(1, lora), whole = dpo_losses<OnlyLogits>(3, lora);
    EXPECT_NEAR(chunked.front(), std::log(2), 1e-6);
    EXPECT_LT(chunked.back(), chunked.front() - 0.01);
    EXPECT_TRUE(test::all_close(std::vector<float>(whole.begin(), whole.end()), chunked, 1e-5, 0));
  }
}

TEST(OwnLoraLoop, SavesAnAdapterAndAMergedModelThatBothScoreAsItDid) {
  const test::ScratchFolder folder;
  const DrawnPairs pairs;
  std::vector<float> trained;
  const auto with_model = [&](int ranks, const auto& make, const auto& use) {
    test::run_jobs(ranks, [&](Job& job) {
      nn::JobContext context(job);
      const auto model = make();
      model->shard(context);
      Batch batch = pairs.load(context, {.indices = {0, 3, 4}});
      use(job, model, batch);
    });
  };
  with_model(1, small_llama,
             [&](Job& job, const auto& model, Batch& /*batch*/) { models::save(*model, job, folder / "base"); });

  const auto adapted = [&] {
    const auto model = models::load(folder / "base");
    nn::add_lora(model, {.rank = 2});
    nn::quantize(model);
    return model;
  };
  with_model(2, adapted, [&](Job& job, const auto& model, Batch& batch) {
    job.add_optimizer(AdamW{.lr = 0.05});
    EXPECT_TRUE(test::fails_with([&] { Dpo()(model, batch); }, {"no reference", "Dpo::score"}));
    {
      const nn::NoGrad no_grad(batch.inputs.context());
      const nn::WithoutAdapters base(batch.inputs.context());
      batch.reference = Dpo::score(model, batch);
    }
    Dpo()(model, batch).sum.backward();
    job.step();
    models::save_adapter(*model, job, folder / "adapter");
    models::save(*model, job, folder / "merged");
    EXPECT_TRUE(test::fails_with([&] { models::save_adapter(*model, job, folder / "base"); }, {"holds a model"}));
    const std::vector<float> scores = Dpo::score(model, batch).to_vector();
    EXPECT_GT(scores[0] - scores[1], batch.reference.to_vector()[0] - batch.reference.to_vector()[1]);
    if (job.rank() == 0) trained = scores;
  });

  const auto added_by_hand = [&] {
    const auto model = models::load(folder / "base");
    models::load_adapter(model, folder / "adapter");
    return model;
  };
  const auto scores_alike = [&](Job& /*job*/, const auto& model, Batch& batch) {
    EXPECT_TRUE(test::all_close(Dpo::score(model, batch).to_vector(),
                                std::vector<double>(trained.begin(), trained.end()), 1e-5, 0));
  };
  with_model(1, added_by_hand, scores_alike);
  for (const char* name : {"adapter", "merged"})
    with_model(
        3, [&] { return models::load(folder / name); }, scores_alike);
}

}  // namespace
}  // namespace fsdp
