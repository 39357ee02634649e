#include "sharding/slots.h"

#include "sharding/flat_parameter.h"
#include "sharding/update_rule.h"

namespace fsdp {
namespace {

Slot buffer_slot(Backend& backend, const NamedTensor& buffer) {
  const DType dtype = is_compute_type(buffer.values.dtype()) ? DType::kFloat32 : buffer.values.dtype();
  const Tensor flat = buffer.values.flatten();
  const auto read = [&backend, flat, dtype](int64_t first, const Tensor& to) {
    const Tensor part = flat.slice(first, to.numel());
    if (flat.dtype() == dtype) return download(backend.device(), to, part);
    const Tensor wide = Tensor::empty(backend.device(), part.shape(), dtype);
    kernels::copy(backend, wide, part);
    download(backend.device(), to, wide);
  };
  const auto write = [&backend, flat, dtype](int64_t first, const Tensor& from) {
    const Tensor part = flat.slice(first, from.numel());
    if (flat.dtype() == dtype) return upload(backend.device(), part, from);
    kernels::copy(backend, part, to_device(backend.device(), from.values<float>(), part.shape()));
  };
  return {.names = {buffer.name}, .shape = buffer.values.shape(), .dtype = dtype, .read = read, .write = write};
}

Slot steps_slot(Optimizer& optimizer, ParameterId id, std::vector<std::string> names) {
  return {
      .names = std::move(names),
      .dtype = DType::kInt64,
      .read = [&optimizer, id](int64_t /*first*/, const Tensor& to) { to.values<int64_t>()[0] = optimizer.steps(id); },
      .write = [&optimizer, id](int64_t /*first*/,
                                const Tensor& from) { optimizer.set_steps(id, from.values<int64_t>()[0]); }};
}

std::vector<std::string> names_of(const ParameterSpec& spec, std::string_view suffix = {}) {
  std::vector<std::string> names{spec.name};
  names.insert(names.end(), spec.aliases.begin(), spec.aliases.end());
  for (std::string& name : names) name += suffix;
  return names;
}

}  // namespace

Slot make_slot(Engine& engine, ParameterId id, const ShardArray& array) {
  const Engine::Place& place = engine.place(id);
  const Piece own = place.flat->own_piece(place.index);
  const int64_t shift = own.offset - own.first;
  Offloader& offloader = engine.offloader();
  return {.names = names_of(engine.spec(id)),
          .shape = engine.spec(id).shape,
          .layout = &place.flat->layout(),
          .member = place.index,
          .read = [&offloader, &array, shift](int64_t first,
                                              const Tensor& to) { offloader.load(to, array, first + shift); },
          .write = [&offloader, &array, shift](int64_t first,
                                               const Tensor& from) { offloader.save(array, first + shift, from); }};
}

Slot weights_slot(Engine& engine, ParameterId id) {
  FlatParameter* flat = engine.place(id).flat;
  Slot slot = make_slot(engine, id, flat->shard());
  const Piece own = flat->own_piece(slot.member);
  const int64_t shift = own.offset - own.first;
  slot.flat = flat;
  slot.read = [flat, shift](int64_t first, const Tensor& to) { flat->read(first + shift, to); };
  slot.write = [flat, shift](int64_t first, const Tensor& from) { flat->write(first + shift, from); };
  return slot;
}

std::vector<Slot> model_slots(Engine& engine) {
  std::vector<Slot> slots;
  for (const ParameterId id : engine.parameters()) slots.push_back(weights_slot(engine, id));
  for (const NamedTensor& buffer : engine.buffers()) slots.push_back(buffer_slot(engine.backend(), buffer));
  return slots;
}

SavedModel saved_model_slots(Engine& engine) {
  SavedModel saved;
  for (Slot& slot : model_slots(engine)) {
    const std::optional<int64_t> fingerprint =
        slot.flat != nullptr ? slot.flat->member(slot.member).fingerprint : std::nullopt;
    if (!fingerprint) {
      saved.arrays.push_back(std::move(slot));
      continue;
    }
    const auto read = [sum = *fingerprint](int64_t /*first*/, const Tensor& to) { to.values<int64_t>()[0] = sum; };
    saved.fingerprints.push_back({.names = {slot.names.front()}, .dtype = DType::kInt64, .read = read});
  }
  return saved;
}

std::vector<Slot> gradient_slots(Engine& engine) {
  engine.require_idle("read the gradients");
  engine.complete_gradients();
  std::vector<Slot> slots;
  for (const ParameterId id : engine.parameters()) {
    FlatParameter& flat = *engine.place(id).flat;
    if (flat.has_grad()) slots.push_back(make_slot(engine, id, flat.grad_shard()));
  }
  return slots;
}

std::vector<Slot> optimizer_slots(Optimizer& optimizer, const ParameterFilter& only) {
  Engine& engine = optimizer.engine();
  std::vector<Slot> slots;
  for (const ParameterId id : engine.parameters()) {
    const UpdateRule* rule = optimizer.rule(id);
    if (rule == nullptr || (only && !only(id))) continue;
    slots.push_back(steps_slot(optimizer, id, names_of(engine.spec(id), state_suffix(*rule, "step"))));
    const ShardArray* array = optimizer.state(*engine.place(id).flat).data();
    for (const std::string& name : rule->state_names()) {
      slots.emplace_back(make_slot(engine, id, *array++)).names = names_of(engine.spec(id), state_suffix(*rule, name));
    }
  }
  return slots;
}

void prepare_to_write(Engine& engine, const Slot& slot, const ChunkVisitor& next) {
  if (slot.flat == nullptr) return;
  slot.flat->member(slot.member).fingerprint.reset();
  if (!slot.flat->narrowed()) return;
  bool exact = static_cast<bool>(next);
  const auto compare = [&](int64_t first, const Tensor& values) {
    if (!exact) return;
    next(first, values);
    exact = holds_exactly(slot.flat->format(), values);
  };
  Staging().for_each_chunk(slot.held_by(engine.groups().shard_host().rank()), DType::kFloat32, compare);
  if (engine.any_rank(!exact)) slot.flat->widen();
}

void Staging::with_room(int64_t numel, DType dtype, const std::function<void(const Tensor& room)>& use) {
  const int64_t bytes = numel * size_of(dtype);
  const Block idle = device_ != nullptr ? device_->borrow_idle(bytes) : Block();
  if (idle.bytes() == 0) bytes_.resize(std::max<size_t>(bytes_.size(), bytes));
  use(Tensor::borrow(idle.bytes() > 0 ? idle.data() : bytes_.data(), numel, dtype));
}

void Staging::for_each_chunk(const Piece& piece, DType dtype, const ChunkVisitor& visit) {
  with_room(std::min(kStatePieceNumel, piece.numel), dtype, [&](const Tensor& room) {
    for (int64_t done = 0; done < piece.numel; done += kStatePieceNumel) {
      visit(piece.first + done, room.slice(0, std::min(kStatePieceNumel, piece.numel - done)));
    }
  });
}

void broadcast_slot(Engine& engine, const Slot& slot, Staging& staging, const ChunkVisitor& visit) {
  Communicator& group = engine.groups().shard_host();
  for (int owner = 0; owner < group.size(); ++owner) {
    staging.for_each_chunk(slot.owned_by(owner), slot.dtype, [&](int64_t first, const Tensor& values) {
      if (owner == group.rank()) slot.read(first, values);
      group.broadcast(values, owner, slot.names.front()).wait();
      visit(first, values);
    });
  }
}

}  // namespace fsdp
