// Shards a LibTorch model. Its forward code, loss.backward() and the calls of its optimizer stay as they are:
//
//     using Model = fsdp::libtorch::Shardable<ModelImpl>;  // In place of TORCH_MODULE(Model).
//
//     fsdp::Job job;
//     Model model;
//     fsdp::libtorch::auto_wrap(*model, job, fsdp::libtorch::by_type<BlockImpl>());
//     fsdp::libtorch::Optimizer<torch::optim::Adam> optimizer(model->parameters(), 1e-3);
//
// The rest of the adapter is a source file, which the target fsdp::torch compiles against your LibTorch.
// docs/embedding.md says what becomes of each habit of a LibTorch program.
#pragma once

#include <ATen/dlpack.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>
#include <torch/optim/optimizer.h>

#include "fsdp/core/parameters.h"
#include "fsdp/job.h"
#include "fsdp/torch/detail.h"

namespace fsdp::libtorch {

/// What Shardable holds. Until it is sharded, it is just an Impl.
template <class Impl>
using ShardableImpl = detail::ShardableImpl<Impl>;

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

struct ShardOptions {
  /// A model whose parameters are all bf16 or all fp16 computes in that dtype, in place of fp32.
  Precision precision{};
  /// By default true, except for the root, whose backward begins where its forward ends.
  std::optional<bool> reshard_after_forward{};
  /// Whether floating tensors among the arguments are cast to the parameters' dtype. Those in fp64 never are.
  bool cast_inputs = true;
  /// Whether backward runs forward again in place of keeping its activations. It applies to the units below the root,
  /// which must then be Shardable.
  bool checkpoint_activations = false;
  /// Whether each batch norm is SyncBN, which takes its statistics from the batches of all ranks.
  bool synchronize_batch_norms = false;
  /// Whether the ranks agree at each step on the buffers that have changed. Running statistics become their mean, and
  /// any other buffer becomes rank 0's. Turn it off for a buffer that is each rank's own, such as a recurrent state.
  bool synchronize_buffers = true;
};

/// Changes the options of one unit. The path is the module's, as in named_modules().
using AdjustOptions = std::function<void(const std::string& path, ShardOptions& options)>;

/// Makes a unit of `model`, which must be Shardable, and of each Shardable module in it. A parameter belongs to the
/// innermost unit that holds all its uses, and is frozen while it needs no gradient. The values are rank 0's.
///
/// From now on parameters and buffers are on the job's device, and parameters have memory only inside a call of the
/// model. The job has the gradients, the optimizer's state and the checkpoints. Collective, as is each call of a unit.
void fully_shard(torch::nn::Module& model, Job& job, const ShardOptions& options = {},
                 const AdjustOptions& adjust = {});

/// Whether to make a unit of a module, which would then hold `numel` parameter elements.
using WrapPolicy = std::function<bool(const torch::nn::Module& module, int64_t numel)>;

/// Picks modules with at least `min_numel` elements that no unit inside them holds.
WrapPolicy by_size(int64_t min_numel = 100'000'000);

/// Picks the modules of any of these classes, as in by_type<torch::nn::TransformerEncoderLayerImpl>().
template <std::derived_from<torch::nn::Module>... Impls>
WrapPolicy by_type() {
  return [](const torch::nn::Module& module, int64_t /*numel*/) { return ((module.as<Impls>() != nullptr) || ...); };
}

/// Does as fully_shard, and also makes units of the modules that the policy picks, which need not be Shardable. Such a
/// unit is gathered when an operation first uses one of its parameters, and released when one uses the next unit's.
void auto_wrap(torch::nn::Module& model, Job& job, const WrapPolicy& policy, const ShardOptions& options = {},
               const AdjustOptions& adjust = {});

/// Returns what `build` returns, which is usually a model. Its large tensors get no memory, and only note how they were
/// initialised, so that sharding can fill each rank's ranges alone. Their random values follow from torch::manual_seed,
/// but are not those of an ordinary build. A tensor that is read, or changed in part, gets its memory then.
template <class Build>
auto without_memory(const Build& build) {
  const c10::impl::IncludeDispatchKeyGuard deferring(detail::deferring_key());
  return build();
}

/// Runs `body` as one call of a sharded model, and returns its result. A method other than forward needs this:
///
///     const torch::Tensor code = fsdp::libtorch::call(*model, [&] { return model->encode(x); });
template <class Impl, class Body>
auto call(detail::Wrapped<Impl>& model, const Body& body) {
  if (!model.fsdp_unit) return body();
  detail::Call open(model.fsdp_unit, model, {});
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    open.finish({}, {});
  } else {
    auto result = body();
    open.finish(detail::tensors_in(result), {});
    return result;
  }
}

