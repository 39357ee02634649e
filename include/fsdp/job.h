// A job: one rank's part of one model's sharded training state.
//
//     fsdp::Job job;                                  // One process, or the ranks that mpirun has started.
//     ...                                             // Shard a model with fsdp/nn.h, fsdp/torch.h or fsdp/fsdp.h.
//     job.add_optimizer(fsdp::AdamW{.lr = 1e-3});
//     loss.backward();
//     job.step(/*max_norm=*/1);
//     job.zero_grad();
#pragma once

#if __cplusplus < 202002L
#error "The C++ headers of fsdp need C++20. Compile with -std=c++20."
#endif

#include <exception>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fsdp/core/error.h"
#include "fsdp/core/export.h"
#include "fsdp/core/internal.h"
#include "fsdp/core/optimizer.h"
#include "fsdp/core/state_dict.h"
#include "fsdp/core/training.h"
#include "fsdp/fsdp.h"

namespace fsdp {

/// The ranks that a dry run stands for. See fsdp_create_dry.
struct DryRun {
  int32_t ranks = 1;
  int32_t hosts = 1;
};

/// Lets what keeps state beside a job, such as a front end or a schedule, follow it. Hooks may make calls on the job.
class JobHooks {
 public:
  /// Named bytes that go into a checkpoint. Rank 0's count, and the name "caller" is taken.
  using Notes = std::map<std::string, std::string>;

  virtual ~JobHooks() = default;

  /// The job is about to look at its weights, its buffers or what is frozen. This hook must not communicate.
  virtual void before_using_state() {}
  /// A load or an import has set weights or buffers.
  virtual void after_setting_state() {}
  /// The job is about to read, clip or apply its gradients.
  virtual void before_using_gradients() {}
  virtual void before_step() {}
  virtual void after_zero_grad() {}
  virtual void on_save(Notes& /*notes*/) {}
  virtual void on_load(const Notes& /*notes*/) {}
};

/// One of this rank's micro-batches. See Job::deal.
struct MicroBatch {
  int64_t index;
  /// Multiply its loss by this. It is 0 where the rank has run out, and repeats a micro-batch to keep in step.
  float weight;
};

/// Making a job and ending it are collective, as is every call but those that are const. If an exception ends a job,
/// the other ranks fail too instead of waiting. Its end lets a save finish, but can only log a failure, so call
/// wait_for_save() first. The constructors need no size in `options`.
class Job {
 public:
  /// Chooses parameters for a group. An empty filter takes all that have no group yet.
  using Filter = std::function<bool(const fsdp_parameter&)>;

  struct Saved {
    int64_t step;
    std::string extra;
  };

  /// Joins all the ranks that mpirun or srun has started. Unless MPI is running already, the job starts it and ends it,
  /// which a process can do only once. A process that was started directly is a job of one rank, and needs no MPI.
  explicit Job(fsdp_options options = {});
  /// Joins the ranks of a communicator. Start MPI with MPI_THREAD_MULTIPLE, and end the job before MPI_Finalize.
  explicit Job(MPI_Comm ranks, fsdp_options options = {});
  explicit Job(DryRun run, fsdp_options options = {});
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// Runs `body` on `ranks` threads of this process, each with its part of one job, and waits for them. It needs no
  /// MPI, so it suits tests. If a rank throws, the others' calls fail, and its exception is thrown again here. On
  /// GPUs each rank has a stream of its own, so only fsdp::nn can compute there.
  static void run_on_threads(int ranks, const std::function<void(Job&)>& body, fsdp_options options = {});

  int rank() const;
  int size() const;
  bool on_gpu() const;
  /// Returns a line such as "2 ranks on cpu, 1 thread each".
  std::string describe() const;
  /// True if the ranks' gradients are summed, and false if they are averaged.
  bool sums_gradients() const;

  /// Combines host numbers over all ranks, in rank order.
  void all_reduce(std::span<double> values, Reduction reduction = Reduction::kSum);
  double all_reduce(double value, Reduction reduction = Reduction::kSum);
  /// Returns whether `condition` holds on any rank. Where ranks have unequal numbers of batches, loop while any has one
  /// left, and give the others a batch of no rows.
  bool any_rank(bool condition);

  // Training.

  /// Adds a group of parameters that AdamW, SGD, Muon or a rule of your own updates. Add groups after the last unit,
  /// and before the first step or load. They are numbered from 0. A step is refused while a parameter is neither frozen
  /// nor in a group.
  void add_optimizer(const UpdateRule& rule, const Filter& filter = {});
  /// Sets the learning rate of one group, or with -1 of all.
  void set_lr(double lr, int32_t group = -1);

  /// Deals a step's `count` micro-batches to the ranks, and returns this rank's. Their gradients then add up to the
  /// mean in one fixed order, and so give the same bits on any number of ranks. It needs fsdp_options::sum_gradients.
  std::vector<MicroBatch> deal(int64_t count) const;

  /// Sets how far the backward passes from now on take their gradients. See also NoSync.
  void set_sync(Sync sync);

  /// Updates the weights as if the gradients had been divided by `loss_scale` and clipped to `max_norm`, where 0 is no
  /// limit. Returns their norm before clipping, and so waits for the device. If that is not finite, nothing changes.
  float step(float max_norm = 0, float loss_scale = 1, Norm norm = Norm::kTwo);
  /// Unscales and clips the gradients in place, and returns the same as step(), which needs no such pass.
  float clip_grad_norm(float max_norm, float loss_scale = 1, Norm norm = Norm::kTwo);
  void zero_grad();

