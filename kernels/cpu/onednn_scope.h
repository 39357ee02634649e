#pragma once

#include <omp.h>
#include <pthread.h>

#include <csignal>
#include <initializer_list>

namespace fsdp::kernels::cpu {

/// Readies the calling thread for a call into oneDNN, and afterwards leaves it as the application had it.
///
/// oneDNN takes its thread count from that thread's OpenMP setting. Its matmuls also point the stack at a block of the
/// heap, where any signal handler would overwrite the neighbours. So signals wait until the call returns, and OpenMP's
/// workers leave them to other threads for good.
class OneDnnScope {
 public:
  explicit OneDnnScope(int threads) {
    omp_set_num_threads(threads);
    block_signals(&previous_signals_);
    if (threads > 1) {
#pragma omp parallel
      block_signals(nullptr);
    }
  }
  OneDnnScope(const OneDnnScope&) = delete;
  OneDnnScope& operator=(const OneDnnScope&) = delete;
  ~OneDnnScope() {
    pthread_sigmask(SIG_SETMASK, &previous_signals_, nullptr);
    omp_set_num_threads(previous_threads_);
  }

 private:
  /// Blocks all signals but a thread's own faults, which cannot wait.
  static void block_signals(sigset_t* previous) {
    sigset_t signals;
    sigfillset(&signals);
    for (const int fault : {SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP}) sigdelset(&signals, fault);
    pthread_sigmask(SIG_BLOCK, &signals, previous);
  }

  int previous_threads_ = omp_get_max_threads();
  sigset_t previous_signals_{};
};

}  // namespace fsdp::kernels::cpu
