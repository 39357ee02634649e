#include <cmath>
#include <numeric>
#include <random>

#include "kernels/attention/calls.h"
#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

struct Extents {
  int64_t batch, length, heads, head_size;
  int64_t group_size = 1;
  int64_t keys = length;
};

struct AttentionCase {
  Shape query_shape() const { return {extents.batch, extents.length, extents.heads * extents.head_size}; }
  Shape key_shape() const { return {extents.batch, extents.keys, query_shape()[2] / extents.group_size}; }

  bool sees(int64_t sample, int64_t query, int64_t key) const {
    const int64_t position = query + extents.keys - extents.length;
    if (settings.causal && key > position) return false;
    if (settings.window && std::abs(position - key) >= *settings.window) return false;
    if (documents.empty()) return true;
    const auto row = documents.begin() + sample * extents.keys;
    return std::all_of(row + std::min(key, position), row + std::max(key, position) + 1,
                       [&](int32_t id) { return id == row[key]; });
  }

  Extents extents;
  kernels::AttentionSettings settings;  // Without its documents, which are here.
  std::vector<int32_t> documents;
  bool packed = true;
};

std::ostream& operator<<(std::ostream& stream, const AttentionCase& c) {
  const auto [batch, length, heads, size, group_size, keys] = c.extents;
  return stream << "B " << batch << ", T " << length << ", S " << keys << ", H " << heads << ", D " << size
                << ", groups of " << group_size << ", causal " << c.settings.causal << ", window "
                << c.settings.window.value_or(0) << ", scale " << c.settings.scale.value_or(0) << ", documents "
                << !c.documents.empty() << ", dropout " << c.settings.dropout.probability << ", packed " << c.packed;
}

using QkvValues = std::array<Values, 3>;

/// Attention and its gradient in fp64, straight from the definition.
class Reference {
 public:
  /// The dropout kernel, which has tests of its own, gives the factor for each probability.
  Reference(Workbench& bench, const AttentionCase& c) : case_(c) {
    const Shape shape{c.extents.batch * c.extents.heads * c.extents.length, c.extents.keys};
    kept_.assign(shape.numel(), 1);
    if (c.settings.dropout.probability == 0) return;
    const Tensor kept = bench.tensor(kept_, shape, kFp32);
    kernels::dropout(bench.backend(), kept, kept, c.settings.dropout);
    kept_ = bench.read(kept);
  }

  struct Results {
    Values y, log_sum_exp;
    QkvValues dqkv;
  };

  Results run(const QkvValues& qkv, const Values& dy) const {
    const int64_t rows = case_.extents.batch * case_.extents.heads * case_.extents.length;
    Results results{Values(dy.size()), Values(rows), {Values(dy.size()), Values(qkv[1].size()), Values(qkv[2].size())}};
    for (int64_t row = 0; row < rows; ++row) run_query(row, qkv, dy, results);
    return results;
  }

 private:
  void run_query(int64_t row, const QkvValues& qkv, const Values& dy, Results& results) const {
    const Extents& e = case_.extents;
    const int64_t size = e.head_size;
    const int64_t query = row % e.length, head = row / e.length % e.heads, sample = row / e.length / e.heads;
    const int64_t own = ((sample * e.length + query) * e.heads + head) * size;
    const auto at = [&](int64_t key) { return ((sample * e.keys + key) * e.heads + head) / e.group_size * size; };
    const auto inner = [&](const double* a, const double* b) { return std::inner_product(a, a + size, b, 0.0); };
    const auto add = [&](double* to, double factor, const double* from) {
      for (int64_t i = 0; i < size; ++i) to[i] += factor * from[i];
    };
    const Values &q = qkv[0], &k = qkv[1], &v = qkv[2];
    const double scale = case_.settings.scale ? *case_.settings.scale : 1 / std::sqrt(size);
    const double* kept = &kept_[row * e.keys];

    Values p = tabulate(e.keys, [&](int64_t key) {
      return case_.sees(sample, query, key) ? std::exp(scale * inner(&q[own], &k[at(key)])) : 0;
    });
    const double sum = std::accumulate(p.begin(), p.end(), 0.0);
    for (double& each : p) each /= sum;
    results.log_sum_exp[row] = std::log(sum);
    const Values dp = tabulate(e.keys, [&](int64_t key) { return kept[key] * inner(&dy[own], &v[at(key)]); });
    const double mean_dp = dot(p, dp);
    for (int64_t key = 0; key < e.keys; ++key) {
      const double dscore = scale * p[key] * (dp[key] - mean_dp);
      add(&results.y[own], p[key] * kept[key], &v[at(key)]);
      add(&results.dqkv[0][own], dscore, &k[at(key)]);
      add(&results.dqkv[1][at(key)], dscore, &q[own]);
      add(&results.dqkv[2][at(key)], p[key] * kept[key], &dy[own]);
    }
  }

