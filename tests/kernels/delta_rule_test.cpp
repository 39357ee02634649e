// The chunked kernels against the recurrence itself, a token at a time and in fp64.
#include "kernels/delta_rule/delta_rule.h"

#include <cmath>
#include <numeric>

#include "kernels/cpu/backend.h"
#include "tests/kernels/documents.h"
#include "tests/kernels/workspace_watch.h"

namespace fsdp::test {
namespace {

struct DeltaSizes {
  int64_t keys() const { return key_heads * key_size; }
  int64_t width() const { return 2 * keys() + value_heads * value_size; }

  int64_t key_heads = 2, value_heads = 4, key_size = 6, value_size = 10;
};

struct DeltaValues {
  Values qkv, log_decay, beta;
};

/// One value head. Forward keeps the state before every token, for backward.
class Recurrence {
 public:
  Recurrence(const DeltaSizes& sizes, const DeltaValues& x, int64_t head) : s_(sizes), x_(x), head_(head) {}

  void forward(Values& y, const std::vector<int32_t>& positions) {
    Values state;
    for (int64_t t = 0; t < std::ssize(positions); ++t) {
      if (positions[t] == 0) state.assign(s_.key_size * s_.value_size, 0);
      for (double& element : state) element *= std::exp(x_.log_decay[gate(t)]);
      Token& now = tokens_.emplace_back(Token{.q = unit(query(t)), .k = unit(key(t)), .decayed = state});
      now.error = tabulate(s_.value_size, [&](int64_t j) { return x_.qkv[value(t) + j]; });
      each([&](int64_t i, int64_t j, int64_t at) { now.error[j] -= now.k[i] * state[at]; });
      each([&](int64_t i, int64_t j, int64_t at) { state[at] += now.k[i] * x_.beta[gate(t)] * now.error[j]; });
      each([&](int64_t i, int64_t j, int64_t at) { y[output(t) + j] += now.q[i] * scale() * state[at]; });
    }
  }

  void backward(DeltaValues& dx, const Values& dy, const std::vector<int32_t>& positions) const {
    Values dstate(s_.key_size * s_.value_size);
    for (int64_t t = std::ssize(positions) - 1; t >= 0; --t) {
      const Token& now = tokens_[t];
      const double beta = x_.beta[gate(t)];
      Values dq(s_.key_size), dk(s_.key_size), dupdate(s_.value_size);
      each([&](int64_t i, int64_t j, int64_t at) {
        dq[i] += scale() * dy[output(t) + j] * (now.decayed[at] + now.k[i] * beta * now.error[j]);
        dstate[at] += now.q[i] * scale() * dy[output(t) + j];
        dk[i] += dstate[at] * beta * now.error[j];
        dupdate[j] += dstate[at] * now.k[i];
      });
      dx.beta[gate(t)] = dot(dupdate, now.error);
      each([&](int64_t i, int64_t j, int64_t at) {
        dx.qkv[value(t) + j] = beta * dupdate[j];
        dk[i] -= beta * dupdate[j] * now.decayed[at];
        dstate[at] -= now.k[i] * beta * dupdate[j];
      });
      dx.log_decay[gate(t)] = dot(dstate, now.decayed);
      for (double& element : dstate) element *= positions[t] == 0 ? 0 : std::exp(x_.log_decay[gate(t)]);
      for (int64_t i = 0; i < s_.key_size; ++i) {
        dx.qkv[query(t) + i] += (dq[i] - now.q[i] * dot(dq, now.q)) / norm(query(t));
        dx.qkv[key(t) + i] += (dk[i] - now.k[i] * dot(dk, now.k)) / norm(key(t));
      }
    }
  }

 private:
  struct Token {
    Values q, k, decayed, error;
  };

  template <class Body>
  void each(const Body& body) const {
    for (int64_t i = 0; i < s_.key_size; ++i) {
      for (int64_t j = 0; j < s_.value_size; ++j) body(i, j, i * s_.value_size + j);
    }
  }

