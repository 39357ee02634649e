// The templates behind fsdp/torch.h, and their calls into the adapter's source. This is no part of the interface.
#pragma once

#include <torch/nn/cloneable.h>
#include <torch/optim/optimizer.h>

#include <span>

#include "fsdp/core/containers.h"

namespace fsdp::libtorch::detail {

class Unit;
class ShardedUpdate;

/// The base by which fully_shard finds a Shardable module.
struct Boundary {
  std::shared_ptr<Unit> fsdp_unit;
};

/// Runs a forward again on other tensors in place of those among its arguments, and returns those among its results.
using Rerun = std::function<std::vector<torch::Tensor>(const std::vector<torch::Tensor>& inputs)>;

/// Keeps a unit gathered for one call of its module. It casts the `inputs`.
class Call {
 public:
  Call(const std::shared_ptr<Unit>& unit, const torch::nn::Module& module, const std::vector<torch::Tensor*>& inputs);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  /// Whether the unit checkpoints its activations. If so, say how to run it again before it runs. An empty function
  /// stands for arguments that cannot be kept, and is refused.
  bool wants_rerun() const;
  void set_rerun(Rerun rerun);

  /// Replaces the outputs with ones whose backward gathers the unit, and afterwards reduces it. What forward has
  /// written to its `writable` arguments counts as outputs too, and the rest of those become what they were.
  void finish(std::vector<torch::Tensor*> outputs, const std::vector<torch::Tensor*>& writable);

  struct State;

 private:
  std::unique_ptr<State> state_;
};

/// Throws, naming `action`, if the module has a sharded parameter that is not summoned.
void require_whole(const torch::nn::Module& module, const char* action);

/// Returns the dispatch key under which new tensors get no memory.
c10::DispatchKey deferring_key();

template <class... Ts>
std::vector<torch::Tensor*> tensors_in(Ts&... values) {
  std::vector<torch::Tensor*> found;
  (containers::visit_leaves<torch::Tensor>(values, [&](torch::Tensor& tensor) { found.push_back(&tensor); }), ...);
  return found;
}

template <class Tuple>
std::vector<torch::Tensor*> tensors_in_each(Tuple& values) {
  return std::apply([](auto&... each) { return tensors_in(each...); }, values);
}

/// The copy of an argument that forward may have taken by reference and written tensors to, or else nothing.
template <class Argument, class Copy>
auto if_writable(Copy& copy) {
  if constexpr (std::same_as<Argument, std::remove_const_t<Copy>&> && containers::kHolds<Copy, torch::Tensor>) {
    return std::tie(copy);
  } else {
    return std::tuple();
  }
}

/// Whether a copy of such an argument is sure to be valid in backward, as that of a pointer or a view is not.
template <class T>
inline constexpr bool kLasts = containers::kHolds<T, torch::Tensor> || std::is_arithmetic_v<T> || std::is_enum_v<T> ||
                               std::same_as<T, std::string> || std::same_as<T, std::nullopt_t>;
template <class T>
inline constexpr bool kLasts<std::optional<T>> = kLasts<T>;
template <class T>
inline constexpr bool kLasts<std::vector<T>> = kLasts<T>;

template <class... Args, class Run>
Rerun make_rerun(const Run& run, const std::remove_reference_t<Args>&... args) {
  if constexpr ((kLasts<std::remove_cvref_t<Args>> && ...)) {
    std::tuple<std::remove_cvref_t<Args>...> kept(args...);
    for (torch::Tensor* tensor : tensors_in_each(kept)) *tensor = torch::empty({0});  // Autograd keeps the real ones.
    return [run, kept](const std::vector<torch::Tensor>& inputs) {
      auto arguments = kept;
      auto next = inputs.begin();
      for (torch::Tensor* tensor : tensors_in_each(arguments)) *tensor = *next++;
      auto result = std::apply(run, arguments);
      std::vector<torch::Tensor> outputs;
      for (const torch::Tensor* tensor : tensors_in(result)) outputs.push_back(*tensor);
      return outputs;
    };
  } else {
    return {};
  }
}

/// Marks the constructor that copies a plain module.
struct FromPlain {};

template <class Impl>
std::shared_ptr<torch::nn::Module> make_shardable_copy(const Impl& plain);

/// Overrides what would read or replace parameters. A module with members of its own by these names keeps them.
template <class Impl>
class Guarded : public Impl {
 public:
  using Impl::Impl;
};

template <class Impl>
concept KeepsModuleMembers = requires(Impl& module, torch::serialize::OutputArchive& to,
                                      torch::serialize::InputArchive& from) {
  module.save(to);
  module.load(from);
  module.clone(std::nullopt);
};

template <KeepsModuleMembers Impl>
class Guarded<Impl> : public Impl {
 public:
  using Impl::clone;
  using Impl::Impl;
  using Impl::load;
  using Impl::save;
  Guarded() = default;
  Guarded(FromPlain /*unused*/, const Impl& plain) : Impl(plain) {}

  // torch::save calls this before it opens its file, so a refusal loses nothing.
  void save(torch::serialize::OutputArchive& archive) const override {
    require_whole(*this, "torch::save");
    Impl::save(archive);
  }

  void load(torch::serialize::InputArchive& archive) override {
    require_whole(*this, "torch::load");
    Impl::load(archive);
  }

