// Calls of a sharded model, and the nodes by which their backward gathers and reduces units.
//
// Of the nodes that are ready, LibTorch runs the one that was made last, and adds to parameters' gradients before all.
// So a node made at the start of a lease runs just after all of its operations, and one made at its end just before. An
// edge from the second to the first brings backward to both, whichever inputs and parameters need gradients.
#include "call.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <list>

#include "dispatch.h"
#include "replay.h"

namespace fsdp::libtorch::detail {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The backward of one lease. If that throws, the unit stays gathered until the graph is freed or the model is next
/// used.
class Backward final : public torch::CustomClassHolder {
 public:
  explicit Backward(std::shared_ptr<Unit> its_unit) : unit(std::move(its_unit)), version_(unit->version()) {}
  ~Backward() override {
    if (entered()) unit->abandon_backward();
  }

  static Backward& of(AutogradContext* context) {
    return static_cast<Backward&>(*context->saved_data.at("lease").toCapsule());
  }

  void enter() {
    if (torch::autograd::GradMode::is_enabled()) {
      throw Error("a sharded model has no second derivatives. Call backward without create_graph");
    }
    if (unit->version() != version_) {
      throw Error("backward needs the weights that forward used, but those of '" + unit->name() +
                  "' have changed since. Run backward before the step, or forward again after it");
    }
    if (!entered()) unit->begin_backward();
    entered_in_ = unit->model().failed_passes();
  }

  void leave() {
    if (!entered()) return;
    entered_in_.reset();
    unit->end_backward();
  }

  /// Nothing, but on the device, so that the nodes that pass it run in the same queue as those between them.
  Tensor token() const { return at::empty({0}, at::TensorOptions(c10::kFloat).device(unit->model().device())); }

  const std::shared_ptr<Unit> unit;
  std::optional<Replay> replay;  // It is there if the activations are checkpointed.

 private:
  /// The model has let go of the unit itself if the pass that entered it has failed.
  bool entered() const { return entered_in_ == unit->model().failed_passes(); }

  int64_t version_;
  std::optional<int64_t> entered_in_;
};

using BackwardPtr = c10::intrusive_ptr<Backward>;

struct LeaseStart : torch::autograd::Function<LeaseStart> {
  static Tensor forward(AutogradContext* context, const Tensor& /*seed*/, const BackwardPtr& backward) {
    context->saved_data["lease"] = c10::IValue::make_capsule(backward);
    return backward->token();
  }

  static variable_list backward(AutogradContext* context, const variable_list& /*gradients*/) {
    Backward::of(context).leave();
    return variable_list(2);
  }
};

variable_list recompute(Backward& backward, const variable_list& inputs, const variable_list& gradients);

/// Returns `outputs` anew. They follow from the `sources`, which are those same tensors or, if the activations are
/// checkpointed, the call's inputs. The `anchors` bring backward to the starts of leases.
struct LeaseEnd : torch::autograd::Function<LeaseEnd> {
  static variable_list forward(AutogradContext* context, at::TensorList sources, at::TensorList anchors,
                               const BackwardPtr& backward, const std::vector<Tensor*>& outputs) {
    context->saved_data["lease"] = c10::IValue::make_capsule(backward);
    context->saved_data["sources"] = static_cast<int64_t>(sources.size());
    context->saved_data["anchors"] = static_cast<int64_t>(anchors.size());
    context->set_materialize_grads(false);
    if (backward->replay) context->save_for_backward(sources.vec());
    // Unlike the outputs themselves, these may be changed in place afterwards.
    variable_list aliases;
    for (const Tensor* output : outputs) aliases.push_back(output->detach());
    return aliases;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    Backward& lease = Backward::of(context);
    const int64_t sources = context->saved_data.at("sources").toInt();
    if (!context->needs_input_grad(sources)) {
      throw Error(
          "autograd::grad, and a backward() that is given inputs, cannot pass through a sharded model. Call a plain "
          "backward(), read the input's grad(), and then call the model's zero_grad()");
    }
    lease.enter();
    if (lease.replay) gradients = recompute(lease, context->get_saved_variables(), gradients);
    gradients.resize(sources);
    gradients.resize(sources + context->saved_data.at("anchors").toInt(), lease.token());
    gradients.resize(gradients.size() + 2);
    return gradients;
  }
};

/// Keeps a unit gathered for a part of forward.
class Lease {
 public:
  Lease(Unit& unit, bool differentiable) : unit_(unit) {
    if (differentiable) {
      const bool inside_function = !torch::autograd::GradMode::is_enabled();
      const torch::AutoGradMode recording(true);
      backward = c10::make_intrusive<Backward>(unit.model().share(unit));
      start = LeaseStart::apply(backward->token().requires_grad_(), backward);
      // An autograd::Function has its node before its forward uses a parameter, and that node must be inside the lease.
      const uint64_t number = start.grad_fn()->sequence_nr();
      if (inside_function && number >= 2) start.grad_fn()->set_sequence_nr(number - 2);
    }
    unit.gather(unit.model().in_backward() ? FSDP_RECOMPUTE : FSDP_FORWARD);
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { unit_.release(); }

  Unit& unit() const { return unit_; }

  BackwardPtr backward;  // It is null without gradients.
  Tensor start;

 private:
  Unit& unit_;
};

struct Call::State {
  struct Input {
    Tensor original, given;
    int64_t version;
  };

