// Stands in for kernels/attention/cudnn_attention.cpp as a whole, since cudnn-frontend lowers attention to graphs that
// only cuDNN understands. So the choice of path, the addresses, the strides and the pieces are tested; the graphs are
// not.
#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>
#include <vector>

#include "kernels/attention/cuda_fused.h"
#include "tests/emulator/elements.h"
#include "tests/emulator/emulator.h"

namespace fsdp::kernels::cuda {
namespace {

using emulator::Elements;
using emulator::expect;
using Problem = FusedAttention::Problem;
using Slot = FusedAttention::Slot;
using enum FusedAttention::Slot;

constexpr int64_t kWorkspaceBytes = 1024;

/// In one sample, the query heads that share a key and a value.
class Group {
 public:
  /// The keys from `real_keys` on are masked padding.
  Group(const Problem& problem, const std::vector<Elements>& tensors, int64_t sample, int64_t group, size_t real_keys)
      : problem_(problem), tensors_(tensors), sample_(sample), group_(group), real_keys_(real_keys) {}

  void forward() const {
    for (int64_t member = 0; member < problem_.group_size; ++member) forward(member);
  }

  void backward() const {
    Rows dk = zeros(kDk), dv = zeros(kDv);
    for (int64_t member = 0; member < problem_.group_size; ++member) backward(member, dk, dv);
    write(kDk, 0, dk);
    write(kDv, 0, dv);
  }

 private:
  using Row = std::vector<double>;
  using Rows = std::vector<Row>;

  void forward(int64_t member) const {
    const Rows q = read(kQ, member), k = read(kK, 0), v = read(kV, 0);
    Rows y = zeros();
    Rows log_sum_exp(q.size());
    for (size_t i = 0; i < q.size(); ++i) {
      double total = -HUGE_VAL;
      for (size_t j = first_key(i); j < end_key(i); ++j) {
        const double score = dot(q[i], k[j]) * problem_.scale;
        total = std::max(total, score) + std::log1p(std::exp(-std::abs(total - score)));
      }
      for (size_t j = first_key(i); j < end_key(i); ++j)
        add(y[i], std::exp(dot(q[i], k[j]) * problem_.scale - total), v[j]);
      log_sum_exp[i] = {total};
    }
    write(kY, member, y);
    write(kLogSumExp, member, log_sum_exp);
  }

  void backward(int64_t member, Rows& dk, Rows& dv) const {
    const Rows q = read(kQ, member), k = read(kK, 0), v = read(kV, 0);
    const Rows y = read(kY, member), dy = read(kDy, member), log_sum_exp = read(kLogSumExp, member);
    Rows dq = zeros();
    for (size_t i = 0; i < q.size(); ++i) {
      const double expected = dot(dy[i], y[i]);
      for (size_t j = first_key(i); j < end_key(i); ++j) {
        const double probability = std::exp(dot(q[i], k[j]) * problem_.scale - log_sum_exp[i][0]);
        const double dscore = probability * (dot(dy[i], v[j]) - expected) * problem_.scale;
        add(dq[i], dscore, k[j]);
        add(dk[j], dscore, q[i]);
        add(dv[j], probability, dy[i]);
      }
    }
    write(kDq, member, dq);
  }

  static double dot(const Row& a, const Row& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }
  static void add(Row& sum, double factor, const Row& x) {
    for (size_t d = 0; d < x.size(); ++d) sum[d] += factor * x[d];
  }

  size_t first_key(size_t query) const {
    return problem_.window == 0 ? 0 : std::max<int64_t>(static_cast<int64_t>(query) + 1 - problem_.window, 0);
  }
  size_t end_key(size_t query) const { return problem_.causal ? query + 1 : real_keys_; }
  Rows zeros(Slot slot = kY) const { return Rows(problem_.length(slot), Row(problem_.extents(slot)[3])); }

  template <class Visit>
  void visit(Slot slot, int64_t member, Rows& rows, Visit each) const {
    const int64_t head = group_ * problem_.extents(slot)[1] / problem_.extents(kK)[1] + member;
    const auto strides = problem_.strides(slot);
    for (int64_t t = 0; t < std::ssize(rows); ++t) {
      for (int64_t d = 0; d < std::ssize(rows[t]); ++d) {
        each(sample_ * strides[0] + head * strides[1] + t * strides[2] + d * strides[3], rows[t][d]);
      }
    }
  }

