// The LibTorch adapter. It is installed as source, and uses only the C interface, so that it shares no C++ binary
// interface with the library.
#include "fsdp/torch.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <map>

namespace fsdp::libtorch {
namespace {

using torch::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

const std::map<c10::ScalarType, DLDataType>& storable_types() {
  static const std::map<c10::ScalarType, DLDataType> types{{c10::kFloat, {kDLFloat, 32, 1}},
                                                           {c10::kBFloat16, {kDLBfloat, 16, 1}},
                                                           {c10::kHalf, {kDLFloat, 16, 1}},
                                                           {c10::kInt, {kDLInt, 32, 1}},
                                                           {c10::kLong, {kDLInt, 64, 1}}};
  return types;
}

bool is_storable(const Tensor& tensor) { return storable_types().contains(tensor.scalar_type()); }

/// Counts changes in place.
int64_t version_of(const Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }

c10::ScalarType to_torch(DType dtype) {
  if (!is_compute_type(dtype)) throw Error("a precision must be fp32, bf16 or fp16");
  return dtype == DType::kFloat32 ? c10::kFloat : dtype == DType::kBFloat16 ? c10::kBFloat16 : c10::kHalf;
}

c10::Device to_torch(DLDevice device) {
  if (device.device_type == kDLCPU) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device.device_id)};
}

Tensor borrow(const DLTensor& tensor) {
  const auto type = std::ranges::find_if(storable_types(), [&](const auto& each) {
    return each.second.code == tensor.dtype.code && each.second.bits == tensor.dtype.bits;
  });
  const c10::Device device = to_torch(tensor.device);
  return at::for_blob(tensor.data, c10::IntArrayRef(tensor.shape, tensor.ndim))
      .options(at::TensorOptions(type->first).device(device))
      .target_device(device)
      .make_tensor();
}

/// A tensor of the module tree, with every name and every handle that it has there.
struct Member {
  std::vector<std::string> names;
  std::vector<Tensor> handles;  // Several if they were tied by set_data.
  std::vector<size_t> units;    // Those around all its places, the outermost first.
};

struct Survey {
  struct Place {
    std::string path;
    detail::Boundary* boundary;
  };

  void visit(torch::nn::Module& module, const std::string& path, std::vector<size_t> around) {
    if (auto* boundary = dynamic_cast<detail::Boundary*>(&module)) {
      if (boundary->fsdp_unit) throw Error("module '" + (path.empty() ? "root" : path) + "' is sharded already");
      const auto known = std::ranges::find(units, boundary, &Place::boundary);
      around.push_back(known - units.begin());
      if (known == units.end()) units.push_back({path, boundary});
    }
    const std::string prefix = path.empty() ? path : path + ".";
    for (const auto& each : module.named_parameters(false)) note(parameters, prefix + each.key(), each.value(), around);
    for (const auto& each : module.named_buffers(false)) note(buffers, prefix + each.key(), each.value(), around);
    for (const auto& child : module.named_children()) visit(*child.value(), prefix + child.key(), around);
  }

  static void note(std::vector<Member>& members, std::string name, const Tensor& tensor,
                   const std::vector<size_t>& around) {
    if (!tensor.defined()) return;
    if (!tensor.has_storage() || tensor.is_meta()) {
      throw Error("'" + name + "' has no dense values to shard. Build the model on the CPU, and shard it once");
    }
    const auto tied = std::ranges::find_if(members, [&](const Member& member) {
      const Tensor& other = member.handles.front();
      return other.is_same(tensor) || (tensor.numel() > 0 && other.is_alias_of(tensor) && other.is_set_to(tensor));
    });
    Member& member = tied != members.end() ? *tied : members.emplace_back(Member{{}, {}, around});
    member.names.push_back(std::move(name));
    if (std::ranges::none_of(member.handles, [&](const Tensor& each) { return each.is_same(tensor); })) {
      member.handles.push_back(tensor);
    }
    std::erase_if(member.units, [&](size_t unit) { return std::ranges::count(around, unit) == 0; });
  }

  std::vector<Place> units;
  std::vector<Member> parameters, buffers;
};

