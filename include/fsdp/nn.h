// Models on fsdp's own autograd and kernels:
//
//     fsdp::Job job(MPI_COMM_WORLD);
//     nn::JobContext context(job);
//     const auto model = nn::make<Net>();
//     for (const auto& block : model->blocks) nn::fully_shard(block, context);
//     nn::fully_shard(model, context);
//     job.add_optimizer(fsdp::AdamW{.lr = 1e-3});
#pragma once

#include "fsdp/job.h"
#include "fsdp/nn/batch_norm.h"
#include "fsdp/nn/layers.h"
#include "fsdp/nn/modes.h"
#include "fsdp/nn/recompute.h"
#include "fsdp/nn/transformer.h"
#include "fsdp/nn/update.h"
#include "fsdp/nn/vision.h"

namespace fsdp::nn {

/// What other frameworks keep in globals: the device, the gradient mode and the random state. Pass it wherever a
/// Context or a ShardedContext is asked for. Make one for a job, before the model and its variables, so that it
/// outlives them.
class JobContext {
 public:
  explicit JobContext(Job& job) : JobContext(job.handle()) {}
  explicit JobContext(fsdp_job* job);
  JobContext(const JobContext&) = delete;
  JobContext& operator=(const JobContext&) = delete;
  ~JobContext();

  /// This rank's group of `size` consecutive ranks, where 0 means all. The first call for a size is collective.
  Group group(int size = 0);

  operator Context&();         // NOLINT(google-explicit-constructor)
  operator ShardedContext&();  // NOLINT(google-explicit-constructor)

 private:
  std::unique_ptr<ShardedContext> context_;
};

}  // namespace fsdp::nn
