#include "nn/fully_shard.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <sstream>

#include "fsdp/nn/functional.h"
#include "nn/group_access.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "sharding/cleanup.h"
#include "sharding/full_parameters.h"
#include "sharding/job_handle.h"

namespace fsdp::nn {
namespace {

/// Sends a parameter's gradient straight to the engine's reduce buffer.
class ParameterNode final : public Node {
 public:
  ParameterNode(Engine& engine, ParameterId id, const Tensor& value)
      : Node(value.shape(), value.dtype()), engine_(engine), id_(id) {}

  kernels::Output destination(Context& /*context*/) override { return engine_.grad(id_); }
  void receive(Context& context, Tensor gradient) override {
    kernels::copy(context.backend(), destination(context), gradient);
  }

 private:
  Engine& engine_;
  ParameterId id_;
};

/// Ended in the reverse of their order, like nested calls.
class Leases {
 public:
  Leases(Engine& engine, const std::vector<UnitId>& units, Phase phase) {
    for (const UnitId unit : units) leases_.push_back(engine.acquire(unit, phase));
  }
  Leases(const Leases&) = delete;
  Leases& operator=(const Leases&) = delete;
  ~Leases() {
    while (!leases_.empty()) leases_.pop_back();
  }

 private:
  std::vector<Lease> leases_;
};

/// One call of a sharded module. It holds leases only while forward or backward is inside it, so a graph that is
/// thrown away leaves nothing behind.
class UnitScope final : public Scope {
 public:
  /// A unit that an outer call holds is left to that call, which reduces it once, after all its uses.
  UnitScope(Engine& engine, std::vector<UnitId> units, std::shared_ptr<Scope> outer_scope)
      : Scope(std::move(outer_scope)), engine_(engine), units_(std::move(units)) {
    for (const Scope* scope = outer().get(); scope != nullptr; scope = scope->outer().get()) {
      const auto* call = dynamic_cast<const UnitScope*>(scope);
      if (call == nullptr) continue;
      for (const UnitId held : call->units_) std::erase(units_, held);
    }
    for (const UnitId unit : units_) updates_.push_back(engine.updates(unit));
  }

  const std::vector<UnitId>& units() const { return units_; }

  void enter_backward() override {
    for (size_t i = 0; i < units_.size(); ++i) {
      require(engine_.updates(units_[i]) == updates_[i],
              "backward needs the weights that forward used, but a step has updated {} since. Run backward before "
              "the step, or forward again after it",
              engine_.label(units_[i]));
    }
    leases_.emplace(engine_, units_, Phase::kBackward);
  }

  void leave_backward() override {
    leases_.reset();
    for (const UnitId unit : units_) engine_.reduce(unit);
  }

  void abandon_backward() noexcept override { leases_.reset(); }

 private:
  Engine& engine_;
  std::vector<UnitId> units_;
  std::vector<int64_t> updates_;  // How often each unit had been updated when forward ran.
  std::optional<Leases> leases_;
};

VariableVisitor cast_floats_to(DType dtype) {
  return [dtype](Variable& x) {
    if (is_compute_type(x.dtype())) x = cast(x, dtype);
  };
}

class Sharded final : public CallWrapper {
 public:
  Sharded(JobContext& context, std::vector<UnitId> units, const ShardOptions& options)
      : context_(context), engine_(engine_of(context)), units_(std::move(units)), options_(options) {}

  void around(Call& call, const Rest& rest) override {
    const DType inputs = options_.inputs.value_or(options_.precision.parameters);
    const bool needless = !options_.inputs && inputs == DType::kFloat32 && context_.autocast();
    if (options_.cast_inputs && !needless) call.visit_inputs(cast_floats_to(inputs));
    context_.allocator().note_collective_call();
    context_.allocator().replaying() ? recompute(call, rest) : forward(call, rest);
    if (options_.outputs) call.visit_outputs(cast_floats_to(*options_.outputs));
  }

 private:
  void forward(Call& call, const Rest& rest) {
    const auto scope = std::make_shared<UnitScope>(engine_, units_, context_.scope());
    const InScope inside(context_, scope);
    const Leases leases(engine_, scope->units(), Phase::kForward);
    rest(call);
  }

