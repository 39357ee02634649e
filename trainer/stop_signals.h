#pragma once

#include <csignal>

namespace fsdp::trainer {

/// While it lives, SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2 and SIGXCPU ask the run to stop, but for a SIGHUP that is
/// ignored, as under nohup. A second SIGINT ends the process at once. A SIGUSR1 that the program has kept blocked is
/// received now.
///
/// The earlier handlers come back at the end, unless a signal has come. Launchers repeat their signals, and the process
/// should then still be able to end by itself.
class StopSignals {
 public:
  explicit StopSignals(bool enabled);
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  /// Returns the signal by which this process has been asked to stop, or 0.
  int received() const;

 private:
  bool enabled_;
  sigset_t mask_{};
};

}  // namespace fsdp::trainer