  State(std::shared_ptr<Unit> its_unit, const torch::nn::Module& its_module)
      : unit(std::move(its_unit)), module(its_module), outer(std::exchange(innermost, this)) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { innermost = outer; }

  /// Returns null unless forward has left this tensor as it was given.
  const Input* find_untouched(const Tensor& tensor) const {
    const auto found = std::ranges::find_if(inputs, [&](const Input& input) { return input.given.is_same(tensor); });
    return found != inputs.end() && found->version == version_of(tensor) ? &*found : nullptr;
  }

  /// Ends the leases that operations have taken, except for those of `kept`. No tensor leads to their ends, so the
  /// call's own end does.
  void release_used(std::span<Unit* const> kept = {}) {
    used.remove_if([&](const Lease& each) {
      if (std::ranges::count(kept, &each.unit()) > 0) return false;
      if (!each.backward) return true;
      const torch::AutoGradMode recording(true);
      Tensor token = each.backward->token();
      anchors.push_back(
          LeaseEnd::apply(at::TensorList(), at::TensorList(each.start), each.backward, std::vector{&token})[0]);
      return true;
    });
  }

  void connect(const std::vector<Tensor*>& outputs);

  static inline thread_local State* innermost = nullptr;

  const std::shared_ptr<Unit> unit;
  const torch::nn::Module& module;
  State* const outer;
  std::optional<c10::impl::IncludeDispatchKeyGuard> intercepting;
  std::vector<Input> inputs;
  std::optional<Lease> own;  // It is absent while the model is summoned.
  std::list<Lease> used;
  variable_list anchors;
};

/// Puts the end of the call's lease between the outputs that need gradients and what they were computed from.
void Call::State::connect(const std::vector<Tensor*>& outputs) {
  std::vector<Tensor*> differentiable;
  variable_list sources;
  for (Tensor* output : outputs) {
    if (!output->requires_grad()) continue;
    differentiable.push_back(output);
    sources.push_back(*output);
  }
  if (!own->backward || differentiable.empty()) return;
  if (std::optional<Replay>& replay = own->backward->replay) {
    replay->after_first_run(sources);
    sources.clear();
    anchors.clear();
    for (const Input& input : inputs) sources.push_back(input.given);
  }
  anchors.push_back(own->start);
  const variable_list after =
      LeaseEnd::apply(at::TensorList(sources), at::TensorList(anchors), own->backward, differentiable);
  for (size_t i = 0; i < after.size(); ++i) *differentiable[i] = after[i];
}

/// Runs a call again, and then its backward. Returns the gradients of its inputs.
variable_list recompute(Backward& backward, const variable_list& inputs, const variable_list& gradients) {
  variable_list leaves, roots, reached, slopes;
  for (const Tensor& input : inputs) leaves.push_back(input.detach().requires_grad_(input.requires_grad()));
  const auto forward = [&](const torch::nn::Module& module, const Rerun& rerun) {
    Call call(backward.unit, module, {});
    roots = rerun(leaves);
    call.finish(tensors_in(roots), {});
  };
  backward.replay->run(forward, [&] {
    std::erase_if(roots, [](const Tensor& root) { return !root.requires_grad(); });
    if (!backward.replay->repeats(roots)) {
      throw Error(
          "module '" + backward.unit->name() +
          "' gave other results when it ran again in backward, as it does if a member or a mode has changed, or if it "
          "has a generator of its own. Pass such state as arguments, or turn checkpoint_activations off for it");
    }
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) continue;
      reached.push_back(roots[i]);
      slopes.push_back(gradients[i]);
    }
    if (!reached.empty()) torch::autograd::backward(reached, slopes);
  });
  variable_list results;
  for (const Tensor& leaf : leaves) results.push_back(leaf.grad());
  return results;
}

