#pragma once

#include <exception>
#include <memory>
#include <string>

#include "collectives/communicator.h"
#include "collectives/options.h"

namespace fsdp {

/// Where a rank sits in its job.
struct Topology {
  int rank = 0;
  int size = 1;
  int local_rank = 0;  // The rank's index on its host.
  int local_size = 1;
  int cores = 1;          // The rank's share of the cores that it may run on. At least 1.
  int allowed_cores = 1;  // All cores that the rank may run on, including shared ones.
};

/// How a job ended, as agreed by its ranks.
struct Outcome {
  bool failed = false;  // Some rank has failed.
  bool report = false;  // This rank is the one to print `message`.
  bool stuck = false;   // Some rank did not answer: after printing, call kill().
  std::string message;  // This rank's error, or else another rank's, or else which rank never finished.
};

/// This process as a rank of the job that mpirun or srun started. A process that was started directly is a job of one
/// rank, and never initialises MPI. Finalizes MPI only if it initialised it. Must outlive its communicators.
class MpiJob {
 public:
  MpiJob();
  /// Joins the ranks of the caller's communicator, by the handle that MPI_Comm_c2f gives. Collective over those alone.
  explicit MpiJob(int communicator);
  MpiJob(const MpiJob&) = delete;
  MpiJob& operator=(const MpiJob&) = delete;
  ~MpiJob();

  const Topology& topology() const;

  /// Connects all ranks, over shared memory within a host and over MPI between hosts. Where shared memory is too small,
  /// it says so in the log and uses MPI there too. Collective.
  std::unique_ptr<Communicator> connect(const CommunicatorOptions& options);

  /// Every rank's last call, with the exception that ended its work or with null. An exception first releases the ranks
  /// that wait for this one. Of the ranks that failed by themselves, the lowest is the one to report.
  /// It waits for the others for the timeout, or for a few seconds once any has failed. Print before destroying the
  /// job.
  Outcome conclude(const std::exception_ptr& error);

  /// Ends every process of the job at once. An executable calls this when the outcome is stuck.
  [[noreturn]] void kill(int status);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fsdp
