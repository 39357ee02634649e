// For a program that wants to end as the fsdp command does: however many ranks fail, exactly one prints an error.
//
//     fsdp::Process process(log);
//     std::exception_ptr failure;
//     try {
//       fsdp::Job job = process.connect();
//       ...
//     } catch (const std::exception&) {
//       failure = std::current_exception();
//     }
//     const fsdp::Process::Outcome outcome = process.conclude(failure);
//     if (outcome.stuck) process.kill(EXIT_FAILURE);
//     return outcome.failed ? EXIT_FAILURE : EXIT_SUCCESS;
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "fsdp/core/download.h"
#include "fsdp/core/placement.h"
#include "fsdp/job.h"

namespace fsdp {

/// Takes a whole line without its end, from any thread. The line names its rank, and says if it is a warning.
using LogSink = std::function<void(const std::string& line)>;

struct ConnectOptions {
  /// kAuto takes the CPU only if some rank has no GPU. A GPU that cannot be used is an error.
  DeviceChoice device = DeviceChoice::kAuto;
  /// The threads of the CPU's kernels. By default a rank has its share of the host's cores.
  std::optional<int> threads{};
  /// The job fails if a rank makes no progress for this long.
  double timeout_seconds = 600;
  /// GPUs then sum in rank order, as the CPU always does.
  bool deterministic = false;
  /// The job fails at once unless all ranks give the same text here, such as the program's options.
  std::string summary{};
};

/// This process, as one of the ranks that mpirun or srun has started. It starts and ends MPI, unless the process was
/// started directly. It knows its rank before any job exists, so that one rank alone can print help or a result.
class Process {
 public:
  struct Outcome {
    bool failed = false;  // On any rank.
    bool stuck = false;   // Some rank did not answer, so only kill() ends them all.
  };

  /// With a `listener`, the progress of its jobs' downloads goes there and not to the log.
  explicit Process(LogSink log, DownloadListener listener = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  int rank() const;
  int size() const;

  /// Makes a job of all ranks, which must end before conclude() is called. Collective.
  Job connect(const ConnectOptions& options = {});

  /// This is every rank's last call, with the exception that ended its work or with null. The lowest rank that failed
  /// by itself logs its error, and adds `memory_advice` if it ran out of memory.
  Outcome conclude(const std::exception_ptr& failure, std::string_view memory_advice = {});
  /// Ends every process of the job at once.
  [[noreturn]] void kill(int status);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fsdp
