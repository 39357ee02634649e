// Quantities and foreign text as the library writes them in its messages, for programs that print beside it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fsdp {

/// "512 B", "1.50 MiB".
std::string format_bytes(int64_t bytes);

/// Reads a size such as "2GiB", "500 MB" or "4096". Returns nothing if the text is no such size.
std::optional<int64_t> parse_bytes(std::string_view text);

/// "950", "12.3k", "124M".
std::string format_count(double count);

/// "1 rank", "2 ranks".
std::string counted(int64_t count, std::string_view noun);

/// "42s", "3m07s", "2h05m".
std::string format_duration(double seconds);

/// "35.0 us", "812 ms", "2.61 s".
std::string format_seconds(double seconds);

/// "a, b or c".
std::string format_list(const std::vector<std::string_view>& choices);

/// Text from a file, in quotes, cut to a readable length and with control characters escaped.
std::string quote(std::string_view text);

}  // namespace fsdp