void check_type(const Member& member, bool is_buffer) {
  const Tensor& tensor = member.handles.front();
  if (tensor.is_floating_point() ? is_storable(tensor) : is_buffer && !tensor.is_complex()) return;
  throw Error("'" + member.names.front() + "' is of type " + c10::toString(tensor.scalar_type()) +
              ". Convert it to fp32, bf16 or fp16; only a buffer may also hold integers");
}

/// Rank 0's values go to the job.
void set_weights(Job& job, const std::vector<const Member*>& members) {
  std::vector<const char*> names;
  std::vector<Tensor> copies;
  std::vector<DLTensor> values;
  for (const Member* member : members) {
    Tensor tensor = member->handles.front().detach();
    if (!is_storable(tensor)) tensor = tensor.to(c10::kInt);
    const Tensor& copy = copies.emplace_back(tensor.to(c10::kCPU).contiguous());
    names.push_back(member->names.front().c_str());
    values.push_back({copy.data_ptr(),
                      {kDLCPU, 0},
                      static_cast<int>(copy.dim()),
                      storable_types().at(copy.scalar_type()),
                      const_cast<int64_t*>(copy.sizes().data()),
                      nullptr,
                      0});
  }
  job.check(fsdp_set_weights(job.handle(), names.data(), values.data(), static_cast<int32_t>(names.size())));
}

/// A sharded model's tie to its job, which the job cuts before it ends.
struct Link {
  Job& live_job() const {
    if (job == nullptr) throw Error("a sharded model was used after its job had ended. Let the job outlive it");
    return *job;
  }

  Job* job;
  c10::Device device;
  int open_calls = 0;           // Of any unit, in forward or backward.
  std::vector<Tensor> buffers;  // They are in the job's memory.
};

void cut(Link* link) noexcept {
  link->job = nullptr;
  for (const Tensor& buffer : link->buffers) {
    try {
      buffer.set_data(buffer.to(c10::kCPU, buffer.scalar_type(), false, true));
    } catch (const std::exception&) {
      buffer.unsafeGetTensorImpl()->release_storage_and_set_meta_custom_data_ptr_error_msg_("its job has ended");
    }
  }
}

/// The module keeps using its handle, and so updates the job's copy. A type that the job cannot store stays apart.
void add_buffer(Link& link, const Member& member, const Precision& precision) {
  Job& job = link.live_job();
  const Tensor& tensor = member.handles.front();
  c10::ScalarType type = is_storable(tensor) ? tensor.scalar_type() : c10::kInt;
  if (tensor.scalar_type() == c10::kFloat) type = to_torch(precision.buffers.value_or(precision.parameters));
  DLTensor stored{};
  job.check(fsdp_add_buffer(job.handle(), member.names.front().c_str(), tensor.sizes().data(),
                            static_cast<int32_t>(tensor.dim()), storable_types().at(type), &stored));
  set_weights(job, {&member});
  const bool shared = is_storable(tensor);
  for (const Tensor& handle : member.handles) {
    handle.set_data(shared ? borrow(stored) : handle.to(link.device));
    if (shared) link.buffers.push_back(handle);
  }
}

/// Makes every read of a storage throw `complaint`, or with null lets them through again.
template <class StorageImpl>
void guard(StorageImpl& storage, [[maybe_unused]] const std::string* complaint) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {  // Older releases cannot take it back.
    if (complaint == nullptr) return storage.clear_data_ptr_access_error_msg_();
    storage.release_data_and_set_meta_custom_data_ptr_error_msg_(*complaint);
  }
}

