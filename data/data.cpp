#include "data/data.h"

#include <algorithm>

#include "collectives/agreement.h"
#include "data/json_lines.h"
#include "data/lower_case.h"
#include "data/sample_order.h"
#include "data/text_encoding.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

JsonLinesEncoding::Chats find_chat_format(ModelTokenizer& model, const std::tm& today) {
  try {
    return {.format = ChatFormat(model.chat_template(), model.tokenizer(), today)};
  } catch (const Error& error) {
    return {.why_not = error.what()};
  }
}

/// Checkpoints keep this text and compare it, so it never changes.
std::string identify(const SharedBytes& file) {
  constexpr size_t kMaxReadBytes = size_t{4} << 30;
  if (file.size() > kMaxReadBytes) return fingerprint(file.bytes());
  return fmt::format("{} bytes with hash {:016x}", file.size(), checksum(file.bytes()));
}

/// Says what was read: "7 chats", or "950 tokens of uint16".
std::string describe_contents(const Data& data, std::string_view format, ModelTokenizer& model) {
  if (const Records* records = records_of(data)) return JsonLinesEncoding::describe(*records);
  const int64_t size = std::get<TokenStream>(data).size();
  if (format == "text") return counted(size, model.tokenizer().is_bytes() ? "byte" : "token");
  return counted(size, "token") +
         (format.starts_with("uint") || format == "int64" ? fmt::format(" of {}", format) : "");
}

/// Returns the word of --format that a checkpoint keeps. JSON Lines is JSON too, so the two have one word.
std::string_view recorded_format(const DataFile& file, const Data& data) {
  if (file.format() == Format::kJson) return "jsonl";
  if (!file.is_tokens() || file.format() == Format::kNumpy) return name_of(file.format());
  const int width = std::get<TokenStream>(data).width();
  return width == 2 ? "uint16" : width == 4 ? "uint32" : "int64";
}

/// Turns one file after another into tokens, for one model.
class FileReader {
 public:
  FileReader(ModelTokenizer& model, const DataOptions& options, TokenCache& cache)
      : model_(model), options_(options), cache_(cache) {}

  Data read(const DataFile& file) {
    if (file.is_tokens()) return file.as_tokens(cache_.contents(file));
    const Tokenizer& tokenizer = model_.tokenizer();
    if (file.format() == Format::kText) {
      if (tokenizer.is_bytes()) return TokenStream(cache_.contents(file), 1, file.name());
      const TextEncoding encoding(tokenizer);
      return TokenStream(cache_.encode(file, encoding), encoding.width(), file.name());
    }
    if (!records_) {
      records_.emplace(tokenizer, model_.end_of_text(), find_chat_format(model_, options_.today), options_.columns);
    }
    Records records(cache_.encode(file, *records_), file.name());
    return JsonLinesEncoding::has_preferences(records) ? Data(Pairs{records}) : Data(records);
  }

 private:
  ModelTokenizer& model_;
  const DataOptions& options_;
  TokenCache& cache_;
  std::optional<JsonLinesEncoding> records_;
};

/// Adds a word to a list that has it not yet.
void add_once(std::string& list, std::string_view word, std::string_view separator) {
  if (list.find(word) == std::string::npos) list.append(list.empty() ? "" : separator).append(word);
}

/// `format` is how the file is read now, in the words of --format.
std::optional<std::string> explain_correction(std::string_view bytes, const Path& path, std::string_view format,
                                              ModelTokenizer& model) {
  constexpr size_t kBytesOnceExamined = size_t{64} << 10;
  const std::string extension = lower_case(path.extension());
  const bool named_as_records = extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
  if (format == "csv" || format == "tsv") return "it read this table as plain text, as --format text does";
  if (format != "jsonl" && format != "text") return {};
  if (extension == ".bin") return "it took the text in a .bin file for tokens, as --format uint16 does";
  if (format == "jsonl") {
    if (!named_as_records) return "it read these records as plain text, as --format text does";
    if (model.tokenizer().is_bytes()) {
      return "it ignored keys such as weight, kept records without targets, and put no zero byte after a chat";
    }
    return "it tokenized a prompt apart from its completion, ignored keys such as weight, could double special tokens, "
           "and kept records without targets";
  }
  if (const size_t first = bytes.find('\r'); first != std::string_view::npos && first >= kBytesOnceExamined) {
    return "it kept carriage returns that begin after the first 64 KiB";
  }
  const Tokenizer& tokenizer = model.tokenizer();
  const std::string_view start = bytes.substr(0, kMaxAddedTokenBytes);
  if (!tokenizer.prefix().empty() && start.find(tokenizer.decode(tokenizer.prefix()[0])) != std::string_view::npos) {
    return "it doubled the special token that the text begins with";
  }
  if (model.amends_tokenizer_file()) return "it ignored the tokens that are declared only beside tokenizer.json";
  return {};
}

