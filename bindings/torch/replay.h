#pragma once

#include <ATen/ThreadLocalState.h>

#include "tensors.h"

namespace fsdp::libtorch::detail {

/// All that a forward needs to run again as it first did, under activation checkpointing: its random numbers, its
/// thread's modes, such as autocast, its module's buffers, and what was frozen. The second run leaves all of those as
/// it found them.
class Replay {
 public:
  /// Make it just before the first run.
  Replay(const torch::nn::Module& module, c10::Device device, Rerun rerun)
      : module_(module.shared_from_this()), rerun_(std::move(rerun)) {
    for (const c10::Device each : {c10::Device(c10::kCPU), device}) {
      const at::Generator generator = at::globalContext().defaultGenerator(each);
      generators_.push_back({generator, generator.get_state()});
    }
    for (const Tensor& parameter : module.parameters()) {
      if (parameter.defined()) trainable_.emplace_back(parameter, parameter.requires_grad());
    }
    for (const Tensor& buffer : module.buffers()) {
      if (buffer.defined()) buffers_.push_back({buffer, buffer.detach().clone()});
    }
  }

  /// Keeps a sample of each output, and lets go of the copies of the large buffers that forward has left alone.
  void after_first_run(const std::vector<Tensor>& outputs) {
    for (const Tensor& output : outputs) samples_.push_back(sample_of(output));
    for (SavedBuffer& each : buffers_) {
      if (each.values.numel() > kSampleNumel && each.values.equal(each.buffer)) each.values.reset();
    }
  }

  /// Returns whether the second run has given the outputs of the first. A GPU may add in another order each time.
  bool repeats(const std::vector<Tensor>& outputs) const {
    return std::ranges::equal(outputs, samples_, [](const Tensor& output, const Tensor& first) {
      const Tensor second = sample_of(output);
      if (second.sizes() != first.sizes() || first.numel() == 0) return second.sizes() == first.sizes();
      const double tolerance = c10::isReducedFloatingType(output.scalar_type()) ? 2e-2 : 1e-4;
      return !((second - first).abs().max() > tolerance * first.abs().max()).template item<bool>();
    });
  }

  /// Calls `forward(module, rerun)` in the state of the first run, and then `backward()`.
  template <class Forward, class Backward>
  void run(const Forward& forward, const Backward& backward) {
    Undo undo;
    for (const auto& [buffer, values] : buffers_) {
      undo.steps.emplace_back([&tensor = buffer, now = buffer.data()] { tensor.set_data(now); });
      buffer.set_data((values.defined() ? values : buffer).detach().clone());
    }
    for (auto& [generator, state] : generators_) {
      undo.steps.emplace_back([&source = generator, now = generator.get_state()] { source.set_state(now); });
      generator.set_state(state);
    }
    {
      Undo frozen;
      for (const auto& [parameter, trainable] : trainable_) {
        frozen.steps.emplace_back(
            [&tensor = parameter, now = parameter.requires_grad()] { tensor.set_requires_grad(now); });
        parameter.set_requires_grad(trainable);
      }
      const at::ThreadLocalStateGuard modes(modes_);
      forward(*module_, rerun_);
    }
    backward();
  }

 private:
  static constexpr int64_t kSampleNumel = 4096;

  static Tensor sample_of(const Tensor& output) {
    const Tensor flat = output.detach().reshape(-1);
    return flat.slice(0, 0, flat.numel(), flat.numel() / kSampleNumel | 1).clone();
  }

  struct SavedGenerator {
    at::Generator generator;
    Tensor state;
  };

  struct SavedBuffer {
    Tensor buffer, values;
  };

  struct Undo {
    ~Undo() {
      for (; !steps.empty(); steps.pop_back()) steps.back()();
    }
    std::vector<std::function<void()>> steps;
  };

  std::shared_ptr<const torch::nn::Module> module_;
  Rerun rerun_;

  at::ThreadLocalState modes_;
  std::vector<SavedGenerator> generators_;
  std::vector<SavedBuffer> buffers_;
  std::vector<std::pair<Tensor, bool>> trainable_;
  std::vector<Tensor> samples_;
};

}  // namespace fsdp::libtorch::detail
