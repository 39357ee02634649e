#pragma once

#include <set>
#include <string>
#include <utility>

#include "runtime/log.h"

namespace fsdp {

/// A log for what would otherwise be said in every step. One thread at a time may use it.
class LogOnce {
 public:
  explicit LogOnce(Logger log) : log_(std::move(log)) {}

  /// Returns the log the first time that `topic` comes up, and a silent one after that.
  Logger about(const std::string& topic) { return topics_.insert(topic).second ? log_ : Logger(); }

 private:
  Logger log_;
  std::set<std::string> topics_;
};

}  // namespace fsdp
