#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace fsdp {

/// A handle to a log. The default one is silent. It registers nothing globally, and any thread may write to it.
class Logger {
 public:
  enum class Level : uint8_t { kInfo, kWarning, kError };
  /// A sink takes one line without its newline. Any thread may call it.
  using Sink = std::function<void(Level, const std::string&)>;

  Logger() = default;
  /// This logger starts each line with the rank.
  Logger(Sink sink, int rank) : sink_(std::move(sink)), rank_(rank) {}

  /// Returns a logger whose sink takes lines of any level. It is silent if `lines` is empty.
  static Logger to(std::function<void(const std::string&)> lines, int rank);

  /// Returns this logger on rank 0 and a silent one elsewhere, for messages that every rank would write.
  Logger once() const { return rank_ == 0 ? *this : Logger(); }

  void info(std::string_view message) const { write(Level::kInfo, "", message); }
  void warn(std::string_view message) const { write(Level::kWarning, "warning: ", message); }
  void error(std::string_view message) const { write(Level::kError, "error: ", message); }

 private:
  void write(Level level, std::string_view kind, std::string_view message) const;

  Sink sink_;
  int rank_ = 0;
};

}  // namespace fsdp
