// Usage: mpirun -np N collectives_mpi_test --gtest_filter=... shared|mpi|mixed
#include "tests/collectives/mpi_jobs.h"

#include <gtest/gtest.h>

#include <iostream>
#include <optional>

#include "collectives/host/ring_link.h"
#include "collectives/mpi/mpi_link.h"
#include "tests/collectives/jobs.h"

namespace fsdp::test {
namespace {

CommunicatorOptions chosen_options{.timeout = std::chrono::seconds(60)};
std::optional<MpiJob> shared_job;

MpiJob& job() { return shared_job ? *shared_job : shared_job.emplace(); }

bool choose_transport(std::string_view name) {
  if (name == "mpi") chosen_options.shared_memory.clear();
  if (name == "mixed") chosen_options.ranks_per_host = 2;
  return name == "shared" || name == "mpi" || name == "mixed";
}

}  // namespace

CommunicatorOptions launch_options() { return chosen_options; }

void on_each_job(const std::function<void(const Rank&)>& body) {
  for (const bool background : {false, true}) {
    SCOPED_TRACE(testing::Message() << "rank " << job().topology().rank << ", background " << background);
    CommunicatorOptions options = launch_options();
    options.background = background;
    const auto host = job().connect(options);
    const Platform platform = open_platform(*host, {.device = device_under_test(),
                                                    .local_rank = job().topology().local_rank,
                                                    .deterministic = true,
                                                    .communication = options});
    body({*platform.backend, *platform.communicator});
  }
}

int64_t chunk_bytes(int ranks) {
  if (chosen_options.shared_memory.empty()) return mpi::best_chunk_bytes(ranks);
  return Rings::best_chunk_bytes(chosen_options.ranks_per_host > 0 ? chosen_options.ranks_per_host : ranks);
}

void on_two_hosts(const std::function<void(Communicator&)>& body) {
  ASSERT_EQ(job().topology().size, 2);
  body(*job().connect(launch_options()));
}

}  // namespace fsdp::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (argc != 2 || !fsdp::test::choose_transport(argv[1])) {
    std::cerr << "name one transport: shared, mpi or mixed\n";
    return 2;
  }
  const int status = RUN_ALL_TESTS();
  fsdp::test::shared_job.reset();
  return testing::UnitTest::GetInstance()->test_to_run_count() > 0 ? status : 2;
}