  void recompute(Call& call, const Rest& rest) {
    std::optional<Leases> leases(std::in_place, engine_, units_, Phase::kRecompute);
    try {
      rest(call);
    } catch (const ActivationAllocator::Refilled&) {
      leases.reset();  // Now, or the engine would take the unwinding for a failure.
      throw;
    }
  }

  Context& context_;
  Engine& engine_;
  std::vector<UnitId> units_;
  ShardOptions options_;
};

bool not_sharded(const Module& module) { return !module.sharded(); }

void add_once(std::vector<UnitId>& units, UnitId unit) {
  if (std::ranges::find(units, unit) == units.end()) units.push_back(unit);
}

/// Returns the units that hold a module's parameters, or also those of the sharded modules below it.
std::vector<UnitId> units_of(const Module& module, Recurse recurse) {
  const Module::Filter enter = recurse == Recurse::kYes ? Module::Filter() : not_sharded;
  std::vector<UnitId> units;
  for (const Module* each : module.modules(enter)) {
    if (each->sharded()) units.push_back(ModuleAccess::binding(*each)->unit);
  }
  for (const Parameter& parameter : module.parameters(enter)) {
    if (parameter.sharded()) add_once(units, ModuleAccess::binding(parameter)->unit);
  }
  return units;
}

JobContext& context_of(const Module& module) {
  for (const Module* each : module.modules()) {
    if (each->sharded()) return *ModuleAccess::binding(*each)->context;
  }
  for (const Parameter& parameter : module.parameters()) {
    if (parameter.sharded()) return *ModuleAccess::binding(parameter)->context;
  }
  fail("module '{}' is not sharded yet. Call fully_shard on it, or on the whole model, first", module.name());
}

const ModuleBinding& own_unit(const Module& module) {
  require(module.sharded(), "module '{}' is not a unit, so it has no training state", module.name());
  return *ModuleAccess::binding(module);
}

Job& owner_of(fsdp_job* job) {
  require(job != nullptr && job->state, "a context needs a job that fsdp_create has made without an error");
  return job->owner;
}

/// What was sharded before it became a part of `module` has been known by shorter names.
void refresh_names(const Module& module, const JobContext& context) {
  Engine& engine = engine_of(context);
  Engine::Names names;
  for (const Parameter& parameter : module.parameters()) {
    const ParameterBinding* binding = ModuleAccess::binding(parameter);
    if (binding == nullptr) continue;
    const ParameterSpec now = ModuleAccess::spec(parameter);
    require(binding->context == &context, "'{}' is sharded already, in another context", now.name);
    const ParameterSpec& known = engine.spec(binding->id);
    if (now.name != known.name || now.aliases != known.aliases) {
      names.parameters.emplace_back(binding->id, parameter.names());
    }
  }
  for (const Buffer& buffer : module.buffers()) {
    if (const BufferBinding* binding = ModuleAccess::binding(buffer)) {
      names.buffers.emplace_back(binding->id, buffer.name());
    }
  }
  if (!names.parameters.empty() || !names.buffers.empty()) engine.rename(names);
}

Variable variable_of(JobContext& context, ParameterId id) {
  Engine& engine = engine_of(context);
  const Tensor value = engine.parameter(id);
  return make_variable(context, value,
                       engine.spec(id).trainable ? std::make_shared<ParameterNode>(engine, id, value) : nullptr);
}

UnitId add_unit(const Module& module, JobContext& context, const ShardOptions& options) {
  std::vector<Parameter> parameters = module.parameters(not_sharded);
  std::vector<Buffer> buffers = module.buffers(not_sharded);
  const auto bound = [](const auto& each) { return ModuleAccess::binding(each) != nullptr; };
  std::erase_if(parameters, bound);
  std::erase_if(buffers, bound);
  require(parameters.empty() || JobAccess::state(context.job()).find_optimizer() == nullptr,
          "module '{}' is sharded after the optimizer was added. Shard the whole model first", module.name());

  UnitSpec spec{.name = module.name(),
                .precision = options.precision,
                .reshard_after_forward = options.reshard_after_forward.value_or(!module.is_root()),
                .flatten = options.flatten};
  for (const Parameter& parameter : parameters) spec.parameters.push_back(ModuleAccess::spec(parameter));
  for (const Buffer& buffer : buffers) spec.buffers.push_back(ModuleAccess::spec(buffer));
  Engine& engine = engine_of(context);
  const UnitId unit = engine.add_unit(std::move(spec));

  for (size_t i = 0; i < parameters.size(); ++i) {
    const ParameterId id = engine.parameters(unit)[i];
    ModuleAccess::bind(parameters[i], {&context, unit, id, variable_of(context, id)});
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    const BufferId id = engine.buffers(unit)[i];
    ModuleAccess::bind(buffers[i], {id, make_variable(context, engine.buffers()[static_cast<size_t>(id)].values)});
  }
  return unit;
}

/// Keeps each rank's place in its sequence of dropout masks across a checkpoint.
class DropoutHooks final : public JobHooks {
 public:
  DropoutHooks(Job& job, Mode& mode) : job_(job), mode_(mode) {}

