#pragma once

#include "trainer/declared_model.h"

namespace fsdp::trainer {

/// Shards the model with its weights, in eval mode, and warns if they are random. Without a dtype, it chooses one. The
/// weights stay in host memory if they would fill a GPU. Collective.
void load_for_inference(nn::JobContext& context, const DeclaredModel& declared, std::optional<DType> param_dtype,
                        uint64_t seed = 0);

}  // namespace fsdp::trainer
