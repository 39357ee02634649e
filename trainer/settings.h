// The steps from a run's options to the settings that take effect.
#pragma once

#include "trainer/loop.h"
#include "trainer/machine.h"

namespace fsdp::trainer {

/// Checks the options, makes sure that all ranks have the same, and adds those that the job was made with. Collective.
TrainOptions accept_options(JobState& job, TrainOptions options);

/// Returns `wanted` if there is one. The default is bf16 on GPUs that have it, and otherwise fp32. It warns of fp32 on
/// a GPU.
DType choose_param_dtype(std::optional<DType> wanted, const std::optional<GpuShare>& gpu, const Logger& log);

/// `global_batch` and `micro_batch` are those to use where the options give none. The caller adds the run's length and
/// its schedule, with set_length.
TrainSettings make_settings(const TrainOptions& options, int ranks, int64_t global_batch, int64_t micro_batch);
void set_length(TrainSettings& settings, const TrainOptions& options, StartingWeights weights, int64_t steps,
                Method method = {});

/// Returns the settings for a run that has taken `samples` in `steps` already, perhaps in batches of another size.
TrainSettings choose_settings(const TrainOptions& options, const Task& task, StartingWeights weights, int ranks,
                              int64_t steps = 0, int64_t samples = 0);

/// Warns if a step has fewer micro-batches than there are ranks.
void warn_of_idle_ranks(const TrainSettings& settings, int ranks, const Logger& log);

/// Takes the plan's micro-batch. Unless the options gave that, packed samples get as many micro-batches on every rank.
void set_micro_batch(TrainSettings& settings, const TrainOptions& options, const Task& task, int ranks,
                     int64_t micro_batch);

}  // namespace fsdp::trainer
