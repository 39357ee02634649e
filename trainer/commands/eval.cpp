#include <fmt/core.h>

#include <cmath>

#include "trainer/commands/declared_model.h"

namespace fsdp::trainer {
namespace {

std::string report(const Evaluation& result, int64_t targets, std::string_view noun, bool json) {
  const double loss = result.loss;
  if (const auto& accuracy = result.accuracy) {
    return json ? fmt::format(R"({{"loss": {}, "accuracy": {}, "targets": {}}})", loss, *accuracy, targets)
                : fmt::format("loss {:.4f}, accuracy {:.4f}, over {} {}", loss, *accuracy, targets, noun);
  }
  const double perplexity = std::exp(loss);
  if (!json) return fmt::format("loss {:.4f}, perplexity {:.5g}, over {} {}", loss, perplexity, targets, noun);
  const std::string number = std::isfinite(perplexity) ? fmt::format("{}", perplexity) : "null";
  return fmt::format(R"({{"loss": {}, "perplexity": {}, "targets": {}}})", loss, number, targets);
}

}  // namespace

void run(const EvalOptions& options, MpiJob& job) {
  Rank rank(job, options.job);
  const std::unique_ptr<DeclaredModel> declared = DeclaredModel::find(options.model, rank.log());
  const std::unique_ptr<Task> task = declared->open_for_evaluation(options, rank);
  declared->load_for_inference(rank, options.param_dtype);

  const Evaluation result = evaluate(rank.context(), *task, options.micro_batch.value_or(task->usual_micro_batch()));
  print(job, report(result, count_targets(*task), task->target_noun(), options.json) + "\n");
}

}  // namespace fsdp::trainer
