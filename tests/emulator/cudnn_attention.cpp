// Stands in for kernels/attention/cudnn_attention.cpp as a whole, since cudnn-frontend lowers attention to graphs that
// only cuDNN understands. So the choice of path, the addresses, the strides and the pieces are tested; the graphs are
// not.
#include <cmath>
#include <numeric>
#include <set>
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
  Group(const Problem& problem, const std::vector<Elements>& tensors, int64_t sample, int64_t group)
      : problem_(problem), tensors_(tensors), sample_(sample), group_(group) {}

  void forward() const {
    for (int64_t member = 0; member < problem_.group_size; ++member) forward(member);
  }

  void backward() const {
    Rows dk = zeros(), dv = zeros();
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
      for (size_t j = 0; j <= i; ++j) {
        const double score = dot(q[i], k[j]) * scale();
        total = std::max(total, score) + std::log1p(std::exp(-std::abs(total - score)));
      }
      for (size_t j = 0; j <= i; ++j) add(y[i], std::exp(dot(q[i], k[j]) * scale() - total), v[j]);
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
      for (size_t j = 0; j <= i; ++j) {
        const double probability = std::exp(dot(q[i], k[j]) * scale() - log_sum_exp[i][0]);
        const double dscore = probability * (dot(dy[i], v[j]) - expected) * scale();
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

  double scale() const { return 1 / std::sqrt(static_cast<double>(problem_.head_size)); }
  Rows zeros(Slot slot = kY) const { return Rows(problem_.length, Row(slot == kLogSumExp ? 1 : problem_.head_size)); }

  template <class Visit>
  void visit(Slot slot, int64_t member, Rows& rows, Visit each) const {
    const int64_t head = group_ * problem_.extents(slot)[1] / problem_.extents(kK)[1] + member;
    const auto strides = problem_.strides(slot);
    for (int64_t t = 0; t < problem_.length; ++t) {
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
};

Elements reach_tensor(const Problem& p, Slot slot, const void* data) {
  const auto strides = p.strides(slot);
  const int64_t last_row =
      (p.batch - 1) * strides[0] + (p.extents(slot)[1] - 1) * strides[1] + (p.length - 1) * strides[2];
  if (slot == kLogSumExp) return {data, CUDA_R_32F, last_row + 1, 16, "cuDNN's statistics"};
  return {data, p.dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_16F, last_row + p.head_size, 16, "cuDNN's tensor"};
}

class EmulatedAttention final : public FusedAttention {
 public:
  /// Small, so that small tests need pieces: four heads of 128 tokens, or one of 256.
  int64_t max_deterministic_scores() const override { return 1 << 16; }

  Prepared prepare(const Problem& p) override {
    expect(p.dtype != DType::kFloat32, "cuDNN: attention takes half types only");
    expect(p.heads % p.group_size == 0, "cuDNN: the heads of keys must divide those of queries");
    expect(p.heads == p.all_heads || p.batch == 1, "cuDNN: the statistics of some heads of a batch are not dense");
    expect(
        p.pass != Pass::kDeterministicBackward || p.batch * p.heads * p.length * p.length <= max_deterministic_scores(),
        "cuDNN: the workspace for this many scores is too large");
    expect(p.length % 128 != 64, "cuDNN: the backward pass on Hopper can give NaN at this length");
    if (p.head_size % 8 != 0 || p.head_size > 128) return {.refusal = "the head size is not supported"};
    prepared_.insert(p);
    return {kWorkspaceBytes};
  }

  void run(const Problem& p, const Addresses& addresses, void* workspace, cudaStream_t stream) override {
    expect(prepared_.contains(p), "cuDNN: this problem has no plan");
    const Elements scratch(workspace, CUDA_R_32F, kWorkspaceBytes / 4, 256, "cuDNN's workspace");
    std::vector<Elements> tensors;
    for (int slot = 0; slot < kSlots; ++slot) {
      if (p.pass == Pass::kForward && slot >= kDy) {
        expect(addresses[slot] == nullptr, "cuDNN: the forward graph has no gradients");
      } else {
        tensors.push_back(reach_tensor(p, static_cast<Slot>(slot), addresses[slot]));
      }
    }
    emulator::enqueue(stream, [p, tensors, scratch] {
      scratch.spoil();
      const int64_t groups = p.extents(kK)[1];
      for (int64_t i = 0; i < p.batch * groups; ++i) {
        const Group group(p, tensors, i / groups, i % groups);
        p.pass == Pass::kForward ? group.forward() : group.backward();
      }
    });
  }

 private:
  std::set<Problem> prepared_;
};

}  // namespace

std::unique_ptr<FusedAttention> make_fused_attention() { return std::make_unique<EmulatedAttention>(); }

}  // namespace fsdp::kernels::cuda
