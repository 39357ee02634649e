#include "collectives/mpi/launcher.h"

#include <fmt/core.h>
#include <poll.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <string>
#include <string_view>

namespace fsdp::mpi {
namespace {

/// A launcher that can start several processes without connecting them.
struct OtherLauncher {
  const char* size_variable;
  const char* name;
  const char* remedy;
};

// A batch script has SLURM_NTASKS as well, but only what srun starts has the size of a step.
constexpr std::array<OtherLauncher, 3> kOtherLaunchers{
    {{"WORLD_SIZE", "torchrun or a launcher like it", "Start the program with"},
     {"SLURM_STEP_NUM_TASKS", "srun", "Start the program with srun --mpi=pmix -n N, or within the allocation with"},
     {"PMI_SIZE", "the mpiexec of another MPI library, such as MPICH,", "Start the program with Open MPI's"}}};

/// The value of an environment variable that holds a count, or 0.
int count_in_environment(const char* variable) {
  const char* value = std::getenv(variable);
  const std::string_view text = value == nullptr ? "" : value;
  int count = 0;
  std::from_chars(text.data(), text.data() + text.size(), count);
  return count;
}

}  // namespace

std::optional<std::string> explain_lone_rank() {
  if (count_in_environment("OMPI_COMM_WORLD_SIZE") == 1) return {};  // It is mpirun -np 1, whatever started that.
  for (const OtherLauncher& launcher : kOtherLaunchers) {
    const int size = count_in_environment(launcher.size_variable);
    if (size <= 1) continue;
    return fmt::format(
        "{} started {} processes that MPI cannot connect, so each would run alone. {} mpirun -np {}. If separate jobs "
        "are what you want, unset {} for each",
        launcher.name, size, launcher.remedy, size, launcher.size_variable);
  }
  return {};
}

void undo_default_pinning() {
  // mpirun passes these on for --bind-to, --map-by, --cpu-set, --cpus-per-proc, --rankfile and their older forms.
  constexpr std::array kChoices{"OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_bind_to_core",
                                "OMPI_MCA_hwloc_base_bind_to_socket", "OMPI_MCA_hwloc_base_cpu_list",
                                "OMPI_MCA_hwloc_base_cpu_set",        "OMPI_MCA_rmaps_base_mapping_policy",
                                "OMPI_MCA_rmaps_base_cpus_per_rank",  "OMPI_MCA_rmaps_ppr_pattern",
                                "OMPI_MCA_rmaps_rank_file_path",      "OMPI_MCA_orte_rankfile"};
  const int size = count_in_environment("OMPI_COMM_WORLD_SIZE");
  if (size < 1 || size > 2 || count_in_environment("OMPI_MCA_orte_bound_at_launch") == 0) return;
  if (std::ranges::any_of(kChoices, [](const char* name) { return std::getenv(name) != nullptr; })) return;
  // If either call fails, the rank stays pinned, and its topology says so.
  if (cpu_set_t cores; sched_getaffinity(getppid(), sizeof cores, &cores) == 0)
    sched_setaffinity(0, sizeof cores, &cores);
}

void limit_launchers_wait() noexcept {
  constexpr int kPatienceMs = 5000;
  constexpr std::array kLaunchers{"mpirun", "mpiexec", "orterun", "prterun"};  // Daemons may serve other jobs.
  const pid_t parent = getppid();
  std::string name;
  std::ifstream("/proc/" + std::to_string(parent) + "/comm") >> name;
  if (std::ranges::none_of(kLaunchers, [&](const char* launcher) { return name.starts_with(launcher); })) return;

  // Unlike a process id, this descriptor can never come to mean another process.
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
