#include "collectives/agreement.h"
#include "nn/context.h"
#include "nn/group_access.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

Communicator& after_compute(Communicator& ranks, Context& context) {
  ranks.stream().follow(context.device().compute());
  return ranks;
}

}  // namespace

int Group::rank() const { return ranks_ ? ranks_->rank() : 0; }

int Group::size() const { return ranks_ ? ranks_->size() : 1; }

Group GroupAccess::make(std::unique_ptr<Communicator> ranks) {
  Group group;
  group.ranks_ = std::move(ranks);
  return group;
}

Tensor GroupAccess::all_gather(const Group& group, Context& context, const Tensor& part, std::string_view what) {
  if (group.size() == 1) return part.reshape({1, part.numel()});
  Tensor all = Tensor::empty(context.device(), {group.size(), part.numel()}, part.dtype());
  context.device().compute().wait(after_compute(*group.ranks_, context).all_gather(all, part, context.label(what)));
  return all;
}

void GroupAccess::all_reduce(const Group& group, Context& context, const Tensor& values, std::string_view what) {
  if (group.size() == 1) return;
  Communicator& ranks = after_compute(*group.ranks_, context);
  context.device().compute().wait(ranks.all_reduce(values, Reduction::kSum, context.label(what)));
}

Event GroupAccess::send_receive(const Group& group, Context& context, const Tensor& sent, int to,
                                const Tensor& received, int from, std::string_view what) {
  if (to == Communicator::kNobody && from == Communicator::kNobody) return {};
  require(group.ranks_ != nullptr, "{} needs other ranks, but its group has none", what);
  return after_compute(*group.ranks_, context).send_receive(sent, to, received, from, context.label(what));
}

void GroupAccess::require_agreement(const Group& group, std::string_view what, const std::string& value) {
  if (group.size() > 1) fsdp::require_agreement(group.ranks_->host(), what, value);
}

}  // namespace fsdp::nn
