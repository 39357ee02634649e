// Records that lie end to end: how they are dealt, and that none can tell who its neighbours are.
#include <numeric>
#include <random>

#include "fsdp/models/family.h"
#include "fsdp/models/gpt2.h"
#include "fsdp/nn.h"
#include "fsdp/trainer.h"
#include "tests/support/expect.h"
#include "tests/support/jobs.h"
#include "trainer/dealer.h"

namespace fsdp::trainer {
namespace {

constexpr int32_t kTokenKinds = 23;

/// The first half of each sequence is its prompt.
class Chats final : public SequenceDataset {
 public:
  explicit Chats(std::vector<int64_t> lengths) : lengths_(std::move(lengths)) {}

  int64_t size() const override { return std::ssize(lengths_); }
  int64_t max_length() const override { return std::ranges::max(lengths_); }
  Sequence read(int64_t sample) const override {
    Sequence chat{test::random_ids(lengths_[sample], kTokenKinds, sample),
                  test::random_ids(lengths_[sample], kTokenKinds, sample + 1000)};
    std::fill_n(chat.targets.begin(), lengths_[sample] / 2, kIgnoreTarget);
    return chat;
  }

 private:
  std::vector<int64_t> lengths_;
};

std::vector<int64_t> long_tailed_lengths(int64_t count, uint64_t seed) {
  std::vector<int64_t> lengths;
  for (const float normal : test::random_floats(count, seed))
    lengths.push_back(1 + std::llround(30 * std::exp(normal)));
  return lengths;
}

nn::Handle<models::LanguageModel> small_llama() {
  return nn::make<models::Decoder>(models::DecoderOptions{.layers = 2,
                                                          .heads = 2,
                                                          .key_value_heads = 1,
                                                          .width = 16,
                                                          .hidden_width = 11,
                                                          .context = 40,
                                                          .vocabulary = kTokenKinds,
                                                          .init_deviation = 0.3F});
}

nn::Handle<models::LanguageModel> small_gpt2() {
  return nn::make<models::Gpt2>(models::Gpt2Options{
      .layers = 2, .heads = 2, .width = 16, .context = 40, .vocabulary = kTokenKinds, .init_deviation = 0.3F});
}

TEST(HostDealer, EverySampleIsDealtOnceWithinTheCapacityAndInAMultipleOfTheUsualMicroBatches) {
  std::mt19937_64 random(1);
  int overflows = 0;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    std::vector<int64_t> lengths = long_tailed_lengths(60, seed);
    if (seed % 2 == 0) std::ranges::sort(lengths, std::greater());  // The first steps then have only long samples.
    const Chats data(lengths);
    const int64_t count = 1 + static_cast<int64_t>(random() % 30),
                  micro_batch = 1 + static_cast<int64_t>(random() % 12);
    const std::vector<Samples> dealt = Dealer({.takes_packed = true}, data, micro_batch).divide({60, {}}, 0, count);

    std::vector<int64_t> seen, all(count);
    for (const Samples& samples : dealt) {
      EXPECT_EQ(samples.position, std::ssize(seen));
      int64_t tokens = 0;
      for (const int64_t sample : samples.indices) tokens += lengths[seen.emplace_back(sample)];
      EXPECT_TRUE(tokens > 0 && tokens <= Lengths(data).capacity(micro_batch)) << seed;
    }
    std::ranges::sort(seen);
    std::iota(all.begin(), all.end(), 0);
    EXPECT_EQ(seen, all);
    const int64_t usual = (count + micro_batch - 1) / micro_batch;
    EXPECT_TRUE(std::ssize(dealt) % usual == 0 || std::ssize(dealt) == count) << seed;
    overflows += std::ssize(dealt) > usual ? 1 : 0;
  }
  EXPECT_GT(overflows, 0);
}

TEST(HostDealer, TwoRanksWaitForEachOtherWithinAPercentOfTheBestDivision) {
  int64_t ours = 0, best = 0;
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const std::vector<int64_t> lengths = long_tailed_lengths(8, seed);
    const int64_t total = std::reduce(lengths.begin(), lengths.end());
    int64_t least = total;
    for (unsigned chosen = 0; chosen < 256; ++chosen) {
      int64_t tokens = 0;
      for (unsigned i = 0; i < 8; ++i) tokens += (chosen >> i & 1) * lengths[i];
      least = std::min(least, std::max(tokens, total - tokens));
    }
    best += least;
    const std::vector<std::vector<int64_t>> parts = balance(lengths, 2);
    for (const int64_t item : parts.front()) ours += lengths[item];
  }
  EXPECT_LE(ours, best + best / 100);
}

TEST(Packing, ARecordHasTheLogitsThatItHasAloneWhateverLiesBesideIt) {
  for (const auto make_model : {small_llama, small_gpt2}) {
    test::run_jobs(1, [&](Job& job) {
      nn::JobContext context(job);
      const auto model = make_model();
      model->shard(context);
      const nn::NoGrad no_grad(context);
      const Chats data({7, 33, 1, 40, 7});  // Together they are longer than the model's context.
      const auto logits_of = [&](const std::vector<Sequence>& records, int64_t first, int64_t count) {
        const Batch batch = pack(context, records);
        return nn::slice(model(batch.inputs, batch.documents), first, count, 1).to_vector();
      };
      const std::vector<float> beside = logits_of({data.read(0), data.read(1), data.read(2)}, 7, 33);
      EXPECT_TRUE(test::same_bits(logits_of({data.read(4), data.read(1), data.read(2)}, 7, 33), beside));
      const std::vector<float> alone = model(nn::Variable(context, data.read(1).inputs, {1, 33})).to_vector();
      const std::vector<double> expected(alone.begin(), alone.end());
      EXPECT_TRUE(test::all_close(beside, expected, 1e-5, 1e-5));
      EXPECT_TRUE(test::all_close(logits_of({data.read(3), data.read(2), data.read(1)}, 41, 33), expected, 1e-5, 1e-5));
    });
  }
}

