#include "trainer/text_model.h"

#include <cstdlib>

#include "data/data_paths.h"
#include "data/open_text.h"
#include "data/pair_dataset.h"
#include "hub/adapter.h"
#include "hub/tokenizer_files.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::trainer {
namespace {

nn::Handle<models::LanguageModel> declare(const models::Config& config, std::optional<float> dropout) {
  require(!models::is_image_model(config),
          "{} describes an image model, which neither reads nor writes text. Give a language model, or use fsdp eval",
          config.origin());
  return models::make_language_model(config, dropout);
}

std::string describe_columns(const data::Columns& columns) {
  std::string text;
  for (const auto& [usual, own] : columns) text += fmt::format("{}{}={}", text.empty() ? "" : ",", usual, own);
  return text.empty() ? "none" : text;
}

std::string describe_template(const models::ModelFiles& files) {
  return fmt::format("a template with hash {:08x}", derive_key(0, files.at(models::kChatTemplateFile)) >> 32);
}

std::optional<DType> dtype_in(const models::Config& config) {
  const std::map<std::string, DType> dtypes{
      {"float32", DType::kFloat32}, {"bfloat16", DType::kBFloat16}, {"float16", DType::kFloat16}};
  for (const models::Config& part : {config, models::text_config(config)}) {
    const auto found = dtypes.find(part.text("dtype", part.text("torch_dtype", "")));
    if (found != dtypes.end()) return found->second;
  }
  return std::nullopt;
}

const PreferenceDataset* as_pairs(const std::shared_ptr<const Dataset>& data) {
  return dynamic_cast<const PreferenceDataset*>(data.get());
}

}  // namespace

void refuse_image_options(const data::ImageOptions& options, std::string_view model) {
  require(!options.size && !options.random_crop && !options.random_flip,
          "{} takes no images. Leave out --image-size, --random-crop and --random-flip", model);
}

TextModel::TextModel(models::ModelSource from, Inputs inputs, const Logger& log)
    : language_model(declare(from.config, inputs.dropout)),
      text(from, language_model->vocabulary(), [log](const std::string& warning) { log.warn(warning); }),
      inputs_(std::move(inputs)) {
  name = inputs_.model;
  source = std::move(from);
  refuse_image_options(inputs_.images, name);
  if (!inputs_.chat_template.empty()) text.replace_chat_template(inputs_.chat_template);
  check_weights(language_model);
}

void TextModel::complete_model() const {
  models::keep_other_parts(*language_model, source);
  if (source.adapter) models::attach_adapter(language_model, *source.adapter);
}

Task TextModel::open_for_training(const JobState& job, const TrainOptions& options, const RunState* saved) {
  complete_model();
  if (saved != nullptr) today_ = saved->today;
  data::require_apart(inputs_.data, inputs_.val_data);
  const data::OpenedData all = open_data(job, inputs_.data);
  data_identity_ = all.identity;
  data_formats_ = all.formats;
  const bool first_version = saved != nullptr && saved->sampling == Sampling::kVersion1;
  if (first_version && all.correction) warn_of_other_samples(*all.correction, job.log());
  std::optional<int64_t> length = inputs_.seq_len;
  if (saved != nullptr && saved->fixed.contains("seq-len")) {
    // The saved length is that of the longest record, which may have a token more or fewer if it was read otherwise.
    const int64_t before = std::strtoll(saved->fixed.at("seq-len").c_str(), nullptr, 10);
    const bool reread = first_version && std::holds_alternative<data::Records>(all.data);
    if (!length || *length == before || (reread && *length > before)) length = resumed_length_ = before;
  }

  data::Data kept = all.data;
  std::optional<data::Data> held_out;
  if (inputs_.val_fraction > 0) {
    std::tie(kept, held_out) =
        data::hold_out(all.data, inputs_.val_fraction, first_version ? std::nullopt : std::optional(options.seed));
  }
  const Tail tail = first_version ? Tail::kDropped : Tail::kPadded;
  auto training = make_dataset(job, kept, length, tail);
  if (!inputs_.val_data.empty()) {
    const data::OpenedData validation = open_data(job, inputs_.val_data);
    require(std::holds_alternative<data::Pairs>(validation.data) == std::holds_alternative<data::Pairs>(kept),
            "only one of --data and --val-data holds preferences. Give both of one kind, or use --val-fraction");
    held_out = validation.data;
    val_data_identity_ = validation.identity;
  }
  return task_on(std::move(training), held_out ? make_dataset(job, *held_out, inputs_.seq_len, tail) : nullptr);
}

