// The training loop of `fsdp train`, for any model, dataset and objective:
//
//     fsdp::Job job;
//     fsdp::Trainer trainer(job, [] { return nn::make<Net>(); }, dataset, fsdp::CrossEntropy(), {.out = "run"});
//     trainer.run();
//
// It plans the memory, shards the model, accumulates gradients over micro-batches, validates, writes metrics and
// checkpoints, saves on a signal, resumes on any number of ranks, and exports the weights.
#pragma once

#include <array>
#include <concepts>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fsdp/core/export.h"
#include "fsdp/dpo.h"
#include "fsdp/job.h"
#include "fsdp/nn/lora.h"
#include "fsdp/objective.h"
#include "fsdp/plan.h"

namespace fsdp {

/// As an optimizer's `lr`, this asks for the rate that suits the run: 1e-3, or a lower one for pretrained weights.
inline constexpr double kAutoLr = -1;

/// What the learning rate does after its linear warm-up. WSD (warm-up, stable, decay) holds the rate, and then lowers
/// it linearly over a cooldown at the end.
enum class Schedule : uint8_t { kCosine, kConstant, kLinear, kWsd };

/// The names that --schedule takes.
inline constexpr std::array<std::pair<std::string_view, Schedule>, 4> kSchedules{{{"cosine", Schedule::kCosine},
                                                                                  {"linear", Schedule::kLinear},
                                                                                  {"wsd", Schedule::kWsd},
                                                                                  {"constant", Schedule::kConstant}}};

/// How the frozen matrices of a model's blocks are stored.
enum class Quantization : uint8_t { kNone, kNf4 };

/// A part of a run: a number of steps, as in `.warmup = 100`, or `StepCount::share(0.03)` of them all.
class StepCount {
 public:
  template <std::integral Number>
  StepCount(Number steps) : steps_(static_cast<int64_t>(steps)) {}  // NOLINT(google-explicit-constructor)
  /// Throws unless `fraction` is from 0 to 1.
  static StepCount share(double fraction);

  /// Returns the steps that this is in a run of `run_steps`. A share is rounded up.
  int64_t of(int64_t run_steps) const;

 private:
  int64_t steps_;
  double share_ = 0;
};

/// Means over all the targets of a dataset.
struct Evaluation {
  double loss = 0;
  std::map<std::string, double> metrics;  // Those of the objective, such as "accuracy".
  int64_t targets = 0;
  std::string target_noun;
};

/// What a step did. It is the same on every rank, but for the time.
struct StepMetrics {
  int64_t step = 0;
  int64_t targets = 0;
  int64_t tokens = 0;  // All that the model read of a SequenceDataset, targets or not. Padding does not count.
  double loss = 0;
  std::map<std::string, double> metrics;  // Those of the objective.
  float grad_norm = 0;                    // Before clipping. It is not finite if the step was skipped.
  std::optional<float> loss_scale;
  double lr = 0;
  double step_ms = 0;
  int64_t peak_bytes = 0;  // The most that any rank holds.
  std::optional<Evaluation> validation;
  std::optional<Evaluation> initial_validation;  // Step 1 has that of the starting weights.
};

/// A program's own settings by name, such as {"--lr", {"0.1"}}.
using Arguments = std::map<std::string, std::vector<std::string>>;

/// Each field is the option of `fsdp train` of that name, with the same default, and errors spell it as the command
/// does: `micro_batch` is --micro-batch. All ranks must give the same.
struct TrainOptions {
  /// The run's folder, which gets metrics.jsonl, tensorboard/, checkpoints/, model/ and under LoRA adapter/.
  std::filesystem::path out{};
  /// A folder that holds an earlier run is refused, unless this run is to go on with that one or to replace it.
  bool resume = false;
  bool overwrite = false;

  /// The length of the run in optimizer steps, or without those in passes over the data.
  std::optional<int64_t> steps{};
  double epochs = 1;
  /// The samples in a step, over all ranks. The default is 16.
  std::optional<int64_t> global_batch{};
  /// The samples in one forward pass on one rank, or their mean if they are packed. At a given one, the result has the
  /// same bits on any number of ranks, unless the model has batch norm or calls a unit twice.
  std::optional<int64_t> micro_batch{};
  /// The seed keys the first weights, the order of the samples and dropout.
  uint64_t seed = 0;
  bool shuffle = true;

  /// AdamW, Sgd, Muon or a rule of your own. Its `lr` is the peak rate, and its `weight_decay` applies to matrices
  /// only.
  UpdateRule optimizer = AdamW{.lr = kAutoLr};
  /// Muon updates only nn::hidden_matrices. This then updates the rest, at Muon's rate in place of its own.
  AdamW beside_muon{};
  Schedule schedule = Schedule::kCosine;
  /// The steps of warm-up. By default only pretrained weights get one.
  std::optional<StepCount> warmup{};
  /// The steps over which the WSD schedule decays. The default is a fifth of the run.
  std::optional<StepCount> cooldown{};
  double min_lr = 0;
  /// The limit on the gradients' norm, or 0 for none.
  float clip = 1;
  /// Parameters whose names match one of these globs are not trained.
  std::vector<std::string> freeze{};
  /// If given, the model is frozen, and adapters are trained over it. One that has adapters trains those anyway.
  std::optional<nn::LoraOptions> lora{};
  /// By default nothing is quantised, unless the model's own adapter was trained so.
  std::optional<Quantization> quantize{};

