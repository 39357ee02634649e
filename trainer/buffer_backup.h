#pragma once

#include <vector>

#include "sharding/slots.h"
#include "sharding/state_dict.h"

namespace fsdp::trainer {

/// A copy on the host of a model's buffers, such as batch norm's running statistics. Unlike the weights they change in
/// the forward pass, so a step that fails has changed them already.
class BufferBackup {
 public:
  explicit BufferBackup(Engine& engine) : engine_(engine), slots_(model_slots(engine)) {
    slots_.erase(slots_.begin(), slots_.begin() + std::ssize(engine.parameters()));
    for (const Slot& slot : slots_) copies_.emplace_back(slot.shape, slot.dtype);
  }

  void take() const {
    for (size_t i = 0; i < slots_.size(); ++i) slots_[i].read(0, tensor_of(copies_[i]));
  }

  void restore() const {
    if (slots_.empty()) return;
    engine_.update_shards([&] {
      for (size_t i = 0; i < slots_.size(); ++i) slots_[i].write(0, tensor_of(copies_[i]));
    });
  }

 private:
  Engine& engine_;
  std::vector<Slot> slots_;
  std::vector<StateEntry> copies_;
};

}  // namespace fsdp::trainer
