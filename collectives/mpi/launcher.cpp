#include "collectives/mpi/launcher.h"

#include <fmt/core.h>
#include <mpi.h>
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

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

/// Asks MPI's tool interface, which works before MPI_Init.
bool has_mpi_parameter(const char* name) {
  int level = 0, index = 0;
  if (MPI_T_init_thread(MPI_THREAD_MULTIPLE, &level) != MPI_SUCCESS) return false;
  const bool found = MPI_T_cvar_get_index(name, &index) == MPI_SUCCESS;
  MPI_T_finalize();
  return found;
}

std::ifstream open_process_file(pid_t process, std::string_view name) {
  return std::ifstream(fmt::format("/proc/{}/{}", process, name));
}

std::string name_of_process(pid_t process) {
  std::string name;
  open_process_file(process, "comm") >> name;
  return name;
}

/// Returns 0 for the first process.
pid_t parent_of(pid_t process) {
  std::ifstream status = open_process_file(process, "status");
  pid_t parent = 0;
  for (std::string word; status >> word;) {
    if (word == "PPid:" && status >> parent) break;
  }
  return parent;
}

bool is_mpirun(std::string_view name) {
  constexpr std::array kNames{"mpirun", "mpiexec", "orterun", "prterun"};
  return std::ranges::any_of(kNames, [&](const char* start) { return name.starts_with(start); });
}

/// Returns mpirun, or on another host Open MPI 4's daemon, however many scripts lie in between. Otherwise returns 0.
pid_t find_launcher() {
  pid_t process = getppid();
  while (process != 0 && !is_mpirun(name_of_process(process)) && name_of_process(process) != "orted") {
    process = parent_of(process);
  }
  return process;
}

/// Whether the launcher has pinned this rank though nobody asked it to.
bool pins_by_default(pid_t launcher) {
  // Open MPI 4 sets these for --bind-to, --map-by, --cpu-set, --cpus-per-proc, --rankfile and their older forms.
  constexpr std::array kVariables{"OMPI_MCA_hwloc_base_binding_policy",    "OMPI_MCA_hwloc_base_bind_to_core",
                                  "OMPI_MCA_hwloc_base_bind_to_socket",    "OMPI_MCA_hwloc_base_cpu_list",
                                  "OMPI_MCA_hwloc_base_cpu_set",           "OMPI_MCA_rmaps_base_mapping_policy",
                                  "OMPI_MCA_rmaps_base_cpus_per_rank",     "OMPI_MCA_rmaps_ppr_pattern",
                                  "OMPI_MCA_rmaps_rank_file_path",         "OMPI_MCA_orte_rankfile",
                                  "PRTE_MCA_hwloc_default_binding_policy", "PRTE_MCA_rmaps_default_mapping_policy"};
  if (std::ranges::any_of(kVariables, is_set)) return false;
  if (name_of_process(launcher) != "prterun") return count_in_environment("OMPI_MCA_orte_bound_at_launch") != 0;

  // Open MPI 5 tells a rank nothing of its binding, so its own arguments are the only sign.
  constexpr std::array kOptions{"-bind-to", "-map-by", "-rankfile", "-cpu-set", "-cpu-list", "-cpus-per", "_policy"};
  std::string arguments;
  std::getline(open_process_file(launcher, "cmdline"), arguments);
  return std::ranges::none_of(kOptions, [&](const char* part) { return arguments.find(part) != std::string::npos; });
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

bool launcher_connects_ranks() {
  if (is_set("OMPI_COMM_WORLD_SIZE") || is_set("PMIX_RANK")) return true;
  if (!is_set("PMI_RANK")) return false;
  // Under srun --mpi=pmi2, MPI_Init aborts unless Open MPI was built with Slurm's library, as Debian's is not.
  return !is_set("SLURM_STEP_NUM_TASKS") || has_mpi_parameter("pmix_s2_priority");
}

void undo_default_pinning() {
  constexpr int kThreadsOfOneCore = 2;  // A rank that has more was placed by a wrapper such as taskset or numactl.
  const int size = count_in_environment("OMPI_COMM_WORLD_SIZE");
  cpu_set_t cores;
  if (size < 1 || size > 2 || sched_getaffinity(0, sizeof cores, &cores) != 0) return;
  const pid_t launcher = find_launcher();
  if (CPU_COUNT(&cores) > kThreadsOfOneCore || launcher == 0 || !pins_by_default(launcher)) return;
  // If either call fails, the rank stays pinned, and its topology says so.
  if (sched_getaffinity(launcher, sizeof cores, &cores) == 0) sched_setaffinity(0, sizeof cores, &cores);
}

void limit_launchers_wait() noexcept {
  constexpr int kPatienceMs = 5000;
  const pid_t parent = getppid();
  // A daemon is left alone, since other jobs may use it.
  if (!is_mpirun(name_of_process(parent))) return;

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
