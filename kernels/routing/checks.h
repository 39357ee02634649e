// The routed tokens that the checks of a mixture of experts start from.
#pragma once

#include "kernels/selftest/bench.h"

namespace fsdp::selftest {

/// Each of `tokens` chooses at random. From 2048 rows on the bench, the counts are those of Qwen3-30B-A3B.
struct RandomRoutes {
  RandomRoutes(Bench& b, int64_t tokens);

  int64_t experts, per_token, rows;
  Tensor choices, positions, offsets, counts;
};

}  // namespace fsdp::selftest