/// A model of someone's own, whose forward takes no documents.
struct TokensOnly : nn::Module {
  nn::Handle<models::LanguageModel> body = adopt("body", small_gpt2());
  nn::Variable forward(const nn::Variable& tokens) const { return body(tokens); }
};

struct WithDocuments : TokensOnly {
  nn::Variable forward(const nn::Variable& tokens, const nn::Documents& documents) const {
    EXPECT_TRUE(documents.defined() || tokens.shape()[0] == 0);
    return body(tokens, documents);
  }
};

struct WithTargets : WithDocuments {
  using WithDocuments::forward;
  Loss forward(const nn::Variable& tokens, const nn::Documents& documents, const nn::Targets& targets,
               nn::LossTiming timing) const {
    return body(tokens, documents, targets, timing);
  }
};

/// The first step's long samples take more packed micro-batches than usual.
template <class Model>
std::vector<StepMetrics> train_on_chats(int ranks, bool recompute = false) {
  const Chats data({40, 39, 38, 37, 36, 35, 1, 2, 3, 9, 2, 5, 17, 1, 1, 4, 6, 2, 3});
  const test::ScratchFolder out;
  std::vector<StepMetrics> steps;
  test::run_jobs(ranks, [&](Job& job) {
    const auto keep = [&](const StepMetrics& step) {
      if (job.rank() == 0) steps.push_back(step);
    };
    Trainer trainer(job, nn::make<Model>, {data, data}, CrossEntropy(),
                    {.out = out.path(),
                     .global_batch = 6,
                     .micro_batch = 3,
                     .shuffle = false,
                     .optimizer = Sgd{.lr = 0.1},
                     .param_dtype = DType::kFloat32,
                     .recompute = recompute,
                     .on_step = keep});
    trainer.run();
  });
  return steps;
}

TEST(Packing, AModelThatTakesNoDocumentsGetsPaddedRowsAndTheSameLosses) {
  const std::vector<StepMetrics> padded = train_on_chats<TokensOnly>(2);
  ASSERT_EQ(padded.size(), 4);
  for (const auto& packed : {train_on_chats<WithDocuments>(2), train_on_chats<WithTargets>(2)}) {
    for (size_t step = 0; step < padded.size(); ++step) {
      EXPECT_NEAR(packed.at(step).loss, padded[step].loss, 1e-5);
      EXPECT_NEAR(packed.at(step).grad_norm, padded[step].grad_norm, 1e-4);
    }
    EXPECT_EQ(packed.front().tokens, 225);
    EXPECT_EQ(packed.front().targets, 114);
    EXPECT_NEAR(packed.front().initial_validation.value().loss, padded.front().initial_validation.value().loss, 1e-5);
    EXPECT_NEAR(packed.back().validation.value().loss, padded.back().validation.value().loss, 1e-5);
  }
}

TEST(Packing, AGivenMicroBatchHasTheSameBitsOnAnyNumberOfRanks) {
  const std::vector<StepMetrics> alone = train_on_chats<WithTargets>(1);
  for (const int ranks : {2, 3, 5}) {
    const std::vector<StepMetrics> shared = train_on_chats<WithTargets>(ranks, ranks == 3);
    for (size_t step = 0; step < alone.size(); ++step) {
      EXPECT_EQ(shared.at(step).loss, alone[step].loss) << ranks;
      EXPECT_EQ(shared.at(step).grad_norm, alone[step].grad_norm) << ranks;
    }
    EXPECT_EQ(shared.back().validation.value().loss, alone.back().validation.value().loss) << ranks;
  }
}

/// What a rank holds beside the head's inputs is the difference to a model with next to no vocabulary.
TEST(HostPacking, HeadAndLossTakeUnder512MiBForAVocabularyOf151936And8192Tokens) {
  const Chats data(std::vector<int64_t>(8, 1024));
  const auto activations = [&](int64_t vocabulary, bool gpus) {
    const models::DecoderOptions options{
        .layers = 1, .heads = 12, .width = 1536, .hidden_width = 64, .vocabulary = vocabulary, .tied_head = true};
    int64_t bytes = 0;
    test::run_jobs(1, [&](Job& job) {
      const Trainer trainer(job, [&] { return nn::make<models::Decoder>(options); }, data, CrossEntropy(),
                            {.global_batch = 8, .micro_batch = 8, .recompute = false});
      const Plan plan = trainer.plan({.gpu_memory = gpus ? int64_t{80} << 30 : 0});
      bytes = plan.memory.device.activations + plan.memory.device.workspaces;
    });
    return bytes;
  };
  for (const bool gpus : {false, true})
    EXPECT_LT(activations(151936, gpus) - activations(kTokenKinds, gpus), 512 << 20) << gpus;
}

}  // namespace
}  // namespace fsdp::trainer
