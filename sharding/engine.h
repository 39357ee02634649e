#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_set>
#include <vector>

#include "kernels/kernels.h"
#include "sharding/access_order.h"
#include "sharding/groups.h"
#include "sharding/offload.h"
#include "sharding/spec.h"
#include "sharding/weight_average.h"

namespace fsdp {

class FlatParameter;
class Engine;
class GradientReducer;
class Offloader;

/// These options must be the same on every rank, except for the folder, threads and log of offload.
struct EngineOptions {
  enum class Combine : uint8_t { kMean, kSum };

  uint64_t seed = 0;
  /// How the ranks' gradients combine. Only a sum gives the same bits on any number of ranks.
  Combine gradients = Combine::kMean;
  /// How many units are gathered ahead of compute, and how many reductions run behind it.
  int prefetch = 1;
  /// Parameters and shards start at multiples of this many elements. The default keeps gradient norms independent of
  /// the number of ranks.
  int64_t alignment = kernels::kSumBlock;
  /// How many consecutive ranks share one copy of the model. 0 means all of them, which is ZeRO-3 (FULL_SHARD). 1 is
  /// plain data parallelism (DDP), and anything between is hybrid sharding (HSDP).
  int shard_size = 0;
  /// Reductions of up to this size wait for each other and travel together, at the price of a copy. 0 is off.
  int64_t bucket_cap_bytes = 0;
  OffloadOptions offload;
  /// Lays the CPU's shards side by side in shared memory, where a unit is whole without being gathered. A flat
  /// parameter is gathered as usual if its ranks are on several hosts, if it is offloaded, or if there is no room.
  bool shared_shards = false;
  /// Puts a flat parameter's matrices before its vectors. If only matrices have weight decay, an update is then two
  /// kernels.
  bool matrices_first = false;
  /// Gives a unit's trainable vectors a flat parameter of their own. An optimizer's state is as long as a whole shard,
  /// so this saves memory where the vectors' rule has more state than the matrices'.
  bool vectors_apart = false;
  /// Lets grad() ask for a sum from a parameter's first write on, where its flat parameter is written straight into the
  /// gradient shard (see GradientReducer). Without it, the first write after each reduction always overwrites.
  bool accumulate_in_place = true;
};

/// Keeps a unit gathered. Ending it never communicates.
class [[nodiscard]] Lease {
 public:
  Lease(Lease&& other) noexcept
      : engine_(std::exchange(other.engine_, nullptr)),
        unit_(other.unit_),
        phase_(other.phase_),
        exceptions_at_birth_(other.exceptions_at_birth_),
        span_(std::move(other.span_)) {}
  Lease& operator=(Lease&&) = delete;
  ~Lease();

 private:
  friend class Engine;
  Lease(Engine& engine, UnitId unit, Phase phase, Span span)
      : engine_(&engine), unit_(unit), phase_(phase), span_(std::move(span)) {}

