// A download may take hours, and a collective fails once a rank has stayed away for the job's timeout. So a rank that
// downloads does that on a thread, while all ranks keep meeting.
#include <array>
#include <atomic>
#include <future>
#include <thread>

#include "collectives/agreement.h"
#include "hub/download/fetch.h"
#include "runtime/check.h"
#include "sharding/job_state.h"

namespace fsdp::hub {
namespace {

/// It ends the work of a rank when another has failed. It is no Error, so nothing on its way takes it for one.
struct Cancelled : std::exception {};

/// Runs `work` on the ranks that have an order, and returns once all are done. If one fails, all throw its message.
void keep_in_touch_during(const JobState& job, std::optional<Order> order,
                          const std::function<void(const Order&)>& work) {
  using namespace std::chrono_literals;
  std::atomic<bool> cancelled = false, failed = false;
  std::optional<std::string> failure;
  const auto run = [&] {
    order->poll = [&] {
      if (cancelled) throw Cancelled();
    };
    try {
      work(*order);
    } catch (const std::exception& error) {
      if (!cancelled) failure = error.what();
      failed = true;
    }
  };
  const std::future<void> worker = order ? std::async(std::launch::async, run) : std::future<void>();
  try {
    auto next_line = std::chrono::steady_clock::now() + 5s;
    // All ranks sleep alike between meetings, so that none spins in the collective.
    for (auto pause = 1ms;; pause = std::min(2 * pause, 100ms)) {
      std::this_thread::sleep_for(pause);
      const bool busy = worker.valid() && worker.wait_for(0s) != std::future_status::ready;
      std::array<int32_t, 2> any{busy ? 1 : 0, failed ? 1 : 0};
      job.host().all_reduce(Tensor::borrow(any), Reduction::kMax, "the model is downloaded").wait();
      if (any[0] == 0) break;
      cancelled = any[1] != 0;
      if (busy || std::chrono::steady_clock::now() < next_line) continue;
      job.log().info("waiting for other ranks to download the model");
      next_line = std::chrono::steady_clock::now() + 60s;
    }
  } catch (...) {
    cancelled = true;  // The worker is joined on the way out.
    throw;
  }
  if (const std::optional<Complaint> first = first_complaint(job.host(), failure, "the model is downloaded")) {
    throw Error(first->rank == 0 ? first->text : first->describe());
  }
}

}  // namespace

std::optional<Snapshot> fetch_together(const JobState& job, std::optional<Order> order) {
  Communicator& host = job.host();
  if (host.size() == 1) return order ? std::optional(fetch(*order)) : std::nullopt;
  const std::optional<Complaint> leader =
      first_complaint(host, order ? std::optional(order->name) : std::nullopt, "the model's name");
  if (!leader) return std::nullopt;
  const auto only_if = [&](bool works) { return works ? order : std::nullopt; };

  std::string commit;
  keep_in_touch_during(job, only_if(host.rank() == leader->rank),
                       [&](const Order& own) { commit = choose_commit(own); });
  commit = broadcast_text(host, commit, leader->rank, "the model's commit");
  if (order && order->name == leader->text) order->commit = commit;

  std::optional<Snapshot> snapshot;
  const auto fetch_own = [&](const Order& own) { snapshot = fetch(own); };
  keep_in_touch_during(job, only_if(job.topology().local_rank == 0), fetch_own);
  // The other ranks now find the files without a request, unless they have caches of their own.
  if (order) order->updates = order->completes = false;
  keep_in_touch_during(job, only_if(!snapshot), fetch_own);
  return snapshot;
}

}  // namespace fsdp::hub
