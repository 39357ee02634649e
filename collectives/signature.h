// What ranks compare to make sure that they are in the same call.
#pragma once

#include <string>
#include <type_traits>

#include "collectives/collective.h"

namespace fsdp {

/// A signature describes one call, and travels between ranks as plain bytes.
struct Signature {
  uint64_t call_number = 0;
  uint64_t sequence_number = 0;
  int64_t numel = 0;
  int32_t root = Communicator::kNobody;
  Operation operation = Operation::kBarrier;
  DType dtype = DType::kUInt8;
  Reduction reduction = Reduction::kSum;
  uint8_t padding = 0;
  Label label;

  bool operator==(const Signature&) const = default;
};

static_assert(std::has_unique_object_representations_v<Signature> && sizeof(Signature) == 128);

/// What this rank tells its peers, and what they must tell it. The two differ only for send_receive.
Signature sent_signature(const Collective& collective);
Signature expected_signature(const Collective& collective);

/// "all_gather 'blocks.3' (call 12, 640 x bf16)".
std::string to_string(const Signature& signature);

/// Throws an error that says how two calls differ, in the same words on either rank. Ranks are those of the job.
[[noreturn]] void fail_diverged(int rank, const Signature& signature, int peer, const Signature& peer_signature);

/// Throws the same error for two calls as to_string shows them.
[[noreturn]] void fail_diverged(int rank, std::string_view call, int peer, std::string_view peer_call);

}  // namespace fsdp