Data join(const std::vector<Data>& files, std::span<const std::string> paths) {
  if (files.size() == 1) return files.front();
  const std::string name = fmt::format("{} with {}", paths.front(), counted(std::ssize(paths) - 1, "other file"));
  std::vector<TokenStream> streams;
  std::vector<Records> records;
  for (const Data& file : files) {
    records_of(file) != nullptr ? records.push_back(*records_of(file)) : streams.push_back(std::get<TokenStream>(file));
  }
  if (records.empty()) return TokenStream::join(streams, name);
  const Records all = Records::join(records, name);
  return std::holds_alternative<Pairs>(files.front()) ? Data(Pairs{all}) : Data(all);
}

}  // namespace

const Records* records_of(const Data& data) {
  const auto* pairs = std::get_if<Pairs>(&data);
  return pairs != nullptr ? &pairs->answers : std::get_if<Records>(&data);
}

OpenedData open_data(std::span<const std::string> paths, ModelTokenizer& model, Communicator& ranks,
                     const DataOptions& options) {
  constexpr size_t kMostFilesToLog = 8, kMostFilesToList = 256;
  require_agreement(ranks, "the data", counted(std::ssize(paths), "file"));
  const Logger& log = options.cache.log;
  const bool many = paths.size() > kMostFilesToLog;
  TokenCache cache(ranks, options.cache, many);
  FileReader reader(model, options, cache);
  Progress progress;
  std::vector<Data> files;
  std::string identity, formats, readings;
  std::optional<std::string> correction;
  for (const std::string& path : paths) {
    const SharedBytes bytes = SharedBytes::open(path, SharedBytes::kMostToCopy / std::ssize(paths));
    const DataFile file(bytes, path, options.format, options.columns);
    const Data& data = files.emplace_back(reader.read(file));
    require(std::holds_alternative<Pairs>(data) == std::holds_alternative<Pairs>(files.front()),
            "of {} and {}, only one holds preferences, and a run learns either from those or from the other. Give "
            "files of one kind",
            paths.front(), path);
    require(data.index() == files.front().index(),
            "of {} and {}, one holds records and the other a stream of text or tokens, and they cannot be mixed. "
            R"(Give files of one kind, or write the text as records such as {{"text": "..."}})",
            paths.front(), path);
    if (ranks.rank() == 0) identity += (identity.empty() ? "" : ", ") + identify(bytes);
    bytes.require_unchanged();
    const std::string_view format = recorded_format(file, data);
    add_once(formats, format, ", ");
    add_once(readings, file.describe(), " and ");
    if (!correction && !file.is_packed()) correction = explain_correction(bytes.text(), path, format, model);
    if (!many)
      log.info(fmt::format("read {} as {}: {}", path, file.describe(), describe_contents(data, format, model)));
    if (many && progress.is_due()) log.info(fmt::format("read {} of {} files", files.size(), paths.size()));
  }
  cache.trim();

  Data all = join(files, paths);
  if (many) {
    log.info(fmt::format("read {} files, from {} to {}, as {}: {}", paths.size(), paths.front(), paths.back(), readings,
                         describe_contents(all, formats, model)));
  }
  if (paths.size() > kMostFilesToList && ranks.rank() == 0) {
    identity = fmt::format("{} files with hash {:016x}", paths.size(), derive_key(0, identity));
  }
  return {std::move(all), identity, formats, correction};
}

std::pair<Data, Data> hold_out(const Data& data, double fraction, std::optional<uint64_t> seed) {
  const std::string name = std::visit([](const auto& all) { return all.name(); }, data);
  const std::string kept_name = fmt::format("the part of {} that --val-fraction leaves for training", name);
  const std::string held_name = fmt::format("the part of {} that --val-fraction holds out", name);
  const auto kept_of = [&](int64_t size) { return static_cast<int64_t>(static_cast<double>(size) * (1 - fraction)); };
  if (const auto* stream = std::get_if<TokenStream>(&data)) {
    const int64_t kept = kept_of(stream->size());
    return {stream->slice(0, kept, kept_name), stream->slice(kept, stream->size() - kept, held_name)};
  }
  const Records& records = *records_of(data);
  const int64_t each = std::holds_alternative<Pairs>(data) ? 2 : 1;
  std::vector<bool> held(records.size() / each);
  if (seed) {
    const SampleOrder order(std::ssize(held), derive_key(*seed, "validation"));
    for (int64_t i = 0; i < share_of(std::ssize(held), fraction); ++i) held[order[i]] = true;
  } else {
    std::fill(held.begin() + kept_of(std::ssize(held)), held.end(), true);
  }
  const auto part = [&](bool held_out, const std::string& part_name) {
    const Records chosen = records.select([&](int64_t record) { return held[record / each] == held_out; }, part_name);
    return each == 2 ? Data(Pairs{chosen}) : Data(chosen);
  };
  return {part(false, kept_name), part(true, held_name)};
}

}  // namespace fsdp::data
