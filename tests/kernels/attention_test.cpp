#include <cmath>
#include <numeric>

#include "kernels/attention/calls.h"
#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

using Extents = kernels::call::AttentionShape;

/// Attention and its gradient in fp64, straight from the definition.
class Reference {
 public:
  /// `kept` holds dropout's factor for each probability.
  Reference(Extents extents, Values kept) : extents_(extents), kept_(std::move(kept)) {}

  struct Results {
    Values y, log_sum_exp, dqkv;
  };

  Results run(const Values& qkv, const Values& dy) const {
    const int64_t rows = extents_.batch * extents_.heads * extents_.length;
    Results results{Values(dy.size()), Values(rows), Values(qkv.size())};
    for (int64_t row = 0; row < rows; ++row) run_query(row, qkv, dy, results);
    return results;
  }

 private:
  void run_query(int64_t row, const Values& qkv, const Values& dy, Results& results) const {
    const int64_t length = extents_.length;
    const int64_t size = extents_.head_size;
    const int64_t width = extents_.heads * size;
    const int64_t query = row % length;
    const int64_t column = row / length % extents_.heads * size;
    const int64_t start = row / length / extents_.heads * length;
    const int64_t shared_width = width / extents_.group_size;
    const int64_t shared_column = column / size / extents_.group_size * size;
    const std::array columns{column, width + shared_column, width + shared_width + shared_column};
    const auto packed = [&](int64_t token, int part) {
      return (start + token) * (width + 2 * shared_width) + columns[part];
    };
    const auto inner = [&](const double* a, const double* b) { return std::inner_product(a, a + size, b, 0.0); };
    const auto add = [&](double* to, double factor, const double* from) {
      for (int64_t i = 0; i < size; ++i) to[i] += factor * from[i];
    };
    const int64_t out = (start + query) * width + column;
    const double scale = 1 / std::sqrt(size);
    const double* kept = &kept_[row * length];

    Values p = tabulate(
        query + 1, [&](int64_t key) { return std::exp(scale * inner(&qkv[packed(query, 0)], &qkv[packed(key, 1)])); });
    const double sum = std::accumulate(p.begin(), p.end(), 0.0);
    for (double& each : p) each /= sum;
    results.log_sum_exp[row] = std::log(sum);
    const Values dp =
        tabulate(query + 1, [&](int64_t key) { return kept[key] * inner(&dy[out], &qkv[packed(key, 2)]); });
    const double mean_dp = dot(p, dp);
    for (int64_t key = 0; key <= query; ++key) {
      const double dscore = scale * p[key] * (dp[key] - mean_dp);
      add(&results.y[out], p[key] * kept[key], &qkv[packed(key, 2)]);
      add(&results.dqkv[packed(query, 0)], dscore, &qkv[packed(key, 1)]);
      add(&results.dqkv[packed(key, 1)], dscore, &qkv[packed(query, 0)]);
      add(&results.dqkv[packed(key, 2)], p[key] * kept[key], &dy[out]);
    }
  }

  Extents extents_;
  Values kept_;
};

/// The dropout kernel, which has tests of its own, gives the mask.
Reference make_reference(Workbench& bench, Extents extents, const kernels::DropoutMask& mask) {
  const Shape shape{extents.batch * extents.heads * extents.length, extents.length};
  const Tensor kept = bench.tensor(Values(shape.numel(), 1), shape, kFp32);
  if (mask.probability > 0) kernels::dropout(bench.backend(), kept, kept, mask);
  return {extents, bench.read(kept)};
}

void check_attention(Workbench& bench, Extents extents, const kernels::DropoutMask& mask) {
  const auto [batch, length, heads, size, group_size] = extents;
  SCOPED_TRACE(testing::Message() << "B " << batch << ", T " << length << ", H " << heads << ", D " << size
                                  << ", groups of " << group_size);
  const Tensor qkv = bench.random({batch, length, (heads + 2 * heads / group_size) * size});
  const Tensor dy = bench.random({batch, length, heads * size});
  const Tensor y = bench.blank(dy.shape());
  const Tensor dqkv = bench.blank(qkv.shape());
  const Tensor log_sum_exp = bench.blank({batch, heads, length}, kFp32);
  kernels::attention(bench.backend(), y, log_sum_exp, qkv, mask);
  kernels::attention_backward(bench.backend(), dqkv, dy, y, log_sum_exp, qkv, mask);

  const auto expected = make_reference(bench, extents, mask).run(bench.read(qkv), bench.read(dy));
  // Scores of up to about 5 carry fp32 errors near 1e-6, which the exponential makes relative ones. Beyond that, y is
  // rounded to its dtype before backward reads it, and so may the probabilities be, where they weigh values up to 4.
  // A shared key or value sums the independent errors of its group.
  const double rounding = roundoff(bench.dtype());
  EXPECT_TRUE(bench.holds(log_sum_exp, expected.log_sum_exp, 3e-6));
  EXPECT_TRUE(bench.holds(y, expected.y, 3e-6 + 4 * rounding));
  EXPECT_TRUE(bench.holds(dqkv, expected.dqkv, (1e-5 + 8 * rounding) * std::sqrt(group_size)));
}

