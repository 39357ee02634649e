// Optimizers that a user writes, element-wise and on whole matrices, beside the same rules in fp64.
#include <atomic>
#include <cmath>

#include "examples/extending/optimizers.h"
#include "fsdp/nn.h"
#include "platform/dry_platform.h"
#include "runtime/hash.h"
#include "sharding/checkpoint/checkpoint_writer.h"
#include "sharding/flat_parameter.h"
#include "sharding/memory_use.h"
#include "sharding/slots.h"
#include "tests/support/jobs.h"
#include "tests/support/ranks.h"
#include "tests/support/state.h"

namespace fsdp::update_test {
namespace {

using example::Lion;
using example::NormalizedSgd;
using test::fails_with;
using test::Rank;
using test::run_ranks;
using test::State;

/// One Newton-Schulz step on the momentum, which needs matmuls of the whole matrix.
struct Orthogonal {
  static constexpr const char* kName = "Orthogonal";
  static constexpr std::array kState{"momentum"};
  float lr = 0.5;

  void update_matrix(nn::ParameterUpdate& p) const {
    p.state("momentum") = 0.75 * p.state("momentum") + p.grad;
    const nn::Variable x = p.state("momentum") * rsqrt(sum(square(p.state("momentum"))));
    p.weight = p.weight - lr * (1.5 * x - 0.5 * matmul(x, matmul(transpose(x, 0, 1), x)));
  }
};

/// It has more state than AdamW, counts its steps, swaps its arrays, and would make NaN of the padding's zeros.
struct Lagging {
  static constexpr const char* kName = "Lagging";
  static constexpr std::array kState{"last", "before_last", "squares"};
  double lr = 0.1;

  void update(nn::ParameterUpdate& p) const {
    p.state("squares") = p.state("squares") + square(p.grad);
    p.state("before_last") = std::exchange(p.state("last"), p.weight);
    p.weight =
        p.weight - lr / static_cast<double>(p.step) * p.grad / sqrt(p.state("squares")) + 0.25 * p.state("before_last");
  }
};

constexpr Lion kLion{.lr = 0.01, .weight_decay = 0.5};
constexpr NormalizedSgd kNormalized;
constexpr Sgd kSgd{.lr = 0.1, .momentum = 0.5};
constexpr int kMicroBatches = 5, kSteps = 4;
constexpr float kLossScale = 4, kMaxNorm = 20;

enum Rule : uint8_t { kByLion, kByOrthogonal, kByNormalized, kByLagging, kBySgd };

struct Weight {
  ParameterSpec spec;
  Rule rule;
};

/// All rules share each of two flat parameters. The first `kFirstUnit` weights make up one.
constexpr size_t kFirstUnit = 8;
const std::vector<Weight>& weights() {
  const Init init = Init::uniform(2);  // A GPU and its host draw these alike. Normal ones round differently.
  static const std::vector<Weight> all{{{"table", {37, 29}, init, true, {"head"}}, kByLion},
                                       {{"scalar", {}, init}, kByLion},
                                       {{"tall", {41, 7}, init}, kByOrthogonal},
                                       {{"fused", {9}, init}, kBySgd},
                                       {{"empty", {0}, init}, kByLion},
                                       {{"frozen", {5, 3}, init, false}, kByLion},
                                       {{"rare lagging", {130}, init}, kByLagging},
                                       {{"cube", {3, 5, 7}, init}, kByNormalized},
                                       {{"never", {2, 2}, init}, kByLion},
                                       {{"rare matrix", {3, 3}, init}, kByOrthogonal},
                                       {{"wide", {19, 53}, init}, kByOrthogonal},
                                       {{"cell", {1, 1}, init}, kByOrthogonal},
                                       {{"lagging", {301}, init}, kByLagging},
                                       {{"bias", {3}, init}, kByLion}};
  return all;
}

bool has_gradient(const ParameterSpec& spec, int step) {
  return spec.trainable && spec.name != "never" && (!spec.name.starts_with("rare") || step % 2 == 0);
}

/// Each gradient keeps its sign within a step, so that its sum over the micro-batches does not cancel.
std::vector<float> gradient_of(const ParameterSpec& spec, int step, int micro_batch) {
  const uint64_t key = derive_key(step, spec.name);
  std::vector<float> values = test::random_floats(spec.shape.numel(), derive_key(key, micro_batch));
  const std::vector<float> signs = test::random_floats(spec.shape.numel(), key);
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::copysign(values[i], signs[i]);
  return values;
}

/// The rate of every group halves for the last step.
double rate_factor(int step) { return step == kSteps ? 0.5 : 1; }

struct ModelOptions {
  int shard_size = 0;
  Offload offload = Offload::kNone;
  DType dtype = DType::kFloat32;
  UpdateRule first_rule = kLion;
};

class Model {
 public:
  explicit Model(const Rank& rank, const ModelOptions& options = {})
      : engine(rank.backend, rank.communicator,
               {.gradients = EngineOptions::Combine::kSum,
                .shard_size = options.shard_size,
                .offload = {.to = options.offload, .threads = 1, .chunk_numel = 128}}),
        optimizer(engine, declare(options)) {}

