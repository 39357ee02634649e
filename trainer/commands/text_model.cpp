#include "trainer/commands/text_model.h"

#include <array>
#include <charconv>
#include <cstdlib>
#include <cstring>

#include "models/image_config.h"
#include "runtime/check.h"
#include "runtime/format.h"
#include "runtime/hash.h"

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

/// Checkpoints keep this text and compare it, so it never changes.
std::string describe_data(const Path& path) {
  constexpr int64_t kMaxReadBytes = int64_t{4} << 30;
  const File file(path, File::Mode::kRead);
  if (file.size() > kMaxReadBytes) return fingerprint(file.map().bytes());
  return fmt::format("{} bytes with hash {:016x}", file.size(), checksum(file));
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
    : DeclaredModel(std::move(from)), model(declare(source.config, dropout)), text(source, model->vocabulary(), log) {
  weights = source.open_weights(*model);
}

Tasks TextModel::open_for_training(const TrainOptions& options, const Rank& rank, const RunState* saved) {
  refuse_image_options(options.step.images, options.model);
  if (saved != nullptr) today_ = saved->today;
  const int64_t length = options.step.seq_len.value_or(default_length());
  const auto task_on = [&](const Data& data) { return make_task(data, rank, length); };
  const Data all = open_data(options.data, rank, length);
  if (!options.val_data.empty()) return {task_on(all), task_on(open_data(options.val_data, rank, length))};
  if (options.val_fraction == 0) return {task_on(all)};
  const auto [kept, held_out] = hold_out(all, options.val_fraction);
  return {task_on(kept), task_on(held_out)};
}

std::unique_ptr<Task> TextModel::open_for_evaluation(const EvalOptions& options, const Rank& rank) {
  refuse_image_options(options.images, options.model);
  const int64_t length = options.seq_len.value_or(default_length());
  return make_task(open_data(options.data, rank, length), rank, length);
}

std::unique_ptr<PlannableTask> TextModel::open_blank(const StepOptions& options, int64_t samples) {
  refuse_image_options(options.images, source.config.origin());
  return std::make_unique<BlankTextTask>(model, samples, options.seq_len.value_or(default_length()));
}

RunState TextModel::describe(const TrainOptions& options, const Task& training) const {
  RunState state{.today = today_.value_or(std::tm()),
                 .fixed = {{"data", describe_data(options.data)}, {"seq-len", std::to_string(training.length())}},
                 .free = {{"dropout", options.step.dropout ? fmt::format("{}", *options.step.dropout) : "the model's"}},
                 .files = text.files()};
  state.files[models::kConfigFile] = models::exported_config(*model, source.config);
  return state;
}

Data TextModel::open_data(const std::string& path, const Rank& rank) {
  std::error_code unreadable;  // Opening it gives the reason.
  require(!std::filesystem::is_directory(path, unreadable),
          "{} is a folder, but a language model reads one file. For images, give a model such as resnet18", path);
  const CacheOptions cache{
      .folder = default_cache_folder(), .threads = rank.threads(), .writes = rank.first_on_host(), .log = rank.log()};
  if (!today_) today_ = agree_on_date(rank.host());
  return trainer::open_data(path, text, *today_, rank.host(), cache);
}

Data TextModel::open_data(const std::string& path, const Rank& rank, int64_t length) {
  Data data = open_data(path, rank);
  if (const auto* records = std::get_if<Records>(&data)) {
    if (const std::string losses = records->describe_losses(length); !losses.empty()) rank.log().warn(losses);
  }
  return data;
}

std::unique_ptr<PlannableTask> TextModel::make_task(const Data& data, const Rank& rank, int64_t length) const {
  if (const auto* records = std::get_if<Records>(&data)) return std::make_unique<RecordTask>(model, *records, length);
  auto task = std::make_unique<NextTokenTask>(model, std::get<TokenStream>(data), length);
  task->check_tokens(rank.host());
  return task;
}

}  // namespace fsdp::trainer
