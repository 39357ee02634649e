// Models on fsdp's own autograd and kernels:
//
//     fsdp::Job job;
//     nn::JobContext context(job);
//     const auto model = nn::make<Net>();
//     for (const auto& block : model->blocks) nn::fully_shard(block, context);
//     nn::fully_shard(model, context);
//     job.add_optimizer(fsdp::AdamW{.lr = 1e-3});
#pragma once

#include "fsdp/job.h"
#include "fsdp/nn/batch_norm.h"
#include "fsdp/nn/custom_op.h"
#include "fsdp/nn/delta_net.h"
#include "fsdp/nn/experts.h"
#include "fsdp/nn/layers.h"
#include "fsdp/nn/lora.h"
#include "fsdp/nn/modes.h"
#include "fsdp/nn/recompute.h"
#include "fsdp/nn/transformer.h"
#include "fsdp/nn/update.h"
#include "fsdp/nn/vision.h"
#include "fsdp/nn/wrap.h"