  /// The copy is Shardable too, and is not sharded.
  std::shared_ptr<torch::nn::Module> clone(const std::optional<torch::Device>& device = std::nullopt) const override {
    require_whole(*this, "clone");
    std::shared_ptr<torch::nn::Module> cloned = Impl::clone(device);
    if constexpr (std::derived_from<Impl, torch::nn::Cloneable<Impl>>) {
      cloned = make_shardable_copy(dynamic_cast<const Impl&>(*cloned));
    }
    return cloned;
  }
};

template <class Impl>
class Wrapped : public Guarded<Impl>, public Boundary {
 public:
  using Guarded<Impl>::Guarded;

  template <class... Args>
  auto forward(Args&&... args) {
    const auto run = [this](auto&... each) { return Impl::forward(static_cast<Args&&>(each)...); };
    static_assert(containers::kHolds<decltype(run(args...)), torch::Tensor>,
                  "a Shardable module returns tensors, or standard containers, tuples and optionals of them");
    if (!fsdp_unit) return run(args...);

    std::tuple<containers::Held<Args, torch::Tensor>...> held(args...);
    Call call(fsdp_unit, *this, tensors_in_each(held));
    if (call.wants_rerun()) call.set_rerun(make_rerun<Args...>(run, args...));
    auto result = std::apply(run, held);
    auto writable = std::apply([](auto&... each) { return std::tuple_cat(if_writable<Args>(each)...); }, held);
    call.finish(tensors_in(result), tensors_in_each(writable));
    std::tuple_cat(if_writable<Args>(args)...) = writable;
    return result;
  }
};

template <class Impl, class Arguments, size_t... I>
auto call_with(std::index_sequence<I...>)
    -> decltype(std::declval<Impl&>().forward(std::declval<std::tuple_element_t<I, Arguments>>()...));

template <class Impl, class... Args>
concept HasDefaults = sizeof...(Args) > 0 && requires {
  call_with<Impl, std::tuple<Args...>>(std::make_index_sequence<sizeof...(Args) - 1>());
};

/// For a forward with overloads.
template <class Impl, class Signature>
class WithSignature : public Wrapped<Impl> {
 public:
  using Wrapped<Impl>::Wrapped;
};

/// Sequential and AnyModule need this as the only forward.
template <class Impl, class Result, class... Args>
class WithSignature<Impl, Result(Args...)> : public Wrapped<Impl> {
 public:
  using Wrapped<Impl>::Wrapped;

  std::decay_t<Result> forward(Args... args) { return Wrapped<Impl>::forward(std::forward<Args>(args)...); }
};

/// Only the template can leave arguments out, and only the other can take them in braces.
template <class Impl, class Result, class... Args>
requires HasDefaults<Impl, Args...>
class WithSignature<Impl, Result(Args...)> : public Wrapped<Impl> {
 public:
  using Wrapped<Impl>::Wrapped;
  using Wrapped<Impl>::forward;

  std::decay_t<Result> forward(Args... args) { return Wrapped<Impl>::forward(std::forward<Args>(args)...); }
};

template <class Result, class Owner, class... Args>
auto signature_of(Result (Owner::*)(Args...)) -> Result (*)(Args...);
template <class Result, class Owner, class... Args>
auto signature_of(Result (Owner::*)(Args...) const) -> Result (*)(Args...);

template <class Impl>
auto signature(int) -> decltype(signature_of(&Impl::forward));
template <class Impl>
void* signature(...);

template <class Impl>
using ShardableImpl = WithSignature<Impl, std::remove_pointer_t<decltype(signature<Impl>(0))>>;

template <class Impl>
std::shared_ptr<torch::nn::Module> make_shardable_copy(const Impl& plain) {
  return std::make_shared<ShardableImpl<Impl>>(FromPlain(), plain);
}

/// The part of Optimizer that does not depend on its base.
class UpdatesShards {
 public:
  UpdatesShards(const UpdatesShards&) = delete;
  UpdatesShards& operator=(const UpdatesShards&) = delete;

 protected:
  using Groups = std::vector<torch::optim::OptimizerParamGroup>;

  /// An optimizer is made over these small tensors, since some allocate state of each parameter's size at once.
  static std::vector<torch::Tensor> stand_ins();
  static Groups stand_ins(Groups groups);

  /// Puts the parameters of `groups` in place of the stand-ins. `bytes` are the base's own, and `step` runs its step.
  UpdatesShards(torch::optim::Optimizer& optimizer, const std::type_info& base, std::span<const std::byte> bytes,
                const Groups& groups, std::function<void()> step);
  ~UpdatesShards();

  void add_new_groups();
  torch::Tensor step_shards(const torch::optim::Optimizer::LossClosure& closure);
  float clip_and_step(float max_norm);
  [[noreturn]] static void refuse_archive();

 private:
  friend std::shared_ptr<unsigned> save_count(torch::optim::Optimizer& optimizer, unsigned& count);

  std::shared_ptr<ShardedUpdate> update_;
};

/// Has the optimizer's job save and load a scheduler's count, for as long as the result lives.
std::shared_ptr<unsigned> save_count(torch::optim::Optimizer& optimizer, unsigned& count);

}  // namespace fsdp::libtorch::detail
