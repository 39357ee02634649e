// Low-rank adaptation (LoRA) of any model's linear layers, and its 4-bit form (QLoRA):
//
//     nn::add_lora(model, {.rank = 16});
//     nn::quantize(model);
//     model->shard(context);
//
// fsdp/models.h reads and writes adapters in PEFT's format, and merges them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fsdp/nn/module.h"

namespace fsdp::nn {

struct LoraOptions {
  bool operator==(const LoraOptions&) const = default;
  /// Returns the factor on an adapter's result.
  float scale() const;

  int64_t rank = 16;
  /// The factor is alpha / rank. By default alpha is twice the rank.
  std::optional<double> alpha{};
  /// These globs match the path of a linear layer, its end or its weight's name, as "q_proj" and "*.mlp.*" do. By
  /// default the targets are all linear layers in the model's blocks, or all that it has if it has no blocks.
  std::vector<std::string> targets{};
  /// The probability of dropout on an adapter's input.
  float dropout = 0;
  /// If set, the factor is alpha / sqrt(rank), as in rsLoRA.
  bool rank_stabilized = false;
};

/// A linear layer with an adapter computes as if it had scale * b * a added to its weight.
struct LoraAdapter {
  Parameter a;          // "lora_A.weight" is [rank, inputs], and starts uniform within 1 / sqrt(inputs).
  Parameter b;          // "lora_B.weight" is [outputs, rank], and starts as zeros.
  LoraOptions options;  // It has an alpha, and no targets.
};

/// Gives the targets of a model that is not sharded yet an adapter each, and freezes all else. What stays frozen until
/// the model is sharded is the base: it can never train, and checkpoints name its pretrained weights by a fingerprint
/// instead of holding them.
void add_lora(Module& model, const LoraOptions& options = {});

/// Has the frozen matrices of a model's blocks stored in NF4, at 4.5 bits for each weight. The model must not be
/// sharded yet. The routers of a mixture of experts stay as they are.
void quantize(Module& model);

/// Returns the matrices in a model's blocks, and their stacks of experts, but no embedding and nothing that is tied.
/// These are the parameters for Muon.
std::vector<Parameter> hidden_matrices(const Module& model);

/// While it lives, linear layers ignore their adapters.
class WithoutAdapters {
 public:
  explicit WithoutAdapters(Context& context);
  WithoutAdapters(const WithoutAdapters&) = delete;
  WithoutAdapters& operator=(const WithoutAdapters&) = delete;
  ~WithoutAdapters();

 private:
  Context& context_;
  bool before_;
};

}  // namespace fsdp::nn
