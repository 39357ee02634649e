#include "fsdp/nn/wrap.h"

#include <algorithm>

#include "fsdp/nn/batch_norm.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

ShardOptions adjusted(ShardOptions options, const Module& module) {
  module.adjust(options);
  return options;
}

int depth(const Module& module) { return module.is_root() ? 0 : 1 + depth(*module.parent()); }

int64_t unsharded_numel(const Module& module) {
  int64_t numel = 0;
  for (const Parameter& parameter : module.parameters()) {
    if (!parameter.sharded()) numel += parameter.shape().numel();
  }
  return numel;
}

void wrap_children(const Module& parent, JobContext& context, const WrapPolicy& policy, const ShardOptions& options) {
  if (parent.wrapping() == Module::Wrapping::kWhole) return;
  for (const auto& child : parent.children()) {
    if (child->sharded()) continue;  // It is in the tree twice.
    wrap_children(*child, context, policy, options);
    const Module::Wrapping wrapping = child->wrapping();
    if (wrapping == Module::Wrapping::kNotItself) continue;
    if (wrapping == Module::Wrapping::kAlone || policy(*child, unsharded_numel(*child))) {
      fully_shard(*child, context, adjusted(options, *child));
    }
  }
}

}  // namespace

WrapScope::WrapScope(JobContext& context, const ShardOptions& defaults) : context_(context), defaults_(defaults) {
  require(context.wrap_scope_ == nullptr,
          "a wrap scope is open already, and they do not nest. Give wrap the differences");
  context.wrap_scope_ = this;
}

void WrapScope::mark(std::shared_ptr<Module> module, JobContext& context, const AdjustOptions& adjust) {
  WrapScope* scope = context.wrap_scope_;
  if (scope == nullptr) return;
  ShardOptions options = adjusted(scope->defaults_, *module);
  if (adjust) adjust(options);
  scope->marked_.emplace_back(std::move(module), options);
}

void WrapScope::shard() {
  auto marked = std::exchange(marked_, {});
  std::ranges::stable_sort(marked, std::greater(), [](const auto& each) { return depth(*each.first); });
  for (const auto& [module, options] : marked) fully_shard(*module, context_, options);
}

WrapPolicy by_size(int64_t min_numel) {
  return [min_numel](const Module& /*module*/, int64_t numel) { return numel >= min_numel; };
}

void auto_wrap(Module& root, JobContext& context, const WrapPolicy& policy, const ShardOptions& options) {
  for (const Module* module : root.modules()) {
    require(!module->sharded(), "auto_wrap needs a model without units, but '{}' is sharded already", module->name());
  }
  wrap_children(root, context, policy, options);
  fully_shard(root, context, adjusted(options, root));
}

void shard_batch_norms(Module& model, JobContext& context, const AdjustOptions& adjust) {
  for (BatchNorm* layer : batch_norms(model)) {
    ShardOptions options = adjusted({}, *layer);
    if (adjust) adjust(options);
    fully_shard(*layer, context, options);
  }
}

}  // namespace fsdp::nn