  AttentionCase case_;
  Values kept_;
};

/// Each token's queries, then its keys, then its values.
Values side_by_side(const QkvValues& parts, int64_t tokens) {
  Values packed;
  for (int64_t token = 0; token < tokens; ++token) {
    for (const Values& part : parts) {
      const int64_t width = std::ssize(part) / tokens;
      packed.insert(packed.end(), part.begin() + token * width, part.begin() + (token + 1) * width);
    }
  }
  return packed;
}

void check_attention(Workbench& bench, const AttentionCase& c) {
  SCOPED_TRACE(testing::Message() << c);
  const Extents& e = c.extents;
  const Shape queries = c.query_shape(), keys = c.key_shape(), both = queries.with(2, queries[2] + 2 * keys[2]);
  kernels::Qkv qkv{bench.random(queries), bench.random(keys), bench.random(keys)};
  kernels::Qkv dqkv{bench.blank(queries), bench.blank(keys), bench.blank(keys)};
  const QkvValues inputs{bench.read(qkv.q), bench.read(qkv.k), bench.read(qkv.v)};
  if (c.packed) {
    qkv = bench.tensor(side_by_side(inputs, queries.rows()), both, bench.dtype());
    dqkv = bench.blank(both);
  }
  kernels::AttentionSettings settings = c.settings;
  if (!c.documents.empty()) settings.documents = bench.ids(c.documents).reshape({e.batch, e.keys});
  const Tensor dy = bench.random(queries);
  const Tensor y = bench.blank(queries);
  const Tensor log_sum_exp = bench.blank({e.batch, e.heads, e.length}, kFp32);
  kernels::attention(bench.backend(), y, log_sum_exp, qkv, settings);
  kernels::attention_backward(bench.backend(), dqkv, dy, y, log_sum_exp, qkv, settings);

  const auto expected = Reference(bench, c).run(inputs, bench.read(dy));
  // Scores of up to about 5 carry fp32 errors near 1e-6, which the exponential makes relative ones. Beyond that, y is
  // rounded to its dtype before backward reads it, and so may the probabilities be, where they weigh values up to 4.
  // A key or a value sums the independent errors of the queries that share it.
  const double rounding = roundoff(bench.dtype());
  const int64_t sharers = e.group_size * (e.length > e.keys ? ceil_div(e.length, e.keys) : 1);
  const double gradient_error = (1e-5 + 8 * rounding) * std::sqrt(sharers);
  EXPECT_TRUE(bench.holds(log_sum_exp, expected.log_sum_exp, 3e-6));
  EXPECT_TRUE(bench.holds(y, expected.y, 3e-6 + 4 * rounding));
  if (c.packed) {
    EXPECT_TRUE(bench.holds(dqkv.packed, side_by_side(expected.dqkv, queries.rows()), gradient_error));
    return;
  }
  EXPECT_TRUE(bench.holds(dqkv.q, expected.dqkv[0], gradient_error));
  EXPECT_TRUE(bench.holds(dqkv.k, expected.dqkv[1], gradient_error));
  EXPECT_TRUE(bench.holds(dqkv.v, expected.dqkv[2], gradient_error));
}

void check_attention(Workbench& bench, Extents extents, const kernels::DropoutMask& mask) {
  check_attention(bench, {extents, {mask}});
}

/// The sizes lie around those of vectors, blocks and tiles.
AttentionCase random_attention_case(uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto pick = [&](std::initializer_list<int64_t> choices) { return choices.begin()[random() % choices.size()]; };
  const auto one_in = [&](uint64_t count) { return random() % count == 0; };
  const auto length = [&] { return pick({1, 2, 7, 17, 63, 64, 65, 100, 129, 150}); };
  AttentionCase c{{pick({1, 2}), length(), 1, pick({3, 8, 8})}};
  Extents& e = c.extents;
  e.group_size = pick({1, 1, 2});
  e.heads = e.group_size * (e.batch == 1 ? pick({1, 2}) : 1);
  if (one_in(2)) e.keys = length();
  c.settings.causal = one_in(2);
  if (one_in(2)) c.settings.window = pick({1, 2, 9, 16, 64, 70, 1000});
  if (one_in(3)) c.settings.scale = 0.2f;
  if (one_in(5)) c.settings.dropout = {0.25f, seed, 1000};
  const bool has_documents = one_in(3);
  if (e.length > e.keys && (c.settings.causal || c.settings.window || has_documents)) std::swap(e.length, e.keys);
  c.packed = e.length == e.keys && one_in(2);
  // Two ids take turns, so documents that are apart share one.
  for (int32_t id = 0; has_documents && std::ssize(c.documents) < e.batch * e.keys; id = 1 - id) {
    c.documents.resize(std::min(std::ssize(c.documents) + pick({1, 5, 30, 64, 90}), e.batch * e.keys), id);
  }
  return c;
}

