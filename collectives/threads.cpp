#include "collectives/threads.h"

#include <cstdlib>
#include <map>
#include <thread>

#include "collectives/host/host_communicator.h"
#include "collectives/host/ring_link.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

/// Zeros, aligned to a cache line. Pages that no call ever touches cost nothing.
std::shared_ptr<std::byte> allocate_region(size_t bytes) {
  size_t space = bytes + alignof(Link::Header);
  void* start = std::calloc(space, 1);
  if (start == nullptr) throw std::bad_alloc();
  const std::shared_ptr<void> owner(start, std::free);
  return {owner, static_cast<std::byte*>(std::align(alignof(Link::Header), bytes, start, space))};
}

/// What the ranks of a job share.
class ThreadJob {
 public:
  static constexpr int64_t kWholeJob = 0;

  explicit ThreadJob(int ranks) : status_(std::make_shared<JobStatus>(ranks)) {}

  const std::shared_ptr<JobStatus>& status() const { return status_; }
  int64_t make_name() { return ++last_name_; }

  /// Links the members of a group, who all give the same name for it.
  Wiring connect(const Group& group, int64_t name) {
    const Rings rings{group.size(), Rings::best_chunk_bytes(group.size())};
    const auto region = claim_region(name, rings.bytes(), rings.ranks);
    Wiring wiring{.chunk_bytes = rings.chunk_bytes};
    for (int peer = 0; peer < group.size(); ++peer) {
      wiring.links.push_back(peer == group.rank ? nullptr : rings.link(region, group.rank, peer));
    }
    return wiring;
  }

  /// The same memory for the `ranks` ranks that give this name.
  std::shared_ptr<std::byte> claim_region(int64_t name, int64_t bytes, int ranks) {
    const std::scoped_lock lock(mutex_);
    Claim& claim = claims_[name];
    if (!claim.region) claim.region = allocate_region(bytes);
    auto region = claim.region;
    if (++claim.claimants == ranks) claims_.erase(name);
    return region;
  }

 private:
  struct Claim {
    std::shared_ptr<std::byte> region;
    int claimants = 0;
  };

  std::shared_ptr<JobStatus> status_;
  std::atomic<int64_t> last_name_ = kWholeJob;
  std::mutex mutex_;
  std::map<int64_t, Claim> claims_;
};

class ThreadFabric final : public Fabric {
 public:
  ThreadFabric(int rank, std::shared_ptr<ThreadJob> job) : Fabric(rank, job->status()), job_(std::move(job)) {}

  Wiring connect(const Group& group, const Gather& gather, const CommunicatorOptions& /*options*/) override {
    return job_->connect(group, gather(job_->make_name()).at(group.members.front()));
  }

  std::shared_ptr<std::byte> share_memory(const Group& group, const Gather& gather, int64_t bytes,
                                          const CommunicatorOptions& /*options*/) override {
    return job_->claim_region(gather(job_->make_name()).at(group.members.front()), bytes, group.size());
  }

 private:
  std::shared_ptr<ThreadJob> job_;
};

std::unique_ptr<Communicator> join_job(const std::shared_ptr<ThreadJob>& job, int rank, int ranks,
                                       const CommunicatorOptions& options) {
  const Group group = Group::whole(rank, ranks);
  return make_host_communicator(std::make_shared<ThreadFabric>(rank, job), group,
                                job->connect(group, ThreadJob::kWholeJob), options);
}

}  // namespace

std::unique_ptr<Communicator> make_single_rank(const CommunicatorOptions& options) {
  return join_job(std::make_shared<ThreadJob>(1), 0, 1, options);
}

void run_on_threads(int ranks, const std::function<void(Communicator&)>& body, const CommunicatorOptions& options) {
  require(ranks > 0, "a job needs at least one rank, not {}", ranks);
  const auto job = std::make_shared<ThreadJob>(ranks);
  std::vector<std::exception_ptr> errors(ranks);
  const auto run_rank = [&](int rank) {
    std::unique_ptr<Communicator> communicator;
    try {
      communicator = join_job(job, rank, ranks, options);
      body(*communicator);
      communicator.reset();  // Its queued calls come before the message that the rank has finished.
    } catch (...) {
      errors[rank] = std::current_exception();
    }
    ThreadFabric(rank, job).finish(Verdict(errors[rank]));
  };

  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    try {
      threads.emplace_back(run_rank, rank);
    } catch (const std::system_error& error) {
      ThreadFabric(rank, job).abort(error.what());
      fail("cannot start a thread for rank {}: {}. Use fewer ranks", rank, error.what());
    }
  }
  threads.clear();
  if (const int rank = job->status()->reporter(); rank != Communicator::kNobody) std::rethrow_exception(errors[rank]);
}

}  // namespace fsdp
