// Where the readers of containers put what they make. None of them holds more than a record or a batch at a time.
#pragma once

#include <functional>
#include <string_view>

namespace fsdp::data {

/// Takes bytes piece by piece.
using Writer = std::function<void(std::string_view)>;
/// Passes all its bytes to a Writer.
using Producer = std::function<void(const Writer&)>;

/// A record is at most this long, in its container and as a line of JSON Lines.
inline constexpr size_t kMaxRecordBytes = size_t{16} << 20;

}  // namespace fsdp::data
