#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "fsdp/core/training.h"
#include "runtime/stream.h"
#include "runtime/tensor.h"

namespace fsdp {

struct Collective;

struct ReduceScatterOptions {
  float factor = 1;  // Multiplies each rank's contribution, in fp32.
  bool add = false;  // Starts from the shard's contents instead of from zero.
};

/// A group of ranks, and a stream on which they exchange tensors.
///
/// Every rank must make the same calls in the same order, from one thread at a time; only send and receive involve
/// just their peers. Each call is enqueued on stream() and returns the event of its completion. Make the stream
/// follow whatever produces the inputs, and keep the tensors' memory valid until the event is reached. A call's
/// tensors may overlap only where it says so.
///
/// Sums are formed in rank order unless sum_by_hosts is on, and floats in fp32 or wider, so every rank gets the same
/// bits on every run. Counts are 64-bit. Calls are compared between ranks by number, operation, dtype, size and
/// `label`, which says what the call is for. A difference, a rank that stays away past the timeout, and abort() each
/// make the call fail on all ranks.
class Communicator {
 public:
  static constexpr int kNobody = -1;

  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  virtual Stream& stream() = 0;
  /// False if the job lets the order of floating-point sums depend on its ranks, as GPUs do by default.
  virtual bool deterministic() const { return true; }

  /// `full` gets each rank's `shard`, in rank order. The shard may be this rank's own part of it.
  Event all_gather(const Tensor& full, const Tensor& shard, std::string_view label = {});
  /// Rank r's fp32 `shard` gets the sum of part r of everyone's `full`, which travels as it is: fp32, bf16 or fp16.
  /// A sum that starts from zero starts from +0, so adding a rank's zeros never changes a bit.
  Event reduce_scatter(const Tensor& shard, const Tensor& full, const ReduceScatterOptions& options = {},
                       std::string_view label = {});
  /// Reduces in place, in fp32, bf16, fp16, fp64, int32, int64 or uint8. A NaN on any rank is the maximum.
  Event all_reduce(const Tensor& values, Reduction reduction = Reduction::kSum, std::string_view label = {});
  Event broadcast(const Tensor& values, int root, std::string_view label = {});

  /// Sends and receives at once, so that ranks in a ring do not wait for each other. Either peer may be kNobody. A
  /// small send may finish before it is received; a difference then fails the receive, and the sender's next call that
  /// waits.
  Event send_receive(const Tensor& sent, int to, const Tensor& received, int from, std::string_view label = {});
  Event send(const Tensor& values, int to, std::string_view label = {}) {
    return send_receive(values, to, {}, kNobody, label);
  }
  Event receive(const Tensor& values, int from, std::string_view label = {}) {
    return send_receive({}, kNobody, values, from, label);
  }

  /// Blocks the host until every rank has come here.
  void barrier(std::string_view label = {});

  /// Groups the ranks of equal `color`, ordered by `key` and then by rank. Blocks. A rank whose color is kNobody gets
  /// null. The new communicator has a stream of its own, and its calls never queue behind this one's.
  virtual std::unique_ptr<Communicator> split(int color, int key) = 0;
  /// Splits into groups of `size` consecutive ranks, or into those of ranks that are `stride` apart.
  virtual std::unique_ptr<Communicator> consecutive(int size) { return split(rank_ / size, rank_); }
  virtual std::unique_ptr<Communicator> strided(int stride) { return split(rank_ % stride, rank_); }
  std::unique_ptr<Communicator> duplicate() { return consecutive(size_); }

  /// Returns zeroed memory that all ranks can read and write. All get null unless they are on one host with room for
  /// it. Blocks. A barrier orders what is written before it with what is read after it.
  virtual std::shared_ptr<std::byte> share_memory(int64_t /*bytes*/) { return nullptr; }

  /// Shows the calls from now on in a timeline, in the row `name`, which must be a string literal.
  void report_to(Timeline& timeline, const char* name);

  /// Makes each call but send_receive take its sequence number from `count`, which several communicators share. All
  /// ranks must call those communicators in one order, from one thread at a time, and start the count from the same
  /// unique value. Ranks that wait for each other in different communicators then fail in seconds, not at the timeout.
  void share_sequence(std::shared_ptr<uint64_t> count) { sequence_ = std::move(count); }

  /// From now on, each host adds up its own ranks' parts of a large sum of fp32, bf16 or fp16 before they cross the
  /// network. The bits then depend on which ranks share a host. All ranks must call it. It has no effect on GPUs.
  void sum_by_hosts() { by_hosts_ = true; }

  /// Returns a communicator of the same ranks, for tensors in host memory. A communicator for the CPU returns itself.
  virtual Communicator& host() = 0;

  /// Aborts every communicator of the job: calls that wait, now or later, throw PeerError with `reason` on
  /// the other ranks. Any thread may call it.
  virtual void abort(std::string_view reason) noexcept = 0;
  /// Says where an exception has arisen, as "in forward of unit h.0 at step 3". If that ends the job, the report of it
  /// starts with this. An empty `site` takes it back.
  virtual void note_failure(std::string_view site) noexcept { host().note_failure(site); }
  /// Throws what a call would, if any rank has aborted. Any thread may call it.
  virtual void throw_if_aborted() = 0;

 protected:
  Communicator(int rank, int size, Space space) : rank_(rank), size_(size), space_(space) {}

  /// Enqueues one call, which has been checked and resolved to addresses. collective.h defines the type.
  virtual void enqueue(Collective collective) = 0;
  /// Makes such a call on another communicator of the same ranks.
  static Event relay(Communicator& to, Collective collective);

 private:
  Event submit(Collective collective, std::string_view label);

  int rank_;
  int size_;
  Space space_;
  Timeline* timeline_ = nullptr;
  uint64_t calls_ = 0;
  bool by_hosts_ = false;
  std::shared_ptr<uint64_t> sequence_;
};

}  // namespace fsdp
