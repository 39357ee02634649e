#include "trainer/tools/workloads.h"

#include "fsdp/core/format.h"
#include "fsdp/tools.h"
#include "hub/download/fetch.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "trainer/image_model.h"
#include "trainer/text_model.h"
#include "trainer/tools/random_regression.h"

namespace fsdp::trainer {
namespace {

constexpr int64_t kSamples = 1024;

Task make_mlp_task(const Inputs& inputs, const TrainOptions& options) {
  require(!inputs.seq_len && !inputs.dropout, "mlp has no sequences and no dropout. Leave out --seq-len and --dropout");
  const auto make_mlp = [] { return nn::make<models::Mlp>(); };
  Task task = Task::of(make_mlp(), SquaredError(), make_mlp);
  task.training =
      std::make_shared<RandomRegression>(models::MlpOptions(), options.param_dtype.value(), kSamples, options.seed);
  return task;
}

std::vector<int32_t> draw_tokens(int64_t count, int64_t vocabulary, uint64_t key) {
  std::vector<int32_t> tokens(count);
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<int32_t>(derive_key(key, i) % vocabulary);
  return tokens;
}

std::shared_ptr<Dataset> make_random_text(int64_t length, int64_t vocabulary, uint64_t seed) {
  data::TokenStream tokens(draw_tokens(kSamples * length + 1, vocabulary, seed), "random data");
  return std::make_shared<data::StreamDataset>(std::move(tokens), length, vocabulary);
}

/// A chat has 32 to 1023 inputs, and short chats are the commonest. benchmarks/torch_bench.py has the same formula.
int64_t chat_length(int64_t sample) {
  const int64_t place = sample * 389 % kSamples;
  return 32 + 993 * place * place / (kSamples * kSamples);
}

/// The first half of each chat is its prompt, and the rest are targets.
std::shared_ptr<Dataset> make_random_chats(int64_t length, int64_t vocabulary, uint64_t seed) {
  std::string bytes;
  for (int64_t number = 0; number < kSamples; ++number) {
    const std::vector<int32_t> tokens =
        draw_tokens(std::min(chat_length(number), length) + 1, vocabulary, derive_key(seed, number));
    data::Sample chat;
    chat.add_context(std::span(tokens).first(tokens.size() / 2));
    chat.add_targets(std::span(tokens).subspan(tokens.size() / 2));
    data::Records::append(bytes, chat);
  }
  return std::make_shared<data::RecordDataset>(
      data::Records(data::SharedBytes::adopt(std::move(bytes)), "random chats"), length, vocabulary);
}

Task make_image_task(const JobState& job, const Workload& workload, const Inputs& inputs, uint64_t seed) {
  constexpr int32_t kClasses = 10;
  constexpr int64_t kDistinctImages = 64;
  const int64_t side = inputs.images.size.value_or(workload.size);
  const data::ImageShape shape{side, side, 3};
  std::vector<uint64_t> noise(kDistinctImages * shape.numel() / sizeof(uint64_t));
  for (size_t i = 0; i < noise.size(); ++i) noise[i] = derive_key(seed, i);
  data::ImageSet images{.name = "random data",
                        .store = data::make_packed_store(shape, data::SharedBytes::adopt(std::move(noise)))};
  for (int32_t label = 0; label < kClasses; ++label) images.classes.push_back(std::to_string(label));
  for (int32_t i = 0; i < kSamples; ++i) images.entries.push_back({i % kDistinctImages, i % kClasses});

  return ImageModel(models::ModelSource::preset(workload.preset), inputs).train_on(job, std::move(images), seed);
}

constexpr std::array<Workload, 10> kWorkloads{{
    {"mlp", Workload::Kind::kRegression, "", 32, 32, 0},
    {"gpt-nano", Workload::Kind::kText, "gpt-nano", 6, 6, 64},
    {"gpt-mini", Workload::Kind::kText, "gpt-mini", 4, 4, 256},
    {"gpt2", Workload::Kind::kText, "gpt2", 4, 4, 64},
    {"gpt2-gpu", Workload::Kind::kText, "gpt2-gpu", 32, 32, 1024, DType::kBFloat16},
    {"gpt2-xl-gpu", Workload::Kind::kText, "gpt2-xl-gpu", 8, 8, 1024, DType::kBFloat16},
    {"qwen-gpu", Workload::Kind::kText, "qwen-gpu", 128, 16, 1024, DType::kBFloat16},
    {"qwen-chats-gpu", Workload::Kind::kChats, "qwen-gpu", 16, 16, 1024, DType::kBFloat16},
    {"qwen-long-gpu", Workload::Kind::kText, "qwen-gpu", 4, 2, 8192, DType::kBFloat16},
    {"resnet18", Workload::Kind::kImages, "resnet18", 16, 16, 64},
}};

}  // namespace

Task Workload::make_task(const JobState& job, const Inputs& inputs, const TrainOptions& options) const {
  require(inputs.model.empty() || kind == Kind::kText || kind == Kind::kChats,
          "the workload {} has no language model to replace. Leave out --model", name);
  if (kind == Kind::kImages) return make_image_task(job, *this, inputs, options.seed);
  refuse_image_options(inputs.images, name);
  if (kind == Kind::kRegression) return make_mlp_task(inputs, options);
  const TextModel declared(inputs.model.empty()
                               ? models::ModelSource::preset(preset)
                               : hub::find_together(job, inputs.model, {.needs = models::Needs::kConfig}),
                           inputs, job.log());
  const auto make_data = kind == Kind::kChats ? make_random_chats : make_random_text;
  return declared.task_on(
      make_data(declared.choose_length(inputs.seq_len, size), declared.language_model->vocabulary(), options.seed));
}

std::string_view Workload::item_noun() const {
  if (kind == Kind::kRegression) return "samples";
  return kind == Kind::kImages ? "images" : "tokens";
}

const Workload& find_workload(std::string_view name) {
  const auto* workload = std::ranges::find(kWorkloads, name, &Workload::name);
  if (workload == kWorkloads.end())
    fail("there is no workload {}. Choose from {}", quote(name), format_list(workload_names()));
  return *workload;
}

}  // namespace fsdp::trainer

std::vector<std::string_view> fsdp::workload_names() {
  std::vector<std::string_view> names(trainer::kWorkloads.size());
  std::ranges::transform(trainer::kWorkloads, names.begin(), &trainer::Workload::name);
  return names;
}
