#pragma once

#include "fsdp/models/family.h"
#include "tests/support/state.h"

namespace fsdp::test {

/// Llama's summed loss on one sequence, by plain fp64 loops that share nothing with the library. The last token is
/// only a target. It has no RoPE scaling.
double llama_reference_loss(const models::DecoderOptions& options, const ExactState& weights,
                            std::span<const int32_t> tokens);

}  // namespace fsdp::test
