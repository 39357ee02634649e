#include "kernels/attention/cuda_fused_inputs.h"
#include "kernels/cuda/grid.cuh"

namespace fsdp::kernels::cuda {
namespace {

FSDP_KERNEL fill_int32(int32_t* y, int64_t count, int32_t value) {
  if (thread_index() < count) y[thread_index()] = value;
}

/// Bisects for the first token of a document, or for the end of the tokens if there is no such document.
FSDP_DEVICE int64_t first_token_of(const LocateDocuments& c, int64_t document) {
  int64_t low = 0, high = c.tokens;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (c.documents[middle] < document) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

FSDP_KERNEL locate_documents(LocateDocuments c) {
  const int64_t document = thread_index();
  if (document > c.batch) return;
  const int64_t first = first_token_of(c, document);
  for (int kind = 0; kind < kOffsetKinds; ++kind) c.offsets[kind][document] = first * c.token_strides[kind];
  if (document < c.batch) c.lengths[document] = static_cast<int32_t>(first_token_of(c, document + 1) - first);
}

FSDP_KERNEL copy_strided_statistics(Statistics to, Statistics from, int64_t heads, int64_t tokens) {
  const int64_t head = thread_index() / tokens, token = thread_index() % tokens;
  if (head >= heads) return;
  to.data[head * to.head_stride + token * to.token_stride] =
      from.data[head * from.head_stride + token * from.token_stride];
}

}  // namespace

void fill_lengths(const Queue& queue, int32_t* lengths, int64_t count, int32_t length) {
  launch_threads(fill_int32, count, queue, lengths, count, length);
}

void run(const Queue& queue, const LocateDocuments& c) { launch_threads(locate_documents, c.batch + 1, queue, c); }

void copy_statistics(const Queue& queue, Statistics to, Statistics from, int64_t heads, int64_t tokens) {
  launch_threads(copy_strided_statistics, heads * tokens, queue, to, from, heads, tokens);
}

void preload_fused_inputs() { preload(fill_int32, locate_documents, copy_strided_statistics); }

}  // namespace fsdp::kernels::cuda
