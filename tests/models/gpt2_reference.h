#pragma once

#include "fsdp/models/gpt2.h"
#include "tests/support/state.h"

namespace fsdp::test {

/// GPT-2's summed loss on one sequence, by plain fp64 loops that share nothing with the library. The last token is
/// only a target.
double gpt2_reference_loss(const models::Gpt2Options& options, const ExactState& weights,
                           std::span<const int32_t> tokens);

}  // namespace fsdp::test
