#include "collectives/host/waiter.h"

#include "runtime/check.h"

namespace fsdp {
namespace {

/// A rank's last chunks may arrive after the message that it has finished.
constexpr Seconds kLastChunks = std::chrono::seconds(5);

/// Every rank hears of a longer wait, so this is past those of a sound step.
constexpr Seconds kLongWait = std::chrono::seconds(2);

}  // namespace

void Waiter::wait(int peer, const Signature& call) {
  backoff_.pause();
  if (backoff_.spinning()) return;
  fabric_.poll();
  fabric_.status().throw_if_aborted(fabric_.rank());

  const Seconds waited = backoff_.waited();
  if (!peer_finished_ && fabric_.status().ending(peer) == Ending::kSuccess) peer_finished_ = waited;
  // The peer would itself give up on this rank at the timeout, with less to say.
  if (peer_finished_ && waited > *peer_finished_ + std::min(kLastChunks, timeout_ / 2)) {
    fail("rank {} has finished, but rank {} still waits for it in {}. Every rank must make the same calls", peer,
         fabric_.rank(), to_string(call));
  }
  if (call.sequence_number != 0 && waited > std::min(kLongWait, timeout_ / 2)) compare_sequence_numbers(peer, call);
  if (waited > timeout_) time_out(peer, call);
  if (!stalled_ && waited > timeout_ / 2) {
    // Whoever waits for this rank must not blame it.
    stalled_ = true;
    fabric_.post({.kind = StatusMessage::Kind::kStall, .awaited = peer});
  }
}

void Waiter::reset() {
  if (stalled_) fabric_.post({.kind = StatusMessage::Kind::kStall, .awaited = Communicator::kNobody});
  stalled_ = false;
  peer_finished_.reset();
  backoff_ = {};
}

/// The same call under different sequence numbers means that one rank has made a call that the other left out. The
/// extra call is still waiting in its own communicator, and gets the time to name itself.
void Waiter::fail_differing(int peer, const Signature& call, const Signature& peer_call) {
  if (to_string(call) == to_string(peer_call) && call.sequence_number != peer_call.sequence_number) {
    announce(call);
    for (Backoff backoff; backoff.waited() < 1.5 * std::min(kLongWait, timeout_ / 2); backoff.pause()) {
      fabric_.poll();
      fabric_.status().throw_if_aborted(fabric_.rank());
    }
  }
  fail_diverged(fabric_.rank(), call, peer, peer_call);
}

void Waiter::announce(const Signature& call) {
  if (std::exchange(announced_number_, call.sequence_number) == call.sequence_number) return;
  fabric_.post(
      {.kind = StatusMessage::Kind::kWaitingIn, .reason = to_string(call), .sequence_number = call.sequence_number});
}

/// Ranks that have diverged into different communicators never meet, so each says where it is waiting.
void Waiter::compare_sequence_numbers(int peer, const Signature& call) {
  announce(call);
  const std::optional<std::string> peer_call = fabric_.status().call_at(peer, call.sequence_number);
  if (peer_call && *peer_call != to_string(call)) fail_diverged(fabric_.rank(), to_string(call), peer, *peer_call);
}

void Waiter::time_out(int peer, const Signature& call) const {
  const int culprit = fabric_.status().trace_stall(peer);
  const std::string host = fabric_.other_host(culprit);
  fail(
      "rank {} did not answer within the timeout of {:g} s, while rank {} waited{} in {}. {}It may be stopped, "
      "stuck or making other calls; if it is only slow, raise the timeout",
      culprit, timeout_.count(), fabric_.rank(), culprit == peer ? "" : " for a peer that it holds up", to_string(call),
      host.empty() ? "" : fmt::format("It is on the host {}, so check the network to that. ", host));
}

}  // namespace fsdp
