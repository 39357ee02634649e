// fsdp eval.
#include <fmt/format.h>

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

}  // namespace

void run(const EvalCommand& command, Console& console) {
  Job job = console.process.connect(command.job);
  const Evaluation result = evaluate(job, command.inputs, command.options);
  console.print((command.json ? evaluation_as_json(result) : evaluation_as_text(result)) + "\n");
}

}  // namespace fsdp::cli
