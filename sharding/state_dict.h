// The state dicts of an engine and of an optimizer, which Job describes. Unless a comment says otherwise, these calls
// are collective, need an idle engine, and leave gradients alone.
#pragma once

#include "fsdp/core/state_dict.h"
#include "sharding/optimizer.h"

namespace fsdp {

/// Returns the entry's elements as a flat host tensor, which is valid while a copy of the entry lives.
Tensor tensor_of(const StateEntry& entry);

StateDict full_state_dict(Engine& engine, GatherTo to = GatherTo::kAllRanks);
StateDict full_state_dict(Optimizer& optimizer, GatherTo to = GatherTo::kAllRanks);
/// This call completes the reductions that a Sync has put off.
StateDict full_gradients(Engine& engine, GatherTo to = GatherTo::kAllRanks);

/// These do not communicate.
StateDict sharded_state_dict(Engine& engine);
StateDict sharded_state_dict(Optimizer& optimizer);
ShardMetadata shard_metadata(const Engine& engine);

LoadReport load_state_dict(Engine& engine, const StateDict& state, Strictness strictness = Strictness::kStrict);
LoadReport load_state_dict(Optimizer& optimizer, const StateDict& state, Strictness strictness = Strictness::kStrict);

LoadReport scatter_state_dict(Engine& engine, const StateDict& state, Strictness strictness = Strictness::kStrict);
LoadReport scatter_state_dict(Optimizer& optimizer, const StateDict& state,
                              Strictness strictness = Strictness::kStrict);

}  // namespace fsdp
