#pragma once

#include "nn/fully_shard.h"

namespace fsdp::models {

/// A model that is mostly a row of like blocks.
class Stack : public nn::Module {
 public:
  const std::vector<nn::Module*>& blocks() const { return blocks_; }

  /// Before shard(). Backward needs the last block first, with little to hide its gather behind.
  void keep_last_block_gathered() { kept_block_ = blocks_.back(); }

  /// Makes a unit of each block, of each module that asked for one, and of the rest.
  virtual void shard(nn::JobContext& context, const nn::ShardOptions& options) {
    nn::ShardOptions kept = options;
    kept.reshard_after_forward = false;
    for (nn::Module* block : blocks_) nn::fully_shard(*block, context, block == kept_block_ ? kept : options);
    for (nn::Module* module : other_units_) nn::fully_shard(*module, context, options);
    nn::fully_shard(*this, context, options);
  }

 protected:
  template <class M, class... Args>
  nn::Handle<M> add_block(const std::string& name, const Args&... args) {
    nn::Handle<M> added = add_module<M>(name, args...);
    blocks_.push_back(&*added);
    return added;
  }

  template <class M, class... Args>
  std::vector<nn::Handle<M>> add_blocks(const std::string& name, int64_t count, const Args&... args) {
    std::vector<nn::Handle<M>> added = add_modules<M>(name, count, args...);
    for (const auto& block : added) blocks_.push_back(&*block);
    return added;
  }

  /// For what is large and used once, such as an untied embedding, so that it is not in memory while the blocks run.
  void make_own_unit(nn::Module& module) { other_units_.push_back(&module); }

 private:
  std::vector<nn::Module*> blocks_, other_units_;
  const nn::Module* kept_block_ = nullptr;
};

}  // namespace fsdp::models
