#include "fsdp/nn/module.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "nn/lora.h"
#include "nn/module_access.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

std::string join(const std::string& path, const std::string& name) { return path.empty() ? name : path + "." + name; }

}  // namespace

struct Parameter::State {
  struct Owner {
    const Module* module;
    std::string name;
  };

  Shape shape;
  Init init;
  bool trainable = true;
  std::vector<Owner> owners;
  std::optional<PretrainedValues> pretrained;
  ParameterStorage storage;
  bool of_adapter = false;
  std::optional<ParameterBinding> binding;
};

Parameter::State& Parameter::state() const {
  require(defined(), "an undefined parameter was used");
  return *state_;
}

std::string Parameter::name() const {
  const auto& owners = state().owners;
  return owners.empty() ? std::string() : join(owners.front().module->path(), owners.front().name);
}

std::vector<std::string> Parameter::names() const {
  std::vector<std::string> all;
  for (const auto& [module, own_name] : state().owners) all.push_back(join(module->path(), own_name));
  return all;
}

const Shape& Parameter::shape() const { return state().shape; }

Init Parameter::init() const { return state().init; }

bool Parameter::trainable() const { return state().trainable; }

bool Parameter::sharded() const { return state().binding.has_value(); }

void Parameter::set_trainable(bool trainable) const {
  if (sharded()) rebind_parameter(*state().binding, trainable);
  state().trainable = trainable;
}

Parameter::operator const Variable&() const {
  static const Variable undefined;
  if (!defined()) return undefined;
  if (!sharded()) fail("'{}' has no memory yet. Call fully_shard on its module, or on the whole model", name());
  return state_->binding->variable;
}

struct Buffer::State {
  const Module* owner;
  BufferSpec spec;
  std::optional<BufferBinding> binding;
};

std::string Buffer::name() const {
  return state_->owner != nullptr ? join(state_->owner->path(), state_->spec.name) : state_->spec.name;
}

const Shape& Buffer::shape() const { return state_->spec.shape; }

DType Buffer::dtype() const { return state_->spec.dtype; }

Buffer::operator const Variable&() const {
  if (!state_->binding) fail("'{}' has no memory yet. Call fully_shard on its module, or on the whole model", name());
  return state_->binding->variable;
}

ParameterSpec ModuleAccess::spec(const Parameter& parameter) {
  ParameterSpec spec{parameter.name(), parameter.shape(), parameter.init(), parameter.trainable(), parameter.names()};
  if (!spec.aliases.empty()) spec.aliases.erase(spec.aliases.begin());
  spec.pretrained = parameter.state().pretrained;
  if (spec.trainable) return spec;
  spec.format = storage(parameter).quantized ? WeightFormat::kNf4 : storage(parameter).exact;
  spec.base = storage(parameter).base;
  return spec;
}

ParameterStorage& ModuleAccess::storage(const Parameter& parameter) { return parameter.state().storage; }

bool ModuleAccess::is_of_adapter(const Parameter& parameter) { return parameter.state().of_adapter; }

void ModuleAccess::add_adapter(Linear& layer, const LoraOptions& options) {
  const Init uniform = Init::uniform(1 / std::sqrt(static_cast<float>(std::max<int64_t>(layer.inputs(), 1))));
  const LoraAdapter& adapter = layer.adapter_.emplace(LoraAdapter{
      layer.add_parameter(std::string(kLoraA), {options.rank, layer.inputs()}, uniform),
      layer.add_parameter(std::string(kLoraB), {layer.outputs(), options.rank}, Init::constant(0)), options});
  adapter.a.state().of_adapter = adapter.b.state().of_adapter = true;
}

BufferSpec ModuleAccess::spec(const Buffer& buffer) {
  BufferSpec spec = buffer.state_->spec;
  spec.name = buffer.name();
  return spec;
}

void ModuleAccess::set_first_values(const Parameter& parameter, PretrainedValues values) {
  parameter.state().pretrained = std::move(values);
}

void ModuleAccess::set_first_values(const Buffer& buffer, std::vector<double> values) {
  buffer.state_->spec.values = std::move(values);
}

const ParameterBinding* ModuleAccess::binding(const Parameter& parameter) {
  return parameter.sharded() ? &*parameter.state_->binding : nullptr;
}

const BufferBinding* ModuleAccess::binding(const Buffer& buffer) {
  return buffer.state_->binding ? &*buffer.state_->binding : nullptr;
}

const ModuleBinding* ModuleAccess::binding(const Module& module) { return module.binding_.get(); }

