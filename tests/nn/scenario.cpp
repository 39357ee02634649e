#include "tests/nn/scenario.h"

#include <algorithm>
#include <cmath>

#include "fsdp/core/error.h"
#include "nn/module_access.h"
#include "runtime/hash.h"

namespace fsdp::test {
namespace {

using nn::ModuleAccess;
using nn::Variable;

uint64_t seed_of(const Batch& batch, uint64_t salt) {
  return derive_key(derive_key(derive_key(salt, batch.rank), batch.step), batch.micro_batch);
}

Variable run_forward(const Model& model, const Batch& batch, const Training& training) {
  batch.context.seed_dropout(seed_of(batch, 99), 0);
  const nn::Autocast autocast(batch.context, training.autocast);
  return model.loss(batch);
}

Variable first_value(nn::Context& context, BufferSpec spec, DType floating) {
  spec.values.resize(spec.shape.numel(), spec.values.empty() ? 0 : spec.values.front());
  const auto as = [&]<class T>(T /*type*/) {
    return make_variable(
        context, to_device(context.device(), std::vector<T>(spec.values.begin(), spec.values.end()), spec.shape));
  };
  if (spec.dtype == DType::kFloat32) return nn::cast(as(float()), floating);
  return spec.dtype == DType::kInt32 ? as(int32_t()) : as(int64_t());
}

bool is_hidden_matrix(const Model& model, const std::string& name) {
  return std::ranges::count(nn::hidden_matrices(*model.root), name, &nn::Parameter::name) > 0;
}

double to_bf16(double value) {
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
}

/// Muon's Newton-Schulz iteration, with exact sums, rounded to bf16 after each of PyTorch's operations.
std::vector<double> orthogonalized(std::vector<double> x, const Shape& shape, int steps) {
  const bool tall = shape[0] > shape[1];
  const int64_t side = std::min(shape[0], shape[1]), length = std::max(shape[0], shape[1]);
  const auto at = [&](int64_t row, int64_t column) { return tall ? column * side + row : row * length + column; };
  const auto sum = [](int64_t count, const auto& term) {
    double total = 0;
    for (int64_t k = 0; k < count; ++k) total += term(k);
    return total;
  };
  std::ranges::transform(x, x.begin(), to_bf16);
  const double norm = to_bf16(std::max(std::sqrt(sum(shape.numel(), [&](int64_t k) { return x[k] * x[k]; })), 1e-7));
  for (double& each : x) each = to_bf16(each / norm);
  std::vector<double> gram(side * side), polynomial(side * side), next(x.size());
  for (int step = 0; step < steps; ++step, x = next) {
    for (int64_t i = 0; i < side * side; ++i)
      gram[i] = to_bf16(sum(length, [&](int64_t k) { return x[at(i / side, k)] * x[at(i % side, k)]; }));
    for (int64_t i = 0; i < side * side; ++i) {
      const double square = sum(side, [&](int64_t k) { return gram[i / side * side + k] * gram[k * side + i % side]; });
      polynomial[i] = to_bf16(-4.775 * gram[i] + 2.0315 * square);
    }
    for (int64_t i = 0; i < side * length; ++i) {
      const int64_t row = i / length, column = i % length;
      const double product = sum(side, [&](int64_t k) { return polynomial[row * side + k] * x[at(k, column)]; });
      next[at(row, column)] = to_bf16(3.4445 * x[at(row, column)] + product);
    }
  }
  return x;
}

/// The whole model on one device, run on each rank's data in turn. Gradients are summed, and weights updated, in fp64.
class Reference {
 public:
  Reference(Backend& backend, Model model, const Training& training)
      : context_(backend), model_(std::move(model)), training_(training) {
    model_.root->train(!training.evaluating);
    const Precision& precision = training.shard.precision;
    for (const nn::Buffer& buffer : model_.root->buffers()) {
      ModuleAccess::bind(
          buffer, {{}, first_value(context_, ModuleAccess::spec(buffer), precision.buffers.value_or(DType::kFloat32))});
    }
  }

