// The steps from options to a sharded model that the commands share.
#pragma once

#include "fsdp/models.h"
#include "fsdp/models/model.h"
#include "platform/dry_platform.h"
#include "trainer/commands/commands.h"
#include "trainer/trainer.h"

namespace fsdp::trainer {

/// What a rank has of its GPU. Ranks that use the same GPU get equal parts of its memory.
struct GpuShare {
  int64_t total_bytes = 0, free_bytes = 0;
  bool has_bf16 = false;
};

/// This process as a rank of the job: connected to the others, with a device, and once it is started with an engine.
class Rank {
 public:
  Rank(MpiJob& job, const JobOptions& options);

  /// Collective.
  void start(const EngineOptions& options) { state().configure(options); }

  JobState& state() const { return JobAccess::state(job_); }
  /// Speaks on rank 0 only.
  const Logger& log() const { return state().log(); }
  Communicator& host() const { return state().host(); }
  Communicator& communicator() const { return state().communicator(); }
  Backend& backend() const { return state().backend(); }
  Device& device() const { return state().device(); }
  Engine& engine() const { return state().engine(); }
  nn::JobContext& context() { return context_; }
  DryJob as_dry_job() const { return state().as_dry_job(); }

  std::string describe() const { return state().describe(); }
  int threads() const { return state().threads(); }
  int ranks_on_host() const { return state().topology().local_size; }
  bool first_on_host() const { return state().topology().local_rank == 0; }

  /// The least that any rank has of its GPU, or nothing on the CPU. Collective.
  std::optional<GpuShare> least_gpu_share() const;

  /// Throws if this host's ranks cannot each have `bytes` of its memory, for `what`. Without this check the system
  /// would promise the memory, and kill a process when it is touched.
  void require_memory(int64_t bytes, std::string_view what, std::string_view remedy) const;

 private:
  Job job_;
  nn::JobContext context_{job_};
};

/// Returns `wanted` if there is one. The default is bf16 on GPUs that have it, and otherwise fp32. It warns of fp32 on
/// a GPU.
DType choose_param_dtype(std::optional<DType> wanted, const std::optional<GpuShare>& gpu, const Logger& log);

int64_t count_parameters(const nn::Module& model);

/// Applies --freeze.
void freeze(const nn::Module& model, const std::vector<std::string>& patterns);

/// `global_batch` and `micro_batch` are those to use where the options give none. The caller adds the schedule.
TrainSettings make_settings(const StepOptions& options, int ranks, int64_t global_batch, int64_t micro_batch);

/// Those of `fsdp train`, for a run that has taken `samples` in `steps` already, perhaps in batches of another size.
TrainSettings choose_settings(const TrainOptions& options, const models::ModelSource& source, const Task& task,
                              int ranks, int64_t steps = 0, int64_t samples = 0);

/// Warns if a step has fewer micro-batches than there are ranks.
void warn_of_idle_ranks(int64_t global_batch, int64_t micro_batch, int ranks, const Logger& log);

}  // namespace fsdp::trainer