  Engine* engine_;
  UnitId unit_;
  Phase phase_;
  int exceptions_at_birth_ = std::uncaught_exceptions();
  Span span_;
};

/// The elements of a parameter that one rank owns, as flat fp32 views. They may be empty.
struct ParameterShard {
  int64_t first = 0;  // The index of the first element, in the flattened parameter.
  Tensor weights;
  Tensor grads;  // Undefined if nothing has been reduced since zero_grad().
};

/// Chooses some parameters. An empty filter stands for all.
using ParameterFilter = std::function<bool(ParameterId)>;

struct NamedTensor {
  std::string name;
  Tensor values;
};

/// The engine implements ZeRO-3: it shards parameters over a group of ranks, all-gathers them for compute, and
/// reduce-scatters their gradients. It knows no autograd, and a front end drives it like this:
///
///     forward, for each unit:    Lease lease = acquire(unit, Phase::kForward);   compute with parameter(id)
///     backward, for each unit:   Lease lease = acquire(unit, Phase::kBackward);  write to grad(id);  reduce(unit)
///     then:                      finish_backward(), and an optimizer's step, or more passes for gradient accumulation
///
/// Every rank must make the same calls in the same order, except for grad() and those that are const. Compute belongs
/// on the device's compute stream; the engine orders its own streams against it, and the host does not wait.
/// One thread at a time may call. The back end, the communicator and the engine must outlive all leases.
class Engine {
 public:
  /// `group` may be any communicator, such as a part of the job. Other ranks take no part.
  Engine(Backend& backend, Communicator& group, const EngineOptions& options = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// Allocates and initialises this rank's shards. Nothing is ever whole until it is acquired. Blocks until all ranks
  /// have declared the same unit.
  UnitId add_unit(UnitSpec spec);

  /// All parameters, or one unit's, in the order of declaration.
  std::vector<ParameterId> parameters() const;
  const std::vector<ParameterId>& parameters(UnitId unit) const { return at(unit).parameters; }
  const ParameterSpec& spec(ParameterId id) const;
  UnitId unit_of(ParameterId id) const;
  /// How messages name the unit, as in "unit h.0".
  const std::string& label(UnitId unit) const { return at(unit).label; }
  /// All buffers, indexed by BufferId.
  const std::vector<NamedTensor>& buffers() const { return buffers_; }
  const std::vector<BufferId>& buffers(UnitId unit) const { return at(unit).buffers; }

  /// New names, for a model that has become part of a larger one. A parameter's own name is followed by its aliases.
  struct Names {
    std::vector<std::pair<ParameterId, std::vector<std::string>>> parameters;
    std::vector<std::pair<BufferId, std::string>> buffers;
  };
  void rename(const Names& names);
  /// Freezes or unfreezes a parameter. It stays in its flat parameter, which is reduced while any member is trainable.
  /// Unfreezing one that has no master weights needs an idle engine. A base and a quantised parameter stay frozen.
  void set_trainable(ParameterId id, bool trainable);

  /// Gathers the unit unless it is here already, and starts gathering those expected next. Leases are counted.
  Lease acquire(UnitId unit, Phase phase);
  /// The whole parameter. The tensor stays valid for good, and can be read whenever its unit is leased.
  Tensor parameter(ParameterId id) const;
  /// Ends a forward pass. A backward pass that follows does this by itself.
  void finish_forward() noexcept;

  /// Where to write the parameter's whole gradient. One that is never asked for counts as zero.
  kernels::Output grad(ParameterId id);
  /// Adds the unit's gradients, from all ranks, to their shards.
  void reduce(UnitId unit);
  /// Makes the compute stream wait for all reductions.
  void finish_backward();
  /// Forgets all gradients, without touching memory.
  void zero_grad();
  /// Forgets some parameters' gradients, so that clipping leaves them out and an optimizer leaves them alone.
  void drop_grads(std::span<const ParameterId> ids);

  /// Sets how far the backward passes from now on reduce their gradients. See also NoSync.
  void set_sync(Sync sync);
  /// Replaces the divide factors that EngineOptions::gradients implies, for one unit.
  void set_divide_factors(UnitId unit, DivideFactors factors);

  TrainingState state(UnitId unit) const { return at(unit).state; }
  /// Throws if the unit is not in the expected state.
  void assert_state(UnitId unit, TrainingState expected) const;

  /// Errors name the step, and ranks compare it. It starts at 1, and an optimizer advances it.
  int64_t step() const { return groups_.step; }
  void set_step(int64_t step) { groups_.step = step; }

  /// Sums a tensor over all ranks, in order with the compute stream: for losses and other statistics.
  void all_reduce(const Tensor& values, std::string_view label);
  /// Whether `condition` holds on any rank. Blocks. Where ranks have unequal numbers of batches, loop while any has one
  /// left, and give the others a batch of zero rows.
  bool any_rank(bool condition);

  /// Returns this rank's master weights and gradients, which are on the host if they are offloaded there. Throws if
  /// they are on disk, or if there are none. Write to them only inside update_shards().
  ParameterShard shard(ParameterId id) const;
  /// Finishes the reductions that a Sync other than kAll has put off. Optimizers and clipping call this.
  void complete_gradients();
  /// For each parameter, whether any rank has written a gradient since zero_grad(). Blocks.
  std::vector<uint8_t> agree_on_used();

  enum class Casts : uint8_t { kStale, kWritten };
  /// Runs `update`, which may change shards on the compute stream, when no gather is reading them. Gathered copies
  /// are dropped. With kWritten, the update itself keeps FlatParameter::cast_shard() current.
  void update_shards(const std::function<void()>& update, Casts casts = Casts::kStale);
  /// Gives master weights to those of the flat parameters that are narrowed and may yet train. Collective.
  void widen(std::span<FlatParameter* const> flat_parameters);
  /// The optimizer counts its updates of a unit's parameters here, so that a graph can tell that its weights are gone.
  void note_update(UnitId unit) { ++at(unit).updates; }
  int64_t updates(UnitId unit) const { return average_in_use() == nullptr ? at(unit).updates : -1; }

  /// The moving averages of the weights. Checkpoints hold them too.
  std::deque<WeightAverage>& averages() { return averages_; }
  /// The average that has traded places with the master weights, or null.
  const WeightAverage* average_in_use() const;
  /// Throws, naming `action`, if there is one.
  void require_own_weights(std::string_view action) const;

  // Optimizers, clipping and state dicts use the rest.
  struct Place {
    FlatParameter* flat;
    int index;
  };
  const Place& place(ParameterId id) const;
  const std::vector<std::unique_ptr<FlatParameter>>& flat_parameters() const { return flat_parameters_; }
  /// All flat parameters, starting with those that the next forward pass will need first.
  std::vector<FlatParameter*> flat_parameters_by_need() const;
  const EngineOptions& options() const { return options_; }
  Backend& backend() const { return backend_; }
  Offloader& offloader() const { return *offloader_; }
  const Groups& groups() const { return groups_; }
  Communicator& host() const { return *groups_.host; }
  /// Throws, naming `action`, while a unit is leased or summoned, or backward has not finished.
  void require_idle(std::string_view action) const;

 private:
  friend class Lease;
  friend class NoSync;
  friend class FullParameters;

  struct Unit {
    std::string label;
    std::vector<FlatParameter*> flat_parameters;
    std::vector<ParameterId> parameters;
    std::vector<BufferId> buffers;
    bool reshard_after_forward = true;
    bool gathered = false;
    int leases = 0;
    int64_t updates = 0;
    TrainingState state = TrainingState::kIdle;
  };

  const Unit& at(UnitId unit) const;
  Unit& at(UnitId unit) { return const_cast<Unit&>(std::as_const(*this).at(unit)); }
  /// Looks up a unit that at() has accepted before. Clean-up uses this, since it must not throw.
  Unit& known(UnitId unit) noexcept { return units_[static_cast<size_t>(unit)]; }
  /// Ranks that share their shards must all be reading them, or all be writing their own.
  enum class Shards : uint8_t { kRead, kWritten };
  void switch_shared_shards(Shards use);
  void gather(Unit& unit);
  void release(Unit& unit) noexcept;
  void end_lease(const Lease& lease) noexcept;
  void prefetch(std::span<const UnitId> expected);
  void drop_prefetches(std::span<const UnitId> except = {});
  void end_backward();

  Backend& backend_;
  Stream& compute_;
  EngineOptions options_;
  Groups groups_;
  std::unique_ptr<Offloader> offloader_;
  bool background_;  // Whether collectives run beside compute.
  std::unique_ptr<GradientReducer> reducer_;

  std::vector<std::unique_ptr<FlatParameter>> flat_parameters_;
  std::vector<Unit> units_;
  std::vector<Place> places_;
  std::vector<UnitId> owners_;  // Each parameter's unit, indexed by ParameterId like the places.
  std::vector<NamedTensor> buffers_;
  std::unordered_set<std::string> names_;
  std::deque<WeightAverage> averages_;

  AccessOrder order_;
  std::vector<UnitId> prefetched_;
  Sync sync_ = Sync::kAll;
  std::optional<Shards> shared_;  // How shared shards are in use. Empty while there are none.
  bool in_backward_ = false;
  bool summoned_ = false;
  bool failure_noted_ = false;
};

}  // namespace fsdp
