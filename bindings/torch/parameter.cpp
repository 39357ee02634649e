#include "parameter.h"

#include "dispatch.h"
#include "model.h"

namespace fsdp::libtorch::detail {
namespace {

void leave_to_job(void* /*parameter*/) {}

}  // namespace

Parameter::Parameter(Unit& unit, int32_t id, std::string name, std::vector<Tensor> handles)
    : unit_(unit),
      id_(id),
      name_(std::move(name)),
      complaint_("parameter '" + name_ +
                 "' is sharded, and was used outside a call of its model. Use it in forward or inside "
                 "fsdp::libtorch::call, or read it between passes inside summon_full_params"),
      handles_(std::move(handles)),
      sharded_(without_data(handles_.front().sizes(), unit.type(), unit.model().device(),
                            c10::DispatchKeySet(kParameterKey))),
      token_(without_data(sharded_.sizes(), unit.type(), unit.model().device())),
      trainable_(std::ranges::any_of(handles_, &Tensor::requires_grad)) {
  retire(token_.storage(),
         "the gradient of '" + name_ +
             "' is sharded, so it cannot be read or changed here. Step with fsdp::libtorch::Optimizer<YourOptimizer>, "
             "clip all gradients with job.clip_grad_norm or one optimizer's with its clip_and_step, clear with a plain "
             "zero_grad(), and read with job.full_gradients");
  const bool whole = static_cast<size_t>(handles_.front().nbytes()) == handles_.front().storage().nbytes();
  const c10::Storage before = handles_.front().storage();
  for (Tensor& handle : handles_) {
    handle.mutable_grad().reset();
    handle.set_data(sharded_);
    const bool wanted = handle.requires_grad();
    handle.set_requires_grad(true);  // A frozen tensor takes no hook, but keeps one.
    hooks_.push_back(
        handle.register_hook([this, &handle](const Tensor& /*gradient*/) { before_accumulating(handle); }));
    handle.set_requires_grad(wanted);
  }
  unbind();
  // A view that was made earlier would keep the first values for ever.
  if (!whole) return;
  retire(before, "this tensor shared its memory with the parameter '" + name_ +
                     "', which has since been sharded. Make such a view in forward, or clone it if it is to be a copy");
}

Parameter::~Parameter() {
  for (size_t i = 0; i < hooks_.size(); ++i) handles_[i].remove_hook(hooks_[i]);
  retire(sharded_.storage(), "parameter '" + name_ + "' was sharded by a job that has ended");
}

Parameter* Parameter::of(const Tensor& tensor) { return owner_of<Parameter>(tensor, kParameterKey, leave_to_job); }

void Parameter::point(const Tensor& view) {
  Job& job = unit_.model().job();
  DLTensor values{};
  job.check(fsdp_get_parameter(job.handle(), id_, &values));
  guard(*view.storage().unsafeGetStorageImpl(), nullptr);
  view.storage().set_data_ptr_noswap(c10::DataPtr(values.data, this, leave_to_job, view.device()));
}

void Parameter::clear(const Tensor& view) {
  view.storage().set_data_ptr_noswap(c10::DataPtr(nullptr, this, leave_to_job, view.device()));
  guard(*view.storage().unsafeGetStorageImpl(), &complaint_);
}

void Parameter::summon() {
  require_not_replaced();
  summoned_ = without_data(sharded_.sizes(), c10::kFloat, sharded_.device(), c10::DispatchKeySet(kParameterKey));
  point(summoned_);
  for (const Tensor& handle : handles_) handle.set_data(summoned_);
}

const Tensor& Parameter::collect_edits() const {
  for (const Tensor& handle : handles_) {
    if (handle.sizes() != summoned_.sizes()) {
      throw Error(c10::str("parameter '", name_, "' of shape ", summoned_.sizes(), " was given values of shape ",
                           handle.sizes(), ". Change the model before it is sharded"));
    }
    if (handle.options().dtype() != summoned_.dtype() || handle.device() != summoned_.device()) {
      throw Error("parameter '" + name_ +
                  "' was converted or moved while it was summoned, which cannot last. Choose its dtype with "
                  "ShardOptions::precision, and its device with the job's options");
    }
    if (!handle.is_set_to(summoned_)) summoned_.copy_(handle.detach().clone());
  }
  return summoned_;
}

void Parameter::unsummon() {
  if (!summoned()) return;
  for (const Tensor& handle : handles_) handle.set_data(sharded_);
  retire(std::exchange(summoned_, Tensor()).storage(),
         "a view of the parameter '" + name_ + "' was used after summon_full_params had ended. Clone it in that scope");
}

void Parameter::require_not_replaced() const {
  if (std::ranges::all_of(handles_, [&](const Tensor& each) { return share_storage(each, sharded_); })) return;
  throw Error("parameter '" + name_ + "' was replaced after it was sharded. Set it inside summon_full_params");
}

void Parameter::follow_requires_grad() {
  const bool trainable = std::ranges::any_of(handles_, &Tensor::requires_grad);
  if (trainable == trainable_) return;
  Job& job = unit_.model().job();
  job.check(fsdp_set_frozen(job.handle(), id_, trainable ? 0 : 1));
  trainable_ = trainable;
}

void Parameter::before_accumulating(Tensor& handle) const {
  unit_.require_backward(name_);
  if (share_storage(handle.grad(), token_)) handle.mutable_grad().reset();
}

void Parameter::hand_over_gradient() {
  Job& job = unit_.model().job();
  has_gradient_ = has_gradient_ || trainable_;
  for (Tensor& handle : handles_) {
    const Tensor gradient = std::exchange(handle.mutable_grad(), has_gradient_ ? token_ : Tensor());
    if (!gradient.defined() || share_storage(gradient, token_)) continue;
    DLTensor destination{};
    int32_t add = 0;
    job.check(fsdp_get_gradient(job.handle(), id_, &destination, &add));
    const Tensor dense = gradient.is_sparse() ? gradient.to_dense() : gradient;
    add != 0 ? borrow(destination).add_(dense) : borrow(destination).copy_(dense);
  }
}

bool Parameter::notice_zero_grad() {
  bool cleared = false;
  for (const Tensor& handle : handles_) {
    cleared = cleared || (has_gradient_ && !handle.grad().defined());
    if (!handle.grad().defined() || share_storage(handle.grad(), token_)) continue;
    throw Error("parameter '" + name_ +
                "' has a gradient that the job has not: one was assigned to it, or a backward pass failed. Let "
                "backward() make the gradients, and after a failure call job.zero_grad()");
  }
  if (cleared) forget_gradient();
  return cleared;
}

void Parameter::forget_gradient() {
  has_gradient_ = false;
  for (Tensor& handle : handles_) handle.mutable_grad().reset();
}

}  // namespace fsdp::libtorch::detail
