// Training state as named arrays, whatever the wrapping, offload and precision: what state dicts and checkpoints move.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "sharding/layout.h"
#include "sharding/optimizer.h"

namespace fsdp {

/// The most elements that are in flight at once, so that no rank ever needs room for a whole array.
inline constexpr int64_t kStatePieceNumel = int64_t{1} << 20;

/// One array, and this rank's access to it. Positions count in the whole, flattened array.
struct Slot {
  /// The elements that a rank of the sharding group holds.
  Piece held_by(int rank) const {
    return layout != nullptr ? layout->piece(member, rank) : Piece{.numel = shape.numel()};
  }
  /// The elements that a rank saves. An array that all ranks hold belongs to rank 0.
  Piece owned_by(int rank) const { return layout != nullptr || rank == 0 ? held_by(rank) : Piece{}; }

  std::vector<std::string> names;  // A tied parameter has several names.
  Shape shape;
  DType dtype = DType::kFloat32;   // It may also be int32 or int64.
  const Layout* layout = nullptr;  // The layout is null if every rank holds the whole array.
  int member = 0;
  FlatParameter* flat = nullptr;  // Only weights have it. A write leaves its half-precision copy stale.
  /// Both functions block, and take flat host tensors. Writing belongs inside Engine::update_shards.
  std::function<void(int64_t first, const Tensor& to)> read;
  std::function<void(int64_t first, const Tensor& from)> write;
};

/// Returns the slot of a parameter within one of its flat parameter's arrays.
Slot make_slot(Engine& engine, ParameterId id, const ShardArray& array);

/// Returns the slot of a parameter's weights, in whatever format they are stored.
Slot weights_slot(Engine& engine, ParameterId id);

/// Returns the slots of the parameters and then of the buffers, with floating values as fp32.
std::vector<Slot> model_slots(Engine& engine);

/// What a checkpoint holds of a model.
struct SavedModel {
  std::vector<Slot> arrays;        // These are all of model_slots but for a base that is still as its files have it.
  std::vector<Slot> fingerprints;  // Each parameter of that base has an int64 scalar here instead.
};
SavedModel saved_model_slots(Engine& engine);

/// Returns the gradients that exist, once it has completed the reductions that a Sync has put off. Collective.
std::vector<Slot> gradient_slots(Engine& engine);

/// Returns, for each parameter that is updated, the slots of its step count and of its rule's state. state_suffix says
/// how they are named.
std::vector<Slot> optimizer_slots(Optimizer& optimizer, const ParameterFilter& only = {});

/// `values` is a flat host tensor for the elements from `first` on, valid during the call.
using ChunkVisitor = std::function<void(int64_t first, const Tensor& values)>;

/// All ranks call this before they write a slot, inside Engine::update_shards. Narrowed weights get a master, unless
/// `next`, which reads the values to come, shows that their half type holds those too.
void prepare_to_write(Engine& engine, const Slot& slot, const ChunkVisitor& next = {});

/// Lends host memory for one chunk at a time.
class Staging {
 public:
  Staging() = default;
  /// This staging prefers memory that is idle in the device's pools, so that a run at the limit of its budget can still
  /// save. Only the thread that computes may use it.
  explicit Staging(Device& device) : device_(&device) {}

  void for_each_chunk(const Piece& piece, DType dtype, const ChunkVisitor& visit);
  /// Calls `use` with one flat tensor, which should be about as small as a chunk.
  void with_room(int64_t numel, DType dtype, const std::function<void(const Tensor& room)>& use);

 private:
  Device* device_ = nullptr;
  std::vector<std::byte> bytes_;
};

/// Shows `visit` the whole array, in order, on every rank. Collective.
void broadcast_slot(Engine& engine, const Slot& slot, Staging& staging, const ChunkVisitor& visit);

}  // namespace fsdp
