// The part of Engine that declares units, and looks their parameters up.
#include <algorithm>

#include "collectives/agreement.h"
#include "runtime/check.h"
#include "sharding/engine.h"
#include "sharding/flat_parameter.h"

namespace fsdp {
namespace {

using NameSet = std::unordered_set<std::string>;

/// Adds `name` to `claimed`, unless it is there or in `taken`.
void claim(const std::string& name, NameSet& claimed, const NameSet& taken) {
  require(!name.empty(), "a parameter or buffer has no name");
  require(!taken.contains(name) && claimed.insert(name).second,
          "two parameters or buffers are named '{}'. To tie parameters, declare one and give it an alias. To shard two "
          "models, give each a job",
          name);
}

void check_precision(const UnitSpec& spec) {
  const Precision& precision = spec.precision;
  const DType buffers = precision.buffers.value_or(DType::kFloat32);
  require(is_compute_type(precision.parameters) && is_compute_type(precision.reduce) && is_compute_type(buffers),
          "unit '{}' asks for {} parameters, {} reductions and {} buffers. Each must be fp32, bf16 or fp16", spec.name,
          precision.parameters, precision.reduce, buffers);
}

template <class T>
Tensor first_values(Device& device, const BufferSpec& spec) {
  std::vector<T> values(spec.shape.numel(), static_cast<T>(spec.values.empty() ? 0 : spec.values.front()));
  std::ranges::transform(std::span(spec.values).first(std::min(spec.values.size(), values.size())), values.begin(),
                         [](double value) { return static_cast<T>(value); });
  return to_device(device, values, spec.shape);
}

NamedTensor make_buffer(Backend& backend, const BufferSpec& spec, const Precision& precision) {
  require(spec.values.size() <= 1 || std::ssize(spec.values) == spec.shape.numel(),
          "buffer '{}' of shape {} was given {} values. Give none, one or all", spec.name, spec.shape,
          spec.values.size());
  Device& device = backend.device();
  const bool floating = spec.dtype == DType::kFloat32;
  require(floating || spec.dtype == DType::kInt32 || spec.dtype == DType::kInt64,
          "buffer '{}' is declared as {}. Declare it as fp32, int32 or int64; the unit's precision narrows the first",
          spec.name, spec.dtype);
  const DType dtype = floating ? precision.buffers.value_or(DType::kFloat32) : spec.dtype;
  Tensor values = Tensor::empty(device, spec.shape, dtype, Use::kParameters);
  if (floating) {
    kernels::copy(backend, values, first_values<float>(device, spec));
  } else {
    const Tensor first =
        dtype == DType::kInt32 ? first_values<int32_t>(device, spec) : first_values<int64_t>(device, spec);
    device.compute().copy(values.data(), first.data(), values.bytes());
  }
  return {spec.name, std::move(values)};
}

struct FlatParameterPlan {
  std::string label;
  std::vector<FlatParameter::Member> members;
};

/// Returns the end of the label of the flat parameter that takes this parameter.
std::string kind_of(const ParameterSpec& spec, bool vectors_apart) {
  if (spec.trainable) return vectors_apart && spec.shape.dims() < 2 ? ", vectors" : "";
  const std::string format = spec.format == WeightFormat::kFloat32 ? "" : fmt::format(" in {}", to_string(spec.format));
  return (spec.base ? ", base" : ", frozen") + format;
}

std::vector<FlatParameterPlan> plan_flat_parameters(const std::string& label,
                                                    std::vector<FlatParameter::Member> members, bool flatten,
                                                    bool vectors_apart) {
  std::vector<FlatParameterPlan> plans{{label}};
  for (FlatParameter::Member& member : members) {
    const std::string wanted = label + (flatten ? kind_of(member.spec, vectors_apart) : ", " + member.spec.name);
    const auto found = std::ranges::find(plans, wanted, &FlatParameterPlan::label);
    (found != plans.end() ? *found : plans.emplace_back(FlatParameterPlan{wanted}))
        .members.push_back(std::move(member));
  }
  std::erase_if(plans, [](const FlatParameterPlan& plan) { return plan.members.empty(); });
  return plans;
}

}  // namespace

UnitId Engine::add_unit(UnitSpec spec) {
  require_idle("add a unit");
  require(averages_.empty(), "unit {} comes after an average of the weights. Shard the whole model first", spec.name);
  check_precision(spec);
  NameSet claimed;
  for (const ParameterSpec& parameter : spec.parameters) {
    claim(parameter.name, claimed, names_);
    for (const std::string& alias : parameter.aliases) claim(alias, claimed, names_);
  }
  for (const BufferSpec& buffer : spec.buffers) claim(buffer.name, claimed, names_);
  Unit unit{.label = "unit " + spec.name, .reshard_after_forward = spec.reshard_after_forward};
  host().barrier(fmt::format("new {}: {}", unit.label, describe(spec)));
  const bool pretrained =
      std::ranges::any_of(spec.parameters, [](const ParameterSpec& each) { return each.pretrained.has_value(); });

  // Nothing is registered until all have their memory and their first values.
  std::vector<FlatParameter::Member> members;
  for (ParameterSpec& parameter : spec.parameters) {
    const ParameterId id{static_cast<int>(places_.size() + members.size())};
    members.push_back({unit.parameters.emplace_back(id), std::move(parameter)});
  }
  if (options_.matrices_first) {
    std::ranges::stable_partition(members,
                                  [](const FlatParameter::Member& each) { return each.spec.shape.dims() >= 2; });
  }
  const FlatParameter::Environment env{backend_,           groups_,       *offloader_,
                                       options_.alignment, options_.seed, options_.shared_shards};
  std::vector<std::unique_ptr<FlatParameter>> flat_parameters;
  for (FlatParameterPlan& plan :
       plan_flat_parameters(unit.label, std::move(members), spec.flatten, options_.vectors_apart)) {
    flat_parameters.push_back(
        std::make_unique<FlatParameter>(env, plan.label, std::move(plan.members), spec.precision));
  }
  if (pretrained) {
    together(host(), "read pretrained weights",
             [&] { std::ranges::for_each(flat_parameters, &FlatParameter::read_pretrained); });
    std::ranges::for_each(flat_parameters, &FlatParameter::join_fingerprints);
  }
  std::vector<NamedTensor> buffers;
  buffers.reserve(spec.buffers.size());
  for (const BufferSpec& buffer : spec.buffers) buffers.push_back(make_buffer(backend_, buffer, spec.precision));

  names_.merge(claimed);
  places_.resize(places_.size() + unit.parameters.size());
  owners_.resize(places_.size(), UnitId{static_cast<int>(units_.size())});
  for (auto& flat : flat_parameters) {
    if (options_.gradients == EngineOptions::Combine::kMean) flat->factors = DivideFactors::mean(host().size());
    for (int i = 0; i < flat->layout().members(); ++i) {
      places_[static_cast<size_t>(flat->member(i).id)] = {flat.get(), i};
    }
    if (flat->shared()) shared_ = Shards::kWritten;
    unit.flat_parameters.push_back(flat_parameters_.emplace_back(std::move(flat)).get());
  }
  for (NamedTensor& buffer : buffers) {
    unit.buffers.push_back(BufferId{static_cast<int>(buffers_.size())});
    buffers_.push_back(std::move(buffer));
  }
  groups_.gather->stream().follow(compute_);
  units_.push_back(std::move(unit));
  return UnitId{static_cast<int>(units_.size()) - 1};
}

void Engine::rename(const Names& names) {
  NameSet others = names_;
  for (const auto& [id, given] : names.parameters) {
    require(!given.empty(), "parameter '{}' cannot be left without a name", spec(id).name);
    others.erase(spec(id).name);
    for (const std::string& alias : spec(id).aliases) others.erase(alias);
  }
  for (const auto& [id, given] : names.buffers) others.erase(buffers_.at(static_cast<size_t>(id)).name);
  NameSet claimed;
  for (const auto& [id, given] : names.parameters) {
    for (const std::string& name : given) claim(name, claimed, others);
  }
  for (const auto& [id, given] : names.buffers) claim(given, claimed, others);

  for (const auto& [id, given] : names.parameters) {
    ParameterSpec& renamed = place(id).flat->member(place(id).index).spec;
    renamed.name = given.front();
    renamed.aliases.assign(given.begin() + 1, given.end());
  }
  for (const auto& [id, given] : names.buffers) buffers_[static_cast<size_t>(id)].name = given;
  others.merge(claimed);
  names_ = std::move(others);
}

void Engine::set_trainable(ParameterId id, bool trainable) {
  const auto [flat, member] = place(id);
  ParameterSpec& changed = flat->member(member).spec;
  require(trainable == changed.trainable || flat->deferred || !flat->has_unreduced_grads(),
          "cannot freeze or unfreeze '{}' while its unit has gradients to reduce. Do it between passes", changed.name);
  require(!trainable || !flat->fixed(), "'{}' is {}, so it cannot train. Unfreeze it before the model is sharded",
          changed.name, changed.base ? "a part of the base of adapters" : "quantised");
  if (trainable) widen(std::span(&flat, 1));
  changed.trainable = trainable;
}

const Engine::Unit& Engine::at(UnitId unit) const {
  require(static_cast<size_t>(unit) < units_.size(), "this engine has no unit {}", static_cast<int>(unit));
  return units_[static_cast<size_t>(unit)];
}

const Engine::Place& Engine::place(ParameterId id) const {
  require(static_cast<size_t>(id) < places_.size(), "this engine has no parameter {}", static_cast<int>(id));
  return places_[static_cast<size_t>(id)];
}

std::vector<ParameterId> Engine::parameters() const {
  std::vector<ParameterId> all;
  for (const Unit& unit : units_) all.insert(all.end(), unit.parameters.begin(), unit.parameters.end());
  return all;
}

const ParameterSpec& Engine::spec(ParameterId id) const {
  const auto [flat, member] = place(id);
  return flat->member(member).spec;
}

UnitId Engine::unit_of(ParameterId id) const { return owners_[&place(id) - places_.data()]; }

Tensor Engine::parameter(ParameterId id) const {
  const auto [flat, member] = place(id);
  return flat->parameter(member);
}

ParameterShard Engine::shard(ParameterId id) const {
  const Place& where = place(id);
  require(where.flat->has_master(), "'{}' is frozen, and has no master weights. Use a state dict", spec(id).name);
  const Piece piece = where.flat->own_piece(where.index);
  const auto part = [&](const ShardArray& array) { return offloader_->expose(array).slice(piece.offset, piece.numel); };
  return {piece.first, part(where.flat->shard()), where.flat->has_grad() ? part(where.flat->grad_shard()) : Tensor()};
}

std::vector<FlatParameter*> Engine::flat_parameters_by_need() const {
  std::vector<FlatParameter*> sorted;
  std::vector<bool> listed(units_.size());
  const auto list = [&](size_t unit) {
    if (!listed[unit])
      sorted.insert(sorted.end(), units_[unit].flat_parameters.begin(), units_[unit].flat_parameters.end());
    listed[unit] = true;
  };
  for (const UnitId unit : order_.forward()) list(static_cast<size_t>(unit));
  for (size_t unit = 0; unit < units_.size(); ++unit) list(unit);
  return sorted;
}

}  // namespace fsdp