/// Its storage lasts, and is pointed at each new gather, so the views that autograd has saved are valid again.
class Parameter {
 public:
  Parameter(int32_t id, const Member& member, c10::ScalarType type, c10::Device device)
      : id_(id),
        name_(member.names.front()),
        complaint_("parameter '" + name_ +
                   "' is sharded, and was used outside a call of its unit. Register it in every "
                   "module that uses it, or read it whole with fsdp_get_weights"),
        handles_(member.handles),
        device_(device) {
    const c10::IntArrayRef shape = handles_.front().sizes();
    const size_t bytes = c10::multiply_integers(shape) * c10::elementSize(type);
    storage_ = c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, device));
    const c10::DispatchKeySet keys(c10::computeDispatchKey(type, c10::kStrided, device));
    const Tensor view =
        at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage_), keys, c10::scalarTypeToTypeMeta(type));
    view.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
    for (Tensor& handle : handles_) {
      handle.mutable_grad().reset();
      handle.set_data(view);
    }
    version_ = version();
    unbind();
  }

  void bind(Job& job) {
    DLTensor values{};
    job.check(fsdp_get_parameter(job.handle(), id_, &values));
    guard(*storage_.unsafeGetStorageImpl(), nullptr);
    storage_.set_data_ptr_noswap(c10::DataPtr(values.data, device_));
    version_ = version();
  }

  void unbind() {
    storage_.set_data_ptr_noswap(c10::DataPtr(nullptr, device_));
    guard(*storage_.unsafeGetStorageImpl(), &complaint_);
  }

  bool holds(const Tensor& tensor) const { return tensor.has_storage() && tensor.storage().is_alias_of(storage_); }

  /// A write would reach only the gathered copy, and be lost.
  void require_unchanged() const {
    if (version() == version_ && std::ranges::all_of(handles_, [&](const Tensor& each) { return holds(each); })) return;
    throw Error("parameter '" + name_ +
                "' was changed or replaced after it was sharded. Use fsdp_set_weights, or make it a buffer");
  }

  void hand_over_gradient(Job& job) {
    for (Tensor& handle : handles_) {
      const Tensor gradient = std::exchange(handle.mutable_grad(), Tensor());
      if (!gradient.defined()) continue;
      DLTensor destination{};
      int32_t add = 0;
      job.check(fsdp_get_gradient(job.handle(), id_, &destination, &add));
      const Tensor dense = gradient.is_sparse() ? gradient.to_dense() : gradient;
      add != 0 ? borrow(destination).add_(dense) : borrow(destination).copy_(dense);
    }
  }

 private:
  int64_t version() const {
    int64_t total = 0;
    for (const Tensor& handle : handles_) total += version_of(handle);
    return total;
  }

  int32_t id_;
  std::string name_, complaint_;
  std::vector<Tensor> handles_;
  c10::Device device_;
  c10::Storage storage_;
  int64_t version_ = 0;
};

}  // namespace

class detail::Unit {
 public:
  Unit(std::shared_ptr<Link> link, const std::string& path, const std::vector<const Member*>& members,
       const ShardOptions& options)
      : link_(std::move(link)), type_(to_torch(options.precision.parameters)), casts_(options.cast_inputs) {
    Job& job = link_->live_job();
    std::vector<fsdp_parameter> specs;
    for (const Member* member : members) {
      const Tensor& tensor = member->handles.front();
      specs.push_back({member->names.front().c_str(),
                       tensor.sizes().data(),
                       static_cast<int32_t>(tensor.dim()),
                       tensor.requires_grad() ? 0 : 1,
                       FSDP_CONSTANT,
                       0,
                       {}});
    }
    fsdp_unit spec{};
    spec.size = sizeof spec;
    spec.name = path.empty() ? "root" : path.c_str();
    spec.parameters = specs.data();
    spec.count = static_cast<int32_t>(specs.size());
    spec.parameter_dtype = static_cast<int32_t>(options.precision.parameters);
    spec.reduce_dtype = static_cast<int32_t>(options.precision.reduce);
    spec.keep_gathered = options.reshard_after_forward.value_or(!path.empty()) ? 0 : 1;
    int32_t parameter = 0;
    job.check(fsdp_add_unit(job.handle(), &spec, &id_, &parameter));
    set_weights(job, members);
    for (const Member* member : members) {
      for (size_t alias = 1; alias < member->names.size(); ++alias) {
        job.check(fsdp_add_alias(job.handle(), parameter, member->names[alias].c_str()));
      }
      parameters_.emplace_back(parameter++, *member, type_, link_->device);
    }
  }