  void backward(int step, float poison = 0) {
    const int ranks = engine.host().size();
    for (int first = 0; first < kMicroBatches; first += ranks) {
      const int micro_batch = first + engine.host().rank();
      for (const ParameterId id : engine.parameters()) {
        const ParameterSpec& spec = engine.spec(id);
        if (micro_batch >= kMicroBatches || !has_gradient(spec, step)) continue;
        std::vector<float> values = gradient_of(spec, step, micro_batch);
        if (spec.name == "bias" && micro_batch == 1) values[0] += poison;
        kernels::copy(engine.backend(), engine.grad(id), to_device(engine.backend().device(), values, spec.shape));
      }
      for (const int unit : {0, 1}) engine.reduce(UnitId{unit});
      engine.finish_backward();
    }
  }

  void train(int first, int last) {
    for (int step = first; step <= last; ++step) {
      for (size_t group = 0; group < optimizer.rules().size(); ++group) {
        optimizer.set_lr(group, optimizer.rules()[group].lr() * rate_factor(step));
      }
      backward(step);
      optimizer.step(kMaxNorm, Norm::kTwo, kLossScale);
      optimizer.zero_grad();
    }
  }

  /// The weights, the optimizer's state and its step counts, whole.
  State state() {
    State all = test::full_state(engine);
    Staging staging;
    for (const Slot& slot : optimizer_slots(optimizer)) {
      broadcast_slot(engine, slot, staging, [&](int64_t /*first*/, const Tensor& values) {
        std::vector<float>& whole = all[slot.names.front()];
        if (slot.dtype == DType::kInt64) return whole.push_back(static_cast<float>(values.values<int64_t>()[0]));
        whole.insert(whole.end(), values.values<float>().begin(), values.values<float>().end());
      });
    }
    return all;
  }

  Engine engine;
  Optimizer optimizer;

 private:
  std::vector<ParameterGroup> declare(const ModelOptions& options) {
    std::vector<ParameterGroup> groups{{options.first_rule}, {Orthogonal{}}, {kNormalized}, {Lagging{}}, {kSgd}};
    std::array<UnitSpec, 2> units{{{"first"}, {"second"}}};
    for (size_t i = 0; i < weights().size(); ++i) {
      units.at(i < kFirstUnit ? 0 : 1).parameters.push_back(weights()[i].spec);
      groups[weights()[i].rule].parameters.push_back(ParameterId{static_cast<int>(i)});
    }
    for (UnitSpec& unit : units) {
      unit.precision = {options.dtype, DType::kFloat32};
      engine.add_unit(unit);
    }
    return groups;
  }
};

using Doubles = std::vector<double>;

double norm_of(const Doubles& values) {
  double norm = 0;
  for (const double value : values) norm = std::hypot(norm, value);
  return norm;
}

/// One parameter, whole and in fp64.
struct Exact {
  void step(const Weight& weight, const Doubles& grad, double factor) {
    ++steps;
    if (weight.rule == kByLion) return lion(grad, kLion.lr * factor);
    if (weight.rule == kByLagging) return lagging(grad, Lagging{}.lr * factor);
    const double keep = weight.rule == kBySgd ? kSgd.momentum : weight.rule == kByNormalized ? 0.9 : 0.75;
    for (size_t i = 0; i < w.size(); ++i) m[i] = keep * m[i] + grad[i];
    if (weight.rule == kByOrthogonal) return orthogonal(weight.spec.shape[1], Orthogonal{}.lr * factor);
    const double rate = factor * (weight.rule == kBySgd ? kSgd.lr : kNormalized.lr / norm_of(m));
    for (size_t i = 0; i < w.size(); ++i) w[i] -= rate * m[i];
  }

