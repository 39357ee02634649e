// Collectives on the caller's own tensors, for layers that look across ranks.
#include "bindings/calls.h"
#include "runtime/check.h"

using namespace fsdp;
using namespace fsdp::bindings;

namespace {

/// Runs a collective after the compute so far, and before the compute that follows.
template <class Enqueue>
void in_order(JobState& state, const char* label, const Enqueue& enqueue) {
  const std::string labelled = state.engine().groups().label(to_text(label, "the label"));
  Communicator& ranks = state.callers_ranks();
  ranks.stream().follow(state.device().compute());
  state.device().compute().wait(enqueue(ranks, labelled));
}

Tensor on_device(JobState& state, const DLTensor* tensor, std::string_view name) {
  return borrow(dereference(tensor, name), name, state.device().space());
}

}  // namespace

fsdp_status fsdp_all_gather(fsdp_job* job, const DLTensor* all, const DLTensor* own, const char* label) {
  return call(job, [&](JobState& state) {
    if (state.device().dry()) return;
    const Tensor whole = on_device(state, all, "all"), part = on_device(state, own, "own");
    const int ranks = state.topology().size;
    require(whole.dtype() == part.dtype() && whole.numel() == ranks * part.numel(),
            "an all-gather of {} {} from {} ranks needs room for {} such elements, not for {} of {}", part.dtype(),
            part.shape(), ranks, ranks * part.numel(), whole.numel(), whole.dtype());
    in_order(state, label,
             [&](Communicator& group, const std::string& what) { return group.all_gather(whole, part, what); });
  });
}

fsdp_status fsdp_broadcast(fsdp_job* job, const DLTensor* values, const char* label) {
  return call(job, [&](JobState& state) {
    if (state.device().dry()) return;
    const Tensor shared = on_device(state, values, "values");
    in_order(state, label,
             [&](Communicator& group, const std::string& what) { return group.broadcast(shared, 0, what); });
  });
}
