#pragma once

#include <chrono>

namespace fsdp {

using Seconds = std::chrono::duration<double>;

/// Passes the time between two looks at something that another rank will do. It spins while that rank is probably
/// about to, then offers the core to whoever needs it, then sleeps for a small share of the time that has passed.
class Backoff {
 public:
  void pause();
  bool spinning() const { return spins_ < kSpins; }
  /// Returns the time waited. It leaves out times when this process was suspended, so that a job that is stopped as a
  /// whole can go on.
  Seconds waited() const { return waited_; }

 private:
  static constexpr int kSpins = 64;

  int spins_ = 0;
  std::chrono::steady_clock::time_point last_;
  Seconds waited_{0};
};

}  // namespace fsdp
