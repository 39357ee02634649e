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

std::optional<int> token_width(std::optional<Format> format) {
  if (format == Format::kUInt16) return 2;
  if (format == Format::kUInt32) return 4;
  return format == Format::kInt64 ? std::optional(8) : std::nullopt;
}

struct OpenedFile {
  Data data;
  std::string_view format;
  std::string reading;  // The log says with this how the file was read.
};

OpenedFile open_file(const SharedBytes& bytes, const std::string& path, ModelTokenizer& model, Communicator& ranks,
                     const DataOptions& options) {
  if (options.format ? token_width(options.format).has_value() : holds_tokens(bytes.text(), path)) {
    const TokenStream tokens = TokenStream::parse(bytes, path, token_width(options.format));
    const std::string_view format = tokens.width() == 2 ? "uint16" : tokens.width() == 4 ? "uint32" : "int64";
    return {tokens, format,
            fmt::format("{} tokens of {}{}", tokens.size(), format,
                        TokenStream::has_header(bytes.text()) ? ", after llm.c's header" : "")};
  }

  const TextFile file = TextFile::decode(bytes, path);
  require(!file.text().empty(), "{} is empty. Give a file with data in it", file.name);
  const Format format = options.format ? *options.format : recognise_text(file.text(), path);
  const Tokenizer& tokenizer = model.tokenizer();
  if (format == Format::kJsonLines) {
    const JsonLinesEncoding encoding(tokenizer, model.end_of_text(), find_chat_format(model, options.today),
                                     options.columns);
    const Records records(encode_cached(file, encoding, ranks, options.cache), file.name);
    return {records, "jsonl", fmt::format("JSON Lines{}: {}", file.conversion, JsonLinesEncoding::describe(records))};
  }
  const TextEncoding encoding(tokenizer);
  const TokenStream tokens =
      tokenizer.is_bytes() ? TokenStream(file.contents, 1, path)
                           : TokenStream(encode_cached(file, encoding, ranks, options.cache), encoding.width(), path);
  return {tokens, "text",
          fmt::format("plain text{}: {}", file.conversion,
                      counted(tokens.size(), tokenizer.is_bytes() ? "byte" : "token"))};
}

/// `format` is how the file is read now, in the words of --format.
std::optional<std::string> explain_correction(std::string_view bytes, const Path& path, std::string_view format,
                                              ModelTokenizer& model) {
  constexpr size_t kBytesOnceExamined = size_t{64} << 10;
  const std::string extension = lower_case(path.extension());
  const bool named_as_records = extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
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

template <class Kind>
Kind join(const std::vector<Data>& files, std::span<const std::string> paths) {
  std::vector<Kind> parts;
  for (const Data& file : files) {
    require(std::holds_alternative<Kind>(file),
            "of {} and {}, one holds records and the other a stream of text or tokens, and they cannot be mixed. "
            R"(Write the text as records such as {{"text": "..."}})",
            paths.front(), paths[parts.size()]);
    parts.push_back(std::get<Kind>(file));
  }
  if (parts.size() == 1) return parts.front();
  return Kind::join(parts, fmt::format("{} with {}", paths.front(), counted(std::ssize(paths) - 1, "other file")));
}

}  // namespace

OpenedData open_data(std::span<const std::string> paths, ModelTokenizer& model, Communicator& ranks,
                     const DataOptions& options) {
  require_agreement(ranks, "the data", counted(std::ssize(paths), "file"));
  std::vector<Data> files;
  std::string identity, formats;
  std::optional<std::string> correction;
  for (const std::string& path : paths) {
    const SharedBytes bytes = SharedBytes::open(path, SharedBytes::kMostToCopy / std::ssize(paths));
    OpenedFile file = open_file(bytes, path, model, ranks, options);
    if (ranks.rank() == 0) identity += (files.empty() ? "" : ", ") + identify(bytes);
    bytes.require_unchanged();
    if (formats.find(file.format) == std::string::npos) formats.append(files.empty() ? "" : ", ").append(file.format);
    options.cache.log.info(fmt::format("read {} as {}", path, file.reading));
    if (!correction) correction = explain_correction(bytes.text(), path, file.format, model);
    files.push_back(std::move(file.data));
  }
  if (std::holds_alternative<Records>(files.front()))
    return {join<Records>(files, paths), identity, formats, correction};
  return {join<TokenStream>(files, paths), identity, formats, correction};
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
  const auto& records = std::get<Records>(data);
  std::vector<bool> held(records.size());
  if (seed) {
    const SampleOrder order(records.size(), derive_key(*seed, "validation"));
    for (int64_t i = 0; i < share_of(records.size(), fraction); ++i) held[order[i]] = true;
  } else {
    std::fill(held.begin() + kept_of(records.size()), held.end(), true);
  }
  return {records.select([&](int64_t record) { return !held[record]; }, kept_name),
          records.select([&](int64_t record) -> bool { return held[record]; }, held_name)};
}

}  // namespace fsdp::data
