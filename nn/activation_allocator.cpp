#include "nn/activation_allocator.h"

#include <algorithm>

#include "nn/override.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

std::string explain_drop(int64_t /*offset_bytes*/) {
  return "an activation was read after its checkpointed module had dropped it. Return it from that module's forward, "
         "alone or in a pair, a tuple or a vector: a struct of your own hides it";
}

}  // namespace

struct ActivationAllocator::Replay {
  bool done() const { return allocations >= dropped.storages.size() && collective_calls >= dropped.collective_calls; }

  [[noreturn]] void fail_to_repeat() const {
    fail(
        "module '{}' ran other operations when it was recomputed. Its forward must depend on nothing but its arguments "
        "and parameters, or it cannot be checkpointed",
        module);
  }

  const Dropped& dropped;
  const std::string& module;
  size_t allocations = 0;
  size_t kept = 0;
  int64_t collective_calls = 0;
};

ActivationAllocator::Recording::Recording(ActivationAllocator& allocator)
    : allocator_(allocator),
      first_(allocator.allocated_.size()),
      first_kept_(allocator.kept_.size()),
      calls_before_(allocator.collective_calls_) {
  ++allocator.recordings_;
}

ActivationAllocator::Recording::~Recording() {
  if (--allocator_.recordings_ > 0) return;
  allocator_.allocated_.clear();
  allocator_.kept_.clear();
}

ActivationAllocator::Dropped ActivationAllocator::Recording::drop(std::span<const Storage* const> keep) const {
  const std::span kept = std::span(allocator_.kept_).subspan(first_kept_);
  Dropped dropped{.kept = {kept.begin(), kept.end()}, .collective_calls = allocator_.collective_calls_ - calls_before_};
  for (size_t i = first_; i < allocator_.allocated_.size(); ++i) {
    const std::shared_ptr<Storage> storage = allocator_.allocated_[i].lock();
    if (storage == nullptr || !storage->bound() || std::ranges::find(keep, storage.get()) != keep.end()) continue;
    storage->unbind();
    dropped.storages.resize(i - first_);
    dropped.storages.emplace_back(storage);
  }
  return dropped;
}

Tensor ActivationAllocator::allocate(const Shape& shape, DType dtype) {
  const int64_t bytes = shape.numel() * size_of(dtype);
  std::shared_ptr<Storage> storage;
  if (replaying()) {
    const auto& storages = replay_->dropped.storages;
    if (const size_t index = replay_->allocations++; index < storages.size()) storage = storages[index].lock();
    if (storage != nullptr && storage->bytes() != bytes) replay_->fail_to_repeat();
  } else if (recordings_ > 0) {
    storage = std::make_shared<Storage>(device_.space(), bytes, explain_drop);
    allocated_.emplace_back(storage);
  }
  if (storage == nullptr) return Tensor::empty(device_, shape, dtype);
  storage->bind(device_.pool(Use::kActivations).allocate(bytes, device_.compute()));
  return {std::move(storage), shape, dtype};
}

Tensor ActivationAllocator::keep(const std::function<Tensor()>& make) {
  if (!replaying()) return recordings_ > 0 ? kept_.emplace_back(make()) : make();
  if (replay_->kept == replay_->dropped.kept.size()) replay_->fail_to_repeat();
  return replay_->dropped.kept[replay_->kept++];
}

void ActivationAllocator::replay(const Dropped& dropped, const std::string& module,
                                 const std::function<void()>& forward) {
  Replay replay{dropped, module};
  if (replay.done()) return;
  const Override replaying(replay_, &replay);
  try {
    forward();
  } catch (const Refilled&) {
    return;
  }
  if (!replay.done()) replay.fail_to_repeat();
}

void ActivationAllocator::note_collective_call() { ++(replaying() ? replay_->collective_calls : collective_calls_); }

void ActivationAllocator::note_operation() const {
  if (replaying() && replay_->done()) throw Refilled{};
}

}  // namespace fsdp::nn
