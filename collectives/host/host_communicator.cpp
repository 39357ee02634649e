#include "collectives/host/host_communicator.h"

#include <algorithm>
#include <functional>

#include "collectives/host/algorithms.h"
#include "collectives/host/backoff.h"
#include "runtime/check.h"
#include "runtime/host_stream.h"

namespace fsdp {
namespace {

class HostCommunicator final : public Communicator {
 public:
  HostCommunicator(std::shared_ptr<Fabric> fabric, Group group, Wiring wiring, const CommunicatorOptions& options)
      : Communicator(group.rank, group.size(), Space::kHost),
        fabric_(std::move(fabric)),
        options_(options),
        exchange_(*fabric_, std::move(group), std::move(wiring), options.timeout),
        stream_(options.background ? make_thread_stream() : make_inline_stream()) {}

  ~HostCommunicator() override {
    if (std::uncaught_exceptions() > exceptions_at_birth_) abort_unless_drained();
  }

  Stream& stream() override { return *stream_; }
  Communicator& host() override { return *this; }
  void abort(std::string_view reason) noexcept override { fabric_->abort(reason); }
  void note_failure(std::string_view site) noexcept override { fabric_->note_failure(site); }

  void throw_if_aborted() override {
    fabric_->poll();
    fabric_->status().throw_if_aborted(fabric_->rank());
  }

  std::unique_ptr<Communicator> split(int color, int key) override {
    require(color >= kNobody, "cannot split by color {}: a color is kNobody, or else not negative", color);
    Group group = find_group(color, key);
    Wiring wiring;
    abort_on_failure(
        [&] { wiring = fabric_->connect(group, std::bind_front(&HostCommunicator::gather, this), options_); });
    return color == kNobody ? nullptr : make_host_communicator(fabric_, std::move(group), std::move(wiring), options_);
  }

  std::shared_ptr<std::byte> share_memory(int64_t bytes) override {
    if (!exchange_.within_one_host()) return nullptr;
    std::shared_ptr<std::byte> memory;
    abort_on_failure([&] {
      memory =
          fabric_->share_memory(exchange_.group(), std::bind_front(&HostCommunicator::gather, this), bytes, options_);
    });
    return memory;
  }

 private:
  /// An exception is destroying this communicator, whose stream will wait for its calls. The peers may never make
  /// theirs, and they learn of the failure only after this rank's communicators are gone, so it must not wait long.
  void abort_unless_drained() {
    constexpr Seconds kGrace = std::chrono::seconds(2);
    const Event drained = stream_->record();
    for (Backoff backoff; !drained.ready() && backoff.waited() < kGrace;) backoff.pause();
    if (!drained.ready()) fabric_->abort("an exception ended its work with calls unfinished");
  }

  void enqueue(Collective collective) override {
    stream_->call([this, collective] {
      // A failure leaves the links in mid-call. It also aborts the job, so no later call gets past this check.
      fabric_->status().throw_if_aborted(fabric_->rank());
      abort_on_failure([&] { run_collective(collective, exchange_, reducer_); });
    });
  }

  template <class Action>
  void abort_on_failure(const Action& action) {
    try {
      action();
    } catch (const std::exception& error) {
      abort(error.what());
      throw;
    }
  }

  Fabric::Words gather(int64_t word) {
    std::vector<int64_t> all(size(), word);
    const Tensor full = Tensor::borrow(all);
    all_gather(full, full.slice(rank(), 1), "split").wait();
    Fabric::Words words;
    for (int peer = 0; peer < size(); ++peer) words[exchange_.group().members[peer]] = all[peer];
    return words;
  }

  /// A rank without a color goes through the same steps as the others, in a group of its own.
  Group find_group(int color, int key) {
    const Fabric::Words colors = gather(color);
    const Fabric::Words keys = gather(key);
    const int self = fabric_->rank();
    if (color == kNobody) return {.members = {self}};
    std::vector<int> members = exchange_.group().members;
    std::erase_if(members, [&](int member) { return colors.at(member) != color; });
    std::ranges::stable_sort(members, {}, [&](int member) { return keys.at(member); });
    return {members, static_cast<int>(std::ranges::find(members, self) - members.begin())};
  }

  std::shared_ptr<Fabric> fabric_;
  CommunicatorOptions options_;
  Exchange exchange_;
  Reducer reducer_;
  int exceptions_at_birth_ = std::uncaught_exceptions();
  std::unique_ptr<Stream> stream_;  // The stream is last, so that its thread ends before what it uses.
};

}  // namespace

std::unique_ptr<Communicator> make_host_communicator(std::shared_ptr<Fabric> fabric, Group group, Wiring wiring,
                                                     const CommunicatorOptions& options) {
  require(options.timeout.count() > 0, "the timeout must be more than zero seconds, not {:g}", options.timeout.count());
  return std::make_unique<HostCommunicator>(std::move(fabric), std::move(group), std::move(wiring), options);
}

}  // namespace fsdp
