#include "trainer/stop_signals.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <ctime>
#include <mutex>
#include <string_view>

namespace fsdp::trainer {
namespace {

constexpr std::array kStopSignals{SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};

// Signal handlers can reach nothing but globals, and belong to the process, whose threads may each be a rank.
std::atomic<int> received_signal = 0;
std::atomic<int64_t> first_interrupt_ms = -1;
std::mutex handlers_mutex;
int handlers_users = 0;
std::array<struct sigaction, kStopSignals.size()> earlier_handlers;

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

void install_handlers() {
  received_signal = 0;
  first_interrupt_ms = -1;
  for (size_t i = 0; i < kStopSignals.size(); ++i) {
    const int signal = kStopSignals.at(i);
    sigaction(signal, nullptr, &earlier_handlers.at(i));
    if (signal == SIGHUP && earlier_handlers.at(i).sa_handler == SIG_IGN) continue;
    std::signal(signal, signal == SIGINT ? receive_interrupt : receive_stop);
  }
}

}  // namespace

StopSignals::StopSignals(bool enabled) : enabled_(enabled) {
  if (!enabled) return;
  const std::scoped_lock lock(handlers_mutex);
  if (handlers_users++ == 0) install_handlers();
  sigset_t user_signal{};
  sigemptyset(&user_signal);
  sigaddset(&user_signal, SIGUSR1);
  pthread_sigmask(SIG_UNBLOCK, &user_signal, &mask_);
}

StopSignals::~StopSignals() {
  if (!enabled_) return;
  pthread_sigmask(SIG_SETMASK, &mask_, nullptr);
  const std::scoped_lock lock(handlers_mutex);
  if (--handlers_users > 0 || received_signal != 0) return;
  for (size_t i = 0; i < kStopSignals.size(); ++i) sigaction(kStopSignals.at(i), &earlier_handlers.at(i), nullptr);
}

int StopSignals::received() const { return enabled_ ? received_signal.load() : 0; }

}  // namespace fsdp::trainer
