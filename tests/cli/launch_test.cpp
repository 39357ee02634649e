// The ranks, cores and memory that a job takes from its launcher and its control groups.
#include <fmt/core.h>

#include "kernels/cpu/backend.h"
#include "platform/job_limits.h"
#include "tests/cli/command.h"

namespace fsdp::test {
namespace {

class Launch : public CommandTest {
 protected:
  static constexpr const char* kWithoutThreads =
      "train --model tiny --data text.txt --out run --overwrite --steps 1 --device cpu";
};

TEST_F(Launch, ProcessesThatMpiCannotConnectAreRefused) {
  const auto start = [&](const std::string& variables) {
    return launch("env ASAN_OPTIONS=detect_leaks=0 " + variables, kTrain);
  };
  EXPECT_TRUE(failed_once(start("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1"), {"srun started 2", "srun --mpi=pmix"}));
  EXPECT_TRUE(failed_once(start("SLURM_STEP_NUM_TASKS=2 PMI_SIZE=2 PMI_RANK=0"), {"srun --mpi=pmix"}));
  EXPECT_TRUE(failed_once(start("WORLD_SIZE=4 RANK=0"), {"torchrun", "mpirun -np 4"}));
  EXPECT_TRUE(failed_once(start("PMI_SIZE=3 PMI_RANK=0"), {"MPICH", "mpirun -np 3"}));
  EXPECT_FALSE(std::filesystem::exists(folder() / "run"));
}

TEST_F(Launch, OneRankWithinALargerAllocationRuns) {
  EXPECT_TRUE(succeeded(launch("env SLURM_NTASKS=8 WORLD_SIZE=1", kWithoutThreads)));
  EXPECT_TRUE(succeeded(fsdp(1, kWithoutThreads, "SLURM_STEP_NUM_TASKS=2")));
}

TEST_F(Launch, ThreadsFollowTheCoresThatTheUserAllows) {
  const int all = cores_within_quota(usable_cores(), 1);
  const std::string every_core = fmt::format("on cpu, {} thread", all);
  const std::string mpirun = "env -u OMP_NUM_THREADS ASAN_OPTIONS=detect_leaks=0 mpirun --allow-run-as-root -np 1";
  EXPECT_TRUE(logged(launch(mpirun, kWithoutThreads), {every_core}));
  EXPECT_TRUE(logged(launch(mpirun + R"( sh -c '"$0" "$@"; exit')", kWithoutThreads), {every_core}));
  EXPECT_TRUE(logged(launch(mpirun + " --bind-to hwthread", kWithoutThreads), {"on cpu, 1 thread\n"}));
  EXPECT_TRUE(logged(launch("env OMP_NUM_THREADS=1", kWithoutThreads), {"on cpu, 1 thread\n"}));
  EXPECT_TRUE(logged(launch("env OMP_NUM_THREADS=1000", kWithoutThreads), {every_core}));
}

TEST(ControlGroups, VersionTwoGivesTheTightestLimitsOfAGroupAndThoseAboveIt) {
  const ScratchFolder root;
  root.write("proc/self/cgroup", "0::/pod/job\n");
  root.write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/pod/job/memory.max", "9000\n");
  root.write("sys/fs/cgroup/pod/job/memory.stat", "anon 1000\nfile 7000\n");
  root.write("sys/fs/cgroup/pod/cpu.max", "650000 100000\n");
  root.write("sys/fs/cgroup/pod/memory.max", "10000\n");
  root.write("sys/fs/cgroup/pod/memory.stat", "anon 4000\n");
  root.write("sys/fs/cgroup/memory.max", "max\n");
  const JobLimits limits = read_job_limits(root.path());
  EXPECT_EQ(limits.memory_bytes, 9000);
  EXPECT_EQ(limits.unused_memory_bytes, 6000);
  EXPECT_EQ(cores_within_quota(64, 1, limits), 6);
  EXPECT_EQ(cores_within_quota(32, 2, limits), 3);
  EXPECT_EQ(cores_within_quota(2, 2, limits), 2);
  EXPECT_EQ(cores_within_quota(8, 8, limits), 1);
}

TEST(ControlGroups, VersionOneIsReadInAContainerThatSeesItsGroupAsTheRoot) {
  const ScratchFolder root;
  root.write("proc/self/cgroup", "5:cpuset:/docker/ab\n4:memory:/docker/ab\n2:cpu,cpuacct:/docker/ab\n0::/\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n");
  root.write("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_cache 5000\ntotal_rss 500\n");
  const JobLimits limits = read_job_limits(root.path());
  EXPECT_EQ(limits.memory_bytes, 8000);
  EXPECT_EQ(limits.unused_memory_bytes, 7500);
  EXPECT_EQ(cores_within_quota(64, 1, limits), 4);

  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cores_within_quota(64, 1, read_job_limits(root.path())), 64);
}

}  // namespace
}  // namespace fsdp::test
