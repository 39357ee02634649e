#pragma once

#include <ATen/ThreadLocalState.h>

#include "tensors.h"

namespace fsdp::libtorch::detail {

/// All that a forward needs to run again as it first did, under activation checkpointing: its random numbers, its
/// thread's modes, such as autocast, and its module's buffers. The second run leaves all of those as it found them.
class Replay {
 public:
  /// Make it just before the first run.
  Replay(const torch::nn::Module& module, c10::Device device, Rerun rerun)
      : module_(module.shared_from_this()), rerun_(std::move(rerun)), training_(module.is_training()) {
    for (const c10::Device each : {c10::Device(c10::kCPU), device}) {
      const at::Generator generator = at::globalContext().defaultGenerator(each);
      generators_.push_back({generator, generator.get_state()});
    }
    for (const Tensor& buffer : module.buffers()) {
      if (buffer.defined()) buffers_.push_back({buffer, buffer.detach().clone(), version_of(buffer)});
    }
  }

  /// Lets go of the copies of the buffers that forward has left alone.
  void after_first_run() {
    for (SavedBuffer& each : buffers_) {
      if (version_of(each.buffer) == each.version) each.values.reset();
    }
  }

  /// Calls `forward(module, rerun)` in the state of the first run, and then `backward()`.
  template <class Forward, class Backward>
  void run(const Forward& forward, const Backward& backward) {
    if (module_->is_training() != training_) {
      throw Error(
          "a module that checkpoints its activations has changed its mode since forward. Call train() and "
          "eval() after backward");
    }
    Undo undo;
    for (const auto& [buffer, values, version] : buffers_) {
      undo.steps.emplace_back([&tensor = buffer, now = buffer.data()] { tensor.set_data(now); });
      buffer.set_data((values.defined() ? values : buffer).detach().clone());
    }
    for (auto& [generator, state] : generators_) {
      undo.steps.emplace_back([&source = generator, now = generator.get_state()] { source.set_state(now); });
      generator.set_state(state);
    }
    {
      const at::ThreadLocalStateGuard modes(modes_);
      forward(*module_, rerun_);
    }
    backward();
  }

 private:
  struct SavedGenerator {
    at::Generator generator;
    Tensor state;
  };

  struct SavedBuffer {
    Tensor buffer, values;
    int64_t version;
  };

  struct Undo {
    ~Undo() {
      for (; !steps.empty(); steps.pop_back()) steps.back()();
    }
    std::vector<std::function<void()>> steps;
  };

  std::shared_ptr<const torch::nn::Module> module_;
  Rerun rerun_;
  bool training_;
  at::ThreadLocalState modes_;
  std::vector<SavedGenerator> generators_;
  std::vector<SavedBuffer> buffers_;
};

}  // namespace fsdp::libtorch::detail