  c10::Device device() const { return link_->device; }

  Tensor cast(const Tensor& input) const { return casts_ && input.is_floating_point() ? input.to(type_) : input; }

  bool holds(const Tensor& tensor) const {
    return std::ranges::any_of(parameters_, [&](const Parameter& parameter) { return parameter.holds(tensor); });
  }

  void require_unchanged() const { std::ranges::for_each(parameters_, &Parameter::require_unchanged); }

  void gather(fsdp_phase phase) {
    Job& job = link_->live_job();
    job.check(fsdp_gather(job.handle(), id_, phase));
    ++link_->open_calls;
    if (gathers_++ > 0) return;
    for (Parameter& parameter : parameters_) parameter.bind(job);
  }

  /// A job that has failed refuses, and says why at its next call.
  void release() noexcept {
    --link_->open_calls;
    if (--gathers_ == 0) std::ranges::for_each(parameters_, &Parameter::unbind);
    if (link_->job != nullptr) fsdp_release(link_->job->handle(), id_);
  }

  void reduce() {
    Job& job = link_->live_job();
    for (Parameter& parameter : parameters_) parameter.hand_over_gradient(job);
    job.check(fsdp_reduce(job.handle(), id_));
  }

  void finish_pass_if_outermost() {
    Job& job = link_->live_job();
    if (link_->open_calls == 0) job.check(fsdp_finish_pass(job.handle()));
  }

 private:
  std::shared_ptr<Link> link_;
  c10::ScalarType type_;
  bool casts_;
  int32_t id_ = 0;
  int gathers_ = 0;
  std::vector<Parameter> parameters_;
};

namespace {

/// The backward of one call. If that throws, the unit stays gathered until the graph is freed.
class Backward final : public torch::CustomClassHolder {
 public:
  explicit Backward(std::shared_ptr<detail::Unit> unit) : unit_(std::move(unit)) {}
  ~Backward() override {
    if (gathered_) unit_->release();
  }

  static Backward& of(AutogradContext* context) {
    return static_cast<Backward&>(*context->saved_data.at("call").toCapsule());
  }

  void enter() {
    if (torch::autograd::GradMode::is_enabled()) {
      throw Error("a sharded model has no second derivatives. Call backward without create_graph");
    }
    if (!gathered_) unit_->gather(FSDP_BACKWARD);
    gathered_ = true;
  }

  void leave() {
    if (std::exchange(gathered_, false)) unit_->release();
    unit_->reduce();
    unit_->finish_pass_if_outermost();
  }

  /// Nothing, but on the device, so that the nodes that pass it run in the same queue as those between them.
  Tensor token() const { return at::empty({0}, at::TensorOptions(c10::kFloat).device(unit_->device())); }

 private:
  std::shared_ptr<detail::Unit> unit_;
  bool gathered_ = false;
};

// Of the nodes that are ready, LibTorch runs the one that was made last, and adds to parameters' gradients before all.
// So a node made at the start of a call runs just after all of the call's operations, and one made at its end just
// before. An edge from the second to the first brings backward to both, whichever inputs and parameters need gradients.

struct CallStart : torch::autograd::Function<CallStart> {
  static Tensor forward(AutogradContext* context, const Tensor& /*seed*/, const c10::intrusive_ptr<Backward>& call) {
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return call->token();
  }

  static variable_list backward(AutogradContext* context, const variable_list& /*gradients*/) {
    Backward::of(context).leave();
    return variable_list(2);
  }
};

struct CallEnd : torch::autograd::Function<CallEnd> {
  static variable_list forward(AutogradContext* context, at::TensorList outputs, const Tensor& /*anchor*/,
                               const c10::intrusive_ptr<Backward>& call) {
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    context->set_materialize_grads(false);
    // Unlike the outputs themselves, these may be changed in place afterwards.
    variable_list aliases;
    for (const Tensor& output : outputs) aliases.push_back(output.detach());
    return aliases;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    Backward& call = Backward::of(context);
    call.enter();
    gradients.push_back(call.token());
    gradients.emplace_back();
    return gradients;
  }
};

}  // namespace

