#include "runtime/log.h"

#include <fmt/core.h>

namespace fsdp {

Logger Logger::to(std::function<void(const std::string&)> lines, int rank) {
  if (!lines) return {};
  return {[lines = std::move(lines)](Level /*level*/, const std::string& line) { lines(line); }, rank};
}

void Logger::write(Level level, std::string_view kind, std::string_view message) const {
  if (sink_) sink_(level, fmt::format("[rank {}] {}{}", rank_, kind, message));
}

}  // namespace fsdp
