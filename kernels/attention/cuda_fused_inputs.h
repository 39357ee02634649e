// Small kernels that put lengths, offsets and statistics into the forms that cuDNN's attention takes.
#pragma once

#include "kernels/attention/workspace.h"
#include "kernels/cuda/run.h"

namespace fsdp::kernels::cuda {

/// Sets `count` numbers on the device to `length`, for the padding mask.
void fill_lengths(const Queue& queue, int32_t* lengths, int64_t count, int32_t length);

/// Finds where each of `batch` documents lies. Those past the last real one are empty.
struct LocateDocuments {
  int32_t* lengths;
  std::array<int64_t*, kOffsetKinds> offsets;  // Each array has batch + 1 elements.
  std::array<int64_t, kOffsetKinds> token_strides;
  const int32_t* documents;  // Each token's document, counted from 0.
  int64_t tokens, batch;
};
void run(const Queue& queue, const LocateDocuments& c);

/// A log-sum-exp for each head and token.
struct Statistics {
  float* data;
  int64_t head_stride, token_stride;
};
void copy_statistics(const Queue& queue, Statistics to, Statistics from, int64_t heads, int64_t tokens);

void preload_fused_inputs();

}  // namespace fsdp::kernels::cuda