  void lion(const Doubles& grad, double lr) {
    for (size_t i = 0; i < w.size(); ++i) {
      w[i] -= lr * (kLion.weight_decay * w[i] + std::copysign(1.0, kLion.beta1 * m[i] + (1 - kLion.beta1) * grad[i]));
      m[i] += (1 - kLion.beta2) * (grad[i] - m[i]);
    }
  }

  void lagging(const Doubles& grad, double lr) {
    const Doubles before_last = std::exchange(m, w);
    for (size_t i = 0; i < w.size(); ++i) {
      squares[i] += grad[i] * grad[i];
      w[i] += 0.25 * before_last[i] - lr / steps * grad[i] / std::sqrt(squares[i]);
    }
  }

  void orthogonal(size_t columns, double lr) {
    const double norm = norm_of(m);
    for (size_t i = 0; i < w.size(); ++i) {
      double cubed = 0;  // Element i of m m^T m, in which element j of m is transposed.
      for (size_t j = 0; j < w.size(); ++j) {
        cubed += m[i / columns * columns + j % columns] * m[j] * m[j / columns * columns + i % columns];
      }
      w[i] -= lr * (1.5 * m[i] / norm - 0.5 * cubed / std::pow(norm, 3));
    }
  }

  Doubles w;
  Doubles m = Doubles(w.size()), squares = m;
  int steps = 0;
};

std::map<std::string, Exact> train_exactly(const State& initial) {
  std::map<std::string, Exact> exact;
  for (const auto& [name, values] : initial) exact.emplace(name, Exact{{values.begin(), values.end()}});
  for (int step = 1; step <= kSteps; ++step) {
    std::map<std::string, Doubles> grads;
    double norm = 0;
    for (const auto& [spec, rule] : weights()) {
      if (!has_gradient(spec, step) || spec.shape.numel() == 0) continue;
      Doubles& sum = grads[spec.name] = Doubles(spec.shape.numel());
      for (int micro_batch = 0; micro_batch < kMicroBatches; ++micro_batch) {
        const std::vector<float> values = gradient_of(spec, step, micro_batch);
        for (size_t i = 0; i < sum.size(); ++i) sum[i] += values[i] / kLossScale;
      }
      norm = std::hypot(norm, norm_of(sum));
    }
    EXPECT_GT(norm, kMaxNorm);
    for (const Weight& weight : weights()) {
      if (!grads.contains(weight.spec.name)) continue;
      for (double& value : grads[weight.spec.name]) value *= kMaxNorm / (norm + 1e-6);
      exact.at(weight.spec.name).step(weight, grads[weight.spec.name], rate_factor(step));
    }
  }
  return exact;
}

/// Trains for all steps, compares with fp64, and returns the state.
State train_beside_fp64(int ranks, const ModelOptions& options = {}) {
  State initial, trained;
  run_ranks(ranks, [&](const Rank& rank) {
    Model model(rank, options);
    State before = test::full_state(model.engine);
    model.train(1, kSteps);
    State after = model.state();
    if (rank.index() == ranks - 1) std::tie(initial, trained) = std::pair(std::move(before), std::move(after));
  });
  const std::map<std::string, Exact> exact = train_exactly(initial);
  for (const auto& [name, parameter] : exact) {
    EXPECT_TRUE(test::all_close(trained.at(name), parameter.w, 1e-6, 2e-6)) << name;  // Four steps' rounding in fp32.
  }
  EXPECT_TRUE(test::all_close(trained.at("table/Lion/exp_avg"), exact.at("table").m, 1e-5, 1e-8));
  EXPECT_TRUE(test::all_close(trained.at("wide/Orthogonal/momentum"), exact.at("wide").m, 1e-5, 1e-6));
  EXPECT_EQ(trained.at("rare lagging/Lagging/step"), std::vector<float>{2});
  EXPECT_EQ(trained.at("never/Lion/step"), std::vector<float>{0});
  EXPECT_EQ(trained.at("fused/step"), std::vector<float>{kSteps});
  for (const char* name : {"never", "frozen"}) EXPECT_TRUE(test::same_bits(trained.at(name), initial.at(name)));
  return trained;
}

/// A GPU's host runs SGD when it is offloaded, and may round otherwise. A user's rule stays on the device.
State without_sgd(State state) {
  std::erase_if(state, [](const auto& entry) { return entry.first.starts_with("fused"); });
  return state;
}

TEST(UserRule, MatchesFp64WithTheSameBitsOnAnyNumberOfRanks) {
  const State alone = train_beside_fp64(1);
  for (const int ranks : {2, 3, 5}) EXPECT_TRUE(test::states_identical(train_beside_fp64(ranks), alone)) << ranks;
}

TEST(UserRule, GivesTheSameBitsUnderEachOffload) {
  const State resident = without_sgd(train_beside_fp64(1));
  EXPECT_TRUE(test::states_identical(without_sgd(train_beside_fp64(2, {.offload = Offload::kHost})), resident));
  EXPECT_TRUE(test::states_identical(without_sgd(train_beside_fp64(3, {.offload = Offload::kDisk})), resident));
}

TEST(UserRule, MatchesFp64UnderHybridSharding) {
  train_beside_fp64(4, {.shard_size = 2});
  train_beside_fp64(2, {.shard_size = 1});
}

TEST(UserRule, KeepsTheHalfPrecisionCopyCurrentAndThePaddingZero) {
  for (const Offload offload : {Offload::kNone, Offload::kDisk}) {
    run_ranks(2, [&](const Rank& rank) {
      Model model(rank, {.offload = offload, .dtype = DType::kBFloat16});
      model.train(1, 2);
      const State masters = test::full_state(model.engine);
      for (const ParameterId id : model.engine.parameters()) {
        const ParameterSpec& spec = model.engine.spec(id);
        const Lease lease = model.engine.acquire(model.engine.unit_of(id), Phase::kForward);
        if (spec.shape.numel() == 0) continue;
        const Tensor wide = Tensor::empty(rank.device(), spec.shape, DType::kFloat32);
        kernels::copy(rank.backend, wide, model.engine.parameter(id));
        const Doubles master(masters.at(spec.name).begin(), masters.at(spec.name).end());
        EXPECT_TRUE(test::all_close(to_host<float>(rank.device(), wide), master, 0x1p-8, 0)) << spec.name;
      }
      for (const auto& flat : model.engine.flat_parameters()) {
        std::vector<float> shard(flat->layout().shard_numel());
        model.engine.offloader().load(Tensor::borrow(shard), flat->shard(), 0);
        int64_t padding = std::ssize(shard);
        for (int member = 0; member < flat->layout().members(); ++member) padding -= flat->own_piece(member).numel;
        EXPECT_EQ(std::ranges::count(shard, 0.0F), padding);
      }
    });
  }
}

TEST(UserRule, AStepWhoseNormIsNotFiniteChangesNothing) {
  run_ranks(3, [](const Rank& rank) {
    Model model(rank);
    for (const float poison : {INFINITY, NAN}) {
      const State before = model.state();
      model.backward(2, poison);
      EXPECT_FALSE(std::isfinite(to_host<float>(rank.device(), model.optimizer.step(INFINITY))[0]));
      model.optimizer.zero_grad();
      EXPECT_TRUE(test::states_identical(model.state(), before));
      model.train(1, 1);
    }
  });
}

/// Its state has the same name as Lion's.
struct Signum {
  static constexpr const char* kName = "Signum";
  static constexpr std::array kState{"exp_avg"};
  double lr = 1;
  void update(nn::ParameterUpdate& p) const { p.weight = p.weight - lr * sign(p.grad); }
};

TEST(UserRule, ResumesOnOtherRanksToTheSameBitsAndRefusesAnotherRulesCheckpoint) {
  const test::ScratchFolder folder;
  const CheckpointSeries series(folder.path());
  run_ranks(3, [&](const Rank& rank) {
    Model model(rank);
    model.train(1, 2);
    CheckpointWriter writer(model.engine, series);
    writer.save(2, &model.optimizer);
    writer.wait();
  });
  const State unbroken = without_sgd(train_beside_fp64(1));
  run_ranks(2, [&](const Rank& rank) {
    const Checkpoint checkpoint(series.committed(2));
    Model model(rank, {.offload = Offload::kDisk});
    checkpoint.load(model.engine, &model.optimizer);
    model.train(3, kSteps);
    EXPECT_TRUE(test::states_identical(without_sgd(model.state()), unbroken));

    for (const UpdateRule& rule : std::vector<UpdateRule>{Signum{}, Sgd{}}) {
      Model other(rank, {.first_rule = rule});
      EXPECT_TRUE(fails_with([&] { checkpoint.load(other.engine, &other.optimizer); },
                             {"lacks 'table/", "holds 'bias/Lion/exp_avg'", "same model and optimizer"}));
    }
  });
}

/// Returns what a rank holds after two steps on parameters that are large enough to have pool segments of their own.
/// Rank 0 holds none of Lion's parameter, and only one rank owns the largest matrix.
MemoryUse memory_after_steps(Backend& backend, Communicator& ranks, Offload offload) {
  Engine engine(backend, ranks, {.offload = {.to = offload, .threads = 1, .chunk_numel = 1 << 14}});
  engine.add_unit({"unit", {{"fused", {50000}}, {"large", {150, 140}}, {"small", {9, 5}}, {"lion", {70001}}}});
  Optimizer optimizer(
      engine, {{kSgd, {ParameterId{0}}}, {kNormalized, {ParameterId{1}, ParameterId{2}}}, {kLion, {ParameterId{3}}}});
  for (int step = 0; step < 2; ++step) {
    for (const ParameterId id : engine.parameters()) kernels::fill(backend, engine.grad(id).tensor, 1);
    engine.reduce(UnitId{0});
    engine.finish_backward();
    optimizer.step(1);
    optimizer.zero_grad();
  }
  return memory_use_of(engine);
}

TEST(UserRule, TakesOnEveryRankTheMemoryThatADryRunPlans) {
  const Space space = test::device_under_test() == DeviceChoice::kCpu ? Space::kHost : Space::kDevice;
  DryJob job = DryJob::on(space, 3, 1, 1, true);
  job.ranks.background = true;
  for (const Offload offload : {Offload::kNone, Offload::kDisk}) {
    const Platform dry = open_dry_platform(job, job.rates(false));
    const MemoryUse plan = memory_after_steps(*dry.backend, *dry.communicator, offload);
    run_ranks(3, [&](const Rank& rank) {
      const MemoryUse use = memory_after_steps(rank.backend, rank.communicator, offload);
      EXPECT_EQ(use.device.activations, plan.device.activations);
      EXPECT_EQ(use.device.total() - use.device.workspaces, plan.device.total() - plan.device.workspaces);
      // A plan gives each rank a GPU. Ranks that share one reduce through the host, and need no buffers for NCCL.
      EXPECT_LE(use.device.workspaces, plan.device.workspaces);
      EXPECT_TRUE(space == Space::kDevice || use.device.workspaces == plan.device.workspaces);
      EXPECT_EQ(use.host.total(), plan.host.total());
      EXPECT_EQ(use.disk.total(), plan.disk.total());
    });
  }
}

TEST(HostUserRule, NeedsTemporariesOfAChunkHoweverLargeTheParameter) {
  const auto temporaries = [](int64_t numel) {
    const DryJob job = DryJob::on(Space::kDevice, 1, 1, 1, false);
    const Platform dry = open_dry_platform(job, job.rates(false));
    Engine engine(*dry.backend, *dry.communicator);
    engine.add_unit({"unit", {{"w", {numel}}}});
    Optimizer optimizer(engine, kLion);
    engine.grad(ParameterId{0});
    engine.reduce(UnitId{0});
    engine.finish_backward();
    optimizer.step(1);
    EXPECT_EQ(memory_use_of(engine).device.optimizer, 4 * numel);
    return memory_use_of(engine).device.activations;
  };
  EXPECT_EQ(temporaries(1 << 30), temporaries(1 << 23));
  EXPECT_LT(temporaries(1 << 23), 160 << 20);
}

/// Runs any update, which is no number, so the rule lists its own settings.
struct Scripted {
  static constexpr const char* kName = "Scripted";
  std::function<void(nn::ParameterUpdate&)> script;
  double lr = 0;

