// fsdp tokenize, which shows what a model would get from some data.
#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "cli/check.h"
#include "cli/commands.h"

namespace fsdp::cli {
namespace {

void print_stream(const Console& console, const TokenizedData& data) {
  constexpr int64_t kPiece = 1 << 16;
  console.print(R"({"input_ids": [)");
  for (int64_t done = 0; done < data.stream_size(); done += kPiece) {
    const std::vector<int32_t> tokens = data.read_stream(done, std::min(kPiece, data.stream_size() - done));
    console.print(fmt::format("{}{}", done == 0 ? "" : ", ", fmt::join(tokens, ", ")));
  }
  console.print("]}\n");
}

void print_records(const Console& console, const TokenizedData& data, int64_t records) {
  for (int64_t index = 0; index < records; ++index) {
    const auto [ids, labels] = data.read_record(index);
    console.print(
        fmt::format(R"({{"input_ids": [{}], "labels": [{}]}}{})", fmt::join(ids, ", "), fmt::join(labels, ", "), '\n'));
  }
}

std::string describe_records(const TokenizedData& data, int64_t records) {
  int64_t tokens = 0, targets = 0, longest = 0;
  for (int64_t index = 0; index < records; ++index) {
    const std::vector<int32_t> labels = data.read_record(index).labels;
    tokens += std::ssize(labels);
    targets += std::ssize(labels) - std::ranges::count(labels, kIgnoreTarget);
    longest = std::max(longest, std::ssize(labels));
  }
  return fmt::format("{} tokens, of which {} are targets, in {} of up to {}\n", tokens, targets,
                     counted(records, data.has_preferences() ? "answer" : "record"), longest);
}

/// Consecutive tokens that are all targets, or all context.
struct TokenRun {
  bool is_target;
  std::string text;
};

std::vector<TokenRun> split_into_runs(const TokenizedData& data, const TokenizedData::Record& record) {
  std::vector<TokenRun> runs;
  for (size_t i = 0; i < record.input_ids.size(); ++i) {
    const bool is_target = record.labels[i] != kIgnoreTarget;
    if (runs.empty() || runs.back().is_target != is_target) runs.push_back({is_target, ""});
    const std::string text = data.decode(record.input_ids[i]);
    runs.back().text += text.empty() ? fmt::format("<id {}>", record.input_ids[i]) : text;
  }
  return runs;
}

/// Returns the size of the UTF-8 character that starts the text, or 0 if its bytes are none.
size_t character_bytes(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  const auto size = static_cast<size_t>(std::countl_one(lead));
  if (size < 2 || size > 4 || size > text.size()) return 0;
  char32_t code = lead & (0x7F >> size);
  for (const char byte : text.substr(1, size - 1)) {
    if ((byte & 0xC0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3F);
  }
  const char32_t lowest = size == 2 ? 0x80 : size == 3 ? 0x800 : 0x10000;
  return code >= lowest && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF) ? size : 0;
}

/// fmt knows which characters are printable, but version 9 aborts on one that is cut short, as tokens may leave it.
std::string escape(std::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    const size_t size = character_bytes(text);
    if (size == 0) {
      escaped += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    } else {
      const std::string quoted = fmt::format("{:?}", text.substr(0, size));
      escaped.append(quoted, 1, quoted.size() - 2);
    }
    text.remove_prefix(std::max<size_t>(size, 1));
  }
  return escaped;
}

/// Each line is labelled, and its text is quoted and escaped. So nothing in the data can pass for a label or reach the
/// terminal as a control, and white space at the edge of a target shows.
std::string show_lines(bool is_target, std::string_view text) {
  std::string lines;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find_first_not_of('\n', text.find('\n')));
    lines += fmt::format("  {} \"{}\"\n", is_target ? "TARGET " : "context", escape(line));
    text.remove_prefix(line.size());
  }
  return lines;
}

/// Masks go wrong where runs meet, so a long run loses its middle.
std::string show_run(const TokenRun& run) {
  constexpr size_t kMostBytes = 900, kEndBytes = 300;
  const std::string_view text = run.text;
  if (text.size() <= kMostBytes) return show_lines(run.is_target, text);
  const auto character_at = [&](size_t offset) {
    for (int back = 0; back < 3 && (text[offset] & 0xC0) == 0x80; ++back) --offset;
    return offset;
  };
  const size_t head = character_at(kEndBytes), tail = character_at(text.size() - kEndBytes);
  return show_lines(run.is_target, text.substr(0, head)) + fmt::format("          ... {} more bytes\n", tail - head) +
         show_lines(run.is_target, text.substr(tail));
}

std::string show_sample(const TokenizedData& data, const TokenizedData::Record& record) {
  constexpr size_t kMostRuns = 24, kEndRuns = 8;
  const std::vector<TokenRun> runs = split_into_runs(data, record);
  std::string shown;
  for (size_t i = 0; i < runs.size(); ++i) {
    if (i == kEndRuns && runs.size() > kMostRuns) {
      shown += fmt::format("          ... {} more runs of context and targets\n", runs.size() - 2 * kEndRuns);
      i = runs.size() - kEndRuns;
    }
    shown += show_run(runs[i]);
  }
  return shown;
}

void show_records(const Console& console, const TokenizedData& data, int64_t records) {
  const bool pairs = data.has_preferences();
  for (int64_t index = 0; index < std::min<int64_t>(records, pairs ? 6 : 5); ++index) {
    const std::string name = pairs ? fmt::format("pair {}, {}", index / 2 + 1, index % 2 == 0 ? "chosen" : "rejected")
                                   : fmt::format("record {}", index + 1);
    const TokenizedData::Record record = data.read_record(index);
    const int64_t tokens = std::ssize(record.labels);
    console.print(fmt::format("{}: {}, {}\n{}\n", name, counted(tokens, "token"),
                              counted(tokens - std::ranges::count(record.labels, kIgnoreTarget), "target"),
                              show_sample(data, record)));
  }
}

/// Every token of a stream but the first is a target, wherever training cuts it.
void show_stream(const Console& console, const TokenizedData& data) {
  constexpr int64_t kMostTokens = 200;
  const std::vector<int32_t> tokens = data.read_stream(0, std::min(kMostTokens, data.stream_size()));
  TokenizedData::Record start{tokens, tokens};
  if (!tokens.empty()) start.labels.front() = kIgnoreTarget;
  console.print(
      fmt::format("the stream's first {}\n{}\n", counted(std::ssize(tokens), "token"), show_sample(data, start)));
}

}  // namespace

void run(const TokenizeCommand& command, Console& console) {
  ConnectOptions here = command.job;
  if (here.device == DeviceChoice::kAuto) here.device = DeviceChoice::kCpu;
  Job job = console.process.connect(here);
  const TokenizedData data(job, command.inputs);
  if (job.rank() != 0) return;
  if (const std::optional<int64_t> records = data.records()) {
    if (command.show) show_records(console, data, *records);
    command.json ? print_records(console, data, *records) : console.print(describe_records(data, *records));
  } else {
    if (command.show) show_stream(console, data);
    command.json ? print_stream(console, data) : console.print(fmt::format("{} tokens\n", data.stream_size()));
  }
}

}  // namespace fsdp::cli
