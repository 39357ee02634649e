// Shards a LibTorch model. Its forward code and loss.backward() stay as they are:
//
//     using Block = fsdp::libtorch::Shardable<BlockImpl>;  // In place of TORCH_MODULE(Block), and likewise for Model.
//
//     fsdp::Job job(MPI_COMM_WORLD);
//     Model model;
//     fsdp::libtorch::fully_shard(*model, job);
//     job.add_optimizer(fsdp::AdamW{.lr = 1e-3});
//
// The rest of the adapter is a source file, which the target fsdp::torch compiles against your LibTorch.
#pragma once

#include <ATen/dlpack.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include "fsdp/core/containers.h"
#include "fsdp/core/parameters.h"
#include "fsdp/job.h"

namespace fsdp::libtorch {

struct ShardOptions {
  Precision precision{};
  /// By default true, except for the root, whose backward begins where its forward ends.
  std::optional<bool> reshard_after_forward{};
  /// Whether floating tensors among the arguments are cast to the parameters' dtype.
  bool cast_inputs = true;
};

/// Changes the options of one unit. The path is the module's, as in named_modules().
using AdjustOptions = std::function<void(const std::string& path, ShardOptions& options)>;

/// Makes a unit of `model`, which must be Shardable, and of each Shardable module in it. A parameter belongs to the
/// innermost unit that holds all its uses, and is frozen if it needs no gradient. The values are rank 0's.
///
/// From now on parameters and buffers are on the job's device, and parameters have memory only inside a call of their
/// unit. The job has the gradients, the optimizer and the checkpoints. Collective, as is each call of a unit.
void fully_shard(torch::nn::Module& model, Job& job, const ShardOptions& options = {},
                 const AdjustOptions& adjust = {});

/// No part of the interface.
namespace detail {

class Unit;

/// The base by which fully_shard finds a Shardable module.
struct Boundary {
  std::shared_ptr<Unit> fsdp_unit;
};

/// Keeps a unit gathered for one call of its forward.
class Forward {
 public:
  Forward(const std::shared_ptr<Unit>& unit, const std::vector<torch::Tensor*>& inputs);
  Forward(const Forward&) = delete;
  Forward& operator=(const Forward&) = delete;
  ~Forward();

  /// Replaces the outputs with ones whose backward gathers the unit, and afterwards reduces it. What forward has
  /// written to its `writable` arguments counts as outputs too, and the rest of those become what they were.
  void finish(std::vector<torch::Tensor*> outputs, const std::vector<torch::Tensor*>& writable);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

template <class... Ts>
std::vector<torch::Tensor*> tensors_in(Ts&... values) {
  std::vector<torch::Tensor*> found;
  (containers::visit_leaves<torch::Tensor>(values, [&](torch::Tensor& tensor) { found.push_back(&tensor); }), ...);
  return found;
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

template <class Impl>
class Wrapped : public Impl, public Boundary {
 public:
  using Impl::Impl;

  template <class... Args>
  auto forward(Args&&... args) {
    const auto run = [this](auto&... each) { return Impl::forward(static_cast<Args&&>(each)...); };
    static_assert(containers::kHolds<decltype(run(args...)), torch::Tensor>,
                  "a Shardable module returns tensors, or standard containers, tuples and optionals of them");
    if (!fsdp_unit) return run(args...);

    std::tuple<containers::Held<Args, torch::Tensor>...> held(args...);
    Forward call(fsdp_unit, std::apply([](auto&... each) { return tensors_in(each...); }, held));
    auto result = std::apply(run, held);
    auto writable = std::apply([](auto&... each) { return std::tuple_cat(if_writable<Args>(each)...); }, held);
    call.finish(tensors_in(result), std::apply([](auto&... each) { return tensors_in(each...); }, writable));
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

}  // namespace detail

/// What Shardable holds. Until it is sharded, it is just an Impl.
template <class Impl>
using ShardableImpl = detail::WithSignature<Impl, std::remove_pointer_t<decltype(detail::signature<Impl>(0))>>;

/// A module holder, as TORCH_MODULE makes, whose calls can gather its parameters. Its forward must return every tensor
/// that is differentiated later.
template <class Impl>
class Shardable : public torch::nn::ModuleHolder<ShardableImpl<Impl>> {
 public:
  using torch::nn::ModuleHolder<ShardableImpl<Impl>>::ModuleHolder;

  template <class... Args>
  auto operator()(Args&&... args) {
    return this->get()->forward(std::forward<Args>(args)...);
  }
};

}  // namespace fsdp::libtorch
