#include "sharding/disk_pipeline.h"

#include "runtime/arithmetic.h"

namespace fsdp {

DiskPipeline::DiskPipeline(Device& device, Stream& worker, int64_t chunk_numel)
    : device_(device),
      worker_(worker),
      chunk_numel_(chunk_numel),
      reader_(device.make_host_stream()),
      writer_(device.make_host_stream()) {
  reader_->set_name("file reader");
  writer_->set_name("file writer");
  for (Slot& slot : slots_) {
    slot.memory =
        Tensor::empty(device.pool(Use::kTransfer), *reader_, {kMaxChunkedArrays, chunk_numel}, DType::kFloat32);
  }
}

DiskPipeline::Slot& DiskPipeline::load(std::span<const ArrayAccess> arrays, int64_t first, int64_t numel) {
  Slot& slot = slots_[loads_++ % slots_.size()];
  reader_->wait(slot.free);
  for (int64_t i = 0; i < std::ssize(arrays); ++i) {
    const auto& [array, access] = arrays[i];
    Tensor& chunk = slot.chunks[i];
    chunk = array.defined() ? Tensor::borrow(slot.memory.slice(i, 1).data(), numel, array.dtype()) : Tensor();
    if (!array.defined() || access == Access::kWrite) continue;
    const Span span(device_.timeline(), *reader_, "read", {Activity::kDisk, chunk.bytes()});
    array.enqueue_read(*reader_, chunk, first);
  }
  slot.loaded = reader_->record();
  return slot;
}

void DiskPipeline::write_back(std::span<const ArrayAccess> arrays, int64_t first, Slot& slot) {
  writer_->follow(worker_);
  for (size_t i = 0; i < arrays.size(); ++i) {
    const auto& [array, access] = arrays[i];
    if (!array.defined() || access == Access::kRead) continue;
    const Span span(device_.timeline(), *writer_, "write", {Activity::kDisk, slot.chunks[i].bytes()});
    array.enqueue_write(*writer_, first, slot.chunks[i]);
  }
  slot.free = writer_->record();
}

void DiskPipeline::for_each_chunk(std::span<const ArrayAccess> arrays, const ChunkKernels& body) {
  const int64_t numel = arrays.front().array.numel();
  if (numel == 0) return;
  for (const auto& [array, access] : arrays) {
    array.before_read(*reader_);
    if (access != Access::kRead) array.before_write(*writer_);
  }
  // A dry run's chunks need not fit their slots, and a few of them keep time as well as thousands.
  constexpr int64_t kDryChunks = 4;
  const int64_t stride = device_.dry() ? round_up(ceil_div(numel, kDryChunks), chunk_numel_) : chunk_numel_;
  const auto load_from = [&](int64_t first) { return &load(arrays, first, std::min(stride, numel - first)); };
  Slot* next = load_from(0);
  for (int64_t first = 0; first < numel; first += stride) {
    Slot& slot = *next;
    if (first + stride < numel) next = load_from(first + stride);
    worker_.wait(slot.loaded);
    body(first, std::span(slot.chunks).first(arrays.size()));
    write_back(arrays, first, slot);
  }
  for (const auto& [array, access] : arrays) {
    if (access == Access::kRead) {
      array.after_read(next->loaded);
    } else {
      array.after_write(next->free);
    }
  }
}

}  // namespace fsdp