  Rows read(Slot slot, int64_t member) const {
    Rows rows = zeros(slot);
    visit(slot, member, rows, [&](int64_t index, double& value) { value = tensors_[slot].get(index); });
    return rows;
  }

  void write(Slot slot, int64_t member, Rows& rows) const {
    visit(slot, member, rows,
          [&](int64_t index, double value) { tensors_[slot].set(index, static_cast<float>(value)); });
  }

  const Problem& problem_;
  const std::vector<Elements>& tensors_;
  int64_t sample_, group_;
  size_t real_keys_;
};

Elements reach_tensor(const Problem& p, Slot slot, const void* data) {
  const auto strides = p.strides(slot);
  const int64_t last_row =
      (p.batch - 1) * strides[0] + (p.extents(slot)[1] - 1) * strides[1] + (p.length(slot) - 1) * strides[2];
  if (slot == kLogSumExp) return {data, CUDA_R_32F, last_row + 1, 16, "cuDNN's statistics"};
  return {data, p.dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_16F, last_row + p.head_size, 16, "cuDNN's tensor"};
}

class EmulatedAttention final : public FusedAttention {
 public:
  /// Small, so that small tests need pieces: four heads of 128 tokens, or one of 256.
  int64_t max_deterministic_scores() const override { return 1 << 16; }

  const Prepared& prepare(const Problem& p) override {
    expect(p.dtype != DType::kFloat32, "cuDNN: attention takes half types only");
    expect(p.heads % p.group_size == 0, "cuDNN: the heads of keys must divide those of queries");
    expect(p.heads == p.all_heads || p.batch == 1, "cuDNN: the statistics of some heads of a batch are not dense");
    expect(
        p.pass != Pass::kDeterministicBackward || p.batch * p.heads * p.queries * p.keys <= max_deterministic_scores(),
        "cuDNN: the workspace for this many scores is too large");
    expect(p.queries % 128 != 64 && p.keys % 128 != 64,
           "cuDNN: the backward pass on Hopper can give NaN at this length");
    expect(!p.causal || p.queries == p.keys, "cuDNN: this causal mask starts at the top left");
    expect(p.window == 0 || p.causal, "cuDNN: a left bound alone is not a window on both sides");
    if (p.head_size % 8 != 0 || p.head_size > 128) return refused_;
    return prepared_.try_emplace(p, Prepared{kWorkspaceBytes}).first->second;
  }

  void run(const Problem& p, const Addresses& addresses, Lengths lengths, void* workspace,
           cudaStream_t stream) override {
    expect(prepared_.contains(p), "cuDNN: this problem has no plan");
    std::vector<Elements> counts;  // Elements has no int32, so these are read as the bits of floats.
    if (p.masks_padding) {
      for (const int32_t* each : {lengths.queries, lengths.keys}) {
        counts.emplace_back(each, CUDA_R_32F, p.batch, 16, "cuDNN's lengths");
      }
    }
    const Elements scratch(workspace, CUDA_R_32F, kWorkspaceBytes / 4, 256, "cuDNN's workspace");
    std::vector<Elements> tensors;
    for (int slot = 0; slot < kSlots; ++slot) {
      if (p.pass == Pass::kForward && slot >= kDy) {
        expect(addresses[slot] == nullptr, "cuDNN: the forward graph has no gradients");
      } else {
        tensors.push_back(reach_tensor(p, static_cast<Slot>(slot), addresses[slot]));
      }
    }
    emulator::enqueue(stream, [p, tensors, counts, scratch] {
      scratch.spoil();
      const int64_t groups = p.extents(kK)[1];
      for (int64_t i = 0; i < p.batch * groups; ++i) {
        const auto count = [&](int which) { return std::bit_cast<int32_t>(counts[which].get(i / groups)); };
        expect(counts.empty() || count(0) == p.queries, "cuDNN: masked queries would have no statistics");
        const Group group(p, tensors, i / groups, i % groups, counts.empty() ? p.keys : count(1));
        p.pass == Pass::kForward ? group.forward() : group.backward();
      }
    });
  }

 private:
  std::map<Problem, Prepared> prepared_;
  Prepared refused_{.refusal = "the head size is not supported"};
};

}  // namespace

std::unique_ptr<FusedAttention> make_fused_attention() { return std::make_unique<EmulatedAttention>(); }

}  // namespace fsdp::kernels::cuda
