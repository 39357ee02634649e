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

/// Where a sample starts in each tensor, and how many of its queries and keys are not masked.
struct Sample {
  std::array<int64_t, kSlots> starts;
  int64_t queries, keys;
};

/// In one sample, the query heads that share a key and a value.
class Group {
 public:
  Group(const Problem& problem, const std::vector<Elements>& tensors, const Sample& sample, int64_t group)
      : problem_(problem), tensors_(tensors), sample_(sample), group_(group) {}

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
  size_t end_key(size_t query) const { return problem_.causal ? query + 1 : sample_.keys; }
  Rows zeros(Slot slot = kY) const {
    return Rows(problem_.ragged ? sample_.queries : problem_.length(slot), Row(problem_.extents(slot)[3]));
  }

  template <class Visit>
  void visit(Slot slot, int64_t member, Rows& rows, Visit each) const {
    const int64_t head = group_ * problem_.extents(slot)[1] / problem_.extents(kK)[1] + member;
    const auto strides = problem_.strides(slot);
    for (int64_t t = 0; t < std::ssize(rows); ++t) {
      for (int64_t d = 0; d < std::ssize(rows[t]); ++d) {
        each(sample_.starts[slot] + head * strides[1] + t * strides[2] + d * strides[3], rows[t][d]);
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
  Sample sample_;
  int64_t group_;
};

/// Returns the elements that a tensor spans. A ragged one ends with the last of its `tokens`.
Elements reach_tensor(const Problem& p, Slot slot, const void* data, int64_t tokens) {
  const auto strides = p.strides(slot);
  const int64_t last_token =
      p.ragged ? (tokens - 1) * strides[2] : (p.batch - 1) * strides[0] + (p.length(slot) - 1) * strides[2];
  const int64_t last_row = last_token + (p.extents(slot)[1] - 1) * strides[1];
  if (slot == kLogSumExp) return {data, CUDA_R_32F, last_row + 1, 16, "cuDNN's statistics"};
  return {data, p.dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_16F, last_row + p.head_size, 16, "cuDNN's tensor"};
}

/// Elements has no integers, so they are read as the bits of floats. The upper half of an int64 is left out.
template <class Integer>
int64_t read_integer(const Integer* array, int64_t count, int64_t index) {
  constexpr int64_t kWords = sizeof(Integer) / sizeof(float);
  return std::bit_cast<int32_t>(
      Elements(array, CUDA_R_32F, count * kWords, 16, "cuDNN's integers").get(index * kWords));
}

std::vector<Sample> locate_samples(const Problem& p, const FusedAttention::Lengths& lengths) {
  std::vector<Sample> samples(p.batch, {.queries = p.queries, .keys = p.keys});
  for (int64_t index = 0; index < p.batch; ++index) {
    Sample& sample = samples[index];
    if (p.masks_padding) {
      sample.queries = read_integer(lengths.queries, p.batch, index);
      sample.keys = read_integer(lengths.keys, p.batch, index);
    }
    expect(sample.queries <= p.queries && sample.keys <= p.keys, "cuDNN: a sample is longer than the graph allows");
    expect(p.ragged || sample.queries == p.queries, "cuDNN: masked queries would have no statistics");
    for (int each = 0; each < kSlots; ++each) {
      const auto slot = static_cast<Slot>(each);
      sample.starts[slot] = p.ragged ? read_integer(lengths.offsets[Problem::offset_kind(slot)], p.batch + 1, index)
                                     : index * p.strides(slot)[0];
    }
  }
  return samples;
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
    expect(!p.ragged || p.masks_padding, "cuDNN: ragged offsets need the padding mask");
    expect(!p.ragged || p.pass != Pass::kDeterministicBackward, "cuDNN: this would keep every padded score");
    // Ampere has no ragged backward pass. Here fp16 has none, so that the tests take both ways.
    if (p.ragged && p.pass == Pass::kBackward && p.dtype == DType::kFloat16) return refused_;
    if (p.head_size % 8 != 0 || p.head_size > 128) return refused_;
    return prepared_.try_emplace(p, Prepared{kWorkspaceBytes}).first->second;
  }

  void run(const Problem& p, const Addresses& addresses, Lengths lengths, void* workspace,
           cudaStream_t stream) override {
    expect(prepared_.contains(p), "cuDNN: this problem has no plan");
    const Elements scratch(workspace, CUDA_R_32F, kWorkspaceBytes / 4, 256, "cuDNN's workspace");
    for (int slot = kDy; p.pass == Pass::kForward && slot < kSlots; ++slot) {
      expect(addresses[slot] == nullptr, "cuDNN: the forward graph has no gradients");
    }
    emulator::enqueue(stream, [p, addresses, lengths, scratch] {
      scratch.spoil();
      const std::vector<Sample> samples = locate_samples(p, lengths);
      int64_t tokens = 0;
      for (const Sample& sample : samples) tokens += sample.queries;
      expect(p.most_tokens == 0 || tokens <= p.most_tokens, "cuDNN: the tokens overrun the workspace");
      std::vector<Elements> tensors;
      tensors.reserve(kSlots);
      for (int slot = 0; slot < (p.pass == Pass::kForward ? kDy : kSlots); ++slot) {
        tensors.push_back(reach_tensor(p, static_cast<Slot>(slot), addresses[slot], tokens));
      }
      for (const Sample& sample : samples) {
        for (int64_t index = 0; index < p.extents(kK)[1]; ++index) {
          const Group group(p, tensors, sample, index);
          p.pass == Pass::kForward ? group.forward() : group.backward();
        }
      }
    });
  }

 private:
  std::map<Problem, Prepared> prepared_;
  Prepared refused_{.refusal = "the head size or the layout is not supported"};
};

}  // namespace

std::unique_ptr<FusedAttention> make_fused_attention() { return std::make_unique<EmulatedAttention>(); }

}  // namespace fsdp::kernels::cuda
