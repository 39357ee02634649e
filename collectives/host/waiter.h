#pragma once

#include <optional>

#include "collectives/host/backoff.h"
#include "collectives/host/fabric.h"

namespace fsdp {

/// The waiting that a rank does inside its calls, and every reason to give it up.
class Waiter {
 public:
  Waiter(Fabric& fabric, Seconds timeout) : fabric_(fabric), timeout_(timeout) {}

  /// Pauses for `peer`, a rank of the job. Throws if the job was aborted, if the peer has finished without making
  /// `call` or is waiting in another call with the same sequence number, and at the timeout.
  void wait(int peer, const Signature& call);
  /// Starts the timeout again, after progress.
  void reset();
  /// Throws unless the peer's call, which has arrived, is this rank's.
  void compare(int peer, const Signature& call, const Signature& peer_call) {
    if (call != peer_call) fail_differing(peer, call, peer_call);
  }

 private:
  [[noreturn]] void fail_differing(int peer, const Signature& call, const Signature& peer_call);
  void announce(const Signature& call);
  void compare_sequence_numbers(int peer, const Signature& call);
  [[noreturn]] void time_out(int peer, const Signature& call) const;

  Fabric& fabric_;
  Seconds timeout_;
  Backoff backoff_;
  uint64_t announced_number_ = 0;
  bool stalled_ = false;                  // The other ranks have been told that this one is stalled.
  std::optional<Seconds> peer_finished_;  // How far into the wait the peer was seen to have finished.
};

}  // namespace fsdp