  int64_t query(int64_t t) const { return t * s_.width() + head_ * s_.key_heads / s_.value_heads * s_.key_size; }
  int64_t key(int64_t t) const { return query(t) + s_.keys(); }
  int64_t value(int64_t t) const { return t * s_.width() + 2 * s_.keys() + head_ * s_.value_size; }
  int64_t gate(int64_t t) const { return t * s_.value_heads + head_; }
  int64_t output(int64_t t) const { return gate(t) * s_.value_size; }
  double scale() const { return 1 / std::sqrt(static_cast<double>(s_.key_size)); }
  double norm(int64_t at) const {
    return std::sqrt(std::inner_product(&x_.qkv[at], &x_.qkv[at + s_.key_size], &x_.qkv[at], 1e-6));
  }
  Values unit(int64_t at) const {
    return tabulate(s_.key_size, [&, length = norm(at)](int64_t i) { return x_.qkv[at + i] / length; });
  }

  const DeltaSizes& s_;
  const DeltaValues& x_;
  int64_t head_;
  std::vector<Token> tokens_;
};

struct Recurred {
  Recurred(const DeltaSizes& sizes, const DeltaValues& x, const Values& dy, const std::vector<int32_t>& positions)
      : y(dy.size()), dx{Values(x.qkv.size()), Values(x.beta.size()), Values(x.beta.size())} {
    for (int64_t head = 0; head < sizes.value_heads; ++head) {
      Recurrence recurrence(sizes, x, head);
      recurrence.forward(y, positions);
      recurrence.backward(dx, dy, positions);
    }
  }

  Values y;
  DeltaValues dx;
};

/// Random inputs, and the kernels' results on them.
struct DeltaTrial {
  DeltaTrial(Workbench& on, const DeltaSizes& of, const TokenLayout& layout) : bench(on), sizes(of), tokens(layout) {
    const Shape gates = tokens.shape(sizes.value_heads);
    const auto gate = [&](double (*of_normal)(double)) {
      const Values normal = bench.read(bench.random(gates, kFp32));
      return bench.tensor(tabulate(gates.numel(), [&](int64_t i) { return of_normal(normal[i]); }), gates, kFp32);
    };
    x = {bench.random(tokens.shape(sizes.width())), gate([](double z) { return -0.03 * std::exp(z); }),
         gate([](double z) { return 1 / (1 + std::exp(z)); })};
    dy = bench.random(tokens.shape(sizes.value_heads * sizes.value_size));
  }

  void run() {
    const kernels::DeltaSettings settings{sizes.key_heads, sizes.key_size, tokens.given_positions(bench)};
    y = bench.blank(dy.shape());
    dx = {bench.blank(x.qkv.shape()), bench.blank(x.beta.shape(), kFp32), bench.blank(x.beta.shape(), kFp32)};
    kernels::delta_rule(bench.backend(), y, x, settings);
    kernels::delta_rule_backward(bench.backend(), dx, dy, x, settings);
  }

  DeltaValues read(const kernels::DeltaTensors& from) const {
    return {bench.read(from.qkv), bench.read(from.log_decay), bench.read(from.beta)};
  }
  Recurred expected() const { return {sizes, read(x), bench.read(dy), tokens.positions()}; }

  /// A few dozen roundings in fp32 lie on the way to each result, on terms about as large as the largest result.
  testing::AssertionResult near(const Tensor& actual, const Values& wanted, double largest = 0) const {
    for (const double value : wanted) largest = std::max(largest, std::abs(value));
    return bench.holds(actual, wanted, 4e-6 * largest);
  }

