#include "collectives/mpi/world.h"

#include <algorithm>
#include <array>
#include <new>

#include "collectives/mpi/launcher.h"
#include "runtime/check.h"

namespace fsdp::mpi {
namespace {

constexpr std::align_val_t kAlignment{alignof(Link::Header)};

bool is_initialised() {
  int initialised = 0;
  check(MPI_Initialized(&initialised), "MPI_Initialized");
  return initialised != 0;
}

}  // namespace

void check(int status, std::string_view call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail("{} failed: {}. Check that every rank is running and can reach the others", call, text.data());
}

void FreeStaging::operator()(std::byte* data) const { ::operator delete(data, kAlignment); }

bool World::exists() { return is_initialised() || launcher_connects_ranks(); }

World::World(MPI_Comm original) : initialised_here_(!is_initialised()) {
  int finalized = 0;
  check(MPI_Finalized(&finalized), "MPI_Finalized");
  require(finalized == 0,
          "MPI was finalized, and cannot start again. For several jobs in turn, start and end MPI yourself");
  int level = MPI_THREAD_SINGLE;
  check(initialised_here_ ? MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level) : MPI_Query_thread(&level),
        "starting MPI");
  require(level == MPI_THREAD_MULTIPLE, "communicators call MPI from threads of their own. {}",
          initialised_here_ ? "Use an MPI library that supports MPI_THREAD_MULTIPLE"
                            : "Initialise it with MPI_Init_thread and MPI_THREAD_MULTIPLE");
  check(MPI_Comm_dup(original, &communicator_), "MPI_Comm_dup");
  check(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  check(MPI_Comm_rank(communicator_, &rank_), "MPI_Comm_rank");
  check(MPI_Comm_size(communicator_, &size_), "MPI_Comm_size");
}

// After a failure, the communicator is left for MPI_Finalize to free. If it were freed here, the messages of a failed
// call could reach whichever communicator took its place.
World::~World() {
  if (settled_) MPI_Comm_free(&communicator_);
  if (!initialised_here_ || abandoned_) return;
  MPI_Finalize();
  std::ranges::for_each(adopted_, FreeStaging());
}

void World::adopt(Staging staging) noexcept {
  std::byte* data = staging.release();
  const std::scoped_lock lock(mutex_);
  adopted_.push_back(data);
}

Requests::Requests(World& world, int count, int64_t staging_bytes)
    : world_(world),
      staging_(static_cast<std::byte*>(::operator new(staging_bytes, kAlignment))),
      requests_(count, MPI_REQUEST_NULL) {}

// Only a receive that has not been matched can be cancelled. Anything else needs the peer, which may be gone.
Requests::~Requests() {
  bool in_use = false;
  for (MPI_Request& request : requests_) {
    if (receives_ && request != MPI_REQUEST_NULL) MPI_Cancel(&request);
    int finished = 0;
    MPI_Test(&request, &finished, MPI_STATUS_IGNORE);
    if (request == MPI_REQUEST_NULL) continue;
    MPI_Request_free(&request);
    in_use = true;
  }
  if (in_use) world_.adopt(std::move(staging_));
}

void Requests::send(int index, std::span<const std::byte> bytes, int to, int tag, Delivery delivery) {
  const int count = static_cast<int>(bytes.size());
  const auto start = delivery == Delivery::kConfirmed ? MPI_Issend : MPI_Isend;
  check(start(bytes.data(), count, MPI_BYTE, to, tag, world_.communicator(), &requests_[index]), "MPI_Isend");
}

void Requests::receive(int index, std::span<std::byte> bytes, int from, int tag) {
  receives_ = true;
  const int count = static_cast<int>(bytes.size());
  check(MPI_Irecv(bytes.data(), count, MPI_BYTE, from, tag, world_.communicator(), &requests_[index]), "MPI_Irecv");
}

bool Requests::done(int index) {
  int finished = 0;
  check(MPI_Test(&requests_[index], &finished, MPI_STATUS_IGNORE), "MPI_Test");
  return finished != 0;
}

bool Requests::all_done() {
  int finished = 0;
  const int count = static_cast<int>(requests_.size());
  check(MPI_Testall(count, requests_.data(), &finished, MPI_STATUSES_IGNORE), "MPI_Testall");
  return finished != 0;
}

}  // namespace fsdp::mpi