void ModuleAccess::bind(const Parameter& parameter, ParameterBinding binding) {
  parameter.state().binding = std::move(binding);
  parameter.state().pretrained.reset();  // The last parameter to do so closes the files.
}

void ModuleAccess::bind(const Buffer& buffer, BufferBinding binding) {
  buffer.state_->binding = std::move(binding);
  buffer.state_->spec.values = std::vector<double>();
}

void ModuleAccess::bind(Module& module, ModuleBinding binding) {
  module.binding_ = std::make_shared<ModuleBinding>(binding);
}

void ModuleAccess::add_wrapper(Module& module, std::unique_ptr<CallWrapper> wrapper) {
  module.wrappers_.push_back(std::move(wrapper));
}

Module::~Module() {
  // Children, buffers and tied parameters may live on through other handles.
  for (const auto& child : children_) {
    if (child->parent_ == this) child->parent_ = nullptr;
  }
  for (const Buffer& buffer : buffers_) buffer.state_->owner = nullptr;
  for (const Parameter& parameter : parameters_) {
    std::erase_if(parameter.state_->owners, [this](const auto& owner) { return owner.module == this; });
  }
}

std::string Module::path() const { return is_root() ? std::string() : join(parent_->path(), name_); }

std::vector<const Module*> Module::modules(const Filter& enter) const {
  std::vector<const Module*> found;
  std::unordered_set<const Module*> seen;
  for (std::vector pending{this}; !pending.empty();) {
    const Module* module = pending.back();
    pending.pop_back();
    if (!seen.insert(module).second) continue;
    found.push_back(module);
    std::for_each(module->children_.rbegin(), module->children_.rend(), [&](const auto& child) {
      if (!enter || enter(*child)) pending.push_back(child.get());
    });
  }
  return found;
}

std::vector<Parameter> Module::parameters(const Filter& enter) const {
  std::vector<Parameter> found;
  std::unordered_set<const Parameter::State*> seen;
  for (const Module* module : modules(enter)) {
    for (const Parameter& parameter : module->parameters_) {
      if (seen.insert(parameter.state_.get()).second) found.push_back(parameter);
    }
  }
  return found;
}

std::vector<Buffer> Module::buffers(const Filter& enter) const {
  std::vector<Buffer> found;
  for (const Module* module : modules(enter))
    found.insert(found.end(), module->buffers_.begin(), module->buffers_.end());
  return found;
}

std::vector<Module*> Module::find_blocks() const {
  std::vector<Module*> blocks;
  if (wrapping() == Wrapping::kWhole) return blocks;
  for (const auto& child : children_) {
    const std::string& name = child->name_;
    const bool numbered = name.find_first_not_of("0123456789", name.rfind('.') + 1) == std::string::npos;
    if (numbered && child->wrapping() != Wrapping::kNotItself && !child->parameters().empty()) {
      blocks.push_back(child.get());
    } else {
      std::ranges::copy(child->find_blocks(), std::back_inserter(blocks));
    }
  }
  return blocks;
}

void Module::train(bool on) {
  training_ = on;
  for (const auto& child : children_) child->train(on);
}

Parameter Module::add_parameter(std::string name, const Shape& shape, Init init) {
  Parameter parameter;
  parameter.state_ = std::make_shared<Parameter::State>(Parameter::State{.shape = shape, .init = init});
  return add_parameter(std::move(name), parameter);
}

Parameter Module::add_parameter(std::string name, const Parameter& tied) {
  if (tied.sharded()) fail("'{}' is sharded already. Tie it before fully_shard", tied.name());
  tied.state().owners.push_back({this, std::move(name)});
  return parameters_.emplace_back(tied);
}

Buffer Module::add_buffer(std::string name, const Shape& shape, std::vector<double> values, DType dtype) {
  const Buffer buffer(
      std::make_shared<Buffer::State>(Buffer::State{this, {std::move(name), shape, dtype, std::move(values)}}));
  return buffers_.emplace_back(buffer);
}

void Module::add_child(std::string name, std::shared_ptr<Module> child) {
  require(child != nullptr, "the module that was to be '{}' is an empty handle", name);
  for (const Module* above = this; above != nullptr; above = above->parent_) {
    require(above != child.get(), "module '{}' cannot be a part of itself", name);
  }
  child->parent_ = this;
  child->name_ = std::move(name);
  children_.push_back(std::move(child));
}

void Module::run(Call& call, size_t wrappers) const {
  if (wrappers == 0) return call.run_forward();
  wrappers_[wrappers - 1]->around(call, [this, wrappers](Call& inner) { run(inner, wrappers - 1); });
}

}  // namespace fsdp::nn
