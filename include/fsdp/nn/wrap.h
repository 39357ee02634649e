// Ways to choose units without naming each in a call of fully_shard.
#pragma once

#include <functional>

#include "fsdp/nn/module.h"

namespace fsdp::nn {

/// Changes some options, and leaves the rest.
using AdjustOptions = std::function<void(ShardOptions&)>;

/// Inside a WrapScope, marks the module as a unit with the scope's options, as changed by Module::adjust and then by
/// `adjust`. Outside, does nothing.
template <class M>
Handle<M> wrap(Handle<M> module, JobContext& context, const AdjustOptions& adjust = {});

/// Lets a model say, as it is built, which of its parts are units, while its user says how to shard them:
///
///     nn::WrapScope scope(context, {.precision = {DType::kBFloat16}});
///     const auto model = nn::wrap(nn::make<Net>(context), context);  // Net's constructor wraps its blocks.
///     scope.shard();
///
/// Scopes do not nest.
class WrapScope {
 public:
  WrapScope(JobContext& context, const ShardOptions& defaults);
  WrapScope(const WrapScope&) = delete;
  WrapScope& operator=(const WrapScope&) = delete;
  ~WrapScope() { context_.wrap_scope_ = nullptr; }

  /// Shards what has been wrapped, inner modules first. It waits until now because a parameter's name, and so its
  /// first values, depend on the whole model. Collective.
  void shard();

 private:
  template <class M>
  friend Handle<M> wrap(Handle<M> module, JobContext& context, const AdjustOptions& adjust);
  static void mark(std::shared_ptr<Module> module, JobContext& context, const AdjustOptions& adjust);

  JobContext& context_;
  ShardOptions defaults_;
  std::vector<std::pair<std::shared_ptr<Module>, ShardOptions>> marked_;
};

template <class M>
Handle<M> wrap(Handle<M> module, JobContext& context, const AdjustOptions& adjust) {
  WrapScope::mark(module.shared(), context, adjust);
  return module;
}

/// Whether to make a unit of a module, which would then hold `numel` parameter elements.
using WrapPolicy = std::function<bool(const Module& module, int64_t numel)>;

/// Picks modules with at least `min_numel` elements that no unit inside them holds.
WrapPolicy by_size(int64_t min_numel = 100'000'000);

/// Picks the modules of any of these classes.
template <std::derived_from<Module>... Ms>
WrapPolicy by_type() {
  return [](const Module& module, int64_t /*numel*/) { return ((dynamic_cast<const Ms*>(&module) != nullptr) || ...); };
}

/// Shards the modules that the policy picks, from the leaves up, and then `root`. It heeds Module::wrapping and
/// Module::adjust, and refuses a model that has units already.
void auto_wrap(Module& root, JobContext& context, const WrapPolicy& policy, const ShardOptions& options = {});

/// Makes a unit of each BatchNorm in and below `model`, so that it stays in fp32 when the modules around it are sharded
/// in a half type. `adjust` changes BatchNorm's own options, as by setting `cast_inputs` to widen those.
void shard_batch_norms(Module& model, JobContext& context, const AdjustOptions& adjust = {});

}  // namespace fsdp::nn
