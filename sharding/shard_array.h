#pragma once

#include <memory>
#include <vector>

#include "io/file.h"
#include "runtime/tensor.h"

namespace fsdp {

/// A flat array that a rank keeps for the whole run: a shard of master weights, of their gradient or of an optimizer's
/// state. It lies in memory or in a file, and remembers the work that is enqueued on it, so that each new use can wait
/// for what it must.
class ShardArray {
 public:
  /// An undefined array stands for one that is not needed.
  ShardArray() = default;
  explicit ShardArray(Tensor memory) : numel_(memory.numel()), dtype_(memory.dtype()), memory_(std::move(memory)) {}
  /// In a dry run the file is null.
  ShardArray(std::shared_ptr<const File> file, int64_t offset_bytes, int64_t numel, DType dtype)
      : numel_(numel), dtype_(dtype), in_file_(true), file_(std::move(file)), offset_bytes_(offset_bytes) {}
  ShardArray(ShardArray&&) = default;
  ShardArray& operator=(ShardArray&&) = default;
  ~ShardArray();

  bool defined() const { return memory_.defined() || in_file_; }
  int64_t numel() const { return numel_; }
  DType dtype() const { return dtype_; }
  /// The tensor is undefined if the array is in a file.
  const Tensor& memory() const { return memory_; }

  /// Enqueue a copy of as many elements as the tensor has, from `first` on. For a file, the tensor is on the host.
  void enqueue_read(Stream& stream, const Tensor& to, int64_t first) const;
  void enqueue_write(Stream& stream, int64_t first, const Tensor& from) const;

  /// Hold the stream back until it may read, or write.
  void before_read(Stream& stream) const;
  void before_write(Stream& stream) const;
  void after_read(const Event& done) { add_latest(reads_, done); }
  /// Call this only after before_write(), so that `done` implies all earlier uses.
  void after_write(const Event& done);

 private:
  int64_t numel_ = 0;
  DType dtype_ = DType::kFloat32;
  Tensor memory_;
  bool in_file_ = false;
  std::shared_ptr<const File> file_;
  int64_t offset_bytes_ = 0;
  Event written_;
  std::vector<Event> reads_;  // The reads since that write.
};

}  // namespace fsdp
