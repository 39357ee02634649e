// Stands in for CUDA's header of this name: copies to shared memory that a thread starts, and waits for later.
#pragma once

#include "tests/emulator/kernel.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): NVIDIA's names.
inline void __pipeline_memcpy_async(void* to, const void* from, size_t bytes) {
  fsdp::emulator::start_copy(to, from, bytes);
}
inline void __pipeline_commit() { fsdp::emulator::commit_copies(); }
inline void __pipeline_wait_prior(size_t batches) { fsdp::emulator::finish_copies(batches); }
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
