#include "fsdp/core/format.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <initializer_list>
#include <map>

namespace fsdp {
namespace {

/// Three digits and the largest of `units` that keeps them, each unit being `base` times the one before.
std::string scaled(double value, double base, std::initializer_list<std::string_view> units) {
  const auto* unit = units.begin();
  for (; value >= 999.5 && unit + 1 != units.end(); ++unit) value /= base;
  if (unit == units.begin() || value >= 99.95) return fmt::format("{:.0f}{}", value, *unit);
  return fmt::format("{:.{}f}{}", value, value >= 9.995 ? 1 : 2, *unit);
}

}  // namespace

std::string format_bytes(int64_t bytes) {
  return scaled(static_cast<double>(bytes), 1024, {" B", " KiB", " MiB", " GiB", " TiB", " PiB"});
}

std::optional<int64_t> parse_bytes(std::string_view text) {
  const std::map<std::string_view, double> units{{"", 1},         {"B", 1},        {"KiB", 0x1p10}, {"MiB", 0x1p20},
                                                 {"GiB", 0x1p30}, {"TiB", 0x1p40}, {"kB", 1e3},     {"KB", 1e3},
                                                 {"MB", 1e6},     {"GB", 1e9},     {"TB", 1e12}};
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const auto unit = units.find(text.substr(std::min(text.find_first_not_of(' ', digits), text.size())));
  double count = 0;
  const std::string_view number = text.substr(0, digits);
  const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), count);
  const bool parsed = unit != units.end() && error == std::errc() && end == text.data() + digits;
  if (!parsed || count * unit->second >= 0x1p62) return {};
  return static_cast<int64_t>(count * unit->second);
}

std::string format_count(double count) { return scaled(count, 1000, {"", "k", "M", "B", "T"}); }

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

std::string format_seconds(double seconds) {
  const auto with = [](double value, const char* unit) {
    return fmt::format("{:.{}f} {}", value, value < 9.995 ? 2 : value < 99.95 ? 1 : 0, unit);
  };
  return seconds < 0.9995e-3 ? with(seconds * 1e6, "us")
         : seconds < 0.9995  ? with(seconds * 1e3, "ms")
                             : with(seconds, "s");
}

std::string format_list(const std::vector<std::string_view>& choices) {
  std::string list;
  for (size_t i = 0; i < choices.size(); ++i) {
    if (i > 0) list += i + 1 < choices.size() ? ", " : " or ";
    list += choices[i];
  }
  return list;
}

std::string quote(std::string_view text) {
  constexpr size_t kMaxLength = 120;
  std::string quoted = "'";
  for (const char character : text.substr(0, kMaxLength)) {
    const auto byte = static_cast<unsigned char>(character);
    quoted += byte < 0x20 || byte == 0x7f ? fmt::format("\\x{:02x}", byte) : std::string(1, character);
  }
  return quoted + (text.size() > kMaxLength ? "...'" : "'");
}

}  // namespace fsdp
