// One query to a head would leave most of a GPU idle. So each block attends to one span of the keys, and a second
// kernel weighs the spans' results by their shares of the softmax, as in Flash-Decoding.
#include "kernels/attention/cuda_decode.h"
#include "kernels/attention/workspace.h"
#include "kernels/cuda/rows.cuh"

namespace fsdp::kernels::cuda {
namespace {

/// Returns the offset of a query head's first element in a tensor. `head` counts through the batch.
FSDP_DEVICE int64_t head_offset(const call::AttentionShape& shape, int64_t head, call::Role role) {
  const int64_t place = head % shape.heads / (call::AttentionShape::is_shared(role) ? shape.group_size : 1);
  return head / shape.heads * shape.sample_stride(role) + place * shape.head_size;
}

/// A row of `parts` gets one span's result, and then its log-sum-exp.
template <class T>
FSDP_KERNEL attend_to_span(call::AttentionInputs in, int64_t spans, float* parts) {
  static_assert(kDecodeSpan <= kThreads);
  __shared__ Floats<kDecodeSpan> weights;
  const call::AttentionShape& shape = in.shape;
  const int64_t head = blockIdx.x / spans;
  const int64_t first = shape.band(0).begin + blockIdx.x % spans * kDecodeSpan;
  const auto count = static_cast<unsigned>(std::min(shape.keys - first, int64_t{kDecodeSpan}));
  const int64_t stride = shape.token_stride(call::Role::kKey);
  const int64_t start = head_offset(shape, head, call::Role::kKey) + first * stride;
  const T* q = as<T>(in.qkv.q) + head_offset(shape, head, call::Role::kQuery);

  for (unsigned key = threadIdx.x / kLanes; key < count; key += kWarps) {
    const T* k = as<T>(in.qkv.k) + start + key * stride;
    float score = 0;
    for (int64_t column = threadIdx.x % kLanes; column < shape.head_size; column += kLanes) {
      score = fmaf(static_cast<float>(q[column]), static_cast<float>(k[column]), score);
    }
    score = warp_reduce(score, Sum{});
    if (threadIdx.x % kLanes == 0) weights[key] = score * in.scale;
  }
  __syncthreads();
  const float score = threadIdx.x < count ? weights[threadIdx.x] : -INFINITY;
  const float peak = team_reduce(score, Max{});
  const float weight = expf(score - peak);
  const float total = team_reduce(weight, Sum{});
  if (threadIdx.x < count) weights[threadIdx.x] = weight / total;
  __syncthreads();

  float* part = parts + blockIdx.x * (shape.head_size + 1);
  if (threadIdx.x == 0) part[shape.head_size] = peak + logf(total);
  for (int64_t column = threadIdx.x; column < shape.head_size; column += kThreads) {
    const T* v = as<T>(in.qkv.v) + start + column;
    float sum = 0;
#pragma unroll 8
    for (unsigned key = 0; key < count; ++key) sum = fmaf(weights[key], static_cast<float>(v[key * stride]), sum);
    part[column] = sum;
  }
}

/// A thread takes one element of the result.
FSDP_KERNEL join_spans(call::Attention c, int64_t spans, const float* parts) {
  const call::AttentionShape& shape = c.in.shape;
  const Place at = place_in_matrix(shape.head_size, 1);
  if (at.row >= shape.batch * shape.heads) return;
  const int64_t width = shape.head_size + 1;
  const float* own = parts + at.row * spans * width;
  float peak = -INFINITY;
  for (int64_t span = 0; span < spans; ++span) peak = fmaxf(peak, own[span * width + shape.head_size]);
  float total = 0, sum = 0;
  for (int64_t span = 0; span < spans; ++span) {
    const float weight = expf(own[span * width + shape.head_size] - peak);
    total += weight;
    sum = fmaf(weight, own[span * width + at.column], sum);
  }
  with_type(c.y, [&](auto* y) { y[at.offset] = static_cast<std::remove_pointer_t<decltype(y)>>(sum / total); });
  if (at.column == 0) c.log_sum_exp[at.row] = peak + logf(total);
}

}  // namespace

void run_decode(const Queue& queue, const call::Attention& c) {
  const call::AttentionShape& shape = c.in.shape;
  const int64_t heads = shape.batch * shape.heads;
  const int64_t spans = decode_spans(shape);
  const Block memory = queue.scratch(decode_bytes(shape));
  auto* const parts = reinterpret_cast<float*>(memory.data());
  launch_threads(FSDP_BY_TYPE(attend_to_span)[c.y.dtype], heads * spans * kThreads, queue, c.in, spans, parts);
  launch_threads(join_spans, heads * shape.head_size, queue, c, spans, parts);
}

void preload_decode_attention() { preload(FSDP_BY_TYPE(attend_to_span), join_spans); }

}  // namespace fsdp::kernels::cuda
