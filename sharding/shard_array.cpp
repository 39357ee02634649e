#include "sharding/shard_array.h"

namespace fsdp {

ShardArray::~ShardArray() {
  if (!memory_.defined()) return;
  Block block = memory_.storage().unbind();
  block.fence(written_);
  for (const Event& read : reads_) block.fence(read);
}

void ShardArray::enqueue_read(Stream& stream, const Tensor& to, int64_t first) const {
  if (memory_.defined()) return stream.copy(to.data(), memory_.slice(first, to.numel()).data(), to.bytes());
  stream.call([file = file_, offset = offset_bytes_ + first * size_of(dtype_),
               bytes = std::span(to.data(), to.bytes())] { file->read(offset, bytes); });
}

void ShardArray::enqueue_write(Stream& stream, int64_t first, const Tensor& from) const {
  if (memory_.defined()) return stream.copy(memory_.slice(first, from.numel()).data(), from.data(), from.bytes());
  stream.call([file = file_, offset = offset_bytes_ + first * size_of(dtype_),
               bytes = std::span(from.data(), from.bytes())] { file->write(offset, bytes); });
}

void ShardArray::before_read(Stream& stream) const { stream.wait(written_); }

void ShardArray::before_write(Stream& stream) const {
  stream.wait(written_);
  for (const Event& read : reads_) stream.wait(read);
}

void ShardArray::after_write(const Event& done) {
  written_ = done;
  reads_.clear();
}

}  // namespace fsdp
