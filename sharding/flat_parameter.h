#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "sharding/groups.h"
#include "sharding/layout.h"
#include "sharding/offloader.h"
#include "sharding/spec.h"
#include "sharding/weight_format.h"

namespace fsdp {

/// A flat parameter holds parameters of one unit end to end: those that were declared trainable, or those that were
/// declared frozen in one format. Its gradient has the same layout.
///
/// A rank keeps only its shard. The whole buffers, of parameters and of gradients, are storages that the flat parameter
/// keeps for life and binds to pool memory while they are needed. Padding is zero in all of them.
class FlatParameter {
 public:
  struct Member {
    ParameterId id;
    ParameterSpec spec;
    /// A parameter of a LoRA base has a fingerprint for as long as it has the values that it read from its files.
    std::optional<int64_t> fingerprint{};
  };

  /// What all flat parameters of an engine share.
  struct Environment {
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
    kOfGroup,  // The sum over the sharding group, before HSDP's all-reduce between replicas.
    kOfAll,
  };

  /// Allocates the shard and fills it with initial values. `label` names the flat parameter in collectives and errors.
  FlatParameter(const Environment& env, std::string label, std::vector<Member> members, Precision precision);
  FlatParameter(const FlatParameter&) = delete;
  FlatParameter& operator=(const FlatParameter&) = delete;

  /// Reads this rank's ranges of the pretrained members, which the constructor has left at zero. It does not
  /// communicate.
  void read_pretrained();
  /// Completes the fingerprints of what that has read. Collective.
  void join_fingerprints();

  const std::string& label() const { return label_; }
  const Layout& layout() const { return layout_; }
  Member& member(int index) { return members_[index]; }
  const Member& member(int index) const { return members_[index]; }
  Piece own_piece(int index) const { return layout_.piece(index, env_.groups.gather->rank()); }
  /// Whether any member is trainable now.
  bool trainable() const;
  /// Whether a member has several names, and so gets several gradients in each backward pass.
  bool tied() const;
  /// Whether all ranks' shards lie side by side, so that gathering it moves nothing.
  bool shared() const { return side_by_side_ != nullptr; }

  /// Returns a member's view of a whole buffer.
  Tensor view(const Tensor& flat, int index) const;

  WeightFormat format() const { return format_; }
  bool has_master() const { return format_ == WeightFormat::kFloat32; }
  /// Whether it is stored in a half type, which holds its values exactly until they change.
  bool narrowed() const { return !has_master() && format_ != WeightFormat::kNf4; }
  /// Whether it can never train: it is a base, or it is quantised.
  bool fixed() const { return members_.front().spec.base || format_ == WeightFormat::kNf4; }
  /// Gives it master weights if it is narrowed. All ranks must call this alike, inside Engine::update_shards.
  void widen();

  /// This rank's shard of the fp32 master weights, which the optimizer updates. It is undefined if there are none.
  ShardArray& shard() { return shard_; }
  /// What is gathered in their place: their copy under mixed precision, or frozen weights in their format.
  ShardArray& cast_shard() { return cast_shard_; }
  void refresh_cast_shard();
  /// These copy between the shard's weights from `offset` on and an fp32 host tensor, whatever the format. They block.
  /// A write starts at a block of the format, and ends with one or with a member.
  void read(int64_t offset, const Tensor& to) const;
  void write(int64_t offset, const Tensor& from);

  /// A whole parameter, readable between await_gather() and release().
  Tensor parameter(int index) const { return view(full_, index); }
  /// Starts to bring an offloaded shard to the device, unless it is on its way. This does not communicate.
  void start_fetch();
  void start_gather();
  /// Makes the compute stream wait for the gather, and decode what came in another dtype than it computes in.
  void await_gather();
  /// Returns the memory of what was decoded. The weights stay gathered as they are stored, which takes less.
  void drop_decoded();
  /// Returns the memory, for use once the gather and all compute enqueued so far are done.
  void release();

  /// Gathers the weights into a new fp32 buffer, for the compute stream.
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

  /// The shard's accumulated gradient since zero_grad(), if `sum` says that there is one. The first call allocates it.
  ShardArray& grad_shard();
  bool has_grad() const { return sum != Sum::kNothing; }
  void zero_grad();
  /// Forgets these members' gradients, which have been reduced.
  void drop_grads(const std::set<int>& indices);

  // GradientReducer uses these.
  const DType wire_dtype;
  DivideFactors factors;
  Sum sum = Sum::kNothing;
  /// Backward has passed this flat parameter under no_sync. Unlike has_unreduced_grads(), this is the same on all
  /// ranks.
  bool deferred = false;

 private:
  Tensor make_unbound(DType dtype, const char* misuse) const;
  Tensor make_packed() const;
  void decode_into(const Tensor& full, const Tensor& packed);
  /// The buffer that gathers write to.
  const Tensor& gather_buffer() const { return packed_.defined() ? packed_ : full_; }
  Tensor own_part(const Tensor& full) const;
  ShardArray& sent() { return cast_shard_.defined() ? cast_shard_ : shard_; }
  Event fetch(const Tensor& full, ShardArray& from);
  Event gather_in_place(const Tensor& full, const Event& fetched);
  void bind_reduce_buffer();
  void zero_unwritten();

  // flat_parameter_weights.cpp has these.
  void allocate_weights();
  ShardArray allocate_sent(DType dtype, int64_t numel);
  void initialize_master();
  void initialize_frozen();
  void fill_member(int index, const ReadWeights& values);

  Environment env_;
  Device& device_;
  std::string label_;
  std::vector<Member> members_;
  WeightFormat format_;
  Layout layout_;

  std::shared_ptr<std::byte> side_by_side_;
  ShardArray shard_, cast_shard_, grad_shard_;
  std::vector<bool> used_;

  Tensor full_;
  Tensor packed_;  // It is defined if the weights are decoded after the gather.
  Event gathered_;
  Tensor full_grad_;
  // These two describe the reduce buffer that is bound now.
  std::vector<bool> written_;
  bool in_place_ = false;
};

}  // namespace fsdp
