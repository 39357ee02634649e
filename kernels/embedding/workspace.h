#pragma once

#include "kernels/embedding/calls.h"

namespace fsdp::kernels::cuda {

/// For an embedding's gradient, sorted tokens are cut into spans, so that many threads share the sum for a frequent id.
inline constexpr int64_t kSpan = 64;

}  // namespace fsdp::kernels::cuda
