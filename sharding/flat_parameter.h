#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "sharding/groups.h"
#include "sharding/layout.h"
#include "sharding/offloader.h"
#include "sharding/spec.h"

namespace fsdp {

/// Parameters of one unit, all trainable or all frozen, as one flat buffer. Gradients have the same layout.
///
/// A rank keeps only its shard. The whole buffers, of parameters and of gradients, are storages that the flat parameter
/// keeps for life and binds to pool memory while they are needed. Padding is zero in all of them.
class FlatParameter {
 public:
  struct Member {
    ParameterId id;
    ParameterSpec spec;
  };

  /// What all flat parameters of an engine share.
  struct Home {
    Backend& backend;
    const Groups& groups;
    Offloader& offloader;
    int64_t alignment;
    uint64_t seed;
    bool shared_shards = false;
  };

  /// What the gradient shard holds.
  enum class Sum : uint8_t {
    kNothing,
    kOfGroup,  // The sharding group's contributions, which its replicas have yet to hear of.
    kOfAll,
  };

  /// Allocates the shard and fills it with first values. `label` names the flat parameter in collectives and errors.
  FlatParameter(const Home& home, std::string label, std::vector<Member> members, Precision precision);
  FlatParameter(const FlatParameter&) = delete;
  FlatParameter& operator=(const FlatParameter&) = delete;

  const std::string& label() const { return label_; }
  const Layout& layout() const { return layout_; }
  Member& member(int index) { return members_[index]; }
  const Member& member(int index) const { return members_[index]; }
  Piece own_piece(int index) const { return layout_.piece(index, home_.groups.gather->rank()); }
  bool trainable() const { return members_.front().spec.trainable; }
  /// Whether a member has several names, and so gets several gradients in each backward pass.
  bool tied() const;
  /// Whether all ranks' shards lie side by side, so that gathering it moves nothing.
  bool shared() const { return side_by_side_ != nullptr; }

  /// A member, in a whole buffer.
  Tensor view(const Tensor& flat, int index) const;

  /// This rank's fp32 weights.
  Store& shard() { return shard_; }
  /// The shard in the dtype that is gathered. Undefined if that is fp32.
  Store& cast_shard() { return cast_shard_; }
  void refresh_cast_shard();

  /// A whole parameter, readable between await_gather() and release().
  Tensor parameter(int index) const { return view(full_, index); }
  /// Starts to bring an offloaded shard to the device, unless it is on its way. This does not communicate.
  void start_fetch();
  void start_gather();
  /// Makes the compute stream wait for the gather.
  void await_gather();
  /// Returns the memory, for use once the gather and all compute enqueued so far are done.
  void release();

  /// A whole buffer of the fp32 weights, for the compute stream.
  Tensor summon();
  /// Makes this rank's part of such a buffer its shard. Returns the event after which the buffer is free.
  Event write_back(const Tensor& summoned);

  /// A whole parameter's place in the reduce buffer.
  kernels::Output grad(int index);
  bool has_unreduced_grads() const { return full_grad_.storage().bound(); }
  DType grad_dtype() const { return full_grad_.dtype(); }
  /// Makes the gradient shard itself the reduce buffer, until take_grads(). The shard must be on the device and hold
  /// the whole flat parameter. With kAdd, what it holds is kept.
  void bind_grad_shard(kernels::Write first_write);
  bool grads_in_place() const { return has_unreduced_grads() && in_place_; }
  /// Hands over the reduce buffer, with zeros where nothing was written.
  Tensor take_grads();
  /// True if this rank wrote a gradient for the member since zero_grad().
  bool used(int index) const { return used_[index]; }

  /// The sum of the shard's gradients since zero_grad(), if `sum` says that there is one. Allocated when first asked
  /// for.
  Store& grad_shard();
  bool has_grad() const { return sum != Sum::kNothing; }
  void zero_grad();
  /// Likewise for one member.
  void drop_grad(int index);

  // The reducer's business.
  const DType wire_dtype;
  DivideFactors factors;
  Sum sum = Sum::kNothing;
  bool deferred = false;  // Backward has passed it under no_sync. Unlike its buffer, this is the same on all ranks.

 private:
  Tensor make_unbound(DType dtype, const char* complaint) const;
  Tensor own_part(const Tensor& full) const;
  Store& sent() { return cast_shard_.defined() ? cast_shard_ : shard_; }
  Store allocate_sent(DType dtype);
  void initialize();
  Event fetch(const Tensor& full, Store& from);
  Event gather_in_place(const Tensor& full, const Event& fetched);
  void bind_reduce_buffer();
  void zero_unwritten();

  Home home_;
  Device& device_;
  std::string label_;
  std::vector<Member> members_;
  Layout layout_;

  std::shared_ptr<std::byte> side_by_side_;
  Store shard_, cast_shard_, grad_shard_;
  std::vector<bool> used_;

  Tensor full_;
  Event gathered_;
  Tensor full_grad_;
  // These two describe the reduce buffer that is bound now.
  std::vector<bool> written_;
  bool in_place_ = false;
};

}  // namespace fsdp