/// Makes an element-wise torch::optim optimizer, such as SGD, Adam, AdamW, Adagrad or RMSprop, update the shards. It
/// takes the arguments of `Base`, and is one. The job shards, offloads and saves its state, and saves its
/// options. It cannot be moved. Make it after sharding, and before the first step or load. Making it and its steps are
/// collective.
template <std::derived_from<torch::optim::Optimizer> Base>
class Optimizer : public Base, public detail::UpdatesShards {
 public:
  template <class... Options>
  explicit Optimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups, Options&&... options)
      : Base(stand_ins(groups), std::forward<Options>(options)...),
        UpdatesShards(*this, typeid(Base), std::as_bytes(std::span(static_cast<const Base*>(this), 1)), groups,
                      [this] { Base::step(nullptr); }) {}

  template <class... Options>
  explicit Optimizer(const std::vector<torch::Tensor>& parameters, Options&&... options)
      : Base(stand_ins(), std::forward<Options>(options)...),
        UpdatesShards(*this, typeid(Base), std::as_bytes(std::span(static_cast<const Base*>(this), 1)), {parameters},
                      [this] { Base::step(nullptr); }) {}

  void add_param_group(const torch::optim::OptimizerParamGroup& group) {
    Base::add_param_group(group);
    add_new_groups();
  }

  /// As Job::step does, it changes nothing if a gradient is NaN or infinite.
  torch::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr) override { return step_shards(closure); }

  /// Steps as if this optimizer's gradients alone had been clipped to `max_norm`, and returns their norm before that.
  using UpdatesShards::clip_and_step;

  void save(torch::serialize::OutputArchive& /*archive*/) const override { refuse_archive(); }
  void load(torch::serialize::InputArchive& /*archive*/) override { refuse_archive(); }
};

/// Makes an LRScheduler, such as StepLR, resume at the step that it had reached, which LibTorch cannot save. It takes
/// the arguments of `Base`, whose first is an Optimizer of ours.
template <class Base>
class Scheduler : public Base {
 public:
  template <class... Args>
  explicit Scheduler(torch::optim::Optimizer& optimizer, Args&&... args)
      : Base(optimizer, std::forward<Args>(args)...), saved_(detail::save_count(optimizer, this->step_count_)) {}
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

 private:
  std::shared_ptr<unsigned> saved_;
};

struct SummonOptions {
  /// If true, the model keeps rank 0's edits at the end. If false, or if an exception ends the scope, edits are
  /// discarded.
  bool writeback = true;
};

/// See summon_full_params. Its end is collective too, and so may throw.
class [[nodiscard]] FullParams {
 public:
  FullParams(const std::vector<torch::Tensor>& parameters, const SummonOptions& options);
  FullParams(const FullParams&) = delete;
  FullParams& operator=(const FullParams&) = delete;
  ~FullParams() noexcept(false);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Makes the units of these parameters whole on every rank, in fp32, for as long as the result lives. The module is
/// then an ordinary one, which any one rank can save, load, clone, edit or evaluate by itself, but not train. It is
/// collective, and is for the time between passes.
inline FullParams summon_full_params(const std::vector<torch::Tensor>& parameters, const SummonOptions& options = {}) {
  return {parameters, options};
}
inline FullParams summon_full_params(const torch::nn::Module& module, const SummonOptions& options = {}) {
  return {module.parameters(), options};
}

}  // namespace fsdp::libtorch
