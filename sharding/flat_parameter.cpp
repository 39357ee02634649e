#include "sharding/flat_parameter.h"

#include <algorithm>
#include <numeric>

#include "runtime/check.h"

namespace fsdp {
namespace {

Layout lay_out(const std::vector<FlatParameter::Member>& members, int ranks, int64_t alignment) {
  std::vector<int64_t> numels;
  numels.reserve(members.size());
  for (const auto& member : members) numels.push_back(member.spec.shape.numel());
  // A block of NF4 then never straddles two members or two shards, and each shard starts at a multiple of 16 bytes.
  constexpr int64_t kAlignedBlocks = 4;
  const WeightFormat format = members.front().spec.format;
  if (format == WeightFormat::kNf4) alignment = std::lcm(alignment, kAlignedBlocks * block_weights(format));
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
      format_(members_.front().spec.format),
      layout_(lay_out(members_, env.groups.gather->size(), env.alignment)),
      used_(members_.size()),
      full_(make_unbound(precision.parameters,
                         "was read while it was not gathered. Use it inside a call of its module, as in module(x), "
                         "or after fsdp_gather. To read it elsewhere, use summon_full_params")),
      full_grad_(
          make_unbound(written_dtype(precision), "had its gradient written after the reduction. Ask for it again")),
      written_(members_.size()) {
  allocate_weights();
  has_master() ? initialize_master() : initialize_frozen();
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

Tensor FlatParameter::make_packed() const {
  const int64_t numel = stored_numel(format_, layout_.full_numel());
  const DType dtype = stored_dtype(format_);
  return {std::make_shared<Storage>(device_.space(), numel * size_of(dtype)), {numel}, dtype};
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
  const int64_t numel = full.numel() / env_.groups.gather->size();
  return full.slice(env_.groups.gather->rank() * numel, numel);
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
  if (!env_.offloader.resident() && !gather_buffer().storage().bound()) gathered_ = fetch(gather_buffer(), sent());
}

void FlatParameter::start_gather() {
  const Tensor& buffer = gather_buffer();
  if (shared()) return buffer.storage().borrow(side_by_side_.get());
  if (!env_.offloader.resident()) {
    start_fetch();
    gathered_ = gather_in_place(buffer, gathered_);
    return;
  }
  Communicator& group = *env_.groups.gather;
  if (group.size() == 1) return buffer.storage().borrow(sent().memory().data());
  buffer.storage().bind(device_.pool(Use::kGathered).allocate(buffer.bytes(), group.stream(), Fit::kSimilar));
  gathered_ = group.all_gather(buffer, sent().memory(), env_.groups.label(label_));
}

void FlatParameter::await_gather() {
  device_.compute().wait(gathered_);
  if (packed_.defined() && !full_.storage().bound()) decode_into(full_, packed_);
}

/// Only units that are computing are decoded, so their buffers nest, and any free range will do.
void FlatParameter::decode_into(const Tensor& full, const Tensor& packed) {
  full.storage().bind(device_.pool(Use::kGathered).allocate(full.bytes(), device_.compute(), Fit::kAny));
  decode(env_.backend, full, packed, format_);
}

void FlatParameter::drop_decoded() {
  if (packed_.defined() && full_.storage().bound()) full_.storage().unbind().fence(device_.compute().record());
}

void FlatParameter::release() {
  Block block = gather_buffer().storage().unbind();
  drop_decoded();
  if (block.bytes() == 0) return;
  block.fence(std::exchange(gathered_, {}));
  block.fence(device_.compute().record());
}

Tensor FlatParameter::summon() {
  Tensor full = make_unbound(DType::kFloat32, "was used after the scope that summoned it had ended");
  const Tensor buffer = has_master() ? full : make_packed();
  device_.compute().wait(gather_in_place(buffer, fetch(buffer, has_master() ? shard_ : cast_shard_)));
  if (has_master()) return full;
  decode_into(full, buffer);
  buffer.storage().unbind().fence(device_.compute().record());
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
  return {storage, {env_.groups.reduce->size(), layout_.shard_numel()}, full_grad_.dtype()};
}

ShardArray& FlatParameter::grad_shard() {
  if (!grad_shard_.defined())
    grad_shard_ = env_.offloader.allocate(layout_.shard_numel(), DType::kFloat32, Use::kGradients);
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
