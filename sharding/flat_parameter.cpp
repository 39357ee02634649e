#include "sharding/flat_parameter.h"

#include <algorithm>

#include "runtime/check.h"
#include "runtime/hash.h"
#include "sharding/slots.h"

namespace fsdp {
namespace {

Layout lay_out(const std::vector<FlatParameter::Member>& members, int ranks, int64_t alignment) {
  std::vector<int64_t> numels;
  numels.reserve(members.size());
  for (const auto& member : members) numels.push_back(member.spec.shape.numel());
  return {numels, ranks, alignment};
}

/// Kernels write a gradient in its parameter's dtype or in fp32. For any other, it is narrowed on its way out.
DType written_dtype(Precision precision) {
  return precision.reduce == precision.parameters ? precision.reduce : DType::kFloat32;
}

}  // namespace

FlatParameter::FlatParameter(const Environment& env, std::string label, std::vector<Member> members,
                             Precision precision)
    : wire_dtype(precision.reduce),
      env_(env),
      device_(env.backend.device()),
      label_(std::move(label)),
      members_(std::move(members)),
      layout_(lay_out(members_, env.groups.gather->size(), env.alignment)),
      used_(members_.size()),
      full_(make_unbound(precision.parameters,
                         "was read while it was not gathered. Use it inside a call of its module, as in module(x), "
                         "or after fsdp_gather. To read it elsewhere, use summon_full_params")),
      full_grad_(
          make_unbound(written_dtype(precision), "had its gradient written after the reduction. Ask for it again")),
      written_(members_.size()) {
  if (precision.parameters == DType::kFloat32) {
    shard_ = allocate_sent(DType::kFloat32);
  } else {
    shard_ = env.offloader.allocate(layout_.shard_numel(), DType::kFloat32, Use::kParameters);
    cast_shard_ = allocate_sent(precision.parameters);
  }
  initialize();
  refresh_cast_shard();
}

/// Allocates the shard that other ranks gather.
ShardArray FlatParameter::allocate_sent(DType dtype) {
  const Communicator& group = *env_.groups.gather;
  const int64_t numel = layout_.shard_numel();
  const int64_t bytes = numel * size_of(dtype);
  if (env_.shared_shards && env_.offloader.resident() && group.size() > 1 && bytes > 0) {
    side_by_side_ = env_.groups.share_memory(bytes * group.size());
  }
  if (!shared()) return env_.offloader.allocate(numel, dtype, Use::kParameters);
  device_.pool(Use::kParameters).charge(bytes);
  return ShardArray(Tensor::borrow(side_by_side_.get() + group.rank() * bytes, numel, dtype));
}

Tensor FlatParameter::make_unbound(DType dtype, const char* misuse) const {
  // The description owns what it needs, since a saved tensor can outlive the flat parameter.
  std::vector<std::string> names;
  names.reserve(members_.size());
  for (const Member& each : members_) names.push_back(each.spec.name);
  auto describe = [names = std::move(names), layout = layout_, label = label_, dtype, misuse](int64_t offset_bytes) {
    return fmt::format("parameter '{}' of {} {}", names[layout.member_at(offset_bytes / size_of(dtype))], label,
                       misuse);
  };
  const int64_t numel = layout_.full_numel();
  return {std::make_shared<Storage>(device_.space(), numel * size_of(dtype), std::move(describe)), {numel}, dtype};
}

Tensor FlatParameter::view(const Tensor& flat, int index) const {
  return flat.slice(layout_.offset(index), layout_.numel(index)).reshape(members_[index].spec.shape);
}

bool FlatParameter::trainable() const {
  return std::ranges::any_of(members_, [](const Member& each) { return each.spec.trainable; });
}

bool FlatParameter::tied() const {
  return std::ranges::any_of(members_, [](const Member& each) { return !each.spec.aliases.empty(); });
}

Tensor FlatParameter::own_part(const Tensor& full) const {
  return full.slice(env_.groups.gather->rank() * shard_.numel(), shard_.numel());
}

void FlatParameter::initialize() {
  using Distribution = kernels::Random::Distribution;
  const Executor on = env_.offloader.updater();
  env_.offloader.for_each_chunk({{shard_, Access::kUpdate}}, [&](int64_t first, std::span<const Tensor> chunks) {
    for (int index = 0; index < layout_.members(); ++index) {
      const ParameterSpec& spec = members_[index].spec;
      if (spec.pretrained) continue;
      const Piece piece = own_piece(index).within(first, chunks[0].numel());
      const Tensor values = chunks[0].slice(piece.offset, piece.numel);
      if (spec.init.kind == Init::Kind::kConstant) {
        kernels::fill(on, values, spec.init.value);
      } else {
        const auto distribution =
            spec.init.kind == Init::Kind::kNormal ? Distribution::kNormal : Distribution::kUniform;
        kernels::fill_random(on, values, piece.first,
                             {distribution, spec.init.value, derive_key(env_.seed, spec.name)});
      }
    }
  });
}

void FlatParameter::read_pretrained() {
  Staging staging;
  for (int index = 0; index < layout_.members(); ++index) {
    const std::optional<PretrainedValues> pretrained = std::exchange(members_[index].spec.pretrained, {});
    if (!pretrained || device_.dry()) continue;
    const Piece own = own_piece(index);
    staging.for_each_chunk(own, DType::kFloat32, [&](int64_t first, const Tensor& values) {
      pretrained->read(first, values);
      env_.offloader.save(shard_, own.offset + first - own.first, values);
    });
  }
  refresh_cast_shard();
}

void FlatParameter::refresh_cast_shard() {
  if (!cast_shard_.defined()) return;
  env_.offloader.for_each_chunk({{cast_shard_, Access::kWrite}, {shard_, Access::kRead}},
                                [&](int64_t /*first*/, std::span<const Tensor> chunks) {
                                  kernels::copy(env_.offloader.updater(), chunks[0], chunks[1]);
                                });
}

/// Binds a whole buffer, and copies the shard to its place there.
Event FlatParameter::fetch(const Tensor& full, ShardArray& from) {
  Stream& uploads = env_.offloader.uploads(env_.groups.gather->stream());
  full.storage().bind(device_.pool(Use::kGathered).allocate(full.bytes(), uploads, Fit::kSimilar));
  return env_.offloader.read(uploads, own_part(full), from);
}

Event FlatParameter::gather_in_place(const Tensor& full, const Event& fetched) {
  Communicator& group = *env_.groups.gather;
  if (group.size() == 1) return fetched;
  group.stream().wait(fetched);
  return group.all_gather(full, own_part(full), env_.groups.label(label_));
}

void FlatParameter::start_fetch() {
  if (!env_.offloader.resident() && !full_.storage().bound()) gathered_ = fetch(full_, sent());
}

void FlatParameter::start_gather() {
  if (shared()) return full_.storage().borrow(side_by_side_.get());
  if (!env_.offloader.resident()) {
    start_fetch();
    gathered_ = gather_in_place(full_, gathered_);
    return;
  }
  Communicator& group = *env_.groups.gather;
  if (group.size() == 1) return full_.storage().borrow(sent().memory().data());
  full_.storage().bind(device_.pool(Use::kGathered).allocate(full_.bytes(), group.stream(), Fit::kSimilar));
  gathered_ = group.all_gather(full_, sent().memory(), env_.groups.label(label_));
}

void FlatParameter::await_gather() { device_.compute().wait(gathered_); }

void FlatParameter::release() {
  Block block = full_.storage().unbind();
  if (block.bytes() == 0) return;
  block.fence(std::exchange(gathered_, {}));
  block.fence(device_.compute().record());
}

Tensor FlatParameter::summon() {
  Tensor full = make_unbound(DType::kFloat32, "was used after the scope that summoned it had ended");
  device_.compute().wait(gather_in_place(full, fetch(full, shard_)));
  return full;
}

Event FlatParameter::write_back(const Tensor& summoned) {
  Stream& downloads = env_.offloader.downloads(device_.compute());
  downloads.follow(device_.compute());
  return env_.offloader.write(downloads, shard_, own_part(summoned));
}

void FlatParameter::bind_reduce_buffer() {
  if (has_unreduced_grads()) return;
  full_grad_.storage().bind(device_.pool(Use::kReduce).allocate(full_grad_.bytes(), device_.compute(), Fit::kSimilar));
  written_.assign(written_.size(), false);
  in_place_ = false;
}

void FlatParameter::bind_grad_shard(kernels::Write first_write) {
  grad_shard().before_write(device_.compute());
  full_grad_.storage().borrow(grad_shard_.memory().data());
  written_.assign(written_.size(), first_write == kernels::Write::kAdd);
  in_place_ = true;
}

kernels::Output FlatParameter::grad(int index) {
  require(members_[index].spec.trainable, "parameter '{}' is frozen, so it has no gradient", members_[index].spec.name);
  bind_reduce_buffer();
  const auto write = written_[index] ? kernels::Write::kAdd : kernels::Write::kOverwrite;
  written_[index] = true;
  used_[index] = true;
  return {view(full_grad_, index), write};
}

/// Only padding and unused parameters are zeroed: the rest was overwritten.
void FlatParameter::zero_unwritten() {
  int64_t start = 0;
  const auto zero_up_to = [&](int64_t end) {
    if (end > start) kernels::zero(env_.backend, full_grad_.slice(start, end - start));
  };
  for (int index = 0; index < layout_.members(); ++index) {
    if (!written_[index]) continue;
    zero_up_to(layout_.offset(index));
    start = layout_.offset(index) + layout_.numel(index);
  }
  zero_up_to(layout_.full_numel());
}

Tensor FlatParameter::take_grads() {
  bind_reduce_buffer();
  zero_unwritten();
  if (in_place_) {
    full_grad_.storage().unbind();
    return grad_shard_.memory();
  }
  const auto storage = std::make_shared<Storage>(device_.space(), full_grad_.bytes());
  storage->bind(full_grad_.storage().unbind());
  return {storage, {env_.groups.reduce->size(), shard_.numel()}, full_grad_.dtype()};
}

ShardArray& FlatParameter::grad_shard() {
  if (!grad_shard_.defined()) grad_shard_ = env_.offloader.allocate(shard_.numel(), DType::kFloat32, Use::kGradients);
  return grad_shard_;
}

void FlatParameter::zero_grad() {
  sum = Sum::kNothing;  // The next reduction overwrites the shard.
  deferred = false;
  used_.assign(used_.size(), false);
  full_grad_.storage().unbind();
}

void FlatParameter::drop_grads(const std::set<int>& indices) {
  for (const int index : indices) used_[index] = false;
  env_.offloader.for_each_chunk({{grad_shard_, Access::kUpdate}}, [&](int64_t first, std::span<const Tensor> chunks) {
    for (const int index : indices) {
      const Piece piece = own_piece(index).within(first, chunks[0].numel());
      kernels::zero(env_.offloader.updater(), chunks[0].slice(piece.offset, piece.numel));
    }
  });
}

}  // namespace fsdp
