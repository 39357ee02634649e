// What the files of this back end offer to backend.cpp and to each other.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/calls.h"
#include "runtime/pool.h"

namespace fsdp {
class CudaDevice;
}

namespace fsdp::kernels::cuda {

class AttentionRouter;
class Blas;
class Convolver;

/// A stream of the current GPU, and the libraries that calls on it may use.
struct Queue {
  operator cudaStream_t() const;  // NOLINT(google-explicit-constructor)

  /// Workspace. It may be dropped once its users are enqueued, since its next user follows them on the same stream.
  Block scratch(int64_t bytes) const;

  CudaDevice& device;
  Stream& stream;
  Blas& blas;
  Convolver& convolver;
  AttentionRouter& attention;
};

void run(const Queue& queue, const call::Zero& c);
void run(const Queue& queue, const call::Fill& c);
void run(const Queue& queue, const call::FillRandom& c);
void run(const Queue& queue, const call::Scale& c);
void run(const Queue& queue, const call::CopyColumns& c);
void run(const Queue& queue, const call::Add& c);
void run(const Queue& queue, const call::SumRows& c);
void run(const Queue& queue, const call::Activate& c);
void run(const Queue& queue, const call::ActivateBackward& c);
void run(const Queue& queue, const call::Swiglu& c);
void run(const Queue& queue, const call::SwigluBackward& c);
void run(const Queue& queue, const call::Dropout& c);
void run(const Queue& queue, const call::Matmul& c);
void run(const Queue& queue, const call::LayerNorm& c);
void run(const Queue& queue, const call::LayerNormBackward& c);
void run(const Queue& queue, const call::RmsNorm& c);
void run(const Queue& queue, const call::RmsNormBackward& c);
void run(const Queue& queue, const call::Rotate& c);
void run(const Queue& queue, const call::Attention& c);
void run(const Queue& queue, const call::AttentionBackward& c);
void run(const Queue& queue, const call::Embedding& c);
void run(const Queue& queue, const call::EmbeddingBackward& c);
void run(const Queue& queue, const call::CrossEntropy& c);
void run(const Queue& queue, const call::CrossEntropyBackward& c);
void run(const Queue& queue, const call::SquaredError& c);
void run(const Queue& queue, const call::SquaredErrorBackward& c);
void run(const Queue& queue, const call::AddExactly& c);
void run(const Queue& queue, const call::AddToNorm& c);
void run(const Queue& queue, const call::Total& c);
void run(const Queue& queue, const call::ClipFactor& c);
void run(const Queue& queue, const call::AdamWStep& c);
void run(const Queue& queue, const call::SgdStep& c);
void run(const Queue& queue, const call::Convolution& c);
void run(const Queue& queue, const call::Pool& c);
void run(const Queue& queue, const call::PoolBackward& c);
void run(const Queue& queue, const call::GateChannels& c);
void run(const Queue& queue, const call::GateChannelsBackward& c);
void run(const Queue& queue, const call::ChannelMoments& c);
void run(const Queue& queue, const call::MergeMoments& c);
void run(const Queue& queue, const call::FixedStatistics& c);
void run(const Queue& queue, const call::BatchNorm& c);
void run(const Queue& queue, const call::BatchNormSums& c);
void run(const Queue& queue, const call::BatchNormBackward& c);
void run(const Queue& queue, const call::LogSoftmax& c);
void run(const Queue& queue, const call::LogSumExpColumns& c);
void run(const Queue& queue, const call::SoftCrossEntropy& c);
void run(const Queue& queue, const call::SoftCrossEntropyBackward& c);

/// Transposes each of the small matrices that `from` consists of.
struct Transposition {
  call::Out to;
  call::In from;
  uint32_t numel, rows, columns;
};
void run(const Queue& queue, const Transposition& c);

/// Copies a dense matrix to one with longer rows, which end in zeros, or with shorter ones.
struct Resize {
  DType dtype;
  int64_t rows, to_columns, from_columns;
};
void run(const Queue& queue, const Resize& c, void* to, const void* from);

/// Attention for every shape and dtype, by batched matrix products.
void run_tiled(const Queue& queue, const call::Attention& c);
void run_tiled(const Queue& queue, const call::AttentionBackward& c);

// CUDA loads a kernel at its first launch, which may wait for a running collective and so for other ranks. These load
// each file's kernels beforehand.
void preload_attention();
void preload_batch_norm();
void preload_distributions();
void preload_elementwise();
void preload_embedding();
void preload_layer_norm();
void preload_losses();
void preload_matmul();
void preload_optimizers();
void preload_pooling();
void preload_rms_norm();
void preload_rope();
void preload_sum_rows();
void preload_sums();
void preload_transpose();

}  // namespace fsdp::kernels::cuda