  std::string settings() const { return "a script"; }
  void update(nn::ParameterUpdate& p) const { script(p); }
};

struct ScriptedOnMatrices {
  static constexpr const char* kName = "Scripted";
  std::function<void(nn::ParameterUpdate&)> script;
  double lr = 0;

  std::string settings() const { return "a script"; }
  void update_matrix(nn::ParameterUpdate& p) const { script(p); }
};

TEST(UserRule, AnExceptionOnOneRankEndsTheJobOnAll) {
  for (const bool matrices : {false, true}) {
    std::atomic<int> told = 0;
    const auto train = [&](const Rank& rank) {
      const auto script = [&](nn::ParameterUpdate& p) {
        if (p.step == 3 && rank.index() == 1) throw std::runtime_error("my rule broke");
      };
      Model model(rank, {.first_rule = matrices ? UpdateRule(ScriptedOnMatrices{script}) : Scripted{script}});
      try {
        model.train(1, kSteps);
      } catch (const std::runtime_error& error) {  // Even a rank that handles it cannot leave the others waiting.
        const std::string what = error.what();
        EXPECT_EQ(what == "my rule broke", rank.index() == 1);
        if (what == "rank 1 reports: in the optimizer Scripted at step 3: my rule broke") ++told;
      }
    };
    run_ranks(3, train);
    EXPECT_EQ(told, 2);
  }
}

struct Misnamed {
  static constexpr const char* kName = "Misnamed";
  static constexpr std::array kState{"step"};
  double lr = 1;
  void update(nn::ParameterUpdate& /*p*/) const {}
};

TEST(UserRule, MistakesAreRefusedWhenTheRuleIsAdded) {
  run_ranks(1, [](const Rank& rank) {
    Engine engine(rank.backend, rank.communicator);
    engine.add_unit({"unit", {{"w", {3}}}});
    const auto refused = [&](const UpdateRule& rule, const std::vector<std::string_view>& parts) {
      return fails_with([&] { const Optimizer optimizer(engine, rule); }, parts);
    };
    using Update = nn::ParameterUpdate;
    EXPECT_TRUE(refused(Scripted{[](Update& p) { p.weight = p.weight - p.grad / sum(abs(p.grad)); }},
                        {"not element-wise", "update_matrix"}));
    EXPECT_TRUE(refused(Scripted{[](Update& p) { p.state("typo"); }}, {"'typo'", "kState"}));
    EXPECT_TRUE(refused(Scripted{[](Update& p) { p.weight = sum(p.weight); }}, {"weight", "must stay fp32 [200]"}));
    EXPECT_TRUE(refused(Scripted{[](Update& p) { p.weight = cast(p.weight, DType::kBFloat16); }}, {"bf16"}));
    EXPECT_TRUE(refused(Misnamed{}, {"Misnamed", "'step'"}));
    EXPECT_TRUE(refused(Lion{.lr = -1}, {"learning rate"}));
  });
}

TEST(UserRule, AJobShowsItsStateAndRefusesRanksThatDisagreeAboutIt) {
  test::run_jobs(2, [](Job& job) {
    nn::JobContext context(job);
    const auto model = nn::make<nn::Linear>(3, 1, nn::LinearOptions{.bias = false, .init = Init::constant(1)});
    nn::fully_shard(model, context);
    job.add_optimizer(Lion{.lr = job.rank() == 0 ? 0.5 : 0.25, .beta2 = 0.5});
    const std::vector<float> x{2, job.rank() == 0 ? 1.0F : -9.0F, 0};
    sum(model(nn::Variable(context, x, {1, 3}))).backward();
    EXPECT_TRUE(fails_with([&] { job.step(); }, {"disagree", "Lion(0.5, 0.9, 0.5, 0)", "Lion(0.25, 0.9, 0.5, 0)"}));

    job.set_lr(0.125);
    job.step();
    const StateDict weights = job.full_state_dict(), state = job.full_state_dict(StateOf::kOptimizer);
    EXPECT_TRUE(test::same_bits(weights.at("weight").values(), std::vector<float>{0.875, 1.125, 1}));
    EXPECT_TRUE(test::same_bits(state.at("weight/Lion/exp_avg").values(), std::vector<float>{1, -2, 0}));
    EXPECT_EQ(state.at("weight/Lion/step").values<int64_t>()[0], 1);
    EXPECT_TRUE(job.load_state_dict(state, StateOf::kOptimizer).missing.empty());
  });
}

TEST(HostUpdateRule, CopiesAndDescribesAnyRule) {
  const UpdateRule lion = kLion;
  UpdateRule other = lion.without_weight_decay();
  other.set_lr(2);
  EXPECT_EQ(lion.describe(), "Lion(0.01, 0.9, 0.99, 0.5)");
  EXPECT_EQ(other.describe(), "Lion(2, 0.9, 0.99, 0)");
  EXPECT_EQ(other.target<Lion>()->lr, 2);
  EXPECT_EQ(other.target<AdamW>(), nullptr);
  EXPECT_EQ(UpdateRule().describe(), "AdamW(0.001, 0.9, 0.999, 1e-08, 0.01)");
  EXPECT_EQ(UpdateRule(Orthogonal{}).without_weight_decay().weight_decay(), std::nullopt);
  EXPECT_EQ(UpdateRule(Scripted{}).describe(), "Scripted(a script)");
}

}  // namespace
}  // namespace fsdp::update_test
