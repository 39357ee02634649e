#include "collectives/mpi/launcher.h"

#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <fstream>
#include <string>

namespace fsdp::mpi {

void limit_launchers_wait() noexcept {
  constexpr int kPatienceMs = 5000;
  constexpr std::array kLaunchers{"mpirun", "mpiexec", "orterun", "prterun"};  // Not daemons, which other jobs may use.
  const pid_t parent = getppid();
  std::string name;
  std::ifstream("/proc/" + std::to_string(parent) + "/comm") >> name;
  if (std::ranges::none_of(kLaunchers, [&](const char* launcher) { return name.starts_with(launcher); })) return;

  // Unlike its number, this can never come to mean another process.
  pollfd launcher{.fd = static_cast<int>(syscall(SYS_pidfd_open, parent, 0)), .events = POLLIN};
  if (launcher.fd < 0) return;
  // mpirun kills each rank's whole group, and then waits for its pipes to close.
  if (const pid_t child = fork(); child != 0) {
    if (child > 0) setpgid(child, child);
    return;
  }
  for (int descriptor = 0; descriptor < launcher.fd; ++descriptor) close(descriptor);
  if (poll(&launcher, 1, kPatienceMs) == 0) syscall(SYS_pidfd_send_signal, launcher.fd, SIGKILL, nullptr, 0);
  _exit(0);
}

}  // namespace fsdp::mpi
