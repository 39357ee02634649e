#include "runtime/cuda/uploader.h"

#include <algorithm>
#include <cstring>

#include "runtime/arithmetic.h"
#include "runtime/cuda/check.h"
#include "runtime/pool.h"

namespace fsdp {

void FreePinned::operator()(std::byte* data) const noexcept { discard(cudaFreeHost(data)); }

PinnedMemory allocate_pinned(int64_t bytes) {
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocDefault), "allocating pinned host memory");
  return PinnedMemory(static_cast<std::byte*>(data));
}

void Uploader::upload(Stream& stream, std::byte* to, const std::byte* from, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    if (filled_bytes_ == kSlabBytes) next_slab(stream);
    const int64_t part = std::min(bytes - done, kSlabBytes - filled_bytes_);
    std::byte* staged = slabs_.back().memory.get() + filled_bytes_;
    std::memcpy(staged, from + done, part);
    stream.copy(to + done, staged, part);
    filled_bytes_ += round_up(part, Pool::kAlignment);
    done += part;
  }
}

void Uploader::next_slab(Stream& stream) {
  if (slabs_.empty()) {
    // A spare slab exists from the start, or small uploads would allocate it many steps into a run.
    slabs_.push_back({allocate_pinned(kSlabBytes), {}});
    slabs_.push_back({allocate_pinned(kSlabBytes), {}});
  } else {
    slabs_.back().drained = stream.record();
  }
  const Event oldest = slabs_.front().drained;
  if (slabs_.size() == kMaxSlabs && !oldest.ready()) oldest.wait();
  if (oldest.ready()) {
    std::rotate(slabs_.begin(), slabs_.begin() + 1, slabs_.end());
  } else {
    slabs_.push_back({allocate_pinned(kSlabBytes), {}});
  }
  filled_bytes_ = 0;
}

}  // namespace fsdp