struct detail::Forward::State {
  struct Input {
    Tensor original, given;
    int64_t version;
  };

  /// Null unless forward has left this tensor as it was given.
  const Input* find_untouched(const Tensor& tensor) const {
    const auto found = std::ranges::find_if(inputs, [&](const Input& input) { return input.given.is_same(tensor); });
    return found != inputs.end() && found->version == version_of(tensor) ? &*found : nullptr;
  }

  std::shared_ptr<Unit> unit;
  std::vector<Input> inputs;
  c10::intrusive_ptr<Backward> backward;  // Null without gradients.
  Tensor anchor;
  bool gathered = true;
};

detail::Forward::Forward(const std::shared_ptr<Unit>& unit, const std::vector<Tensor*>& inputs)
    : state_(std::make_unique<State>()) {
  state_->unit = unit;
  for (Tensor* input : inputs) {
    Tensor original = std::exchange(*input, unit->cast(*input));
    state_->inputs.push_back({std::move(original), *input, version_of(*input)});
  }
  if (torch::autograd::GradMode::is_enabled()) {
    state_->backward = c10::make_intrusive<Backward>(unit);
    state_->anchor = CallStart::apply(state_->backward->token().requires_grad_(), state_->backward);
  }
  unit->gather(FSDP_FORWARD);
}

detail::Forward::~Forward() {
  if (state_->gathered) state_->unit->release();
}

void detail::Forward::finish(std::vector<Tensor*> outputs, const std::vector<Tensor*>& writable) {
  Unit& unit = *state_->unit;
  unit.require_unchanged();
  for (Tensor* argument : writable) {
    if (const State::Input* input = state_->find_untouched(*argument)) {
      *argument = input->original;
    } else {
      outputs.push_back(argument);
    }
  }
  for (Tensor* output : outputs) {
    if (unit.holds(*output)) *output = output->clone();
  }
  std::erase_if(outputs, [](const Tensor* output) { return !output->requires_grad(); });
  if (state_->backward && !outputs.empty()) {
    variable_list before(outputs.size());
    std::ranges::transform(outputs, before.begin(), [](const Tensor* output) { return *output; });
    const variable_list after = CallEnd::apply(at::TensorList(before), state_->anchor, state_->backward);
    for (size_t i = 0; i < after.size(); ++i) *outputs[i] = after[i];
  }
  state_->gathered = false;
  unit.release();
  unit.finish_pass_if_outermost();
}

void fully_shard(torch::nn::Module& model, Job& job, const ShardOptions& options, const AdjustOptions& adjust) {
  if (dynamic_cast<detail::Boundary*>(&model) == nullptr) {
    throw Error(
        "the model is not Shardable, so its calls would gather nothing. Declare its holder as "
        "fsdp::libtorch::Shardable<ModelImpl>, in place of TORCH_MODULE(Model)");
  }
  Survey survey;
  survey.visit(model, "", {});
  for (const Member& member : survey.parameters) check_type(member, false);
  for (const Member& member : survey.buffers) check_type(member, true);

  job.check(fsdp_set_weights(job.handle(), nullptr, nullptr, 0));  // A dry run refuses it, before anything changes.
  DLDevice device{};
  job.check(fsdp_get_device(job.handle(), &device));
  const auto link = std::make_shared<Link>(Link{&job, to_torch(device), 0, {}});
  job.keep(std::shared_ptr<Link>(link.get(), [link](Link* own) { cut(own); }));

  for (size_t unit = 0; unit < survey.units.size(); ++unit) {
    const auto& [path, boundary] = survey.units[unit];
    ShardOptions own = options;
    if (adjust) adjust(path, own);
    std::vector<const Member*> members;
    for (const Member& member : survey.parameters) {
      if (member.units.back() == unit) members.push_back(&member);
    }
    boundary->fsdp_unit = std::make_shared<detail::Unit>(link, path, members, own);
    for (const Member& member : survey.buffers) {
      if (member.units.back() == unit) add_buffer(*link, member, own.precision);
    }
  }
}

}  // namespace fsdp::libtorch
