#include "cli/other_trainers.h"

#include <fmt/core.h>

#include <array>

namespace fsdp::cli {
namespace {

/// The names that lead to one counterpart have spaces between them.
constexpr auto kCounterparts = std::to_array<std::pair<std::string_view, Counterpart>>({
    {"--learning-rate", {"--lr"}},
    {"--lr-scheduler-type", {"--schedule"}},
    {"--warmup-steps", {"--warmup"}},
    {"--warmup-ratio", {"--warmup", "Give --warmup as a percentage, such as 3%"}},
    {"--num-train-epochs", {"--epochs"}},
    {"--max-steps", {"--steps"}},
    {"--max-grad-norm", {"--clip"}},
    {"--optim", {"--optimizer"}},
    {"--adam-beta1 --adam-beta2", {"--betas", "Give both as in --betas 0.9 0.999"}},
    {"--model-name-or-path --model-name", {"--model"}},
    {"--dataset-name --dataset --train-file --data-files", {"--data", "Give --data, with files on this machine"}},
    {"--eval-dataset --validation-file", {"--val-data"}},
    {"--validation-split-percentage", {"--val-fraction", "Give --val-fraction, such as 0.05"}},
    {"--dataset-text-field", {"--columns", "Give --columns text=NAME"}},
    {"--chat-template-path", {"--chat-template"}},
    {"--output-dir", {"--out"}},
    {"--overwrite-output-dir", {"--overwrite"}},
    {"--resume-from-checkpoint", {"--resume", "Give --resume, with the run's folder as --out"}},
    {"--max-length --max-seq-length --block-size", {"--seq-len"}},
    {"--data-seed", {"--seed"}},
    {"--per-device-train-batch-size",
     {"--global-batch",
      "Give --global-batch, which is this times the ranks times the accumulation steps. --micro-batch is "
      "the samples in one forward pass, and is chosen for the memory"}},
    {"--gradient-accumulation-steps --batch-size",
     {"--global-batch",
      "Give --global-batch, the samples in a step over all ranks. Gradients accumulate as the memory "
      "requires"}},
    {"--per-device-eval-batch-size", {"--micro-batch", "Evaluation follows --micro-batch"}},
    {"--use-peft --use-lora", {"--lora", "Give --lora with the rank, such as --lora 16"}},
    {"--lora-r --lora-rank", {"--lora"}},
    {"--lora-target-modules --target-modules", {"--lora-targets"}},
    {"--load-in-4bit --bnb-4bit-quant-type", {"--quantize", "Give --quantize nf4"}},
    {"--beta", {"--dpo-beta"}},
    {"--gradient-checkpointing", {"--recompute"}},
    {"--bf16 --fp16 --dtype --torch-dtype", {"--param-dtype", "Give --param-dtype bf16, fp16 or fp32"}},
    {"--use-cpu --no-cuda", {"--device", "Give --device cpu"}},
    {"--eval-steps", {"--eval-every"}},
    {"--eval-strategy --evaluation-strategy",
     {"--eval-every", "Give --val-data or --val-fraction, and --eval-every N"}},
    {"--eval-on-start", {"--eval-every", "A run with validation data always validates before step 1"}},
    {"--save-steps", {"--save-every"}},
    {"--save-strategy", {"--save-every", "Give --save-every N, or --save-interval"}},
    {"--save-total-limit", {"--keep"}},
    {"--load-best-model-at-end --metric-for-best-model", {"--keep-best"}},
    {"--logging-steps --logging-dir --report-to",
     {"--out", "Every step is recorded in metrics.jsonl and tensorboard/ under --out"}},
    {"--packing --padding-free --group-by-length",
     {"--data", "Records are always packed without padding, so leave it out"}},
    {"--assistant-only-loss --completion-only-loss",
     {"--data", "Only answers are ever targets, so leave it out. fsdp tokenize --show marks them"}},
    {"--attn-implementation --use-liger-kernel",
     {"--data", "Attention and the loss are always fused, so leave it out"}},
    {"--fsdp --deepspeed",
     {"--shard-size", "Every run is fully sharded, so leave it out. See --shard-size and --offload"}},
});

}  // namespace

std::optional<Counterpart> find_counterpart(std::string_view name) {
  for (const auto& [names, counterpart] : kCounterparts) {
    if (fmt::format(" {} ", names).find(fmt::format(" {} ", name)) != std::string::npos) return counterpart;
  }
  return std::nullopt;
}

}  // namespace fsdp::cli