  void on_save(Notes& notes) override {
    const std::array<double, kFields> own{
        static_cast<double>(mode_.masks_drawn), static_cast<double>(mode_.dropout_key >> 32),
        static_cast<double>(mode_.dropout_key & UINT32_MAX), static_cast<double>(mode_.first_sample),
        static_cast<double>(mode_.samples.value_or(-1))};
    std::vector<double> all(kFields * job_.size());
    std::ranges::copy(own, &all[kFields * job_.rank()]);
    job_.all_reduce(all);
    for (const double number : all) notes[kNote] += fmt::format("{:.0f} ", number);
  }

  /// On another number of ranks the masks are others anyway, and need only not repeat.
  void on_load(const Notes& notes) override {
    std::istringstream text(notes.contains(kNote) ? notes.at(kNote) : "");
    const std::vector<int64_t> all(std::istream_iterator<int64_t>(text), {});
    if (all.size() != kFields * job_.size()) {
      mode_.masks_drawn = all.empty() ? 0 : all.front();
      return;
    }
    const std::span own = std::span(all).subspan(kFields * job_.rank());
    mode_.masks_drawn = own[0];
    mode_.dropout_key = static_cast<uint64_t>(own[1]) << 32 | own[2];
    mode_.first_sample = own[3];
    mode_.samples = own[4] >= 0 ? std::optional(own[4]) : std::nullopt;
  }

 private:
  static constexpr const char* kNote = "dropout";
  static constexpr size_t kFields = 5;

  Job& job_;
  Mode& mode_;
};

}  // namespace

/// It asks the job for the engine each time, since that may be replaced until the first unit is declared.
class JobContext::State final : public Context {
 public:
  explicit State(Job& job)
      : Context(JobAccess::state(job).backend()),
        job_(JobAccess::state(job)),
        hooks_(std::make_shared<DropoutHooks>(job, mode())) {
    follow_seed();
    job.attach(hooks_);
  }

  /// Until the caller says which samples this rank has, its masks should at least differ from the other ranks'.
  void follow_seed() {
    const uint64_t seed = job_.engine_options().seed;
    if (std::exchange(seed_, seed) == seed) return;
    seed_dropout(derive_key(seed, static_cast<uint64_t>(job_.topology().rank)), 0);
  }

  Group group(int size) {
    Communicator& ranks = job_.communicator();
    if (size == 0) size = ranks.size();
    if (const auto found = groups_.find(size); found != groups_.end()) return found->second;
    job_.engine().host().barrier(fmt::format("new groups of {} ranks", size));
    require(size > 0 && ranks.size() % size == 0,
            "{} ranks cannot be cut into groups of {}. Choose a size that divides the number of ranks", ranks.size(),
            size);
    if (size == 1) return groups_[size];
    std::unique_ptr<Communicator> part = ranks.consecutive(size);
    part->report_to(device().timeline(), "layers");
    // Smaller groups are free to make different calls from each other.
    if (size == ranks.size()) part->share_sequence(job_.engine().groups().sequence);
    return groups_[size] = GroupAccess::make(std::move(part));
  }