Call::Call(const std::shared_ptr<Unit>& unit, const torch::nn::Module& module, const std::vector<Tensor*>& inputs)
    : state_(std::make_unique<State>(unit, module)) {
  Model& model = unit->model();
  const c10::ScalarType type = model.summoned ? c10::kFloat : unit->type();
  for (Tensor* input : inputs) {
    // An fp64 input, such as a time, keeps its digits until it meets a layer.
    const bool exact = input->scalar_type() == c10::kDouble;
    const bool casts = unit->options().cast_inputs && input->is_floating_point() && !exact;
    model.intercepts = model.intercepts || exact;
    Tensor original = std::exchange(*input, casts ? input->to(type) : *input);
    state_->inputs.push_back({std::move(original), *input, version_of(*input)});
  }
  if (model.intercepts) state_->intercepting.emplace(kCallKey);
  if (model.summoned) return;
  model.before_call(module);
  unit->called = true;
  state_->own.emplace(*unit, torch::autograd::GradMode::is_enabled());
}

Call::~Call() = default;

bool Call::wants_rerun() const {
  return state_->unit->options().checkpoint_activations && state_->own && state_->own->backward;
}

void Call::set_rerun(Rerun rerun) {
  if (!rerun) {
    throw Error("module '" + state_->unit->name() +
                "' cannot checkpoint its activations, since an argument might be gone by backward. Pass only tensors, "
                "numbers, strings and standard containers of them, or turn checkpoint_activations off for it");
  }
  state_->own->backward->replay.emplace(state_->module, state_->unit->model().device(), std::move(rerun));
}

void Call::finish(std::vector<Tensor*> outputs, const std::vector<Tensor*>& writable) {
  State& state = *state_;
  const size_t results = outputs.size();
  for (Tensor* argument : writable) {
    if (const State::Input* input = state.find_untouched(*argument)) {
      *argument = input->original;
    } else {
      outputs.push_back(argument);
    }
  }
  if (!state.own) return;
  const auto changed = [](const State::Input& input) { return input.version != version_of(input.given); };
  if (state.own->backward && state.own->backward->replay &&
      (outputs.size() > results || std::ranges::any_of(state.inputs, changed))) {
    throw Error("module '" + state.unit->name() +
                "' changes its arguments, so it cannot run again in backward. Turn checkpoint_activations off for it");
  }
  std::ranges::for_each(state.unit->parameters, &Parameter::require_not_replaced);
  for (Tensor* output : outputs) {
    if (Parameter::of(*output) != nullptr) *output = output->clone();
  }
  state.release_used();
  state.connect(outputs);
  state.own.reset();
  state.unit->model().after_call();
}

Unit* current_unit() { return Call::State::innermost != nullptr ? Call::State::innermost->unit.get() : nullptr; }

bool gather_on_use(std::span<Unit* const> units) {
  Call::State* call = Call::State::innermost;
  while (call != nullptr && &call->unit->model() != &units.front()->model()) call = call->outer;
  if (call == nullptr || !call->own) return false;
  call->release_used(units);
  for (Unit* unit : units) {
    if (unit->gathered()) continue;
    unit->bypassed = true;
    call->used.emplace_back(*unit, static_cast<bool>(call->own->backward));
  }
  return true;
}

}  // namespace fsdp::libtorch::detail
