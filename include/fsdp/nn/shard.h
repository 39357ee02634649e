// Sharding a model, and what can be done with one that is sharded.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fsdp/core/parameters.h"
#include "fsdp/core/training.h"
#include "fsdp/nn/group.h"
#include "fsdp/nn/variable.h"

struct fsdp_job;

namespace fsdp {
class Job;
}  // namespace fsdp

namespace fsdp::nn {

class Module;
class Parameter;
class WrapScope;

/// What other frameworks keep in globals: the device, the gradient mode and the random state. It converts to a Context
/// wherever one is asked for. Make one for a job, before the model and its variables, so that it outlives them.
class JobContext {
 public:
  explicit JobContext(Job& job);
  explicit JobContext(fsdp_job* job);
  JobContext(const JobContext&) = delete;
  JobContext& operator=(const JobContext&) = delete;
  ~JobContext();

  Job& job() const { return job_; }

  /// Returns this rank's group of `size` consecutive ranks, where 0 means all. The first call for a size is collective.
  Group group(int size = 0);

  /// Keys the dropout of the forward pass that follows. Its batch starts at `first_sample` of all those that share
  /// `key`, so a sample's masks are the same on whichever rank it lands. Without this call, masks just never repeat.
  /// Give the batch's `samples` if dropout may meet a tensor whose dimension 0 is not the batch, as in [tokens, width].
  void seed_dropout(uint64_t key, int64_t first_sample = 0, std::optional<int64_t> samples = {});

  operator Context&();  // NOLINT(google-explicit-constructor)

 private:
  friend class WrapScope;
  class State;

  Job& job_;
  std::unique_ptr<State> state_;
  WrapScope* wrap_scope_ = nullptr;
};

struct ShardOptions {
  Precision precision{};
  /// True frees the whole parameters after forward (ZeRO-3), and false keeps them until backward (ZeRO-2). By default
  /// it is true, except for the root, whose backward begins where its forward ends.
  std::optional<bool> reshard_after_forward{};
  /// If false, each parameter is sharded, gathered and reduced by itself.
  bool flatten = true;

  /// Whether floating arguments, also those in containers, are cast: to `inputs`, or by default to the parameters'
  /// dtype. Under Autocast, that default never widens.
  bool cast_inputs = true;
  std::optional<DType> inputs{};
  /// If given, floating results are cast to it.
  std::optional<DType> outputs{};
};

/// Makes one unit of the parameters and buffers in and below `module` that are not sharded yet, so shard inner modules
/// first. From now on each call of the module gathers them, and its backward gathers them again and reduces their
/// gradients. A parameter that is tied into an earlier unit stays there, and calls of this module gather that unit too.
void fully_shard(Module& module, JobContext& context, const ShardOptions& options = {});

/// Whether a call covers only the units that hold a module's parameters, or also the sharded modules below it.
enum class Recurse : uint8_t { kNo, kYes };

struct SummonOptions {
  Recurse recurse = Recurse::kYes;
  /// If true, each rank keeps the edits to its own shard at the end, so all ranks should make the same edits. If false,
  /// or if an exception ends the scope, edits are discarded.
  bool writeback = true;
};

/// Whole master weights, in fp32 and on the device. See summon_full_params.
class [[nodiscard]] FullParams {
 public:
  FullParams(const FullParams&) = delete;
  FullParams& operator=(const FullParams&) = delete;
  /// It never communicates.
  ~FullParams();

  /// A tied parameter is here under each of its names.
  std::vector<std::string> names() const;

  /// Returns a view of the weights, which Variable::assign edits. Using it after this scope has ended is an error.
  Variable operator[](const std::string& name) const;
  Variable operator[](const Parameter& parameter) const;

 private:
  friend FullParams summon_full_params(const Module& module, const SummonOptions& options);
  FullParams(const Module& module, const SummonOptions& options);

  struct State;
  std::unique_ptr<State> state_;
};

/// Makes a module's parameters whole on every rank, to read or to edit, for as long as the result lives. That takes as
/// much memory as they would without sharding. It is collective, and no pass or step may run until the scope ends.
FullParams summon_full_params(const Module& module, const SummonOptions& options = {});

/// Replaces the job's choice between the mean and the sum of gradients, for a module's units. Call it between passes,
/// alike on all ranks.
void set_gradient_divide_factors(const Module& module, DivideFactors factors, Recurse recurse = Recurse::kYes);

/// Returns the state of a sharded module's own unit.
TrainingState training_state(const Module& module);
/// Throws, naming the unit and its state, unless that is `expected`.
void assert_state(const Module& module, TrainingState expected);

}  // namespace fsdp::nn
