#include "platform/connect.h"

#include <array>

#include "collectives/agreement.h"
#include "platform/job_limits.h"

namespace fsdp {

std::unique_ptr<Communicator> connect(MpiJob& job, PlatformOptions& options, const std::string& summary) {
  const Topology& topology = job.topology();
  options.communication.background = false;
  std::unique_ptr<Communicator> host = job.connect(options.communication);
  require_agreement(*host, "the options", summary);
  options.device = choose_device(*host, options);
  if (options.device == DeviceChoice::kCuda && topology.size > 1 && topology.allowed_cores == 1) {
    options.communication.log.once().warn(
        "this rank is pinned to one core, which it must share with NCCL's threads. Add --bind-to none to mpirun");
  }
  const bool busy = options.device == DeviceChoice::kCpu &&
                    cores_within_quota(topology.cores, topology.local_size) <= options.threads;
  std::array<int32_t, 1> all_cores_busy{busy ? 1 : 0};
  host->all_reduce(Tensor::borrow(all_cores_busy), Reduction::kMax, "spare cores").wait();
  options.communication.background =
      runs_in_background(topology.size, topology.local_size == topology.size, all_cores_busy[0] == 0);
  return options.communication.background ? job.connect(options.communication) : std::move(host);
}

}  // namespace fsdp
