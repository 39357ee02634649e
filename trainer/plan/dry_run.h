// Finds out what a run would take by running it: the real trainer, model and engine, on a device that is not there.
#pragma once

#include "sharding/memory_use.h"
#include "trainer/plan/strategy.h"
#include "trainer/trainer.h"

namespace fsdp::trainer {

/// All that is known of a run before its strategy.
struct Run {
  int64_t parameters() const;
  Strategy usual_strategy() const { return Strategy::usual(options, settings.micro_batch, job, parameters()); }
  bool shapes_vary() const { return training.shapes_vary() || (validation != nullptr && validation->shapes_vary()); }
  /// The usual ones for the job's device and the run's precision.
  Rates usual_rates() const { return job.rates(options.param_dtype.value_or(DType::kFloat32) != DType::kFloat32); }

  const StepOptions& options;
  TrainSettings settings;
  const PlannableTask& training;
  const PlannableTask* validation = nullptr;
  int64_t eval_every = 0;
  DryJob job;
  Rates rates = usual_rates();
  bool keeps_micro_batch = false;  // A budget takes that of the settings if it can, and else a lower one.
  int64_t host_bytes_per_rank = Budget::kUnlimited;
};

/// It travels between ranks as plain bytes.
struct Plan {
  int64_t peak_bytes() const { return memory.device.total(); }

  Strategy strategy;
  MemoryUse memory;  // Of the rank that holds the most.
  int64_t kernel_workspace_bytes = 0;
  Breakdown step;            // Of rank 0. Its times are only as true as the rates.
  double network_bytes = 0;  // That it sends to other hosts in a step.
};

Plan dry_run(const Run& run, const Strategy& strategy);

}  // namespace fsdp::trainer
