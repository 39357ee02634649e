#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/tensor.h"

namespace fsdp::nn {

/// Hands out activations, and lets a part of forward give their memory back and get it refilled later.
///
/// Backward functions keep tensors, and a tensor keeps its storage but not its address. So dropping an activation is
/// unbinding its storage, and refilling it is running the same operations again and giving the n-th allocation the
/// n-th storage of the first run. The graph is never rebuilt.
class ActivationAllocator {
 public:
  /// What such a part has dropped.
  struct Dropped {
    std::vector<std::weak_ptr<Storage>> storages;  // By allocation, up to the last that was dropped. Others are null.
    std::vector<Tensor> kept;
    int64_t collective_calls = 0;
  };

  /// A recording lasts for one such part. Recordings nest, and what an inner one drops is not the outer one's to
  /// refill.
  class Recording {
   public:
    explicit Recording(ActivationAllocator& allocator);
    Recording(const Recording&) = delete;
    Recording& operator=(const Recording&) = delete;
    ~Recording();

    /// Unbinds all that was allocated since this began and is still held, except the storages to `keep`.
    Dropped drop(std::span<const Storage* const> keep) const;

   private:
    ActivationAllocator& allocator_;
    size_t first_;
    size_t first_kept_;
    int64_t calls_before_;
  };

  /// Ends a replay that has refilled everything. It is no std::exception, so that a model's handlers let it pass.
  struct Refilled {};

  explicit ActivationAllocator(Device& device) : device_(device) {}

  Tensor allocate(const Shape& shape, DType dtype);
  /// For a small result that must be made only once, as by a collective or with a side effect. A replay does not call
  /// `make`, and gets the first run's tensor. So `make` must not allocate from here, nor record operations.
  Tensor keep(const std::function<Tensor()>& make);

  /// Runs `forward`, or as much of it as is needed. Throws, naming `module`, if it allocates other than it did before.
  void replay(const Dropped& dropped, const std::string& module, const std::function<void()>& forward);
  bool replaying() const { return replay_ != nullptr; }

  /// Forward has begun something that all ranks must begin. Since they may drop different tensors, no replay stops
  /// before the last of these.
  void note_collective_call();
  /// An operation has enqueued all of its work. May throw Refilled.
  void note_operation() const;

 private:
  struct Replay;

  Device& device_;
  int recordings_ = 0;
  std::vector<std::weak_ptr<Storage>> allocated_;
  std::vector<Tensor> kept_;
  int64_t collective_calls_ = 0;
  Replay* replay_ = nullptr;
};

}  // namespace fsdp::nn