  /// Give `decay_terms` where the gradient of log_decay is far smaller than its terms.
  void check(double decay_terms = 0) {
    SCOPED_TRACE(testing::PrintToString(tokens.lengths));
    run();
    const Recurred wanted = expected();
    EXPECT_TRUE(near(y, wanted.y));
    EXPECT_TRUE(near(dx.qkv, wanted.dx.qkv));
    EXPECT_TRUE(near(dx.log_decay, wanted.dx.log_decay, decay_terms));
    EXPECT_TRUE(near(dx.beta, wanted.dx.beta));
  }

  Workbench& bench;
  DeltaSizes sizes;
  TokenLayout tokens;
  kernels::DeltaTensors x, dx;
  Tensor y, dy;
};

constexpr DeltaSizes kOneGroup{.key_heads = 1, .value_heads = 2};

TEST(CpuDeltaRule, TheRecurrencesGradientsMatchFiniteDifferences) {
  Workbench bench(make_cpu_backend(1), {});
  const DeltaTrial trial(bench, {2, 4, 3, 2}, TokenLayout::packed({4, 3}));
  const DeltaValues x = trial.read(trial.x);
  const Values dy = bench.read(trial.dy);
  for (Values DeltaValues::*input : {&DeltaValues::qkv, &DeltaValues::log_decay, &DeltaValues::beta}) {
    const Values slopes = numeric_gradient(x.*input, [&](const Values& at) {
      DeltaValues moved = x;
      moved.*input = at;
      return dot(dy, Recurred(trial.sizes, moved, dy, trial.tokens.positions()).y);
    });
    EXPECT_TRUE(agree(trial.expected().dx.*input, slopes, 1e-7, 1e-8));
  }
}

TEST_P(Kernel, DeltaRuleMatchesTheRecurrence) {
  for (const TokenLayout& tokens : {TokenLayout::rows(0, 5), TokenLayout::rows(2, 0), TokenLayout::packed({35, 2})}) {
    DeltaTrial(*this, {}, tokens).check();
  }
}

TEST_F(Fp32Kernel, DeltaRuleTakesLengthsAroundItsChunk) {
  for (const int64_t length : {1, 31, 32, 33, 64, 97}) DeltaTrial(*this, {1, 1}, TokenLayout::rows(2, length)).check();
}

TEST_F(Fp32Kernel, DeltaRuleTakesHeadsOfAnySize) {
  for (const DeltaSizes& sizes : {DeltaSizes{1, 3, 2, 1}, DeltaSizes{1, 1, 37, 70}, DeltaSizes{1, 1, 128, 128}}) {
    DeltaTrial(*this, sizes, TokenLayout::rows(1, 66)).check();
  }
}

TEST_F(Fp32Kernel, DeltaRuleGivesADocumentTheSameBitsWhateverItIsPackedWith) {
  DeltaTrial packed(*this, kOneGroup, TokenLayout::packed({1, 1, 29, 70, 32, 33}));
  packed.check();
  DeltaTrial alone(*this, kOneGroup, TokenLayout::rows(1, 70));
  const auto own = [&](const Tensor& all) { return select_tokens(*this, all, 31, 70); };
  alone.x = {own(packed.x.qkv), own(packed.x.log_decay), own(packed.x.beta)};
  alone.dy = own(packed.dy);
  alone.run();
  EXPECT_EQ(read(alone.y), read(own(packed.y)));
  EXPECT_EQ(read(alone.dx.qkv), read(own(packed.dx.qkv)));
  EXPECT_EQ(read(alone.dx.log_decay), read(own(packed.dx.log_decay)));
  EXPECT_EQ(read(alone.dx.beta), read(own(packed.dx.beta)));
}

/// The gradient of A_log is that of log_decay times log_decay, so it must vanish where the decay does.
TEST_F(Fp32Kernel, DeltaRuleStaysExactBesideStronglyNegativeDecays) {
  DeltaTrial trial(*this, kOneGroup, TokenLayout::rows(1, 100));
  Values log_decay = read(trial.x.log_decay);
  const std::array<double, 4> strong{-30, -1e4, -1e30, -kInfinity};
  for (size_t i = 0; i < log_decay.size(); i += 13) log_decay[i] = strong[i % strong.size()];
  trial.x.log_decay = tensor(log_decay, trial.x.log_decay.shape(), kFp32);
  trial.check();
  const Values gradient = read(trial.dx.log_decay);
  for (size_t i = 0; i < log_decay.size(); i += 13) EXPECT_LE(std::abs(gradient[i]), 100 * std::exp(log_decay[i]));
}

/// Equal keys that are written in full, with no decay, are the worst case for the solver. Padding has such keys.
TEST_F(Fp32Kernel, DeltaRuleSolvesAChunkOfEqualKeys) {
  DeltaTrial trial(*this, kOneGroup, TokenLayout::rows(1, 70));
  Values qkv = read(trial.x.qkv);
  for (int64_t t = 1; t < 70; ++t) {
    std::copy_n(&qkv[kOneGroup.keys()], kOneGroup.keys(), &qkv[t * kOneGroup.width() + kOneGroup.keys()]);
  }
  const Shape gates = trial.x.beta.shape();
  trial.x = {tensor(qkv, trial.x.qkv.shape(), kFp32), tensor(Values(gates.numel(), 0), gates, kFp32),
             tensor(Values(gates.numel(), 0.9), gates, kFp32)};
  trial.check(/*decay_terms=*/1);  // Each token erases what the last one wrote, so terms of this size cancel.
}

TEST_P(Kernel, DeltaRuleInPiecesCarriesItsState) {
  const DeltaSizes sizes{1, 2, 34, 33};
  const DeltaTrial trial(*this, sizes, TokenLayout::rows(2, 38));
  const Values expected = trial.expected().y;
  const Shape states{2, sizes.value_heads, sizes.key_size, sizes.value_size};
  const Tensor state = tensor(Values(states.numel()), states, kFp32);
  int64_t first = 0;
  for (const int64_t count : {1, 34, 0, 1, 2}) {
    const auto piece = [&](const Tensor& all) { return select_tokens(*this, all, first, count); };
    const Tensor y = blank(trial.dy.shape().with(1, count));
    kernels::delta_rule(backend(), y, {piece(trial.x.qkv), piece(trial.x.log_decay), piece(trial.x.beta)},
                        {sizes.key_heads, sizes.key_size}, state);
    EXPECT_TRUE(trial.near(y, select_tokens(expected, trial.dy.shape(), first, count))) << "from token " << first;
    first += count;
  }
}

TEST(CpuDeltaRule, GivesTheSameBitsOnAnyNumberOfThreads) {
  std::vector<std::vector<Values>> results;
  for (const int threads : {1, 3}) {
    Workbench bench(watch_workspace(make_cpu_backend(threads), threads), {});
    DeltaTrial trial(bench, {4, 8, 20, 24}, TokenLayout::packed({70, 9}));
    trial.run();
    const DeltaValues dx = trial.read(trial.dx);
    results.push_back({bench.read(trial.y), dx.qkv, dx.log_decay, dx.beta});
  }
  EXPECT_EQ(results[0], results[1]);
}

TEST_F(Fp32Kernel, DeltaRuleRefusesShapesThatDoNotFit) {
  const DeltaTrial trial(*this, {}, TokenLayout::rows(1, 3));
  const auto with = [&](int64_t key_heads, int64_t key_size) {
    return [=, this, &trial] { kernels::delta_rule(backend(), trial.dy, trial.x, {key_heads, key_size}); };
  };
  EXPECT_TRUE(fails_with(with(3, 6), {"divides its 4 value heads", "not 3"}));
  EXPECT_TRUE(fails_with(with(2, 129), {"from 1 to 128", "129"}));
  EXPECT_TRUE(fails_with(with(1, 5), {"width 64", "4 equal value heads"}));
  EXPECT_TRUE(fails_with(with(2, 5), {"y is", "shape of the second's values"}));
}

}  // namespace
}  // namespace fsdp::test
