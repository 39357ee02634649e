// Layers with PyTorch's parameter names and default initialisation.
#pragma once

#include "fsdp/nn/functional.h"
#include "fsdp/nn/lora.h"
#include "fsdp/nn/module.h"

namespace fsdp::nn {

struct LinearOptions {
  bool bias = true;
  WeightLayout layout = WeightLayout::kOutIn;
  /// If given, biases start at zero. Otherwise both are uniform within 1 / sqrt(inputs).
  std::optional<Init> init{};
};

class Linear : public Module {
 public:
  Linear(int64_t inputs, int64_t outputs, const LinearOptions& options = {});
  /// Without a bias, and tied to a weight of [outputs, inputs], such as an embedding's.
  explicit Linear(const Parameter& tied) : weight(add_parameter("weight", tied)) {}

  Variable forward(const Variable& x) const;
  /// Adds the result to `residual`.
  Variable forward(const Variable& x, const Variable& residual) const;
  /// Applies an activation to the result.
  Variable forward(const Variable& x, Activation activation) const;
  /// Takes the result for logits, and returns the sum of their cross-entropies without ever holding them all.
  Variable forward(const Variable& x, const Targets& targets, HeadOptions options = {}) const;
  /// Likewise returns each target's cross-entropy.
  Variable forward(const Variable& x, const Targets& targets, EachTarget /*unreduced*/) const;

  int64_t inputs() const { return weight.shape()[layout_ == WeightLayout::kOutIn ? 1 : 0]; }
  int64_t outputs() const { return weight.shape()[layout_ == WeightLayout::kOutIn ? 0 : 1]; }
  WeightLayout layout() const { return layout_; }
  /// Returns null unless add_lora has given the layer one. Only calls of the layer use it.
  const LoraAdapter* adapter() const { return adapter_ ? &*adapter_ : nullptr; }

  Parameter weight;
  Parameter bias;

 private:
  friend struct ModuleAccess;

  LowRank adapt(const Variable& x) const;

  WeightLayout layout_ = WeightLayout::kOutIn;
  std::optional<LoraAdapter> adapter_;
};

class LayerNorm : public Module {
 public:
  explicit LayerNorm(int64_t width, float epsilon = 1e-5F)
      : weight(add_parameter("weight", {width}, Init::constant(1))),
        bias(add_parameter("bias", {width}, Init::constant(0))),
        epsilon_(epsilon) {}

  Variable forward(const Variable& x) const { return layer_norm(x, weight, bias, epsilon_); }

  Parameter weight;
  Parameter bias;

 private:
  float epsilon_;
};

class Embedding : public Module {
 public:
  Embedding(int64_t count, int64_t width, Init init = Init::normal(1), std::optional<int32_t> padding = {})
      : weight(add_parameter("weight", {count, width}, init)), padding_(padding) {}

  Variable forward(const Variable& ids) const { return embedding(ids, weight, padding_); }

  Parameter weight;

 private:
  std::optional<int32_t> padding_;
};

class Gelu : public Module {
 public:
  Variable forward(const Variable& x) const { return gelu(x); }
};

class Relu : public Module {
 public:
  Variable forward(const Variable& x) const { return relu(x); }
};

/// Calls its children in turn. They are named "0", "1" and so on.
class Sequential : public Module {
 public:
  template <class... Ms>
  explicit Sequential(const Handle<Ms>&... stages) {
    (append(stages), ...);
  }

  template <class M>
  void append(const Handle<M>& stage) {
    stages_.emplace_back(adopt(std::to_string(stages_.size()), stage));
  }

  Variable forward(Variable x) const {
    for (const auto& stage : stages_) x = stage(x);
    return x;
  }

 private:
  std::vector<std::function<Variable(const Variable&)>> stages_;
};

class Dropout : public Module {
 public:
  explicit Dropout(float probability) : probability_(probability) {}

  /// Zero outside training.
  float probability() const { return training() ? probability_ : 0; }
  Variable forward(const Variable& x) const { return dropout(x, probability()); }

 private:
  float probability_;
};

}  // namespace fsdp::nn
