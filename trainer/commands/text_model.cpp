#include "trainer/commands/text_model.h"

#include <array>
#include <charconv>
#include <cstdlib>
#include <cstring>

#include "fsdp/models/resnet.h"
#include "runtime/check.h"
#include "runtime/format.h"

namespace fsdp::trainer {
namespace {

/// Rank 0's, as the others may be in another zone or past midnight. SOURCE_DATE_EPOCH fixes it.
std::tm agree_on_date(Communicator& host) {
  const char* fixed = std::getenv("SOURCE_DATE_EPOCH");
  std::time_t time = std::time(nullptr);
  std::tm day{};
  if (fixed == nullptr || *fixed == '\0') {
    localtime_r(&time, &day);
  } else {
    const auto [end, error] = std::from_chars(fixed, fixed + std::strlen(fixed), time);
    require(error == std::errc() && *end == '\0' && gmtime_r(&time, &day) != nullptr,
            "SOURCE_DATE_EPOCH is {}. Set it to seconds since 1970, or unset it", quote(fixed));
  }
  std::array<int32_t, 4> fields{day.tm_mday, day.tm_mon, day.tm_year, day.tm_wday};
  host.broadcast(Tensor::borrow(fields), 0, "the date").wait();
  return {.tm_mday = fields[0], .tm_mon = fields[1], .tm_year = fields[2], .tm_wday = fields[3]};
}

nn::Handle<models::LanguageModel> declare(const models::Config& config, std::optional<float> dropout) {
  require(!models::is_image_model(config),
          "{} describes an image model, which neither reads nor writes text. Give a language model, or use fsdp eval",
          config.origin());
  return models::make_language_model(config, dropout);
}

}  // namespace

void refuse_image_options(const ImageOptions& options, std::string_view model) {
  require(!options.any(), "{} takes no images. Leave out --image-size, --random-crop and --random-flip", model);
}

TextModel::TextModel(models::ModelSource from, const Logger& log, std::optional<float> dropout)
    : DeclaredModel(std::move(from)),
      model(declare(source.config, dropout)),
      text(source, model->vocabulary(), [log](const std::string& warning) { log.warn(warning); }) {
  open_weights();
}

Tasks TextModel::open_for_training(const TrainOptions& options, const Rank& rank, const RunState* saved) {
  refuse_image_options(options.step.images, options.model);
  if (saved != nullptr) today_ = saved->today;
  const data::OpenedData all = open_data(options.data, options.format, rank);
  data_identity_ = all.identity;
  data_formats_ = all.formats;
  std::optional<int64_t> length = options.step.seq_len;
  const bool first_version = saved != nullptr && saved->sampling == Sampling::kVersion1;
  if (first_version && all.correction) warn_of_other_samples(*all.correction, rank.log());
  if (saved != nullptr) {
    if (const auto found = saved->fixed.find("seq-len"); found != saved->fixed.end()) {
      // The saved length is that of the longest record, which may have a token more or fewer if it was read otherwise.
      const int64_t before = std::strtoll(found->second.c_str(), nullptr, 10);
      const bool reread = first_version && std::holds_alternative<data::Records>(all.data);
      if (!length || *length == before || (reread && *length > before)) length = resumed_length_ = before;
    }
  }
  using enum NextTokenTask::Tail;
  const auto training_on = [&](const data::Data& data) {
    return make_task(data, rank, length, first_version ? kDropped : kPadded);
  };
  const auto validation_on = [&](const data::Data& data) {
    return make_task(data, rank, options.step.seq_len, kPadded);
  };
  if (!options.val_data.empty()) {
    return {training_on(all.data), validation_on(open_data(options.val_data, options.format, rank).data)};
  }
  if (options.val_fraction == 0) return {training_on(all.data)};
  const auto [kept, held_out] =
      data::hold_out(all.data, options.val_fraction, first_version ? std::nullopt : std::optional(options.step.seed));
  return {training_on(kept), validation_on(held_out)};
}

std::unique_ptr<Task> TextModel::open_for_evaluation(const EvalOptions& options, const Rank& rank) {
  refuse_image_options(options.images, options.model);
  return make_task(open_data(options.data, options.format, rank).data, rank, options.seq_len,
                   NextTokenTask::Tail::kPadded);
}

std::unique_ptr<PlannableTask> TextModel::open_blank(const StepOptions& options, int64_t samples) {
  refuse_image_options(options.images, source.config.origin());
  return std::make_unique<BlankTextTask>(model, samples, options.seq_len.value_or(default_stream_length()));
}

RunState TextModel::describe(const TrainOptions& options, const Task& training) const {
  RunState state{.today = today_.value_or(std::tm()),
                 .fixed = {{"data", data_identity_},
                           {"format", data_formats_},
                           {"seq-len", std::to_string(resumed_length_.value_or(training.length()))}},
                 .free = {{"dropout", options.step.dropout ? fmt::format("{}", *options.step.dropout) : "the model's"}},
                 .files = text.files()};
  state.files[models::kConfigFile] = model->files.at(models::kConfigFile);
  return state;
}

data::OpenedData TextModel::open_data(const std::vector<std::string>& paths, std::optional<data::DataFormat> format,
                                      const Rank& rank) {
  for (const std::string& path : paths) {
    std::error_code unreadable;  // Opening it gives the reason.
    require(!std::filesystem::is_directory(path, unreadable),
            "{} is a folder, but a language model reads files. Give --data once for each. For images, give a model "
            "such as resnet18",
            path);
  }
  const data::CacheOptions cache{.folder = data::default_cache_folder(),
                                 .threads = rank.threads(),
                                 .writes = rank.first_on_host(),
                                 .log = rank.log()};
  if (!today_) today_ = agree_on_date(rank.host());
  return data::open_data(paths, text, rank.host(), {format, *today_, cache});
}

std::unique_ptr<PlannableTask> TextModel::make_task(const data::Data& data, const Rank& rank,
                                                    std::optional<int64_t> length, NextTokenTask::Tail tail) const {
  if (const auto* records = std::get_if<data::Records>(&data)) {
    const int64_t limit = length.value_or(model->context());
    auto task = std::make_unique<RecordTask>(model, *records, limit);
    if (const std::string losses = records->describe_losses(limit); !losses.empty()) rank.log().warn(losses);
    return task;
  }
  auto task = std::make_unique<NextTokenTask>(model, std::get<data::TokenStream>(data),
                                              length.value_or(default_stream_length()), tail);
  task->check_tokens(rank.host());
  return task;
}

}  // namespace fsdp::trainer