  // State in host memory. These calls are for the time between passes.

  /// Returns whole arrays. Ranks that are not asked for get an empty state dict.
  StateDict full_state_dict(StateOf part = StateOf::kModel, GatherTo to = GatherTo::kAllRanks);
  /// Returns this rank's range of each array. consolidate() joins those of all ranks.
  StateDict sharded_state_dict(StateOf part = StateOf::kModel) const;
  /// Takes a full state dict, or this rank's sharded one, with floating values in fp32, bf16 or fp16. If it does not
  /// fit on some rank, all throw, and nothing has changed.
  LoadReport load_state_dict(const StateDict& state, StateOf part = StateOf::kModel,
                             Strictness strictness = Strictness::kStrict);
  /// Loads a full state dict that only rank 0 needs to have. Only rank 0 gets the report.
  LoadReport scatter_state_dict(const StateDict& state, StateOf part = StateOf::kModel,
                                Strictness strictness = Strictness::kStrict);
  /// Returns the whole gradients so far, in fp32. It leaves out the units that have had no backward pass.
  StateDict full_gradients(GatherTo to = GatherTo::kAllRanks);
  ShardMetadata shard_metadata() const;

  // State in files. fsdp.h has the details, at fsdp_save and what follows it.

  void save(const std::filesystem::path& folder, int64_t step, int64_t keep = 0, std::string_view extra = {});
  void wait_for_save();
  /// Returns nothing if the folder has never had a checkpoint.
  std::optional<Saved> load(const std::filesystem::path& folder);
  void export_weights(const std::filesystem::path& folder, DType dtype = DType::kFloat32) {
    export_weights(folder, ExportOptions{.dtype = dtype});
  }
  void export_weights(const std::filesystem::path& folder, const ExportOptions& options);
  LoadReport import_weights(const std::filesystem::path& path, const ImportOptions& options = {});

  /// The most memory that this rank has held so far.
  int64_t peak_bytes() const;
  fsdp_usage usage() const;

  /// These serve the rest of fsdp.h, as in job.check(fsdp_reduce(job.handle(), unit)).
  fsdp_job* handle() const { return handle_.get(); }
  void check(fsdp_status status) const;

  /// Keeps something that uses the job, and lets go of it just before the job ends.
  void keep(std::shared_ptr<void> dependent) { dependents_.push_back(std::move(dependent)); }
  /// Calls these hooks for as long as they live. Attach the same ones on all ranks. They follow the calls of
  /// this class and of fsdp.h, and so not the loop of a Trainer.
  void attach(std::weak_ptr<JobHooks> hooks);

 private:
  friend struct JobAccess;
  explicit Job(std::unique_ptr<JobState> state);

  std::unique_ptr<fsdp_job> handle_;
  std::vector<std::shared_ptr<void>> dependents_;
  int exceptions_at_birth_ = std::uncaught_exceptions();
};

/// While it lives, backward passes keep their gradients on each rank, or with Sync::kShardGroup within each sharding
/// group. The first backward pass after it, or the next step, reduces their total. Make it between passes.
class NoSync {
 public:
  explicit NoSync(Job& job, Sync sync = Sync::kNone);
  NoSync(const NoSync&) = delete;
  NoSync& operator=(const NoSync&) = delete;
  ~NoSync();

 private:
  Job& job_;
  Sync before_;
};

/// An exponential moving average (EMA) of the weights, which the job shards, offloads and saves. Make it after the
/// model is sharded, and before the first step or load. Buffers are not averaged. All of its calls are collective.
class Ema {
 public:
  /// Checkpoints know it by `name`, so several averages need a name each.
  Ema(Job& job, double decay, const std::string& name = "ema");

  /// Moves the average towards the weights by 1 - decay. The first call copies them, as PyTorch's AveragedModel does.
  void update();
  void set_decay(double decay);

 private:
  friend class UseEma;

  Job& job_;
  double decay_ = 0;
  size_t index_ = 0;
};

/// While it lives, the model has the average in place of its weights, to evaluate or to export. Steps, saves and loads
/// are refused meanwhile. Make it between passes.
class UseEma {
 public:
  explicit UseEma(const Ema& ema);
  UseEma(const UseEma&) = delete;
  UseEma& operator=(const UseEma&) = delete;
  ~UseEma();

 private:
  Job& job_;
};

struct LossScaleOptions {
  float initial = 65536;
  float minimum = 1;
  /// The scale doubles after this many steps in a row without an overflow.
  int64_t growth_interval = 2000;
};

/// Keeps fp16 gradients within range. The scale follows from the global gradient norm, so all ranks agree on it:
///
///     loss.backward(scaler.scale());
///     scaler.update(job.step(max_norm, scaler.scale()));  // The step is skipped after an overflow.
///     job.zero_grad();
class LossScaler {
 public:
  /// What a checkpoint must keep.
  struct State {
    float scale;
    int64_t clean_steps = 0;
  };

  explicit LossScaler(Job& job, const LossScaleOptions& options = {});

  float scale() const { return state_.scale; }

  /// Halves the scale if the step was skipped, and returns whether it was. An overflow at the smallest scale is no
  /// matter of range: this then throws Diverged, and names the `loss`, which is the same on all ranks, or else the
  /// first gradient that is not finite. Collective.
  bool update(float grad_norm, double loss = 0);

  const State& state() const { return state_; }
  void restore(const State& state);

 private:
  [[noreturn]] void give_up(double loss) const;

  Job& job_;
  LossScaleOptions options_;
  State state_;
};

}  // namespace fsdp
