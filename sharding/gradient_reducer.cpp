#include "sharding/gradient_reducer.h"

#include <algorithm>

namespace fsdp {
namespace {

/// Takes the tensor's memory, fenced for use after `last_use`.
Block retire(const Tensor& tensor, const Event& last_use) {
  Block block = tensor.storage().unbind();
  block.fence(last_use);
  return block;
}

}  // namespace

bool GradientReducer::Batch::accepts(const Contribution& next, bool to_replicas) const {
  const Contribution& first = members.front();
  return to_replicas == replicas && next.grads.dtype() == first.grads.dtype() &&
         next.flat->wire_dtype == first.flat->wire_dtype && next.flat->factors == first.flat->factors;
}

/// The answer decides which collectives are issued, so it depends on nothing that differs between ranks.
bool GradientReducer::fits_in_place(const FlatParameter& flat) const {
  const Communicator& group = *env_.groups.reduce;
  if (group.size() > 1 || group.deterministic() || !env_.offloader.resident()) return false;
  const bool unchanged =
      flat.grad_dtype() == DType::kFloat32 && flat.wire_dtype == DType::kFloat32 && flat.factors == DivideFactors{};
  const bool coalesced = flat.layout().full_numel() * size_of(DType::kFloat32) <= cap_bytes_;
  // The gradients of a tied parameter are summed before they join the earlier passes' sum, as on several ranks.
  const bool may_add = accumulate_in_place_ && !flat.tied();
  return flat.trainable() && unchanged && !coalesced && !flat.deferred && (may_add || !flat.has_grad());
}

void GradientReducer::bind_in_place(FlatParameter& flat) const {
  if (flat.has_unreduced_grads() || !fits_in_place(flat)) return;
  flat.bind_grad_shard(adds(flat) ? kernels::Write::kAdd : kernels::Write::kOverwrite);
}

void GradientReducer::reduce_in_place(FlatParameter& flat, bool replicas) {
  const Groups& groups = env_.groups;
  const Tensor sums = flat.take_grads();
  flat.sum = groups.replicas == nullptr || replicas ? FlatParameter::Sum::kOfAll : FlatParameter::Sum::kOfGroup;
  if (groups.replicas == nullptr || !replicas) return;
  groups.replicas->stream().follow(compute_);
  flat.grad_shard().after_write(groups.replicas->all_reduce(sums, Reduction::kSum, groups.label(flat.label())));
}

void GradientReducer::reduce(FlatParameter& flat, bool replicas) {
  bind_in_place(flat);  // This rank may have written nothing.
  if (flat.grads_in_place()) return reduce_in_place(flat, replicas);
  const Contribution next{&flat, flat.take_grads()};
  const int64_t bytes = next.grads.bytes();
  flat.deferred = false;
  if (cap_bytes_ == 0 || bytes > cap_bytes_) return send({{next}, replicas});

  auto batch = std::ranges::find_if(waiting_, [&](const Batch& each) { return each.accepts(next, replicas); });
  if (batch == waiting_.end()) {
    batch = waiting_.insert(batch, {.replicas = replicas});
  } else if (batch->bytes + bytes > cap_bytes_ ||
             std::ranges::find(batch->members, &flat, &Contribution::flat) != batch->members.end()) {
    send(std::exchange(*batch, {.replicas = replicas}));
  }
  batch->members.push_back(next);
  batch->bytes += bytes;
}

void GradientReducer::flush() {
  for (const Batch& batch : std::exchange(waiting_, {})) send(batch);
}

void GradientReducer::join() {
  compute_.follow(env_.groups.reduce->stream());
  if (env_.groups.replicas) compute_.follow(env_.groups.replicas->stream());
  reducing_.clear();
}

/// A sum that all replicas hold must enter their next all-reduce once, so only the first keeps it.
bool GradientReducer::adds(const FlatParameter& flat) const {
  const auto& replicas = env_.groups.replicas;
  return flat.sum == FlatParameter::Sum::kOfGroup ||
         (flat.sum == FlatParameter::Sum::kOfAll && (replicas == nullptr || replicas->rank() == 0));
}

void GradientReducer::send(const Batch& batch) {
  const Groups& groups = env_.groups;
  FlatParameter& first = *batch.members.front().flat;
  std::string what = first.label();
  for (const Contribution& each : std::span(batch.members).subspan(1)) what += " + " + each.flat->label();
  const std::string label = groups.label(what);

  Tensor sent = batch.members.front().grads;
  const bool alone = batch.members.size() == 1;
  const float early = sent.dtype() != first.wire_dtype ? first.factors.pre : 1;
  if (!alone || sent.dtype() != first.wire_dtype) sent = pack(batch, 1 / early);

  Stream* last = &groups.reduce->stream();
  const bool in_place = alone && env_.offloader.resident();
  const Tensor sums = in_place ? first.grad_shard().memory() : fetch_sums(batch, sent.shape().columns());
  if (in_place) first.grad_shard().before_write(*last);
  last->follow(compute_);
  const ReduceScatterOptions options{
      .factor = early / (first.factors.pre * first.factors.post),
      .add = std::ranges::any_of(batch.members, [&](const Contribution& each) { return adds(*each.flat); })};
  Event done = groups.reduce->reduce_scatter(sums, sent, options, label);
  Blocks in_use;
  in_use.push_back(retire(sent, done));

  const bool complete = groups.replicas == nullptr || batch.replicas;
  if (groups.replicas != nullptr && batch.replicas) {
    last = &groups.replicas->stream();
    last->wait(done);
    sum_replicas(sums, first.wire_dtype, label, in_use);
    done = last->record();
  }
  if (in_place) {
    first.grad_shard().after_write(done);
  } else {
    in_use.push_back(retire(sums, store_sums(batch, sums, *last)));
  }
  for (const Contribution& each : batch.members)
    each.flat->sum = complete ? FlatParameter::Sum::kOfAll : FlatParameter::Sum::kOfGroup;

  reducing_.push_back(std::move(in_use));
  if (reducing_.size() > overlap_) reducing_.pop_front();
}

/// Each rank's row gets its part of every member, in the dtype that travels.
Tensor GradientReducer::pack(const Batch& batch, float factor) const {
  int64_t columns = 0;
  for (const Contribution& each : batch.members) columns += each.grads.shape().columns();
  Tensor packed =
      Tensor::empty(env_.backend.device().pool(Use::kReduce), compute_, {env_.groups.reduce->size(), columns},
                    batch.members.front().flat->wire_dtype, Fit::kSimilar);
  int64_t column = 0;
  for (const Contribution& each : batch.members) {
    kernels::pack_columns(env_.backend, packed, column, each.grads, factor);
    column += each.grads.shape().columns();
  }
  return packed;
}

/// Copies the members' sums so far to the device, end to end, for the reduce stream. The result is uninitialised if no
/// member has a sum.
Tensor GradientReducer::fetch_sums(const Batch& batch, int64_t numel) const {
  Pool& pool = env_.backend.device().pool(Use::kGradients);
  Stream& user = env_.groups.reduce->stream();
  if (std::ranges::none_of(batch.members, [&](const Contribution& each) { return adds(*each.flat); })) {
    return Tensor::empty(pool, user, {numel}, DType::kFloat32, Fit::kSimilar);
  }
  Stream& uploads = env_.offloader.uploads(user);
  Tensor sums = Tensor::empty(pool, uploads, {numel}, DType::kFloat32, Fit::kSimilar);
  int64_t first = 0;
  for (const Contribution& each : batch.members) {
    const Tensor part = sums.slice(first, each.grads.shape().columns());
    if (adds(*each.flat)) {
      env_.offloader.read(uploads, part, each.flat->grad_shard());
    } else {
      kernels::zero({env_.backend, uploads}, part);
    }
    first += part.numel();
  }
  user.follow(uploads);
  return sums;
}

Event GradientReducer::store_sums(const Batch& batch, const Tensor& sums, Stream& producer) const {
  Stream& downloads = env_.offloader.downloads(producer);
  downloads.follow(producer);
  Event stored;
  int64_t first = 0;
  for (const Contribution& each : batch.members) {
    ShardArray& shard = each.flat->grad_shard();
    stored = env_.offloader.write(downloads, shard, sums.slice(first, shard.numel()));
    first += shard.numel();
  }
  return stored;
}

void GradientReducer::sum_replicas(const Tensor& sums, DType wire_dtype, std::string_view label, Blocks& in_use) const {
  Communicator& replicas = *env_.groups.replicas;
  if (wire_dtype == DType::kFloat32) {
    replicas.all_reduce(sums, Reduction::kSum, label);
    return;
  }
  const Executor on(env_.backend, replicas.stream());
  const Tensor narrow =
      Tensor::empty(env_.backend.device().pool(Use::kGradients), on.stream, sums.shape(), wire_dtype, Fit::kSimilar);
  kernels::copy(on, narrow, sums);
  replicas.all_reduce(narrow, Reduction::kSum, label);
  kernels::copy(on, sums, narrow);
  in_use.push_back(retire(narrow, on.stream.record()));
}

}  // namespace fsdp
