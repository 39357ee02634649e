#include "collectives/signature.h"

#include "runtime/check.h"

namespace fsdp {
namespace {

Signature sign(const Collective& collective, const Elements& elements) {
  return {.call_number = collective.call_number,
          .sequence_number = collective.sequence_number,
          .numel = elements.numel + elements.numel_elsewhere,
          .root = collective.root,
          .operation = collective.operation,
          .dtype = elements.dtype,
          .reduction = collective.reduction,
          .label = collective.label};
}

}  // namespace

Signature sent_signature(const Collective& collective) { return sign(collective, collective.input); }

Signature expected_signature(const Collective& collective) {
  return sign(collective, collective.operation == Operation::kSendReceive ? collective.output : collective.input);
}

std::string to_string(const Signature& signature) {
  const Operation operation = signature.operation;
  std::string text(to_string(operation));
  if (!signature.label.text().empty()) text += fmt::format(" '{}'", signature.label.text());
  text += fmt::format(" ({}call {}", operation == Operation::kSendReceive ? "after " : "", signature.call_number);
  if (operation != Operation::kBarrier) text += fmt::format(", {} x {}", signature.numel, signature.dtype);
  if (operation == Operation::kAllReduce) text += signature.reduction == Reduction::kSum ? ", sum" : ", max";
  if (operation == Operation::kBroadcast) text += fmt::format(", root {}", signature.root);
  return text + ")";
}

void fail_diverged(int rank, const Signature& signature, int peer, const Signature& peer_signature) {
  const std::string call = to_string(signature);
  const std::string peer_call = to_string(peer_signature);
  if (call != peer_call || signature.sequence_number == peer_signature.sequence_number)
    fail_diverged(rank, call, peer, peer_call);
  const auto told_apart = [&](bool later) { return later ? call + " after other calls" : call; };
  fail_diverged(rank, told_apart(signature.sequence_number > peer_signature.sequence_number), peer,
                told_apart(signature.sequence_number < peer_signature.sequence_number));
}

void fail_diverged(int rank, std::string_view call, int peer, std::string_view peer_call) {
  if (peer < rank) fail_diverged(peer, peer_call, rank, call);
  fail(
      "the ranks have diverged: rank {} called {}, but rank {} called {}. Every rank must run the same model, with the "
      "same options, and make the same calls in the same order",
      rank, call, peer, peer_call);
}

}  // namespace fsdp