  /// Adds `weight` times the gradients of one batch, and returns its loss.
  float add_gradients(const State& weights, Batch batch, double weight, ExactState& gradients) {
    const Precision& precision = training_.shard.precision;
    const DType written = precision.reduce == precision.parameters ? precision.reduce : DType::kFloat32;
    for (const nn::Parameter& parameter : model_.root->parameters()) {
      const ParameterSpec spec = ModuleAccess::spec(parameter);
      const Tensor value = value_of(nn::cast({context_, weights.at(spec.name), spec.shape}, precision.parameters));
      ModuleAccess::bind(
          parameter,
          {{},
           {},
           {},
           make_variable(context_, value, spec.trainable ? std::make_shared<nn::Node>(spec.shape, written) : nullptr)});
    }
    const bool widened = precision.parameters == DType::kFloat32 && training_.autocast;
    const DType inputs = training_.shard.inputs.value_or(widened ? training_.inputs : precision.parameters);
    const Variable loss = run_forward(model_, {context_, batch.rank, batch.step, batch.micro_batch, inputs}, training_);
    loss.backward(training_.loss_scale);
    for (const nn::Parameter& parameter : model_.root->parameters()) {
      const Tensor gradient = value_of(Variable(parameter).grad());
      const std::string name = parameter.name();
      if (!gradient.defined() || training_.dropped.contains(name)) continue;
      const std::vector<float> values = read_floats(context_.backend(), gradient);
      std::vector<double>& sum = gradients[name];
      sum.resize(values.size());
      for (size_t i = 0; i < values.size(); ++i) sum[i] += weight * values[i];
    }
    return loss.item();
  }

  /// PyTorch's formulas.
  void update(const std::string& name, std::vector<double>& weights, const std::vector<float>& gradient,
              double factor) {
    Moments& moments = moments_[name];
    moments.first.resize(weights.size());
    moments.second.resize(weights.size());
    if (under_muon(name)) return update_by_muon(name, weights, gradient, factor);
    const auto steps = static_cast<double>(++moments.steps);
    for (size_t i = 0; i < weights.size(); ++i) {
      const double g = gradient[i] * factor;
      if (const auto* sgd = training_.rule.target<Sgd>()) {
        moments.first[i] = sgd->momentum * moments.first[i] + g + sgd->weight_decay * weights[i];
        weights[i] -= sgd->lr * moments.first[i];
        continue;
      }
      const AdamW& rule = *training_.rule.target<AdamW>();
      moments.first[i] = rule.beta1 * moments.first[i] + (1 - rule.beta1) * g;
      moments.second[i] = rule.beta2 * moments.second[i] + (1 - rule.beta2) * g * g;
      const double mean = moments.first[i] / (1 - std::pow(rule.beta1, steps));
      const double deviation = std::sqrt(moments.second[i] / (1 - std::pow(rule.beta2, steps)));
      weights[i] = weights[i] * (1 - rule.lr * rule.weight_decay) - rule.lr * mean / (deviation + rule.epsilon);
    }
  }

  bool under_muon(const std::string& name) const { return training_.muon && is_hidden_matrix(model_, name); }
  nn::Context& context() { return context_; }

 private:
  void update_by_muon(const std::string& name, std::vector<double>& weights, const std::vector<float>& gradient,
                      double factor) {
    const Muon& rule = training_.muon.value();
    const std::vector<nn::Parameter> parameters = model_.root->parameters();
    const Shape shape = std::ranges::find(parameters, name, &nn::Parameter::name)->shape();
    std::vector<double>& average = moments_[name].first;
    std::vector<double> direction(weights.size());
    for (size_t i = 0; i < weights.size(); ++i) {
      average[i] = std::lerp(gradient[i] * factor, average[i], rule.momentum);
      direction[i] = rule.nesterov ? std::lerp(gradient[i] * factor, average[i], rule.momentum) : average[i];
    }
    direction = orthogonalized(direction, shape, rule.ns_steps);
    const auto rows = static_cast<double>(shape[0]), columns = static_cast<double>(shape[1]);
    const double rate =
        rule.lr * std::sqrt(rule.match_rms_adamw ? 0.04 * std::max(rows, columns) : std::max(1.0, rows / columns));
    for (size_t i = 0; i < weights.size(); ++i)
      weights[i] = weights[i] * (1 - rule.lr * rule.weight_decay) - rate * direction[i];
  }

  struct Moments {
    std::vector<double> first, second;
    int steps = 0;
  };

