#include <cudnn_frontend.h>

#include <map>
#include <unordered_map>

#include "kernels/attention/cuda_fused.h"
#include "kernels/cuda/cudnn_handle.h"
#include "runtime/check.h"
#include "runtime/dtype_cases.h"

namespace fsdp::kernels::cuda {
namespace {

namespace fe = cudnn_frontend;
using fe::graph::Graph;
using fe::graph::Tensor_attributes;
using Problem = FusedAttention::Problem;
using Slot = FusedAttention::Slot;
using enum FusedAttention::Slot;

fe::DataType_t to_cudnn(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16: return fe::DataType_t::BFLOAT16;
    case DType::kFloat16: return fe::DataType_t::HALF;
    case DType::kFloat32:
    FSDP_CASE_NOT_COMPUTE_TYPES:
      break;
  }
  refuse_dtype("cuDNN's attention", dtype);
}

int64_t uid_of(int slot) { return slot + 1; }
constexpr int64_t kQueryLengthsUid = kSlots + 1;
constexpr int64_t kKeyLengthsUid = kSlots + 2;
constexpr int64_t kFirstOffsetsUid = kSlots + 3;

using Offsets = std::array<std::shared_ptr<Tensor_attributes>, kOffsetKinds>;

std::shared_ptr<Tensor_attributes> add_integers(Graph& graph, int64_t uid, int64_t count, fe::DataType_t type) {
  Tensor_attributes tensor;
  return graph.tensor(tensor.set_uid(uid).set_dim({count, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type));
}

Tensor_attributes& describe(Tensor_attributes& tensor, const Problem& p, Slot slot, const Offsets& offsets) {
  const auto extents = p.extents(slot);
  const auto strides = p.strides(slot);
  if (slot == kLogSumExp) tensor.set_data_type(fe::DataType_t::FLOAT);
  if (p.ragged) tensor.set_ragged_offset(offsets[Problem::offset_kind(slot)]);
  return tensor.set_uid(uid_of(slot))
      .set_dim({extents.begin(), extents.end()})
      .set_stride({strides.begin(), strides.end()});
}

/// The options that forward and backward share.
template <class Options>
Options options_of(Graph& graph, const Problem& p) {
  Options options;
  options.set_attn_scale(p.scale).set_causal_mask(p.causal);
  // cuDNN keeps the scores whose column + bound > row, so its bound counts the query's own key, as our window does.
  if (p.window > 0) options.set_diagonal_band_left_bound(static_cast<int>(p.window));
  if (p.masks_padding) {
    const auto lengths = [&](int64_t uid) { return add_integers(graph, uid, p.batch, fe::DataType_t::INT32); };
    options.set_padding_mask(true).set_seq_len_q(lengths(kQueryLengthsUid)).set_seq_len_kv(lengths(kKeyLengthsUid));
  }
  return options;
}

void add_attention(Graph& graph, const Problem& p) {
  graph.set_io_data_type(to_cudnn(p.dtype))
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  Offsets offsets;
  for (int kind = 0; p.ragged && kind < kOffsetKinds; ++kind) {
    offsets[kind] = add_integers(graph, kFirstOffsetsUid + kind, p.batch + 1, fe::DataType_t::INT64);
  }
  const auto input = [&](Slot slot) {
    Tensor_attributes tensor;
    return graph.tensor(describe(tensor, p, slot, offsets));
  };
  const auto outputs = [&](const auto& tensors, int slot) {
    for (const auto& tensor : tensors) describe(tensor->set_output(true), p, static_cast<Slot>(slot++), offsets);
  };
  if (p.pass == FusedAttention::Pass::kForward) {
    auto options = options_of<fe::graph::SDPA_attributes>(graph, p);
    options.set_generate_stats(true);
    outputs(graph.sdpa(input(kQ), input(kK), input(kV), options), kY);
  } else {
    auto options = options_of<fe::graph::SDPA_backward_attributes>(graph, p);
    options.set_deterministic_algorithm(p.pass == FusedAttention::Pass::kDeterministicBackward);
    if (p.ragged) options.set_max_total_seq_len_q(p.most_tokens).set_max_total_seq_len_kv(p.most_tokens);
    outputs(graph.sdpa_backward(input(kQ), input(kK), input(kV), input(kY), input(kDy), input(kLogSumExp), options),
            kDq);
  }
}

class CudnnAttention final : public FusedAttention {
 public:
  int64_t max_deterministic_scores() const override { return int64_t{1} << 28; }  // Their gradients take 512 MiB.

  const Prepared& prepare(const Problem& problem) override {
    auto found = plans_.find(problem);
    if (found == plans_.end()) found = plans_.emplace(problem, build(problem)).first;
    return found->second.prepared;
  }

  void run(const Problem& prepared, const Addresses& tensors, Lengths lengths, void* workspace,
           cudaStream_t stream) override {
    std::unordered_map<int64_t, void*> by_uid;
    for (int slot = 0; slot < kSlots; ++slot) {
      if (tensors[slot] != nullptr) by_uid.emplace(uid_of(slot), tensors[slot]);
    }
    if (prepared.masks_padding) by_uid.insert({{kQueryLengthsUid, lengths.queries}, {kKeyLengthsUid, lengths.keys}});
    for (int kind = 0; prepared.ragged && kind < kOffsetKinds; ++kind) {
      by_uid.emplace(kFirstOffsetsUid + kind, lengths.offsets[kind]);
    }
    auto status = plans_.at(prepared).graph->execute(handle_.on(stream), by_uid, workspace);
    if (status.is_bad()) fail("cuDNN's attention failed: {}", status.get_message());
  }

 private:
  struct Plan {
    std::unique_ptr<Graph> graph;
    Prepared prepared;
  };

  /// cuDNN has many codes for what it cannot do, and the tiled kernels are the remedy for all of them.
  Plan build(const Problem& problem) {
    auto graph = std::make_unique<Graph>();
    add_attention(*graph, problem);
    auto status = graph->build(handle_.get(), {fe::HeurMode_t::A});
    if (status.is_bad()) return {nullptr, {.refusal = fmt::format("[{}]", status.get_message())}};
    const int64_t workspace_bytes = graph->get_workspace_size();
    return {std::move(graph), {workspace_bytes}};
  }

  CudnnHandle handle_;
  std::map<Problem, Plan> plans_;
};

}  // namespace

std::unique_ptr<FusedAttention> make_fused_attention() { return std::make_unique<CudnnAttention>(); }

}  // namespace fsdp::kernels::cuda
