#include "tests/support/ranks.h"

#include <cstdlib>

#include "collectives/threads.h"
#include "kernels/cpu/backend.h"
#include "platform/plugin.h"

namespace fsdp::test {

DeviceChoice device_under_test() {
  const char* name = std::getenv("FSDP_TEST_DEVICE");
  return name != nullptr && std::string_view(name) == "cuda" ? DeviceChoice::kCuda : DeviceChoice::kCpu;
}

std::unique_ptr<Backend> open_backend(int threads) {
  // Without a platform, whose NCCL communicator would take longer to make than most tests do to run.
  return device_under_test() == DeviceChoice::kCuda ? load_cuda_plugin().open_backend({.deterministic = true})
                                                    : make_cpu_backend(threads);
}

void run_ranks(int ranks, const std::function<void(const Rank&)>& body, bool background) {
  const CommunicatorOptions communication{.timeout = std::chrono::seconds(60), .background = background};
  const auto run_rank = [&](Communicator& host) {
    const Platform platform = open_platform(host, {.device = device_under_test(),
                                                   .local_rank = host.rank(),
                                                   .deterministic = true,
                                                   .communication = communication});
    body({*platform.backend, *platform.communicator});
  };
  run_on_threads(ranks, run_rank, communication);
}

}  // namespace fsdp::test