TEST_F(Fp32Kernel, TheAttentionReferenceMatchesFiniteDifferences) {
  const Reference reference = make_reference(*this, {2, 5, 4, 3, 2}, {0.3f, 7});
  const Values qkv = read(random({2, 5, 24}));
  const Values dy = read(random({2, 5, 12}));
  const Values numeric = numeric_gradient(qkv, [&](const Values& at) { return dot(dy, reference.run(at, dy).y); });
  EXPECT_TRUE(agree(reference.run(qkv, dy).dqkv, numeric, 0, 1e-8));
}

TEST_P(Kernel, AttentionAndItsGradientMatchTheReference) {
  for (const Extents extents : {Extents{1, 1, 1, 1},
                                {2, 7, 3, 5},
                                {1, 64, 2, 32},
                                {1, 131, 1, 8},
                                {1, 509, 1, 2},
                                {0, 4, 2, 8},
                                {2, 0, 2, 8}}) {
    check_attention(*this, extents, {});
  }
}

/// A GPU may take a batch in pieces, of samples or of heads, and has separate ways for large heads and long rows.
TEST_P(Kernel, AttentionMatchesTheReferenceHoweverItIsDivided) {
  for (const Extents extents :
       {Extents{4, 64, 2, 8}, {2, 128, 2, 8}, {1, 192, 2, 8}, {1, 64, 1, 136}, {1, 576, 1, 8}}) {
    check_attention(*this, extents, {});
  }
}

/// On the emulated GPU the last four are fused: whole, by samples, by groups, and in forward alone, as one group is too
/// large.
TEST_P(Kernel, GroupsOfQueriesShareKeysAndValues) {
  for (const Extents extents : {Extents{2, 7, 6, 5, 3},
                                {1, 131, 4, 2, 2},
                                {0, 4, 2, 8, 2},
                                {1, 128, 4, 8, 4},
                                {2, 61, 4, 8, 2},
                                {2, 64, 6, 8, 2},
                                {1, 129, 2, 8, 2}}) {
    check_attention(*this, extents, {});
  }
  check_attention(*this, {2, 9, 6, 8, 2}, {0.25f, 99, 1000});
}

TEST_P(Kernel, AttentionDropsTheProbabilitiesThatDropoutWould) {
  for (const Extents extents : {Extents{2, 9, 3, 8}, {1, 70, 2, 3}, {2, 133, 1, 2}})
    check_attention(*this, extents, {0.25f, 99, 1000});
}

TEST_F(Fp32Kernel, AttentionSurvivesScoresThatWouldOverflowAnExponential) {
  // The second query scores 1000 and 2000, and the third -1000, -2000 and -3000.
  const Tensor qkv = tensor({0, 10, 5, 100, 20, 6, -100, 30, 7}, {1, 3, 3}, kFp32);
  const Tensor y = blank({1, 3, 1});
  const Tensor log_sum_exp = blank({1, 1, 3});
  kernels::attention(backend(), y, log_sum_exp, qkv, {});
  EXPECT_TRUE(holds(y, {5, 6, 5}, 1e-6));
  EXPECT_TRUE(holds(log_sum_exp, {0, 2000, -1000}, 2e-4));  // An ulp of 2000 is 1.2e-4.
}

TEST_F(Fp32Kernel, ANaNKeyReachesTheQueriesThatSeeItAndNoOthers) {
  const Tensor qkv = tensor({1, 1, 5, 1, kNaN, 6, 1, 1, 7}, {1, 3, 3}, kFp32);
  const Tensor y = random({1, 3, 1});
  kernels::attention(backend(), y, blank({1, 1, 3}), qkv, {});
  EXPECT_TRUE(equals(y, {5, kNaN, kNaN}));
}

}  // namespace
}  // namespace fsdp::test
