#pragma once

#include <deque>
#include <vector>

#include "sharding/flat_parameter.h"

namespace fsdp {

/// Accumulates whole gradients into their shards: a reduce-scatter within the sharding group and then, under HSDP, an
/// all-reduce between replicas. It enqueues all of this behind compute, and the host does not wait.
///
/// A reduction always starts from what the shard holds, even where that must first be copied to the device. So neither
/// offload nor coalescing changes the order of any sum, or any bit of the result.
///
/// A sharding group of one rank has nothing to scatter, so backward can write straight into the shard. A kernel that
/// adds there may round otherwise than a reduction would, so a deterministic job never does that.
class GradientReducer {
 public:
  /// `overlap` reductions may run behind compute. Gradients of up to `cap_bytes` wait for others, and travel together.
  GradientReducer(const FlatParameter::Environment& env, size_t overlap, int64_t cap_bytes, bool accumulate_in_place)
      : env_(env),
        compute_(env.backend.device().compute()),
        overlap_(overlap),
        cap_bytes_(cap_bytes),
        accumulate_in_place_(accumulate_in_place) {}

  /// Makes the flat parameter's gradient shard its reduce buffer, if it has none yet and the shard can serve.
  void bind_in_place(FlatParameter& flat) const;
  /// Takes the flat parameter's reduce buffer. Without `replicas`, their all-reduce is left to a later call.
  void reduce(FlatParameter& flat, bool replicas);
  /// Sends the small gradients that are waiting for others.
  void flush();
  /// Makes the compute stream wait for all that was sent.
  void join();
  /// Forgets the small gradients that are waiting for others.
  void discard() { waiting_.clear(); }

 private:
  struct Contribution {
    FlatParameter* flat;
    Tensor grads;  // This has a row for each rank.
  };

  /// Contributions that travel as one.
  struct Batch {
    bool accepts(const Contribution& next, bool to_replicas) const;

    std::vector<Contribution> members;
    bool replicas;
    int64_t bytes = 0;
  };

  using Blocks = std::vector<Block>;

  bool fits_in_place(const FlatParameter& flat) const;
  void reduce_in_place(FlatParameter& flat, bool replicas);
  void send(const Batch& batch);
  bool adds(const FlatParameter& flat) const;
  Tensor pack(const Batch& batch, float factor) const;
  Tensor fetch_sums(const Batch& batch, int64_t numel) const;
  Event store_sums(const Batch& batch, const Tensor& sums, Stream& producer) const;
  void sum_replicas(const Tensor& sums, DType wire_dtype, std::string_view label, Blocks& in_use) const;

  FlatParameter::Environment env_;
  Stream& compute_;
  size_t overlap_;
  int64_t cap_bytes_;
  bool accumulate_in_place_;
  std::vector<Batch> waiting_;
  /// The buffers of running reductions are held back from the pools, where the next unit's backward would take them and
  /// wait for their reduction.
  std::deque<Blocks> reducing_;
};

}  // namespace fsdp
