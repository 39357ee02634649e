// Runs the rules that are not one fused kernel: those that a user writes with arithmetic on variables.
#pragma once

#include <span>

#include "sharding/engine.h"
#include "sharding/shard_array.h"
#include "sharding/update_rule.h"

namespace fsdp {

/// Throws if the result of an element-wise rule depends on how its elements are cut into chunks, as it does when the
/// rule takes a norm. Such a rule would train differently on each number of ranks. This tries it on made-up values.
void require_elementwise(Backend& backend, const UpdateRule& rule);

/// A parameter as an optimizer's step sees it.
struct UpdatedParameter {
  const ParameterSpec& spec() const;

  FlatParameter* flat;
  int member;
  std::span<ShardArray> state;  // These arrays are laid out like the flat parameter's shard.
  int64_t step;
};

/// Returns the most elements of a shard that an update takes at once.
int64_t update_chunk_limit(const Engine& engine);
/// These copy between a shard array and an activation, in order with the compute stream.
void load_for_update(Engine& engine, const Tensor& to, ShardArray& from, int64_t first);
void store_from_update(Engine& engine, ShardArray& to, int64_t first, const Tensor& from);

/// Updates parameters with one element-wise or matrix rule, for one step.
///
/// The rule always runs on the compute stream, on copies of the weights, the gradient and the state. So it computes
/// the same bits wherever they are offloaded to. Its temporaries come from the pool of activations, which is idle
/// between passes.
class UnfusedUpdate {
 public:
  /// All ranks give the same parameters, in the same order.
  UnfusedUpdate(Engine& engine, const UpdateRule& rule, std::vector<UpdatedParameter> parameters);

  /// Runs the rule on made-up values of the largest sizes that any rank can get. Ranks get different chunks and
  /// matrices, but after this their pools have all grown alike, so the plan of one rank is true of all.
  void warm_up() const;

  /// Updates the master weights and the state, with each gradient multiplied by `grad_factor`. Call it inside
  /// Engine::update_shards. For a matrix rule it is collective.
  void run(float grad_factor) const;

 private:
  RuleArguments allocate(const Shape& shape, int64_t step) const;
  void apply(RuleArguments& arguments, float grad_factor) const;

  void update_in_chunks(const UpdatedParameter& parameter, float grad_factor) const;
  void update_round(std::span<const UpdatedParameter> matrices, float grad_factor) const;

  enum class Direction : uint8_t { kToOwner, kFromOwner };
  void move_matrix(const UpdatedParameter& matrix, int owner, const RuleArguments& whole, Direction direction) const;

  Engine& engine_;
  Device& device_;
  const UpdateRule& rule_;
  bool whole_matrices_;
  std::vector<UpdatedParameter> parameters_;  // The largest comes first.
  int64_t chunk_numel_ = 0;
  Tensor staging_;  // Chunks of other ranks' matrices pass through here.
};

}  // namespace fsdp
