// MPI itself: its lifetime, its errors, and the memory that it may still be using.
#pragma once

#include <mpi.h>

#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "collectives/host/link.h"

namespace fsdp::mpi {

/// Throws unless `status`, the result of `call`, is success.
void check(int status, std::string_view call);

/// Memory for messages, aligned for a chunk's header.
struct FreeStaging {
  void operator()(std::byte* data) const;
};
using Staging = std::unique_ptr<std::byte, FreeStaging>;

/// A private duplicate of a communicator, on which errors are returned.
class World {
 public:
  /// True if a launcher started this process, or if the application has initialised MPI.
  static bool exists();

  /// Initialises MPI if nobody has.
  explicit World(MPI_Comm original);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  MPI_Comm communicator() const { return communicator_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Keeps the memory of unfinished requests for as long as MPI may touch it.
  void adopt(Staging staging) noexcept;
  /// Notes that some rank will never finalize MPI, so that this one does not wait for it there.
  void abandon() { abandoned_ = true; }
  /// Notes that every rank has ended well, so no message is still on its way.
  void settle() { settled_ = true; }

 private:
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  bool initialised_here_ = false;
  bool abandoned_ = false;
  bool settled_ = false;
  std::mutex mutex_;
  std::vector<std::byte*> adopted_;
};

/// When a send is done: once MPI has its bytes, or only once the receiver has a place for them.
enum class Delivery : uint8_t { kAssumed, kConfirmed };

/// Some requests, and the memory that they use. It may be destroyed at any time, and never waits.
class Requests {
 public:
  Requests(World& world, int count, int64_t staging_bytes);
  Requests(const Requests&) = delete;
  Requests& operator=(const Requests&) = delete;
  ~Requests();

  std::byte* staging() const { return staging_.get(); }

  /// Each starts request `index`, which must be done, on bytes of staging().
  void send(int index, std::span<const std::byte> bytes, int to, int tag, Delivery delivery = Delivery::kAssumed);
  void receive(int index, std::span<std::byte> bytes, int from, int tag);

  bool done(int index);
  bool all_done();

 private:
  World& world_;
  Staging staging_;
  std::vector<MPI_Request> requests_;
  bool receives_ = false;
};

}  // namespace fsdp::mpi
