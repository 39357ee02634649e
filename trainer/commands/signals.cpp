#include "trainer/commands/signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <string_view>

namespace fsdp::trainer {
namespace {

// Signal handlers can reach nothing but globals.
std::atomic<int> received_signal = 0;
std::atomic<int64_t> first_interrupt_ms = -1;
int stopping_signal = 0;

void receive_stop(int signal) { received_signal = signal; }

/// A wrapper such as timeout passes one interrupt on twice, so only one that comes a moment later counts as a second.
void receive_interrupt(int signal) {
  constexpr int64_t kEchoMs = 100;
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const int64_t now_ms = now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
  int64_t first_ms = -1;
  if (first_interrupt_ms.compare_exchange_strong(first_ms, now_ms)) {
    receive_stop(signal);
    constexpr std::string_view kMessage = "saving after this step. Press Ctrl-C again to quit at once\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  } else if (now_ms - first_ms >= kEchoMs) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

}  // namespace

void stop_on_user_signal() { std::signal(SIGUSR1, receive_stop); }

void stop_on_termination_signals() {
  std::signal(SIGTERM, receive_stop);
  std::signal(SIGINT, receive_interrupt);
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) std::signal(SIGHUP, receive_stop);
}

int stop_signal() { return received_signal; }

void note_stop(int signal) { stopping_signal = signal; }

int success_status() { return stopping_signal == 0 || stopping_signal == SIGUSR1 ? 0 : 128 + stopping_signal; }

}  // namespace fsdp::trainer
