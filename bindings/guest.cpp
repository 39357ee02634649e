#include "bindings/guest.h"

#include <cmath>

#include "bindings/arguments.h"
#include "platform/connect.h"
#include "platform/dry_platform.h"
#include "platform/job_limits.h"
#include "runtime/check.h"

namespace fsdp::bindings {
namespace {

static_assert(static_cast<int>(Offload::kHost) == FSDP_OFFLOAD_HOST &&
              static_cast<int>(Offload::kDisk) == FSDP_OFFLOAD_DISK);

PlatformOptions choose_platform(const Topology& topology, const fsdp_options& options, const Logger& log) {
  const auto [kind, number] = options.device;
  const bool cuda = kind == kDLCUDA;
  require(cuda ? number >= -1 : kind == kDLCPU || static_cast<int>(kind) == 0,
          "the device is DLPack's type {}, number {}. Give kDLCPU, or kDLCUDA with a GPU's number or -1",
          static_cast<int>(kind), number);
  require(cuda || options.stream == nullptr, "a stream was given, but the device is the CPU. Give kDLCUDA");
  require(options.threads >= 0 && options.timeout_seconds >= 0 && std::isfinite(options.timeout_seconds),
          "threads and timeout_seconds are {} and {}. Give positive numbers, or 0 for the defaults", options.threads,
          options.timeout_seconds);
  require(options.memory_budget >= 0, "memory_budget is {}. Give bytes, or 0 for no limit", options.memory_budget);
  require(options.reserved == 0, "the reserved field of fsdp_options is {}. Start from zeros", options.reserved);

  PlatformOptions platform{
      .device = cuda ? DeviceChoice::kCuda : DeviceChoice::kCpu,
      .threads = options.threads > 0 ? options.threads : default_threads(topology.cores, topology.local_size),
      .local_rank = cuda && number >= 0 ? number : topology.local_rank,
      .deterministic = options.deterministic != 0,
      .communication = {.log = log},
      .stream = options.stream};
  if (options.timeout_seconds > 0)
    platform.communication.timeout = std::chrono::duration<double>(options.timeout_seconds);
  return platform;
}

/// What the engine does not compare between ranks by itself.
std::string summarize(const PlatformOptions& options) {
  return fmt::format("{}{}", options.device == DeviceChoice::kCuda ? "CUDA" : "the CPU",
                     options.deterministic ? ", deterministic" : "");
}

EngineOptions choose_engine(const fsdp_options& options, int threads, const Logger& log) {
  return {.seed = options.seed,
          .gradients = options.sum_gradients != 0 ? EngineOptions::Combine::kSum : EngineOptions::Combine::kMean,
          .shard_size = options.shard_size,
          .offload = {.to = to_choice<Offload>(options.offload, FSDP_OFFLOAD_DISK, "offload"),
                      .folder = options.offload_folder != nullptr ? options.offload_folder : "",
                      .threads = threads,
                      .log = log},
          .accumulate_in_place = false};  // fsdp_get_gradient promises that its first answer is to overwrite.
}

Platform within_budget(Platform platform, const fsdp_options& options) {
  if (options.memory_budget > 0) platform.backend->device().budget().set_limit(options.memory_budget);
  return platform;
}

Platform open_dry(int ranks, int hosts, const fsdp_options& options) {
  const DryJob job =
      DryJob::on(options.device.device_type == kDLCUDA ? Space::kDevice : Space::kHost, ranks, hosts,
                 options.threads > 0 ? std::optional(options.threads) : std::nullopt, options.deterministic != 0);
  return open_dry_platform(job, job.rates(false));
}

}  // namespace

Guest::Guest(int ranks, int hosts, const fsdp_options& options, const Logger& destination)
    : log(destination),
      platform_options(choose_platform({}, options, destination)),
      platform(within_budget(open_dry(ranks, hosts, options), options)),
      engine(*platform.backend, *platform.communicator, choose_engine(options, 1, {})) {}

Guest::Guest(MpiJob& ranks, const fsdp_options& options, const Logger& destination)
    : log(destination.once()),
      platform_options(choose_platform(ranks.topology(), options, destination)),
      connection(connect(ranks, platform_options, summarize(platform_options))),
      platform(within_budget(open_platform(*connection, platform_options), options)),
      engine(*platform.backend, *platform.communicator, choose_engine(options, platform_options.threads, log)) {
  const auto [kind, number] = options.device;
  require(kind != kDLCUDA || number < 0 || number == device().ordinal(),
          "this process sees no GPU number {}. Give a lower one, or -1 to have one chosen", number);
}

}  // namespace fsdp::bindings