  nn::Context context_;
  Model model_;
  const Training& training_;
  std::map<std::string, Moments> moments_;
};

/// What one step of the sharded model came to.
struct Step {
  int number;
  State before, gradients, after;
  std::vector<float> losses;  // By rank, then by micro-batch.
  float norm = 0;
};

/// A half type rounds each term of a sum, so its error goes with the largest terms, however much they cancel.
testing::AssertionResult close_in(const Training& training, std::span<const float> actual,
                                  const std::vector<double>& expected) {
  const std::array used{training.shard.precision.parameters, training.shard.precision.reduce,
                        training.autocast.value_or(DType::kFloat32)};
  const auto uses = [&](DType dtype) { return std::ranges::find(used, dtype) != used.end(); };
  if (!uses(DType::kFloat16) && !uses(DType::kBFloat16)) return all_close(actual, expected, 1e-4, 1e-5);
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  const double precision = uses(DType::kBFloat16) ? 8e-3 : 1e-3;  // One unit in the last place.
  return all_close(actual, expected, precision, precision * largest + 1e-6);
}

double norm_of(const State& gradients, Norm kind) {
  double total = 0;
  for (const auto& [name, values] : gradients) {
    for (const double value : values) {
      total = kind == Norm::kMax ? std::max(total, std::abs(value))
                                 : total + std::pow(std::abs(value), kind == Norm::kTwo ? 2 : 1);
    }
  }
  return kind == Norm::kTwo ? std::sqrt(total) : total;
}

/// Each stage starts from the sharded model's result of the one before, so that rounding in one cannot hide a fault in
/// the next: the update is held to fp32's precision even where the gradients are fp16.
void check_step(Reference& reference, const Step& step, int ranks, const Training& training) {
  ExactState gradients;
  std::vector<double> losses;
  const double weight = training.job.sum_gradients == 0 ? 1.0 / ranks : 1;
  for (int rank = 0; rank < ranks; ++rank) {
    for (int micro_batch = 0; micro_batch < training.micro_batches; ++micro_batch) {
      losses.push_back(reference.add_gradients(step.before, {reference.context(), rank, step.number, micro_batch},
                                               weight, gradients));
    }
  }
  EXPECT_TRUE(close_in(training, step.losses, losses)) << "in the losses";
  for (const auto& [name, values] : step.gradients) {
    const auto found = gradients.find(name);
    EXPECT_TRUE(
        close_in(training, values, found != gradients.end() ? found->second : std::vector<double>(values.size())))
        << "in the gradient of " << name;
  }

  const double norm = norm_of(step.gradients, training.norm) / training.loss_scale;
  EXPECT_NEAR(step.norm, norm, 1e-6 * norm);
  ExactState weights = widen(step.before);
  for (const auto& [name, expected] : gradients) {
    reference.update(name, weights.at(name), step.gradients.at(name),
                     std::min(1.0, training.clip / (norm + 1e-6)) / training.loss_scale);
  }
  for (const auto& [name, values] : step.after) {
    double largest = 0;
    for (const double value : weights.at(name)) largest = std::max(largest, std::abs(value));
    const bool moved = gradients.contains(name);
    if (moved && reference.under_muon(name)) {
      // A sum that rounds to the other side in bf16 is magnified by the iterations after it.
      double error = 0, change = 0;
      for (size_t i = 0; i < values.size(); ++i) {
        error = std::hypot(error, values[i] - weights.at(name)[i]);
        change = std::hypot(change, step.before.at(name)[i] - weights.at(name)[i]);
      }
      EXPECT_LE(error, 0.05 * change) << "in " << name;
      continue;
    }
    EXPECT_TRUE(moved ? all_close(values, weights.at(name), 1e-5, 1e-6 * largest)
                      : same_bits(values, step.before.at(name)))
        << "in " << name;
  }
}

}  // namespace

Variable Batch::floats(const Shape& shape, uint64_t salt) const {
  return nn::cast({context, random_floats(shape.numel(), seed_of(*this, salt), 0.5F), shape}, dtype);
}

Variable Batch::ids(const Shape& shape, int32_t bound, uint64_t salt) const {
  return {context, random_ids(shape.numel(), bound, seed_of(*this, salt)), shape};
}

State train_beside_reference(const Rank& rank, const std::function<Model()>& build, const Training& training) {
  std::optional<Reference> reference;
  if (rank.index() == 0) reference.emplace(rank.backend, build(), training);
  Job job = open_job(rank, training.job);
  if (training.disk_chunk_numel > 0) {
    EngineOptions options = JobAccess::state(job).engine_options();
    options.offload.chunk_numel = training.disk_chunk_numel;
    JobAccess::state(job).configure(options);
  }
  nn::JobContext context(job);
  const Model model = build();
  model.root->train(!training.evaluating);
  nn::ShardOptions inner = training.shard;
  inner.inputs.reset();  // The reference narrows only what the root is given.
  if (model.shard_inside) model.shard_inside(context, inner);
  if (!model.root->sharded()) nn::fully_shard(*model.root, context, training.shard);
  if (training.muon)
    job.add_optimizer(*training.muon, [&](const fsdp_parameter& each) { return is_hidden_matrix(model, each.name); });
  job.add_optimizer(training.rule);
  const auto observe = [&] {
    if (training.observe) training.observe(context, model);
  };

  State weights = weights_of(job);
  for (int number = 0; number < training.steps; ++number) {
    SCOPED_TRACE(testing::Message() << "step " << number);
    Step step{.number = number, .before = weights};
    std::vector<double> losses(rank.size() * training.micro_batches);
    for (int micro_batch = 0; micro_batch < training.micro_batches; ++micro_batch) {
      job.set_sync(micro_batch + 1 < training.micro_batches ? training.sync : Sync::kAll);
      const Variable loss = run_forward(model, {context, rank.index(), number, micro_batch, training.inputs}, training);
      observe();
      loss.backward(training.loss_scale);
      observe();
      losses[rank.index() * training.micro_batches + micro_batch] = loss.item();
    }
    for (const nn::Parameter& parameter : model.root->parameters()) {
      if (training.dropped.contains(parameter.name())) parameter.drop_gradient();
    }
    step.gradients = gradients_of(job);
    step.norm = job.step(training.clip, training.loss_scale, training.norm);
    job.zero_grad();
    observe();
    weights = step.after = weights_of(job);
    job.all_reduce(losses);
    step.losses.assign(losses.begin(), losses.end());
    if (reference) check_step(*reference, step, rank.size(), training);
    for (const nn::Module* module : model.root->modules()) {
      if (module->sharded()) nn::assert_state(*module, TrainingState::kIdle);
    }
  }

  // Each sharding group has shown its own weights.
  uint64_t hash = 0;
  for (const auto& [name, values] : weights) hash = derive_key(hash, checksum(std::as_bytes(std::span(values))));
  const auto own = static_cast<double>(hash >> 11);  // A double holds this many bits.
  EXPECT_EQ(job.all_reduce(own, Reduction::kMax), own);
  return weights;
}

std::vector<std::string> failures(int ranks, const std::function<void(const Rank&)>& body, bool background) {
  std::vector<std::string> messages(ranks);
  const auto note_failure = [&](const Rank& rank) {
    try {
      body(rank);
    } catch (const std::exception& error) {
      messages[rank.index()] = error.what();
      throw;
    }
  };
  EXPECT_ANY_THROW(run_ranks(ranks, note_failure, background));
  return messages;
}

void expect_in_each(const std::vector<std::string>& messages, const std::vector<std::string_view>& parts) {
  for (const std::string& message : messages) EXPECT_TRUE(fails_with([&] { throw Error(message); }, parts));
}

void for_all_flags(int count, const std::function<void(const std::vector<bool>&)>& body) {
  for (int bits = 0; bits < 1 << count; ++bits) {
    std::vector<bool> flags(count);
    for (int i = 0; i < count; ++i) flags[i] = (bits >> i & 1) != 0;
    SCOPED_TRACE("flags " + testing::PrintToString(flags));
    body(flags);
  }
}

std::vector<float> read_floats(Backend& backend, const Tensor& tensor) {
  const Tensor wide = Tensor::empty(backend.device(), tensor.shape(), DType::kFloat32);
  kernels::copy(backend, wide, tensor);
  return to_host<float>(backend.device(), wide);
}

}  // namespace fsdp::test
