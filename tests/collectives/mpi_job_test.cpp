// Each test is a launch of its own, of three ranks.
#include <mpi.h>

#include <algorithm>
#include <csignal>
#include <iostream>

#include "fsdp/core/error.h"
#include "tests/collectives/mpi_jobs.h"
#include "tests/support/expect.h"
#include "tests/support/log_book.h"

namespace fsdp::test {
namespace {

using namespace std::chrono_literals;

/// Counts behind the library's back.
int ranks_where(bool condition) {
  int count = condition ? 1 : 0;
  MPI_Allreduce(MPI_IN_PLACE, &count, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  return count;
}

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

/// What an executable's main does.
Outcome run(MpiJob& job, const std::function<void()>& work) {
  std::exception_ptr error;
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  Outcome outcome = job.conclude(error);
  if (outcome.report) std::cerr << "error: " + outcome.message + "\n";
  if (outcome.stuck) job.kill(1);
  return outcome;
}

void expect_one_report(const Outcome& outcome, std::string_view part) {
  EXPECT_TRUE(outcome.failed);
  EXPECT_EQ(ranks_where(outcome.report), 1);
  EXPECT_PRED2(contains, outcome.message, part);
}

/// Large enough to fill the links.
void check_sum(Communicator& group) {
  std::vector<int32_t> values(1 << 20, 1 + group.rank());
  group.all_reduce(Tensor::borrow(values)).wait();
  EXPECT_EQ(values, std::vector<int32_t>(values.size(), group.size() * (group.size() + 1) / 2));
}

/// Connects, splits in two ways and sums. Returns this rank's log.
std::string log_of_working_job(MpiJob& job, const Path& shared_memory) {
  LogBook log;
  CommunicatorOptions options = launch_options();
  options.log = log.logger(job.topology().rank);
  options.shared_memory = shared_memory;
  const auto all = job.connect(options);
  check_sum(*all);
  check_sum(*all->duplicate());
  check_sum(*all->split(all->rank() == 0 ? 0 : 1, 0));
  return log.str();
}

TEST(HostJob, IsOneRankWithoutALauncher) {
  MpiJob job;
  EXPECT_EQ(job.topology().size, 1);
  EXPECT_EQ(job.topology().cores, job.topology().allowed_cores);
  check_sum(*job.connect(launch_options()));
  const Outcome outcome = run(job, [] { throw Error("bad input"); });
  EXPECT_TRUE(outcome.failed && outcome.report);
  int initialised = 1;
  MPI_Initialized(&initialised);
  EXPECT_EQ(initialised, 0);
}

TEST(HostJob, KnowsItsTopologyAndConcludesInSuccess) {
  {
    MpiJob job;
    const Topology& topology = job.topology();
    EXPECT_EQ(topology.size, 3);
    EXPECT_EQ(topology.local_size, 3);
    EXPECT_EQ(topology.local_rank, topology.rank);
    EXPECT_EQ(ranks_where(topology.rank == 2), 1);
    EXPECT_EQ(topology.cores, std::max(1, topology.allowed_cores / 3));

    const ScratchFolder folder;
    std::string shared = folder.path();
    shared.resize(4096);
    MPI_Bcast(shared.data(), 4096, MPI_CHAR, 0, MPI_COMM_WORLD);
    EXPECT_EQ(log_of_working_job(job, shared.c_str()), "");
    const Outcome outcome = job.conclude(nullptr);
    EXPECT_FALSE(outcome.failed || outcome.report || outcome.stuck);
    EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
  }
  int finalized = 0;
  MPI_Finalized(&finalized);
  EXPECT_EQ(finalized, 1);
  EXPECT_TRUE(fails_with([] { const MpiJob second; }, {"finalized"}));
}

TEST(HostJob, LeavesTheApplicationsMpiRunning) {
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  for (const bool fails : {true, false}) {
    MpiJob job;
    const Outcome outcome = run(job, [&] {
      const auto all = job.connect(launch_options());
      if (fails && all->rank() == 0) throw Error("the first job fails");
      check_sum(*all);
    });
    EXPECT_EQ(ranks_where(outcome.failed), fails ? 3 : 0);
  }
  EXPECT_EQ(MPI_Finalize(), MPI_SUCCESS);
}

TEST(HostJob, FallsBackWithOneWarningIfMemoryCannotBeCreated) {
  MpiJob job;
  const ScratchFolder folder;
  const std::string log = log_of_working_job(job, folder / "missing");
  EXPECT_EQ(std::ranges::count(log, '\n'), job.topology().rank == 0 ? 1 : 0) << log;
  EXPECT_EQ(ranks_where(contains(log, "missing") && contains(log, "--shm-size")), 1);
}

TEST(HostJob, FallsBackWithOneWarningIfOneRankCannotMapIt) {
  MpiJob job;
  const ScratchFolder folder;
  const bool odd = job.topology().rank == 2;
  const std::string log = log_of_working_job(job, odd ? folder.path() : Path(launch_options().shared_memory));
  EXPECT_EQ(ranks_where(std::ranges::count(log, '\n') == 1), 1) << log;
  EXPECT_EQ(ranks_where(log.empty()), 2) << log;
}

TEST(HostJob, RefusesRanksThatDisagreeOnBackgroundThreads) {
  MpiJob job;
  CommunicatorOptions options = launch_options();
  options.background = job.topology().rank == 1;
  expect_one_report(run(job, [&] { job.connect(options); }), "without background threads");
}

TEST(HostJob, ReportsTheLowestFailureWithoutConnecting) {
  MpiJob job;
  const Outcome outcome = run(job, [&] {
    if (job.topology().rank > 0) throw Error("bad input");
  });
  EXPECT_TRUE(outcome.failed);
  EXPECT_EQ(outcome.report, job.topology().rank == 1);
}

TEST(HostJob, ReportsAnExceptionOnOneRankWhileOthersAreSending) {
  MpiJob job;
  const Outcome outcome = run(job, [&] {
    const auto all = job.connect(launch_options());
    check_sum(*all);
    if (all->rank() == 2) throw std::out_of_range("token 70000");
    check_sum(*all);
  });
  expect_one_report(outcome, "token 70000");
  EXPECT_EQ(outcome.report, job.topology().rank == 2);
}

TEST(HostJob, ReportsAMismatchOnce) {
  MpiJob job;
  const Outcome outcome = run(job, [&] {
    std::vector<float> values(1 << 20);
    const auto all = job.connect(launch_options());
    all->all_reduce(Tensor::borrow(values), Reduction::kSum, all->rank() == 1 ? "unit 3" : "unit 2").wait();
  });
  expect_one_report(outcome, "rank 1 called all_reduce 'unit 3'");
}

TEST(HostJob, NoRankFinalizesOnceOneHasGivenUp) {
  {
    MpiJob job;
    CommunicatorOptions options = launch_options();
    options.timeout = 3s;
    check_sum(*job.connect(options));
    const bool gave_up = job.topology().rank == 0 && job.conclude(nullptr).stuck;
    EXPECT_EQ(ranks_where(gave_up), 1);  // The others conclude only after this.
  }
  int finalized = 1;
  MPI_Finalized(&finalized);
  ASSERT_EQ(finalized, 0);
  MPI_Finalize();
}

/// Rank 2 stops after one sum, and the others go on with `rest`. CTest looks for the one message that ends the job.
void stop_a_rank(const std::function<void(Communicator&)>& rest) {
  MpiJob job;
  CommunicatorOptions options = launch_options();
  options.timeout = 3s;
  run(job, [&] {
    const auto all = job.connect(options);
    check_sum(*all);
    while (all->rank() == 2) std::raise(SIGSTOP);  // mpirun wakes a rank before ending it.
    rest(*all);
  });
  ADD_FAILURE() << "the job was not ended";
}

TEST(HostJob, EndsWhenARankIsStopped) { stop_a_rank(check_sum); }

TEST(HostJob, EndsWhenARankNeverFinishes) {
  stop_a_rank([](Communicator&) {});
}

}  // namespace
}  // namespace fsdp::test
