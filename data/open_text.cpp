#include "data/open_text.h"

#include <array>
#include <charconv>
#include <cstdlib>
#include <cstring>

#include "collectives/agreement.h"
#include "data/data_paths.h"
#include "data/pair_dataset.h"
#include "data/text_datasets.h"
#include "data/tokenizer/access.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {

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

OpenedData tokenize_files(const JobState& job, const std::vector<Path>& files, ModelTokenizer& tokenizer,
                          std::optional<Format> format, const Columns& columns, const std::tm& today) {
  require(!files.empty(), "no data is given. Name at least one file");
  std::vector<std::string> found;
  together(job.host(), "data files found", [&] { found = find_data_files(files, job.log()); });
  const CacheOptions cache{.folder = default_cache_folder(),
                           .threads = job.threads(),
                           .writes = job.topology().local_rank == 0,
                           .log = job.log(),
                           .limit_bytes = default_cache_limit()};
  return open_data(found, tokenizer, job.host(), {format, today, cache, columns});
}

namespace {

OpenedData open_for(const JobState& job, const std::vector<Path>& files, const fsdp::Tokenizer& tokenizer,
                    const TextOptions& options) {
  require(options.seq_len >= 1, "seq_len is {}. Give 1 or more", options.seq_len);
  return tokenize_files(job, files, TokenizerAccess::model(tokenizer), options.format, options.columns,
                        agree_on_date(job.host()));
}

}  // namespace

std::unique_ptr<PreferenceDataset> open_preferences(Job& job, const std::vector<Path>& files,
                                                    const fsdp::Tokenizer& tokenizer, const TextOptions& options) {
  const JobState& state = JobAccess::state(job);
  const OpenedData opened = open_for(state, files, tokenizer, options);
  const auto* pairs = std::get_if<Pairs>(&opened.data);
  require(pairs != nullptr, "{} has no records with 'chosen' and 'rejected'. Name those columns, or use open_text",
          files.front().string());
  auto dataset = std::make_unique<PairDataset>(*pairs, options.seq_len, tokenizer.size(), state.log());
  dataset->identity = opened.identity;
  return dataset;
}

std::unique_ptr<SequenceDataset> open_text(Job& job, const std::vector<Path>& files, const fsdp::Tokenizer& tokenizer,
                                           const TextOptions& options) {
  const JobState& state = JobAccess::state(job);
  const OpenedData opened = open_for(state, files, tokenizer, options);
  auto dataset = make_text_dataset(opened.data, options.seq_len, tokenizer.size(), StreamDataset::Tail::kPadded,
                                   state.host(), state.log());
  dataset->identity = opened.identity;
  return dataset;
}

}  // namespace fsdp::data