  /// The dtype to gather and compute in, over fp32 master weights. By default it is bf16 on a GPU that has it.
  std::optional<DType> param_dtype{};
  DType reduce_dtype = DType::kFloat32;
  /// The ranks that share one copy of the model, as in hybrid sharding (HSDP). 0 stands for all.
  int shard_size = 0;
  /// The planner chooses those of these four that are left out, and the micro-batch, for the memory that there is.
  std::optional<bool> reshard{}, recompute{};
  std::optional<int> prefetch{};
  std::optional<Offload> offload{};
  std::filesystem::path offload_dir{};
  /// CPU ranks that are all on one host read each other's shards in shared memory. Without this, they gather them.
  bool shared_shards = true;
  /// The most bytes for each rank, or 0 for the device's memory less a reserve.
  int64_t memory_budget = 0;

  /// These count steps, and 0 is off. A run with validation data also validates at its start and its end.
  int64_t eval_every = 0;
  int64_t save_every = 0;
  /// The run also saves when this many seconds have passed since its last save. The default is 1800, and 0 is off.
  std::optional<double> save_interval{};
  /// How many of the newest checkpoints to keep, or 0 for all. The default is 2.
  std::optional<int64_t> keep{};
  /// The run's model is that of the step with the lowest validation loss. Without `eval_every`, it validates ten times.
  bool keep_best = false;
  /// The run saves and stops after this step.
  std::optional<int64_t> stop_after{};
  ExportOptions exported{};
  /// If given, this file gets a timeline of all ranks for Perfetto.
  std::filesystem::path trace{};

  // The command has no options for the rest.

  /// While it trains, the run catches SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2 and SIGXCPU, to save and stop. It then
  /// puts your handlers back, unless one of those signals has come.
  bool handle_signals = true;
  /// Every rank calls this after every step. If it throws on any rank, the run saves that step, and run() throws an
  /// Error with its message on all.
  std::function<void(const StepMetrics&)> on_step{};
  /// These are kept in the run's record, for read_saved_run() to return.
  Arguments arguments{};
};

/// One of fsdp's own models and its data, by name, as `fsdp train` takes them. The model and the data decide the
/// objective.
struct Inputs {
  /// A Hugging Face folder, a PEFT adapter's folder, a preset, or the OWNER/NAME of a model on the Hub, which is
  /// downloaded if need be.
  std::string model{};
  /// Files, folders or globs of text, records or tokens, or for an image model one folder.
  std::vector<std::filesystem::path> data{}, val_data{};
  /// In place of `val_data`, this share of `data` is held out.
  double val_fraction = 0;
  std::optional<data::Format> format{};
  /// By default this is the length of the longest record, or 1024 for a stream, within the model's context.
  std::optional<int64_t> seq_len{};
  /// If given, this overrides the model's own probabilities.
  std::optional<float> dropout{};
  data::ImageOptions images{};
  /// For records whose keys are not the usual ones.
  data::Columns columns{};
  /// A Jinja file, or "chatml". It replaces the model's chat template, in the export too.
  std::string chat_template{};
  /// Records with "chosen" and "rejected" train by Dpo, with this beta if it is given.
  std::optional<double> dpo_beta{};
};

/// The data to train on, and optionally the data to validate on. Both must outlive the trainer.
struct Datasets {
  Datasets(const Dataset& to_train_on) : training(&to_train_on) {}  // NOLINT(google-explicit-constructor)
  Datasets(const Dataset& to_train_on, const Dataset& to_validate_on)
      : training(&to_train_on), validation(&to_validate_on) {}
  Datasets(const Dataset&&) = delete;

  const Dataset* training;
  const Dataset* validation = nullptr;
};

struct TrainResult {
  /// The last step that the run has taken.
  int64_t step = 0;
  /// True if the model is written. Otherwise the run has saved and stopped, and can be resumed.
  bool finished = false;
  /// The signal that stopped the run on some rank, or 0. The program should then exit.
  int signal = 0;
};

/// All of its calls are collective. The job must outlive it, and must have no model yet: the trainer configures the job
/// by its plan. The job's own seed, shard size, prefetch, offload and memory budget count as if they were given here.
class Trainer {
 public:
  /// `make_model` returns an nn::Handle to a new model that is not sharded. The planner calls it again for each of its
  /// dry runs. A models::Stack says what its units are. In any other module, each numbered child is a unit, as those of
  /// add_modules are, and the root has the rest. A module that `make_model` has put in eval() stays so.
  template <class MakeModel, class Objective>
  Trainer(Job& job, MakeModel make_model, Datasets data, Objective objective, TrainOptions options)
      : Trainer(
            job,
            [make = std::move(make_model), loss = std::move(objective)] {
              return detail::bind_objective(make(), loss);
            },
            data, std::move(options)) {}
  Trainer(Job& job, Inputs inputs, TrainOptions options);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  /// Says what run() would take, here or on other machines, without training or writing anything.
  Plan plan(const PlanOptions& options = {}) const;

  /// Trains, once. Whatever can be refused is refused before the first step, and leaves the folder as it was. If the
  /// run diverges or meets bad data, this saves the last good state and throws.
  TrainResult run();

  // These are for the time after run().

  /// Returns the trained model, which is sharded. Its handle and variables must end before the trainer does.
  template <class M = nn::Module>
  nn::Handle<M> model() {
    std::shared_ptr<M> typed = std::dynamic_pointer_cast<M>(trained_module());
    if (!typed) throw Error("the trainer's model is not of the type that was asked for. Name the type that was made");
    return nn::Handle<M>(std::move(typed));
  }
  nn::JobContext& context();
  /// Computes the objective without dropout, and with batch norm's running statistics.
  Evaluation evaluate(const Dataset& data);

 private:
  Trainer(Job& job, std::function<detail::BoundObjective()> declare, Datasets data, TrainOptions options);
  std::shared_ptr<nn::Module> trained_module();

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fsdp
