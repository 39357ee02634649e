#include "platform/dry_platform.h"

#include "kernels/cpu/backend.h"
#include "kernels/dry_backend.h"
#include "platform/job_limits.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"

namespace fsdp {

DryJob DryJob::on(Space space, int ranks, int hosts, std::optional<int> threads, bool deterministic) {
  require(hosts >= 1 && hosts <= ranks, "{} ranks cannot be spread over {} hosts. Give at least one rank for each",
          ranks, hosts);
  const auto per_host = static_cast<int>(ceil_div(ranks, hosts));
  const int cores = cores_within_quota(usable_cores() / per_host, per_host);
  const int used = threads ? *threads : default_threads(cores, per_host);
  const bool spare_core = space != Space::kHost || cores > used;
  return {space,
          used,
          {.size = ranks,
           .background = runs_in_background(ranks, hosts == 1, spare_core),
           .deterministic = deterministic,
           .per_host = per_host}};
}

Rates DryJob::rates(bool half_precision) const {
  return space == Space::kHost ? Rates::of_cpu(threads) : Rates::of_gpu(half_precision);
}

Platform open_dry_platform(const DryJob& job, const Rates& rates) {
  auto backend = std::make_unique<DryBackend>(job.space, rates, job.threads);
  auto communicator = make_dry_communicator(backend->device(), job.ranks);
  return {std::move(backend), std::move(communicator)};
}

}  // namespace fsdp
