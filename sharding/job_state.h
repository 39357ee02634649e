// The one place that assembles a job: its ranks, its device, its engine and its optimizer. The C interface, Job, the
// LibTorch adapter and the trainer all stand on it, whether the job is real, dry or made of threads.
#pragma once

#include "collectives/mpi_job.h"
#include "fsdp/core/download.h"
#include "platform/dry_platform.h"
#include "sharding/checkpoint/checkpoint_writer.h"

struct fsdp_options;

namespace fsdp {

class Job;

class JobState {
 public:
  /// Returns the options of a rank that has been given none: any device, and its share of the host's cores and GPUs.
  static PlatformOptions usual_options(const Topology& topology, const Logger& log);

  /// Connects processes, which must outlive the job. It is collective, and fails unless all ranks give the same
  /// `summary` of their options.
  JobState(MpiJob& ranks, const PlatformOptions& options, const std::string& summary);
  /// Connects threads, or any other ranks that have a host communicator, which must outlive the job. Collective.
  JobState(Communicator& host, const Topology& topology, const PlatformOptions& options);
  /// Makes one rank of a dry run.
  JobState(const DryJob& job, const Rates& rates, const Logger& log = {});
  /// Borrows a back end and a communicator on its device.
  JobState(Backend& backend, Communicator& communicator);
  JobState(const JobState&) = delete;
  JobState& operator=(const JobState&) = delete;

  const Topology& topology() const { return topology_; }
  /// This logger speaks on rank 0 only.
  const Logger& log() const { return log_; }
  void set_log(const Logger& log) { log_ = log.once(); }
  Backend& backend() const { return backend_; }
  Device& device() const { return backend_.device(); }
  /// All ranks, for tensors on the device and in host memory. The engine has communicators of its own.
  Communicator& communicator() const { return communicator_; }
  Communicator& host() const { return communicator_.host(); }
  /// The threads of the CPU's kernels.
  int threads() const { return options_.threads; }

  /// Whether the caller can order its own kernels against the job's: on the CPU, or on a stream that it has given.
  bool shares_stream() const { return device().space() == Space::kHost || device().dry() || options_.stream; }

  /// Returns a line such as "2 ranks on cpu, 1 thread each".
  std::string describe() const;
  /// Returns what a dry run needs to know to match this job.
  DryJob as_dry_job() const;

  /// Makes the engine, or replaces one that has no units yet. Collective.
  void configure(const EngineOptions& options);
  const EngineOptions& engine_options() const { return engine_options_; }
  /// Without a call of configure(), the first call makes the engine with default options, and is collective.
  Engine& engine();

  /// Adds a group to the optimizer. Without a list, it takes all parameters that have no group yet.
  void add_group(const UpdateRule& rule, const std::optional<std::vector<ParameterId>>& parameters);
  /// Returns null until the optimizer has a group.
  Optimizer* find_optimizer() { return optimizer_ ? &*optimizer_ : nullptr; }
  Optimizer& optimizer();
  /// These are Job's calls, but leave the gradients' norm on the device, and do not wait for it.
  Tensor step(float max_norm, float loss_scale, Norm norm, std::span<const int> groups = {});
  Tensor clip_grad_norm(float max_norm, float loss_scale, Norm norm);
  /// Records a step or a load, after which the optimizer takes no more groups.
  void freeze_groups() { groups_frozen_ = true; }
  bool groups_frozen() const { return groups_frozen_; }
  /// Freezes or unfreezes a parameter, for the engine and for the optimizer.
  void set_trainable(ParameterId id, bool trainable);

  /// Returns all ranks, for a caller's own collectives between those of the engine. The first call is collective.
  Communicator& callers_ranks();

  /// Returns the writer for these settings, which it makes if they differ from the last call's. Collective.
  CheckpointWriter& writer(const Path& folder, int64_t keep);
  /// Returns once the last save, if there is one, is committed, or throws its failure.
  void wait_for_save();

  /// Refuses a call that moves values if this is a dry run.
  void require_values() const;
  /// Makes the other ranks fail with `reason`. A save that is under way does not depend on them, so it may finish.
  void give_up(std::string_view reason) noexcept;

  /// It hears of the downloads that are made for this job. Without it, their progress goes to the log.
  DownloadListener download_listener;

 private:
  Topology topology_;
  Logger log_;
  PlatformOptions options_;
  std::unique_ptr<Communicator> connection_;  // It is null unless the ranks are processes.
  Platform platform_;                         // It is empty if the next two are borrowed.
  Backend& backend_;
  Communicator& communicator_;

  EngineOptions engine_options_;
  std::optional<Engine> engine_;
  std::unique_ptr<Communicator> callers_ranks_;
  std::optional<Optimizer> optimizer_;
  bool groups_frozen_ = false;
  std::optional<CheckpointWriter> writer_;
  std::pair<Path, int64_t> writer_settings_;
};

/// Checks an export of weights in `dtype`, makes its folder, and calls `write` with that. Collective.
void export_with(Job& job, const Path& folder, DType dtype, const std::function<void(Engine&, const Path&)>& write);

/// How private code gets behind a Job.
struct JobAccess {
  static JobState& state(const Job& job);
  /// Returns a Job over a state that the caller has assembled. Ending that Job tells the other ranks nothing: whoever
  /// owns the ranks concludes, as with MpiJob::conclude.
  static Job make(std::unique_ptr<JobState> state);
  /// Likewise, after it has applied the options that do not choose the platform. Collective.
  static Job make(std::unique_ptr<JobState> state, const fsdp_options& options);
};

}  // namespace fsdp
