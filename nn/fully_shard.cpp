#include "nn/fully_shard.h"

#include <algorithm>

#include "fsdp/nn/functional.h"
#include "runtime/check.h"
#include "runtime/hash.h"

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
  }

  const std::vector<UnitId>& units() const { return units_; }

  void enter_backward() override { leases_.emplace(engine_, units_, Phase::kBackward); }

  void leave_backward() override {
    leases_.reset();
    for (const UnitId unit : units_) engine_.reduce(unit);
  }

  void abandon_backward() noexcept override { leases_.reset(); }

 private:
  Engine& engine_;
  std::vector<UnitId> units_;
  std::optional<Leases> leases_;
};

VariableVisitor cast_floats_to(DType dtype) {
  return [dtype](Variable& x) {
    if (is_compute_type(x.dtype())) x = cast(x, dtype);
  };
}

class Sharded final : public CallWrapper {
 public:
  Sharded(ShardedContext& context, std::vector<UnitId> units, const ShardOptions& options)
      : context_(context), units_(std::move(units)), options_(options) {}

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
    const auto scope = std::make_shared<UnitScope>(context_.engine(), units_, context_.scope());
    const InScope inside(context_, scope);
    const Leases leases(context_.engine(), scope->units(), Phase::kForward);
    rest(call);
  }

  void recompute(Call& call, const Rest& rest) {
    std::optional<Leases> leases(std::in_place, context_.engine(), units_, Phase::kRecompute);
    try {
      rest(call);
    } catch (const ActivationAllocator::Refilled&) {
      leases.reset();  // Now, or the engine would take the unwinding for a failure.
      throw;
    }
  }

  ShardedContext& context_;
  std::vector<UnitId> units_;
  ShardOptions options_;
};

bool not_sharded(const Module& module) { return !module.unit(); }

void add_once(std::vector<UnitId>& units, UnitId unit) {
  if (std::ranges::find(units, unit) == units.end()) units.push_back(unit);
}

/// What was sharded before it became a part of `module` has been known by shorter names.
void refresh_names(const Module& module, ShardedContext& context) {
  Engine& engine = context.engine();
  Engine::Names names;
  for (const Parameter& parameter : module.parameters()) {
    if (!parameter.binding()) continue;
    ParameterSpec now = parameter.spec();
    require(&parameter.binding()->variable.context() == &context, "'{}' is sharded already, in another context",
            now.name);
    const ParameterSpec& known = engine.spec(parameter.binding()->id);
    if (now.name == known.name && now.aliases == known.aliases) continue;
    now.aliases.insert(now.aliases.begin(), now.name);
    names.parameters.emplace_back(parameter.binding()->id, std::move(now.aliases));
  }
  for (const Buffer& buffer : module.buffers()) {
    if (buffer.binding()) names.buffers.emplace_back(buffer.binding()->id, buffer.spec().name);
  }
  if (!names.parameters.empty() || !names.buffers.empty()) engine.rename(names);
}

UnitId add_unit(const Module& module, ShardedContext& context, const ShardOptions& options) {
  std::vector<Parameter> parameters = module.parameters(not_sharded);
  std::vector<Buffer> buffers = module.buffers(not_sharded);
  const auto bound = [](const auto& each) { return each.binding().has_value(); };
  std::erase_if(parameters, bound);
  std::erase_if(buffers, bound);

  UnitSpec spec{.name = module.name(),
                .precision = options.precision,
                .reshard_after_forward = options.reshard_after_forward.value_or(!module.is_root()),
                .flatten = options.flatten};
  for (const Parameter& parameter : parameters) spec.parameters.push_back(parameter.spec());
  for (const Buffer& buffer : buffers) spec.buffers.push_back(buffer.spec());
  Engine& engine = context.engine();
  const UnitId unit = engine.add_unit(std::move(spec));

  for (size_t i = 0; i < parameters.size(); ++i) {
    const ParameterId id = engine.parameters(unit)[i];
    const Tensor value = engine.parameter(id);
    auto node = engine.spec(id).trainable ? std::make_shared<ParameterNode>(engine, id, value) : nullptr;
    parameters[i].bind({unit, id, make_variable(context, value, std::move(node))});
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    const BufferId id = engine.buffers(unit)[i];
    buffers[i].bind({id, make_variable(context, engine.buffers()[static_cast<size_t>(id)].values)});
  }
  return unit;
}

}  // namespace

ShardedContext::ShardedContext(Backend& backend, Communicator& ranks, const EngineOptions& options)
    : ShardedContext(std::make_unique<Engine>(backend, ranks, options), ranks) {}

ShardedContext::ShardedContext(std::unique_ptr<Engine> engine, Communicator& ranks) : ShardedContext(*engine, ranks) {
  own_engine_ = std::move(engine);
}

ShardedContext::ShardedContext(Engine& engine, Communicator& ranks)
    : Context(engine.backend()), ranks_(ranks), engine_(engine) {
  // Until the caller says which samples this rank has, its masks should at least differ from the other ranks'.
  seed_dropout(derive_key(engine.options().seed, static_cast<uint64_t>(ranks.rank())), 0);
}

Group ShardedContext::group(int size) {
  if (size == 0) size = ranks_.size();
  if (const auto found = groups_.find(size); found != groups_.end()) return found->second;
  engine_.host().barrier(fmt::format("new groups of {} ranks", size));
  require(size > 0 && ranks_.size() % size == 0,
          "{} ranks cannot be cut into groups of {}. Choose a size that divides the number of ranks", ranks_.size(),
          size);
  if (size == 1) return groups_[size];
  std::unique_ptr<Communicator> part = ranks_.consecutive(size);
  part->report_to(device().timeline(), "layers");
  // Smaller groups are free to make different calls from each other.
  if (size == ranks_.size()) part->share_sequence(engine_.groups().sequence);
  return groups_[size] = Group(std::move(part));
}

void fully_shard(Module& module, ShardedContext& context, const ShardOptions& options) {
  require(!module.unit(), "module '{}' is sharded already", module.name());
  for (const std::optional<DType> dtype : {options.inputs, options.outputs}) {
    if (dtype)
      require(is_compute_type(*dtype), "module '{}' cannot cast to {}. Give fp32, bf16 or fp16", module.name(), *dtype);
  }
  refresh_names(module, context);
  module.set_unit(add_unit(module, context, options));
  module.add_wrapper(std::make_unique<Sharded>(context, units_of(module, Recurse::kNo), options));
}

std::vector<UnitId> units_of(const Module& module, Recurse recurse) {
  const Module::Filter enter = recurse == Recurse::kYes ? Module::Filter() : not_sharded;
  std::vector<UnitId> units;
  for (const Module* each : module.modules(enter)) {
    if (each->unit()) units.push_back(*each->unit());
  }
  for (const Parameter& parameter : module.parameters(enter)) {
    if (parameter.binding()) add_once(units, parameter.binding()->unit);
  }
  return units;
}

FullParameters summon_full_params(const Module& module, ShardedContext& context, FullParameters::Edits edits,
                                  Recurse recurse) {
  return {context.engine(), units_of(module, recurse), edits};
}

void set_gradient_divide_factors(const Module& module, ShardedContext& context, DivideFactors factors,
                                 Recurse recurse) {
  for (const UnitId unit : units_of(module, recurse)) context.engine().set_divide_factors(unit, factors);
}

TrainingState training_state(const Module& module, ShardedContext& context) {
  require(module.unit().has_value(), "module '{}' is not a unit, so it has no training state", module.name());
  return context.engine().state(*module.unit());
}

}  // namespace fsdp::nn