TEST_F(Fp32Kernel, TheAttentionReferenceMatchesFiniteDifferences) {
  const AttentionCase c{{2, 4, 4, 3, 2, 5}, {{0.3f, 7}, false, 0.4f, 3}, {0, 0, 0, 0, 1, 2, 2, 3, 3, 3}};
  const Reference reference(*this, c);
  const QkvValues qkv{read(random(c.query_shape())), read(random(c.key_shape())), read(random(c.key_shape()))};
  const Values dy = read(random(c.query_shape()));
  for (const int part : {0, 1, 2}) {
    const auto loss = [&](const Values& at) {
      QkvValues moved = qkv;
      moved[part] = at;
      return dot(dy, reference.run(moved, dy).y);
    };
    EXPECT_TRUE(agree(reference.run(qkv, dy).dqkv[part], numeric_gradient(qkv[part], loss), 0, 1e-8)) << part;
  }
}

TEST_P(Kernel, AttentionMatchesTheReferenceWithRandomOptions) {
  constexpr uint64_t kCases = 20;  // Each layout has its own.
  const uint64_t layout = 2 * static_cast<uint64_t>(dtype()) + (GetParam().aligned ? 1 : 0);
  for (uint64_t i = 0; i < kCases; ++i) check_attention(*this, random_attention_case(layout * kCases + i));
}

/// The last two leave the first keys unseen, and the first two take several tiles on a GPU, or its fused kernels.
TEST_P(Kernel, AttentionSlidesAWindowOverLongSequences) {
  check_attention(*this, {{1, 270, 1, 8}, {.window = 21}});
  check_attention(*this, {{1, 270, 1, 2}, {.causal = false, .window = 21}});
  check_attention(*this, {{1, 3, 2, 8, 2, 300}, {.window = 70}, {}, false});
  check_attention(*this, {{1, 131, 1, 2, 1, 300}, {.causal = false, .window = 5}, {}, false});
}

/// The last has heads that are wider than a GPU's block.
TEST_P(Kernel, AttentionDecodesOneQueryOverAnyNumberOfKeys) {
  for (const int64_t keys : {1, 64, 65, 200}) check_attention(*this, {{2, 1, 4, 5, 2, keys}, {}, {}, false});
  check_attention(*this, {{1, 1, 2, 40, 1, 200}, {.window = 70}, {}, false});
  check_attention(*this, {{1, 1, 1, 260, 1, 3}, {}, {}, false});
}

/// On the emulated GPU, half types take these to the fused kernels: all documents at once, or one by one.
TEST_P(Kernel, AttentionStaysWithinDocumentsOfKnownLengths) {
  const auto check = [&](Extents extents, const std::vector<int64_t>& lengths, kernels::AttentionSettings settings,
                         bool packed) {
    AttentionCase c{extents, std::move(settings), {}, packed};
    c.settings.document_lengths = lengths;
    for (int32_t id = 0; id < std::ssize(lengths); ++id) c.documents.resize(c.documents.size() + lengths[id], id);
    check_attention(*this, c);
  };
  check({1, 201, 2, 8}, {3, 130, 1, 67}, {}, true);
  check({1, 45, 4, 8, 2}, {1, 2, 3, 4, 5, 6, 7, 8, 9}, {.window = 4}, false);
  check({1, 40, 1, 8}, {7, 33}, {.causal = false}, false);
  check({1, 21, 2, 8}, {21}, {}, true);
  check({1, 300, 1, 3}, {100, 40, 70, 90}, {.dropout = {0.25f, 5, 0}}, true);
  check({1, 2, 1, 8, 1, 12}, {9, 3}, {}, false);
}

/// On the emulated GPU these are fused: with no padding, with masked padding, and in pieces.
TEST_P(Kernel, CrossAttentionTakesAnyTwoLengths) {
  for (const Extents extents :
       {Extents{1, 5, 2, 8, 2, 128}, {1, 130, 1, 8, 1, 9}, {2, 3, 3, 8, 1, 129}, {2, 0, 2, 8, 1, 3}}) {
    check_attention(*this, {extents, {.causal = false}, {}, false});
  }
}

TEST(AttentionFlops, CountTheScoresThatCausalityAndTheWindowLeave) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    AttentionCase c = random_attention_case(seed);
    c.documents.clear();
    const Extents& e = c.extents;
    int64_t scores = 0;
    for (int64_t i = 0; i < e.length * e.keys; ++i) scores += c.sees(0, i / e.keys, i % e.keys) ? 1 : 0;
    const kernels::call::AttentionShape shape{.batch = e.batch,
                                              .queries = e.length,
                                              .keys = e.keys,
                                              .heads = e.heads,
                                              .head_size = e.head_size,
                                              .causal = c.settings.causal,
                                              .window = c.settings.window.value_or(0)};
    EXPECT_EQ(shape.matmul_flops(), static_cast<double>(2 * e.batch * e.heads * e.head_size * scores)) << c;
  }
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