Task TextModel::open_for_evaluation(const JobState& job) {
  // The model would be its own reference, so make_text_dataset is left to refuse preferences.
  return task_on(make_text_dataset(job, open_data(job, inputs_.data).data, inputs_.seq_len));
}

Task TextModel::open_for_plan(const JobState& job, const TrainOptions& options) {
  if (!inputs_.data.empty()) return open_for_training(job, options, nullptr);
  complete_model();
  return task_on(
      std::make_shared<data::BlankText>(kBlankSamples, choose_length(inputs_.seq_len, usual_stream_length())));
}

RunState TextModel::describe(const Task& task) const {
  const PreferenceDataset* pairs = as_pairs(task.training);
  const int64_t longest = pairs != nullptr ? pairs->max_answer_length() : task.training->max_length();
  RunState state{.today = today_.value_or(std::tm()),
                 .fixed = {{"data", data_identity_},
                           {"format", data_formats_},
                           {"columns", describe_columns(inputs_.columns)},
                           {"val-fraction", fmt::format("{}", inputs_.val_fraction)},
                           {"seq-len", std::to_string(resumed_length_.value_or(longest))}},
                 .free = {{"dropout", inputs_.dropout ? fmt::format("{}", *inputs_.dropout) : "the model's"}},
                 .files = text.files()};
  state.fixed["chat-template"] = inputs_.chat_template.empty() ? "the model's" : describe_template(text.files());
  if (pairs != nullptr) state.free["dpo-beta"] = fmt::format("{}", dpo().beta);
  if (!val_data_identity_.empty()) state.free[kValidationData] = val_data_identity_;
  state.files[models::kConfigFile] = language_model->files.at(models::kConfigFile);
  return state;
}

data::OpenedData TextModel::open_data(const JobState& job, const std::vector<Path>& files) {
  if (!today_) today_ = data::agree_on_date(job.host());
  data::OpenedData opened = data::tokenize_files(job, files, text, inputs_.format, inputs_.columns, *today_);
  // Validation data may be a stream although the training data is records.
  require(
      inputs_.columns.empty() || files != inputs_.data || data::records_of(opened.data) != nullptr,
      "--columns has no effect on a stream of text or tokens. Leave it out, or give --format if the data is records");
  return opened;
}

Task TextModel::task_on(std::shared_ptr<const Dataset> training, std::shared_ptr<const Dataset> validation) const {
  const bool pairs = as_pairs(training) != nullptr;
  require(pairs || !inputs_.dpo_beta,
          "--dpo-beta is for --data whose records have 'chosen' and 'rejected'. Give such data, or leave it out");
  require(!pairs || inputs_.dropout.value_or(0) == 0, "DPO trains without dropout. Leave out --dropout");
  const auto twin = [model = language_model] { return model->twin(); };
  Task task = pairs ? Task::of(language_model, dpo(), twin) : Task::of(language_model, CrossEntropy(), twin);
  if (source.weights.empty()) task.missing_weights = {!source.weights_left_on_hub, dtype_in(source.config)};
  task.training = std::move(training);
  task.validation = std::move(validation);
  return task;
}

int64_t TextModel::choose_length(std::optional<int64_t> length, int64_t usual) const {
  const int64_t context = language_model->context();
  require(length.value_or(usual) <= context, "--seq-len {} is past the model's context of {}. Give {} or less",
          length.value_or(usual), context, context);
  return length.value_or(usual);
}

std::shared_ptr<const Dataset> TextModel::make_dataset(const JobState& job, const data::Data& data,
                                                       std::optional<int64_t> length, Tail tail) const {
  const auto* pairs = std::get_if<data::Pairs>(&data);
  if (pairs == nullptr) return make_text_dataset(job, data, length, tail);
  return std::make_shared<data::PairDataset>(*pairs, choose_length(length, language_model->context()),
                                             language_model->vocabulary(), job.log());
}

std::shared_ptr<const Dataset> TextModel::make_text_dataset(const JobState& job, const data::Data& data,
                                                            std::optional<int64_t> length, Tail tail) const {
  const int64_t usual = std::holds_alternative<data::Records>(data) ? language_model->context() : usual_stream_length();
  return data::make_text_dataset(data, choose_length(length, usual), language_model->vocabulary(), tail, job.host(),
                                 job.log());
}

}  // namespace fsdp::trainer
