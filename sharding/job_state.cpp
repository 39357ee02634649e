#include "sharding/job_state.h"

#include <algorithm>

#include "fsdp/core/format.h"
#include "platform/connect.h"
#include "platform/job_limits.h"
#include "runtime/check.h"
#include "sharding/cleanup.h"

namespace fsdp {
namespace {

PlatformOptions warn_of_pinning(const PlatformOptions& options, const Topology& topology) {
  if (options.threads > topology.allowed_cores) {
    options.communication.log.once().warn(
        fmt::format("this rank has {} threads, but may run on {} of the machine's cores, which will be slow. If mpirun "
                    "has pinned it, add --bind-to none there",
                    options.threads, topology.allowed_cores));
  }
  return options;
}

Topology topology_on_hosts_of(int per_host, int rank, int size) {
  return {.rank = rank, .size = size, .local_rank = rank % per_host, .local_size = per_host};
}

}  // namespace

PlatformOptions JobState::usual_options(const Topology& topology, const Logger& log) {
  return {.threads = default_threads(topology.cores, topology.local_size),
          .local_rank = topology.local_rank,
          .communication = {.log = log}};
}

JobState::JobState(MpiJob& ranks, const PlatformOptions& options, const std::string& summary)
    : topology_(ranks.topology()),
      log_(options.communication.log.once()),
      options_(warn_of_pinning(options, topology_)),
      connection_(connect(ranks, options_, summary)),
      platform_(open_platform(*connection_, options_)),
      backend_(*platform_.backend),
      communicator_(*platform_.communicator) {}

JobState::JobState(Communicator& host, const Topology& topology, const PlatformOptions& options)
    : topology_(topology),
      log_(options.communication.log.once()),
      options_(options),
      platform_(open_platform(host, options_)),
      backend_(*platform_.backend),
      communicator_(*platform_.communicator) {}

JobState::JobState(const DryJob& job, const Rates& rates, const Logger& log)
    : topology_(topology_on_hosts_of(job.ranks.per_host, job.ranks.rank, job.ranks.size)),
      log_(log.once()),
      options_{.threads = job.threads,
               .deterministic = job.ranks.deterministic,
               .communication = {.background = job.ranks.background}},
      platform_(open_dry_platform(job, rates)),
      backend_(*platform_.backend),
      communicator_(*platform_.communicator) {}

JobState::JobState(Backend& backend, Communicator& communicator)
    : topology_(topology_on_hosts_of(communicator.size(), communicator.rank(), communicator.size())),
      options_{.deterministic = communicator.deterministic(),
               .communication = {.background = communicator.stream().asynchronous()}},
      backend_(backend),
      communicator_(communicator) {}

std::string JobState::describe() const {
  const std::string ranks = counted(topology_.size, "rank");
  const bool alone = topology_.size == 1;
  if (device().space() == Space::kHost) {
    return fmt::format("{} on {}, {}{}", ranks, device().name(), counted(threads(), "thread"), alone ? "" : " each");
  }
  return fmt::format("{}{} on {}", ranks, alone ? "" : ", the first", device().name());
}

DryJob JobState::as_dry_job() const {
  return {device().space(),
          threads(),
          {.size = topology_.size,
           .background = options_.communication.background,
           .deterministic = options_.deterministic,
           .per_host = topology_.local_size}};
}

void JobState::configure(const EngineOptions& options) {
  require(!engine_ || (engine_->parameters().empty() && engine_->buffers().empty()),
          "the job's options cannot change once a model is sharded. Start from a model that is not sharded yet");
  writer_.reset();
  callers_ranks_.reset();
  engine_.emplace(backend_, communicator_, options);
  engine_options_ = options;
}

Engine& JobState::engine() {
  if (!engine_) configure(engine_options_);
  return *engine_;
}

void JobState::add_group(const UpdateRule& rule, const std::optional<std::vector<ParameterId>>& parameters) {
  require(!groups_frozen_,
          "the optimizer cannot take a group after a step or a load. Add all groups before those, "
          "also for the parameters that you will unfreeze later. To change optimizers, export the weights and import "
          "them in a new job");
  engine().require_idle("add a group to the optimizer");
  require(!engine().parameters().empty(), "the optimizer has no parameters to update. Add the units first");
  ParameterGroup group{rule, parameters.value_or(engine().parameters())};
  if (!parameters && optimizer_)
    std::erase_if(group.parameters, [&](ParameterId id) { return optimizer_->has_group(id); });
  if (optimizer_) return optimizer_->add_group(group);
  optimizer_.emplace(engine(), std::vector{group});
}

void JobState::set_trainable(ParameterId id, bool trainable) {
  engine().set_trainable(id, trainable);
  if (trainable && optimizer_) optimizer_->make_state(id);
}

Communicator& JobState::callers_ranks() {
  if (!callers_ranks_) {
    engine().host().barrier("the caller's first collective");
    callers_ranks_ = communicator_.consecutive(communicator_.size());
    callers_ranks_->report_to(device().timeline(), "caller");
    callers_ranks_->share_sequence(engine().groups().sequence);
  }
  return *callers_ranks_;
}

Optimizer& JobState::optimizer() {
  require(optimizer_.has_value(), "the job has no optimizer. Add one first, or use fsdp_update_shards");
  return *optimizer_;
}

CheckpointWriter& JobState::writer(const Path& folder, int64_t keep) {
  if (!writer_ || writer_settings_ != std::pair(folder, keep)) {
    writer_.emplace(engine(), CheckpointSeries(folder), CheckpointOptions{.keep = keep, .log = log_});
    writer_settings_ = {folder, keep};
  }
  return *writer_;
}

void JobState::wait_for_save() {
  if (writer_) writer_->wait();
}

void JobState::require_values() const {
  require(!device().dry(), "a dry run has no values to set, get, save or load. Leave that out of it");
}

void JobState::give_up(std::string_view reason) noexcept {
  ignoring_failure([this] { wait_for_save(); });
  communicator_.abort(reason);
}

}  // namespace fsdp
