#include "buffers.h"

#include "deferred.h"

namespace fsdp::libtorch::detail {
namespace {

bool is_running_statistic(const std::string& name) {
  return name.ends_with("running_mean") || name.ends_with("running_var");
}

}  // namespace

bool Buffers::Buffer::differs() const {
  const Tensor own = values();
  if (own.sizes() != stored.sizes()) {
    throw Error(c10::str("buffer '", name, "' has changed its shape from ", stored.sizes(), " to ", own.sizes(),
                         ", so no checkpoint could hold it. Keep such a tensor in a member that is not registered"));
  }
  return !own.to(stored.options()).equal(stored);
}

void Buffers::add(Job& job, c10::Device device, const std::string& name, const std::vector<Tensor>& handles,
                  const ShardOptions& options) {
  const Tensor& first = handles.front();
  materialize(first);
  const bool narrows = first.scalar_type() == c10::kFloat && options.precision.buffers;
  const Tensor moved =
      first.to(device, narrows ? to_torch(*options.precision.buffers) : first.scalar_type()).contiguous();
  for (const Tensor& handle : handles) {
    if (!moved.is_same(first)) handle.set_data(moved);
    handles_[handle.unsafeGetTensorImpl()] = handle;
  }
  Buffer buffer{name, first, {}, options.synchronize_buffers};
  const Tensor own = buffer.values();
  DLTensor memory{};
  job.check(fsdp_add_buffer(job.handle(), name.c_str(), own.sizes().data(), static_cast<int32_t>(own.dim()),
                            storable_types().at(is_storable(own) ? own.scalar_type() : c10::kInt), &memory));
  buffer.stored = borrow(memory).copy_(own);
  broadcast(job, buffer.stored, name.c_str());
  own.copy_(buffer.stored);
  buffers_.push_back(std::move(buffer));
}

void Buffers::copy_to_job() {
  const torch::NoGradGuard no_grad;
  for (Buffer& buffer : buffers_) {
    if (!buffer.differs()) continue;
    buffer.stored.copy_(buffer.values());
    buffer.changed = true;
  }
}

void Buffers::copy_from_job() const {
  const torch::NoGradGuard no_grad;
  for (const Buffer& buffer : buffers_) buffer.values().copy_(buffer.stored);
}

void Buffers::synchronize(Job& job, Statistics statistics) {
  if (job.size() == 1 || buffers_.empty()) return;
  copy_to_job();
  std::vector<double> changed;
  changed.reserve(buffers_.size());
  for (Buffer& buffer : buffers_)
    changed.push_back(std::exchange(buffer.changed, false) && buffer.synchronized ? 1 : 0);
  job.all_reduce(changed, Reduction::kMax);

  // Buffers of one kind travel together, since a deep network has hundreds.
  std::map<std::pair<c10::ScalarType, bool>, std::vector<Buffer*>> kinds;
  for (size_t i = 0; i < buffers_.size(); ++i) {
    Buffer& buffer = buffers_[i];
    const bool mean =
        statistics == Statistics::kMean && buffer.stored.is_floating_point() && is_running_statistic(buffer.name);
    if (changed[i] != 0) kinds[{buffer.stored.scalar_type(), mean}].push_back(&buffer);
  }
  const torch::NoGradGuard no_grad;
  for (const auto& [kind, alike] : kinds) {
    agree_on(job, alike, kind.second);
    for (Buffer* buffer : alike) {
      const bool surprising = statistics == Statistics::kMean && !kind.second && !buffer->warned && buffer->differs();
      if (surprising) {
        buffer->warned = true;
        TORCH_WARN("fsdp: buffer '", buffer->name,
                   "' differs between the ranks, and takes rank 0's values at each step. "
                   "If each rank is to keep its own, shard it with .synchronize_buffers = false");
      }
      buffer->values().copy_(buffer->stored);
    }
  }
}

void Buffers::agree_on(Job& job, const std::vector<Buffer*>& alike, bool mean) {
  std::vector<Tensor> parts;
  parts.reserve(alike.size());
  for (const Buffer* buffer : alike) parts.push_back(buffer->stored.view(-1));
  Tensor agreed = at::cat(parts);
  if (mean) {
    // In this form, values on which the ranks agree keep their bits.
    const Tensor all = all_gather(job, agreed, "running statistics").to(c10::kFloat);
    agreed = all[0] + (all - all[0]).mean(0);
  } else {
    broadcast(job, agreed, "buffers");
  }
  int64_t first = 0;
  for (const Tensor& part : parts) {
    part.copy_(agreed.narrow(0, first, part.numel()));
    first += part.numel();
  }
}

}  // namespace fsdp::libtorch::detail
