#include "sharding/state_dict.h"

#include <algorithm>
#include <cstring>

#include "collectives/agreement.h"
#include "kernels/cpu/host_math.h"
#include "runtime/check.h"
#include "sharding/flat_parameter.h"
#include "sharding/state_source.h"

namespace fsdp {
namespace {

/// Between host tensors of as many elements.
void convert(const Tensor& to, const Tensor& from) {
  if (to.numel() == 0) return;
  if (to.dtype() == from.dtype()) {
    std::memcpy(to.data(), from.data(), to.bytes());
  } else {
    kernels::cpu::scale_now({to.data(), to.dtype()}, {from.data(), from.dtype()}, to.numel());
  }
}

class DictSource final : public StateSource {
 public:
  explicit DictSource(const StateDict& state) : state_(state) {
    for (const auto& [name, entry] : state) {
      entries_[name] = {entry.shape(), entry.dtype(), {.first = entry.first(), .numel = entry.numel()}};
    }
  }

  std::string describe() const override { return "the state dict"; }
  const Entries& entries() const override { return entries_; }

  void read(const std::string& name, int64_t first, const Tensor& to) const override {
    const StateEntry& entry = state_.at(name);
    convert(to, tensor_of(entry).slice(first - entry.first(), to.numel()));
  }

 private:
  const StateDict& state_;
  Entries entries_;
};

enum class Ties : uint8_t { kEveryName, kFirstName };

void insert(StateDict& state, const Slot& slot, const StateEntry& entry, Ties ties) {
  for (const std::string& name : std::span(slot.names).first(ties == Ties::kEveryName ? slot.names.size() : 1)) {
    state[name] = entry;
  }
}

StateDict gather(Engine& engine, const std::vector<Slot>& slots, GatherTo to, Ties ties) {
  engine.require_idle("read the state dict");
  const bool wanted = to == GatherTo::kAllRanks || engine.host().rank() == 0;
  StateDict state;
  Staging staging;
  for (const Slot& slot : slots) {
    const StateEntry entry = wanted ? StateEntry(slot.shape, slot.dtype) : StateEntry();
    broadcast_slot(engine, slot, staging, [&](int64_t first, const Tensor& values) {
      if (wanted) convert(tensor_of(entry).slice(first, values.numel()), values);
    });
    if (wanted) insert(state, slot, entry, ties);
  }
  return state;
}

StateDict read_own(Engine& engine, const std::vector<Slot>& slots, Ties ties) {
  engine.require_idle("read the state dict");
  StateDict state;
  for (const Slot& slot : slots) {
    const Piece held = slot.held_by(engine.groups().shard_host().rank());
    const StateEntry entry(slot.shape, slot.dtype, held.first, held.numel);
    if (held.numel > 0) slot.read(held.first, tensor_of(entry));
    insert(state, slot, entry, ties);
  }
  return state;
}

LoadReport load(Engine& engine, const std::vector<Slot>& slots, const StateDict& state, Strictness strictness) {
  engine.require_own_weights("load a state dict");
  const int rank = engine.groups().shard_host().rank();
  std::optional<DictSource> source;
  std::optional<LoadPlan> plan;
  together(engine.host(), "load a state dict", [&] { plan.emplace(slots, source.emplace(state), strictness, rank); });
  engine.update_shards([&] { plan->load(engine); });
  return plan->report;
}

LoadReport scatter(Engine& engine, const std::vector<Slot>& slots, const StateDict& state, Strictness strictness) {
  engine.require_own_weights("set weights");
  Communicator& host = engine.host();
  std::optional<DictSource> source;
  std::optional<LoadPlan> plan;
  std::vector<uint8_t> present(slots.size());
  together(host, "scatter a state dict", [&] {
    if (host.rank() != 0) return;
    std::vector<Slot> whole = slots;
    for (Slot& slot : whole) slot.layout = nullptr;
    plan.emplace(std::move(whole), source.emplace(state), strictness, 0);
    std::ranges::transform(plan->names, present.begin(), [](const auto& name) { return name.has_value(); });
  });
  host.broadcast(Tensor::borrow(present), 0, "scattered names").wait();

  const auto write_present = [&] {
    Staging staging;
    std::vector<FlatParameter*> changed;
    for (size_t i = 0; i < slots.size(); ++i) {
      if (present[i] == 0) continue;
      const Slot& slot = slots[i];
      prepare_to_write(engine, slot);
      if (slot.flat != nullptr && std::ranges::count(changed, slot.flat) == 0) changed.push_back(slot.flat);
      Piece held = slot.held_by(engine.groups().shard_host().rank());
      held.offset = held.first;
      staging.for_each_chunk({.numel = slot.shape.numel()}, slot.dtype, [&](int64_t first, const Tensor& values) {
        if (plan) source->read(*plan->names[i], first, values);
        host.broadcast(values, 0, slot.names.front()).wait();
        const Piece own = held.within(first, values.numel());
        if (own.numel > 0) slot.write(own.first, values.slice(own.offset, own.numel));
      });
    }
    std::ranges::for_each(changed, &FlatParameter::refresh_cast_shard);
  };
  engine.update_shards(write_present, Engine::Casts::kWritten);
  return plan ? plan->report : LoadReport();
}

/// Returns nothing if the shards leave a gap.
std::optional<StateEntry> join(const std::string& name, std::span<const StateDict> shards) {
  std::vector<const StateEntry*> parts;
  for (const StateDict& shard : shards) {
    const auto found = shard.find(name);
    if (found == shard.end()) continue;
    const StateEntry& part = *parts.emplace_back(&found->second);
    require(part.shape() == parts.front()->shape() && part.dtype() == parts.front()->dtype(),
            "the shards disagree on the shape or dtype of '{}'. They must all come from one model", name);
  }
  std::ranges::stable_sort(parts, {}, &StateEntry::first);
  StateEntry whole(parts.front()->shape(), parts.front()->dtype());
  int64_t covered = 0;
  for (const StateEntry* part : parts) {
    const int64_t fresh = part->first() + part->numel() - covered;
    if (part->first() > covered || fresh <= 0) continue;
    convert(tensor_of(whole).slice(covered, fresh), tensor_of(*part).slice(covered - part->first(), fresh));
    covered += fresh;
  }
  return covered == whole.numel() ? std::optional(whole) : std::nullopt;
}

}  // namespace

StateEntry::StateEntry(const Shape& shape, DType dtype, int64_t first, int64_t numel)
    : shape_(shape), dtype_(dtype), first_(first), numel_(numel) {
  require(first >= 0 && numel >= 0 && numel <= shape.numel() - first,
          "a state entry of shape {} has no {} elements from {} on", shape, numel, first);
  const auto owner = std::make_shared<std::vector<std::byte>>(numel * size_of(dtype));
  data_ = {owner, owner->data()};
}

StateEntry::StateEntry(const Shape& shape, std::span<const float> values) : StateEntry(shape) {
  require(std::ssize(values) == numel_, "a state entry of shape {} needs {} values, not {}", shape, numel_,
          values.size());
  std::ranges::copy(values, this->values().begin());
}

StateEntry StateEntry::borrow(const Shape& shape, DType dtype, void* data) {
  require(data != nullptr || shape.numel() == 0, "a state entry of shape {} cannot borrow a null pointer", shape);
  StateEntry entry;
  entry.shape_ = shape;
  entry.dtype_ = dtype;
  entry.numel_ = shape.numel();
  entry.data_ = {std::shared_ptr<void>(), static_cast<std::byte*>(data)};
  return entry;
}

void StateEntry::require_dtype(DType expected) const {
  require(dtype_ == expected, "a state entry of {} was read as {}. Ask for its own type, or for its bytes", dtype_,
          expected);
}

Tensor tensor_of(const StateEntry& entry) { return Tensor::borrow(entry.bytes().data(), entry.numel(), entry.dtype()); }

StateDict full_state_dict(Engine& engine, GatherTo to) {
  return gather(engine, model_slots(engine), to, Ties::kEveryName);
}

StateDict full_state_dict(Optimizer& optimizer, GatherTo to) {
  return gather(optimizer.engine(), optimizer_slots(optimizer), to, Ties::kFirstName);
}

StateDict full_gradients(Engine& engine, GatherTo to) {
  return gather(engine, gradient_slots(engine), to, Ties::kFirstName);
}

StateDict sharded_state_dict(Engine& engine) { return read_own(engine, model_slots(engine), Ties::kEveryName); }

StateDict sharded_state_dict(Optimizer& optimizer) {
  return read_own(optimizer.engine(), optimizer_slots(optimizer), Ties::kFirstName);
}

LoadReport load_state_dict(Engine& engine, const StateDict& state, Strictness strictness) {
  return load(engine, model_slots(engine), state, strictness);
}

LoadReport load_state_dict(Optimizer& optimizer, const StateDict& state, Strictness strictness) {
  return load(optimizer.engine(), optimizer_slots(optimizer), state, strictness);
}

LoadReport scatter_state_dict(Engine& engine, const StateDict& state, Strictness strictness) {
  return scatter(engine, model_slots(engine), state, strictness);
}

LoadReport scatter_state_dict(Optimizer& optimizer, const StateDict& state, Strictness strictness) {
  return scatter(optimizer.engine(), optimizer_slots(optimizer), state, strictness);
}

StateDict consolidate(std::span<const StateDict> shards, Strictness strictness) {
  require(!shards.empty(), "there are no shards to consolidate. Give the sharded state dict of every rank");
  StateDict whole;
  for (const StateDict& shard : shards) {
    for (const auto& [name, part] : shard) {
      if (whole.contains(name)) continue;
      const std::optional<StateEntry> joined = join(name, shards);
      require(joined || strictness == Strictness::kLenient,
              "the {} shards do not cover all of '{}'. Give the sharded state dict of every rank", shards.size(), name);
      if (joined) whole[name] = *joined;
    }
  }
  return whole;
}

ShardMetadata shard_metadata(const Engine& engine) {
  const Communicator& group = engine.groups().shard_host();
  ShardMetadata metadata{.rank = group.rank(), .ranks = group.size()};
  for (const auto& flat : engine.flat_parameters()) {
    const int64_t numel = flat->layout().shard_numel();
    ShardMetadata::Shard shard{.label = flat->label(), .numel = numel, .padding = numel};
    for (int index = 0; index < flat->layout().members(); ++index) {
      const ParameterSpec& spec = flat->member(index).spec;
      const Piece own = flat->own_piece(index);
      shard.members.push_back({spec.name, spec.aliases, spec.shape, own.first, own.numel, own.offset});
      shard.padding -= own.numel;
    }
    metadata.shards.push_back(std::move(shard));
  }
  for (const NamedTensor& buffer : engine.buffers()) metadata.buffers.push_back(buffer.name);
  return metadata;
}

}  // namespace fsdp
