#include "trainer/commands/workloads.h"

#include "runtime/check.h"
#include "runtime/format.h"
#include "runtime/hash.h"
#include "trainer/commands/image_model.h"
#include "trainer/commands/text_model.h"
#include "trainer/regression_task.h"
#include "trainer/text_task.h"

namespace fsdp::trainer {
namespace {

constexpr int64_t kSamples = 1024;

std::unique_ptr<PlannableTask> make_mlp_task(const StepOptions& options) {
  require(!options.seq_len && !options.dropout,
          "mlp has no sequences and no dropout. Leave out --seq-len and --dropout");
  const models::MlpOptions shape;
  return std::make_unique<RandomRegressionTask>(nn::make<models::Mlp>(shape), shape, options.compute_dtype(), kSamples,
                                                options.seed);
}

std::vector<int32_t> draw_tokens(int64_t count, int64_t vocabulary, uint64_t key) {
  std::vector<int32_t> tokens(count);
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<int32_t>(derive_key(key, i) % vocabulary);
  return tokens;
}

std::unique_ptr<PlannableTask> make_text_task(const TextModel& declared, int64_t length, uint64_t seed) {
  const int64_t count = kSamples * std::min(length, declared.model->context()) + 1;
  return std::make_unique<NextTokenTask>(
      declared.model, data::TokenStream(draw_tokens(count, declared.model->vocabulary(), seed), "random data"), length);
}

/// A chat has 32 to 1023 inputs, and short chats are the commonest. benchmarks/torch_bench.py has the same formula.
int64_t chat_length(int64_t sample) {
  const int64_t place = sample * 389 % kSamples;
  return 32 + 993 * place * place / (kSamples * kSamples);
}

/// The first half of each chat is its prompt, and the rest are targets.
std::unique_ptr<PlannableTask> make_chat_task(const TextModel& declared, int64_t length, uint64_t seed) {
  std::string bytes;
  for (int64_t number = 0; number < kSamples; ++number) {
    const std::vector<int32_t> tokens =
        draw_tokens(std::min(chat_length(number), length) + 1, declared.model->vocabulary(), derive_key(seed, number));
    data::Sample chat;
    chat.add_context(std::span(tokens).first(tokens.size() / 2));
    chat.add_targets(std::span(tokens).subspan(tokens.size() / 2));
    data::Records::append(bytes, chat);
  }
  return std::make_unique<RecordTask>(
      declared.model, data::Records(data::SharedBytes::adopt(std::move(bytes)), "random chats"), length);
}

std::unique_ptr<PlannableTask> make_image_task(const Workload& workload, const StepOptions& options, const Rank& rank) {
  constexpr int32_t kClasses = 10;
  constexpr int64_t kDistinctImages = 64;
  const int64_t side = options.images.size.value_or(workload.size);
  const data::ImageShape shape{side, side, 3};
  std::vector<uint64_t> noise(kDistinctImages * shape.numel() / sizeof(uint64_t));
  for (size_t i = 0; i < noise.size(); ++i) noise[i] = derive_key(options.seed, i);
  data::ImageSet images{.name = "random data",
                        .store = data::make_packed_store(shape, data::SharedBytes::adopt(std::move(noise)))};
  for (int32_t label = 0; label < kClasses; ++label) images.classes.push_back(std::to_string(label));
  for (int32_t i = 0; i < kSamples; ++i) images.entries.push_back({i % kDistinctImages, i % kClasses});

  return ImageModel(models::ModelSource::preset(workload.preset)).train_on(std::move(images), options, rank);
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

std::unique_ptr<PlannableTask> Workload::make_task(const std::string& other_model, const StepOptions& options,
                                                   const Rank& rank) const {
  require(other_model.empty() || kind == Kind::kText || kind == Kind::kChats,
          "the workload {} has no language model to replace. Leave out --model", name);
  if (kind == Kind::kImages) return make_image_task(*this, options, rank);
  refuse_image_options(options.images, name);
  if (kind == Kind::kRegression) return make_mlp_task(options);
  const TextModel declared(
      other_model.empty() ? models::ModelSource::preset(preset) : models::ModelSource::find(other_model), rank.log(),
      options.dropout);
  const int64_t length = options.seq_len.value_or(size);
  return kind == Kind::kChats ? make_chat_task(declared, length, options.seed)
                              : make_text_task(declared, length, options.seed);
}

std::string_view Workload::item_noun() const {
  if (kind == Kind::kRegression) return "samples";
  return kind == Kind::kImages ? "images" : "tokens";
}

int64_t Workload::count_items(const Task& task, int64_t first, int64_t samples) const {
  if (kind != Kind::kChats) return samples * task.length();
  int64_t tokens = 0;
  for (int64_t sample = first; sample < first + samples; ++sample)
    tokens += std::min(chat_length(sample), task.length());
  return tokens;
}

std::vector<std::string_view> workload_names() {
  std::vector<std::string_view> names(kWorkloads.size());
  std::ranges::transform(kWorkloads, names.begin(), &Workload::name);
  return names;
}

const Workload& find_workload(std::string_view name) {
  const auto* workload = std::ranges::find(kWorkloads, name, &Workload::name);
  if (workload == kWorkloads.end())
    fail("there is no workload {}. Choose from {}", quote(name), format_list(workload_names()));
  return *workload;
}

}  // namespace fsdp::trainer
