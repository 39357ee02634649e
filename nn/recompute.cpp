#include "fsdp/nn/recompute.h"

#include "nn/autograd.h"
#include "nn/module_access.h"
#include "nn/override.h"
#include "nn/parked_tensors.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

std::vector<bool> training_flags(const Module& root) {
  std::vector<bool> flags;
  for (const Module* module : root.modules()) flags.push_back(module->training());
  return flags;
}

/// One call, and all that it takes to run it again.
class RecomputeScope final : public Scope {
 public:
  RecomputeScope(Context& context, const Module& module, CallWrapper::Rest rest)
      : Scope(context.scope()),
        context_(context),
        module_(module),
        rest_(std::move(rest)),
        mode_(context.mode()),
        training_(training_flags(module)) {}

  void run_first(Call& call, bool offload_inputs) {
    if (offload_inputs) {
      parked_ = std::make_shared<ParkedTensors>(context_);
      call.visit_inputs(
          [&](Variable& input) { input = make_variable(context_, parked_->add(value_of(input)), node_of(input)); });
    }
    again_ = call.clone();
    if (again_ == nullptr) {
      fail(
          "module '{}' is checkpointed, but takes an argument that cannot be copied for its recomputation. Pass a "
          "pointer to it",
          module_.name());
    }
    const ActivationAllocator::Recording recording(context_.allocator());
    rest_(call);
    std::vector<const Storage*> results;
    call.visit_outputs([&](const Variable& output) { results.push_back(&value_of(output).storage()); });
    dropped_ = recording.drop(results);
    if (parked_) parked_->park(results);
  }

  void enter_backward() override {
    const std::unique_ptr<Call> call = std::move(again_);
    if (call == nullptr) return;  // An earlier backward pass, from another of its results, has refilled all.
    const std::string name = module_.name();
    require(
        training_flags(module_) == training_,
        "module '{}' is checkpointed, and was switched between train and eval after its forward. Switch after backward",
        name);
    if (const auto parked = std::move(parked_)) parked->bring_back();
    const Override as_before(context_.mode(), mode_);
    context_.allocator().replay(dropped_, name, [&] { rest_(*call); });
  }

  void leave_backward() override {}
  void abandon_backward() noexcept override {}

 private:
  Context& context_;
  const Module& module_;  // The clone of the call keeps it alive.
  CallWrapper::Rest rest_;
  Mode mode_;
  std::vector<bool> training_;
  std::shared_ptr<ParkedTensors> parked_;
  std::unique_ptr<Call> again_;
  ActivationAllocator::Dropped dropped_;
};

class Checkpointed final : public CallWrapper {
 public:
  Checkpointed(Context& context, const Module& module, bool offload_inputs)
      : context_(context), module_(module), offload_inputs_(offload_inputs) {}

  void around(Call& call, const Rest& rest) override {
    if (!context_.grad_enabled() || context_.allocator().replaying()) return rest(call);
    const auto scope = std::make_shared<RecomputeScope>(context_, module_, rest);
    const InScope inside(context_, scope);
    scope->run_first(call, offload_inputs_);
  }

 private:
  Context& context_;
  const Module& module_;
  bool offload_inputs_;
};

}  // namespace

void checkpoint_activations(Module& module, Context& context, const RecomputeOptions& options) {
  const bool offload_inputs = options.offload_inputs && context.device().space() != Space::kHost;
  ModuleAccess::add_wrapper(module, std::make_unique<Checkpointed>(context, module, offload_inputs));
}

}  // namespace fsdp::nn
