#include "tests/sharding/toy.h"

#include "runtime/hash.h"

namespace fsdp::test {
namespace {

EngineOptions summing(EngineOptions options) {
  options.gradients = EngineOptions::Combine::kSum;
  return options;
}

std::vector<UnitId> declare(Engine& engine, const ToyOptions& options) {
  const Init init = Init::normal(1);
  const std::vector<ParameterSpec> parameters{{"table", {37, 29}, init, true, {"head"}},
                                              {"frozen", {5, 3}, init, false},
                                              {"scalar", {}, init},
                                              {"one", {1}, init},
                                              {"three", {3}, init},
                                              {"empty", {0}, init},
                                              {"rare", {130}, init},
                                              {"never", {2, 2}, init}};
  const std::vector<BufferSpec> buffers{{"mean", {3}, DType::kFloat32, {0.5}}, {"count", {}, DType::kInt64, {7}}};
  std::vector<UnitId> units;
  if (options.units == ToyOptions::Units::kEach) {
    for (const ParameterSpec& each : parameters)
      units.push_back(engine.add_unit({each.name, {each}, options.precision}));
  }
  units.push_back(engine.add_unit({.name = "rest",
                                   .parameters = units.empty() ? parameters : std::vector<ParameterSpec>(),
                                   .precision = options.precision,
                                   .flatten = options.units != ToyOptions::Units::kUnflattened,
                                   .buffers = buffers}));
  return units;
}

Optimizer& add_optimizer(JobState& job, const UpdateRule& rule) {
  job.add_group(rule, job.engine().parameters());
  return job.optimizer();
}

}  // namespace

Toy::Toy(const Rank& rank, const ToyOptions& options)
    : job(open_engine_job(rank, summing(options.engine))),
      engine(JobAccess::state(job).engine()),
      units(declare(engine, options)),
      optimizer(add_optimizer(JobAccess::state(job), options.rule)) {}

void Toy::backward(int step) {
  Backend& backend = engine.backend();
  for (const UnitId unit : units) {
    const Lease lease = engine.acquire(unit, Phase::kBackward);
    for (const ParameterId id : engine.parameters(unit)) {
      const ParameterSpec& spec = engine.spec(id);
      const bool used = spec.trainable && spec.name != "never" && (spec.name != "rare" || step % 4 == 1);
      if (!used || engine.host().rank() != step % engine.host().size()) continue;
      const Tensor noise =
          to_device(backend.device(), random_floats(spec.shape.numel(), derive_key(step, spec.name)), spec.shape);
      kernels::copy(backend, engine.grad(id), noise);
      kernels::copy(backend, engine.grad(id), engine.parameter(id));
    }
    engine.reduce(unit);
  }
  engine.finish_backward();
  const Tensor& mean = engine.buffers()[0].values;
  kernels::scale(backend, mean, mean, -2);
}

void Toy::step(int number) {
  backward(number);
  optimizer.step(20);
  optimizer.zero_grad();
}

void Toy::train(int first, int last) {
  for (int number = first; number <= last; ++number) step(number);
}

State Toy::state() {
  State all = as_floats(job.full_state_dict());
  all.merge(as_floats(job.full_state_dict(StateOf::kOptimizer)));
  return all;
}

}  // namespace fsdp::test
