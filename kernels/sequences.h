// How the kernels that carry something from token to token learn where documents begin.
#pragma once

#include <cstdint>

#include "runtime/arithmetic.h"

namespace fsdp::kernels::call {

/// The rows of a batch. An `index` counts the tokens of one row, and a `token` those of the whole batch.
struct Sequences {
  FSDP_HOST_DEVICE int64_t tokens() const { return batch * length; }
  FSDP_HOST_DEVICE int64_t token(int64_t row, int64_t index) const { return row * length + index; }
  /// Returns how many tokens of its document come before a token.
  FSDP_HOST_DEVICE int64_t position(int64_t row, int64_t index) const {
    return positions != nullptr ? positions[token(row, index)] : index;
  }

  int64_t batch, length;
  const int32_t* positions;  // Without them, each row is one document.
};

}  // namespace fsdp::kernels::call
