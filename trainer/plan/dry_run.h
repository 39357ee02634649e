// Finds out what a run would take by running it: the real loop, model and engine, on a device that is not there.
#pragma once

#include "trainer/loop.h"
#include "trainer/plan/capacity.h"
#include "trainer/plan/strategy.h"

namespace fsdp::trainer {

/// All that is known of a run before its strategy.
struct PlannedRun {
  int64_t parameters() const { return count_parameters(task.model()); }
  DType param_dtype() const { return options.param_dtype.value(); }
  Strategy usual_strategy() const { return trainer::usual_strategy(options, settings.micro_batch, job, task.model()); }
  bool shapes_vary() const {
    return task.training->lengths_vary() || (task.validation && task.validation->lengths_vary());
  }
  /// The usual ones for the job's device and the run's precision.
  Rates usual_rates() const { return job.rates(param_dtype() != DType::kFloat32); }

  bool on_gpu() const { return job.space != Space::kHost; }
  /// A rank's whole share of the memory that it computes in.
  int64_t device_bytes() const { return on_gpu() ? capacity.gpu_bytes : capacity.host_bytes; }
  /// Whether --memory-budget sets the limit. A budget of more than the GPU has does not.
  bool has_budget() const {
    return options.memory_budget > 0 && (!on_gpu() || options.memory_budget <= device_bytes());
  }
  /// The most that a plan's peak may be.
  int64_t memory_limit() const;
  /// Whether the planner spends all of that on speed. A CPU's memory is shared with other programs, so it does not.
  bool uses_spare_memory() const { return on_gpu() || has_budget(); }
  /// The host's arithmetic rounds otherwise than a GPU's, so the planner may not choose offload under --deterministic.
  bool offload_breaks_determinism() const { return on_gpu() && job.ranks.deterministic; }
  /// Whether the planner picked `strategy` for the memory limit, rather than keeping the usual one.
  bool was_chosen(const Strategy& strategy) const { return uses_spare_memory() || strategy != usual_strategy(); }

  const TrainOptions& options;
  TrainSettings settings;
  const Task& task;
  DryJob job;
  Rates rates = usual_rates();
  bool keeps_micro_batch = false;  // The planner takes the settings' micro-batch if it can, and else a lower one.
  bool resumes = false;            // Such a run does not validate before its first step.
  Capacity capacity;
};

/// A strategy and the memory that it takes. It travels between ranks as plain bytes.
struct MemoryPlan {
  int64_t peak_bytes() const { return memory.device.total(); }

  Strategy strategy;
  MemoryUse memory;  // Of the rank that holds the most.
  int64_t kernel_workspace_bytes = 0;
};

/// What a step costs on rank 0.
struct StepCost {
  void add(const StepCost& more, double times);

  Breakdown parts;           // These times are only as true as the rates.
  double network_bytes = 0;  // What the rank sends to other hosts.
};

MemoryPlan dry_run(const PlannedRun& run, const Strategy& strategy);
StepCost estimate_step(const PlannedRun& run, const Strategy& strategy);

}  // namespace fsdp::trainer
