// The commands that run a model or its tokenizer without training: fsdp eval, generate and tokenize.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "cli/check.h"
#include "cli/commands.h"

namespace fsdp::cli {
namespace {

std::string evaluation_as_json(const Evaluation& result) {
  const double perplexity = std::exp(result.loss);
  const std::string score = result.metrics.contains("accuracy")
                                ? fmt::format(R"("accuracy": {})", result.metrics.at("accuracy"))
                            : std::isfinite(perplexity) ? fmt::format(R"("perplexity": {})", perplexity)
                                                        : R"("perplexity": null)";
  return fmt::format(R"({{"loss": {}, {}, "targets": {}}})", result.loss, score, result.targets);
}

std::string evaluation_as_text(const Evaluation& result) {
  const std::string score = result.metrics.contains("accuracy")
                                ? fmt::format("accuracy {:.4f}", result.metrics.at("accuracy"))
                                : fmt::format("perplexity {:.5g}", std::exp(result.loss));
  return fmt::format("loss {:.4f}, {}, over {} {}", result.loss, score, result.targets, result.target_noun);
}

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
                     counted(records, "record"), longest);
}

}  // namespace

void run(const EvalCommand& command, Console& console) {
  Job job = console.process.connect(command.job);
  const Evaluation result = evaluate(job, command.inputs, command.options);
  console.print((command.json ? evaluation_as_json(result) : evaluation_as_text(result)) + "\n");
}

void run(const GenerateCommand& command, Console& console) {
  Job job = console.process.connect(command.job);
  const auto print = [&](std::string_view text) { console.print(text); };
  generate(job, command.model, command.prompt, print, command.options);
  console.print("\n");
}

void run(const TokenizeCommand& command, Console& console) {
  ConnectOptions here = command.job;
  if (here.device == DeviceChoice::kAuto) here.device = DeviceChoice::kCpu;
  Job job = console.process.connect(here);
  const TokenizedData data(job, command.inputs);
  if (job.rank() != 0) return;
  if (const std::optional<int64_t> records = data.records()) {
    command.json ? print_records(console, data, *records) : console.print(describe_records(data, *records));
  } else {
    command.json ? print_stream(console, data) : console.print(fmt::format("{} tokens\n", data.stream_size()));
  }
}

}  // namespace fsdp::cli
