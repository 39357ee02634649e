#pragma once

#include "data/token_stream.h"

namespace fsdp::data {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// Reads the tokens that numpy.save wrote, in place. They are little-endian integers along one axis.
TokenStream parse_npy(const SharedBytes& file, const std::string& name);

}  // namespace fsdp::data
