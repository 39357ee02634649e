// The contract between Communicator and its implementations: one call, checked and resolved to addresses.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "collectives/communicator.h"

namespace fsdp {

enum class Operation : uint8_t { kAllGather, kReduceScatter, kAllReduce, kBroadcast, kSendReceive, kBarrier };

std::string_view to_string(Operation operation);

/// What a call is for, in a fixed size so that it can travel. A long text loses its middle, but still compares in full.
class Label {
 public:
  Label() = default;
  explicit Label(std::string_view text);

  std::string_view text() const { return {text_.data(), size_}; }
  bool operator==(const Label& other) const { return hash_ == other.hash_; }

 private:
  uint64_t hash_ = 0;
  std::array<char, 87> text_{};
  uint8_t size_ = 0;
};

/// Elements in the communicator's space. The address may be null if there are no elements.
struct Elements {
  std::byte* data = nullptr;
  int64_t numel = 0;
  DType dtype = DType::kUInt8;
  /// The elements that travel by other means, as between GPUs. They count only when ranks compare calls.
  int64_t numel_elsewhere = 0;

  int64_t bytes() const { return numel * size_of(dtype); }
  /// One of `parts` equal parts.
  Elements part(int index, int parts) const { return {data + bytes() / parts * index, numel / parts, dtype}; }
};

/// Input and output are disjoint, except that they are the same for all_reduce and broadcast, and that all_gather's
/// input may be this rank's part of its output.
struct Collective {
  Operation operation = Operation::kBarrier;
  Elements input;
  Elements output;
  int root = Communicator::kNobody;  // The rank that a broadcast comes from.
  /// The peers of send_receive. If one is this rank, both are, and the sizes agree.
  int to = Communicator::kNobody;
  int from = Communicator::kNobody;
  Reduction reduction = Reduction::kSum;
  ReduceScatterOptions scatter;
  bool by_hosts = false;  // See Communicator::sum_by_hosts. It is set only for a sum that may be formed so.
  Label label;
  /// Counts the communicator's calls from 1. Not every rank sees a send_receive, so it repeats the number before it.
  uint64_t call_number = 0;
  /// The call's place among those of several communicators, or 0. See Communicator::share_sequence.
  uint64_t sequence_number = 0;
};

}  // namespace fsdp
