#pragma once

#include "kernels/call.h"
#include "kernels/nf4/block.h"

namespace fsdp::kernels::call {

struct DecodeNf4 {
  static constexpr const char* kName = "decode_nf4";

  Out y;  // It is never added to.
  const Nf4Block* blocks;
  int64_t count;
};

using Nf4Calls = List<DecodeNf4>;

}  // namespace fsdp::kernels::call