  std::string label(std::string_view what) const override { return job_.engine().groups().label(what); }
  void finish_forward() noexcept override {
    ignoring_failure([this] { job_.engine().finish_forward(); });
  }
  void finish_backward() override { job_.engine().finish_backward(); }

 private:
  JobState& job_;
  std::shared_ptr<JobHooks> hooks_;
  std::optional<uint64_t> seed_;
  std::map<int, Group> groups_;
};

JobContext::JobContext(Job& job) : job_(job), state_(std::make_unique<State>(job)) {}

JobContext::JobContext(fsdp_job* job) : JobContext(owner_of(job)) {}

JobContext::~JobContext() = default;

Group JobContext::group(int size) { return state_->group(size); }

void JobContext::seed_dropout(uint64_t key, int64_t first_sample, std::optional<int64_t> samples) {
  static_cast<Context&>(*this).seed_dropout(key, first_sample, samples);
}

JobContext::operator Context&() {
  state_->follow_seed();
  return *state_;
}

void fully_shard(Module& module, JobContext& context, const ShardOptions& options) {
  require(!module.sharded(), "module '{}' is sharded already", module.name());
  for (const std::optional<DType> dtype : {options.inputs, options.outputs}) {
    if (dtype)
      require(is_compute_type(*dtype), "module '{}' cannot cast to {}. Give fp32, bf16 or fp16", module.name(), *dtype);
  }
  refresh_names(module, context);
  ModuleAccess::bind(module, {&context, add_unit(module, context, options)});
  ModuleAccess::add_wrapper(module, std::make_unique<Sharded>(context, units_of(module, Recurse::kNo), options));
}

void Parameter::drop_gradient() const {
  require(sharded(), "'{}' has no gradient yet. Shard the model first", name());
  const ParameterBinding& binding = *ModuleAccess::binding(*this);
  engine_of(*binding.context).drop_grads(std::span(&binding.id, 1));
}

void rebind_parameter(ParameterBinding& binding, bool trainable) {
  JobAccess::state(binding.context->job()).set_trainable(binding.id, trainable);
  binding.variable = variable_of(*binding.context, binding.id);
}

struct FullParams::State {
  State(const Module& module, const SummonOptions& options)
      : context(context_of(module)),
        whole(engine_of(context), units_of(module, options.recurse),
              options.writeback ? FullParameters::Edits::kKeep : FullParameters::Edits::kDiscard) {
    for (const Tensor& tensor : whole.editable()) loans.emplace_back(context, tensor);
  }

  /// A parameter keeps the name that the engine knows it by, even if its module has moved since.
  const std::string& name_of(const Parameter& parameter) const {
    const ParameterBinding* binding = ModuleAccess::binding(parameter);
    require(binding != nullptr && binding->context == &context,
            "'{}' was not summoned, since this job has not sharded it", parameter.name());
    return engine_of(context).spec(binding->id).name;
  }

  JobContext& context;
  FullParameters whole;
  std::vector<Writable> loans;
};

FullParams::FullParams(const Module& module, const SummonOptions& options)
    : state_(std::make_unique<State>(module, options)) {}

FullParams::~FullParams() = default;

std::vector<std::string> FullParams::names() const {
  std::vector<std::string> all;
  for (const auto& [name, tensor] : state_->whole.tensors()) all.push_back(name);
  return all;
}

Variable FullParams::operator[](const std::string& name) const {
  return make_variable(state_->context, state_->whole[name]);
}

Variable FullParams::operator[](const Parameter& parameter) const { return (*this)[state_->name_of(parameter)]; }

FullParams summon_full_params(const Module& module, const SummonOptions& options) { return {module, options}; }

void set_gradient_divide_factors(const Module& module, DivideFactors factors, Recurse recurse) {
  Engine& engine = engine_of(context_of(module));
  for (const UnitId unit : units_of(module, recurse)) engine.set_divide_factors(unit, factors);
}

TrainingState training_state(const Module& module) {
  const auto [context, unit] = own_unit(module);
  return engine_of(*context).state(unit);
}

void assert_state(const Module& module, TrainingState expected) {
  const auto [context, unit] = own_unit(module);
  engine_of(*context).assert_state(unit, expected);
}

}  // namespace fsdp::nn
