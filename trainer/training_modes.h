#pragma once

#include <utility>
#include <vector>

#include "fsdp/nn/module.h"

namespace fsdp::trainer {

/// Remembers which of a model's modules are in training mode. A teacher or a frozen batch norm is not, and must not be
/// once validation is over.
class TrainingModes {
 public:
  explicit TrainingModes(nn::Module& model) { note(model); }

  /// Parents come first, since a change of mode reaches all modules below.
  void restore() const {
    for (const auto& [module, training] : modes_) {
      if (module->training() != training) module->train(training);
    }
  }

 private:
  void note(nn::Module& module) {
    modes_.emplace_back(&module, module.training());
    for (const auto& child : module.children()) note(*child);
  }

  std::vector<std::pair<nn::Module*, bool>> modes_;
};

}  // namespace fsdp::trainer
