// Finding a model's units, and handing their parameters and buffers to the job.
#include <set>

#include "deferred.h"
#include "dispatch.h"
#include "model.h"

namespace fsdp::libtorch::detail {
namespace {

/// A tensor of the module tree, with every name and every handle that it has there.
struct Member {
  const Tensor& tensor() const { return handles.front(); }

  std::vector<std::string> names;
  std::vector<Tensor> handles;  // There are several if they were tied by set_data.
  std::vector<size_t> units;    // These lie around all its places, and the outermost comes first.
};

/// Returns whether two tensors in one storage reach into each other's bytes.
bool overlap(const Tensor& a, const Tensor& b) {
  const auto range = [](const Tensor& tensor) {
    int64_t last = tensor.storage_offset();
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
    return std::pair(tensor.storage_offset() * tensor.element_size(), (last + 1) * tensor.element_size());
  };
  return range(a).first < range(b).second && range(b).first < range(a).second;
}

class Survey {
 public:
  struct Place {
    std::string path;
    torch::nn::Module* module;
  };

  Survey(torch::nn::Module& root, const WrapPolicy& policy) {
    pick(root, policy);
    visit(root, "", {});
  }

  std::vector<Place> units;
  std::vector<Member> parameters, buffers;

 private:
  /// Works from the leaves up, and returns the parameter elements that no unit in or below `module` holds.
  int64_t pick(torch::nn::Module& module, const WrapPolicy& policy) {
    int64_t numel = 0;
    for (const Tensor& parameter : module.parameters(false)) numel += parameter.defined() ? parameter.numel() : 0;
    for (const auto& child : module.children()) numel += pick(*child, policy);
    if (dynamic_cast<Boundary*>(&module) == nullptr && !(policy && policy(module, numel))) return numel;
    picked_.insert(&module);
    return 0;
  }

  void visit(torch::nn::Module& module, const std::string& path, std::vector<size_t> around) {
    if (const auto* boundary = dynamic_cast<Boundary*>(&module); boundary != nullptr && boundary->fsdp_unit) {
      throw Error("module '" + (path.empty() ? "root" : path) + "' is sharded already");
    }
    if (picked_.contains(&module)) {
      const auto known = std::ranges::find(units, &module, &Place::module);
      around.push_back(known - units.begin());
      if (known == units.end()) units.push_back({path, &module});
    }
    const std::string prefix = path.empty() ? path : path + ".";
    for (const auto& each : module.named_parameters(false)) note(parameters, prefix + each.key(), each.value(), around);
    for (const auto& each : module.named_buffers(false)) note(buffers, prefix + each.key(), each.value(), around);
    for (const auto& child : module.named_children()) visit(*child.value(), prefix + child.key(), around);
  }

  void note(std::vector<Member>& members, std::string name, const Tensor& tensor, const std::vector<size_t>& around) {
    if (!tensor.defined()) return;
    if (Parameter::of(tensor) != nullptr) throw Error("'" + name + "' is sharded already");
    if (!tensor.has_storage() || tensor.is_meta()) {
      throw Error("'" + name + "' has no dense values to shard. Build the model on the CPU, or inside without_memory");
    }
    const bool is_buffer = &members == &buffers;
    const bool other_buffer = is_buffer && (tensor.scalar_type() == c10::kComplexFloat || !tensor.is_complex());
    if (tensor.is_floating_point() ? !is_storable(tensor) : !other_buffer) {
      throw Error("'" + name + "' is of type " + c10::toString(tensor.scalar_type()) +
                  ". Convert it to fp32, bf16 or fp16; a buffer may also be complex64, or hold integers");
    }
    const auto tied = std::ranges::find_if(members, [&](const Member& member) {
      const Tensor& other = member.tensor();
      if (other.is_same(tensor)) return true;
      if (tensor.numel() == 0 || !share_storage(other, tensor) || !overlap(other, tensor)) return false;
      if (is_buffer || other.is_set_to(tensor)) return other.is_set_to(tensor);
      throw Error("'" + name + "' and '" + member.names.front() +
                  "' are different views of the same memory. Register one, and make the other from it in forward");
    });
    Member& member = tied != members.end() ? *tied : members.emplace_back(Member{{}, {}, around});
    member.names.push_back(std::move(name));
    if (std::ranges::none_of(member.handles, [&](const Tensor& each) { return each.is_same(tensor); })) {
      member.handles.push_back(tensor);
    }
    std::erase_if(member.units, [&](size_t unit) { return std::ranges::count(around, unit) == 0; });
  }

  std::set<const torch::nn::Module*> picked_;
};

/// Rank 0 sends the values that it has in memory.
void send_weights(Job& job, const std::vector<const Member*>& members) {
  std::vector<const char*> names;
  std::vector<Tensor> copies;
  std::vector<DLTensor> values;
  for (const Member* member : job.rank() == 0 ? members : std::vector<const Member*>()) {
    materialize(member->tensor());
    names.push_back(member->names.front().c_str());
    values.push_back(lend(copies.emplace_back(member->tensor().detach().to(c10::kCPU).contiguous())));
  }
  job.check(fsdp_set_weights(job.handle(), names.data(), values.data(), static_cast<int32_t>(names.size())));
}

/// Gives the parameters from `first` on rank 0's values. Each rank computes its own ranges of those without memory.
void set_first_weights(Job& job, const std::vector<const Member*>& members, int32_t first) {
  std::vector<double> seeds;  // A seed is sent as one more, and 0 stands for a parameter that has memory.
  for (const Member* member : members) {
    const Recipe* recipe = job.rank() == 0 ? recipe_of(member->tensor()) : nullptr;
    seeds.push_back(recipe != nullptr ? static_cast<double>(recipe->seed + 1) : 0);
  }
  if (!seeds.empty()) job.all_reduce(seeds);

  std::vector<const Member*> in_memory;
  std::vector<int32_t> deferred;
  std::map<int32_t, Recipe> recipes;
  for (size_t i = 0; i < members.size(); ++i) {
    if (seeds[i] == 0) {
      in_memory.push_back(members[i]);
      continue;
    }
    const Recipe* recipe = recipe_of(members[i]->tensor());
    if (recipe == nullptr) {
      throw Error("'" + members[i]->names.front() +
                  "' has no memory on rank 0, but has here. Build the model alike on all ranks");
    }
    deferred.push_back(first + static_cast<int32_t>(i));
    recipes.emplace(deferred.back(), *recipe).first->second.seed = static_cast<uint64_t>(seeds[i]) - 1;
  }
  send_weights(job, in_memory);
  if (deferred.empty()) return;
  const auto fill = [](void* data, int32_t parameter, int64_t from, const DLTensor* values) {
    static_cast<decltype(recipes)*>(data)->at(parameter).fill(from, borrow(*values));
    return 0;
  };
  job.check(fsdp_fill_weights(job.handle(), deferred.data(), static_cast<int32_t>(deferred.size()), fill, &recipes));
}

Unit& add_unit(Model& model, const std::string& name, const std::vector<const Member*>& members,
               const ShardOptions& options) {
  Job& job = model.job();
  std::vector<fsdp_parameter> specs;
  for (const Member* member : members) {
    fsdp_parameter& spec = specs.emplace_back();
    spec.name = member->names.front().c_str();
    spec.shape = member->tensor().sizes().data();
    spec.ndim = static_cast<int32_t>(member->tensor().dim());
    spec.frozen = std::ranges::none_of(member->handles, &Tensor::requires_grad) ? 1 : 0;
  }
  fsdp_unit spec{};
  spec.size = sizeof spec;
  spec.name = name.c_str();
  spec.parameters = specs.data();
  spec.count = static_cast<int32_t>(specs.size());
  spec.parameter_dtype = static_cast<int32_t>(options.precision.parameters);
  spec.reduce_dtype = static_cast<int32_t>(options.precision.reduce);
  spec.keep_gathered = options.reshard_after_forward.value_or(true) ? 0 : 1;
  spec.heeds_add = 1;
  int32_t id = 0, parameter = 0;
  job.check(fsdp_add_unit(job.handle(), &spec, &id, &parameter));
  set_first_weights(job, members, parameter);

  Unit& unit = model.units.emplace_back(model, id, name, options);
  for (const Member* member : members) {
    for (size_t alias = 1; alias < member->names.size(); ++alias) {
      job.check(fsdp_add_alias(job.handle(), parameter, member->names[alias].c_str()));
    }
    unit.parameters.emplace_back(unit, parameter++, member->names.front(), member->handles);
  }
  return unit;
}

/// Returns the half type that all parameters have, if they do. Such a model goes on computing in it.
std::optional<DType> half_type_of(const Survey& survey) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const auto has_it = [&](const Member& member) { return member.tensor().scalar_type() == to_torch(dtype); };
    if (!survey.parameters.empty() && std::ranges::all_of(survey.parameters, has_it)) return dtype;
  }
  return std::nullopt;
}

/// Returns the options of each unit.
std::vector<ShardOptions> choose_options(const Survey& survey, const ShardOptions& options,
                                         const AdjustOptions& adjust) {
  if (options.checkpoint_activations && survey.units.size() == 1) {
    throw Error(
        "checkpoint_activations applies to the units below the root, and there are none. Declare the model's "
        "blocks as Shardable");
  }
  std::vector<ShardOptions> chosen;
  for (const auto& [path, module] : survey.units) {
    ShardOptions& own = chosen.emplace_back(options);
    if (path.empty()) own.checkpoint_activations = false;
    if (adjust) adjust(path, own);
    own.reshard_after_forward = own.reshard_after_forward.value_or(!path.empty());
    if (own.checkpoint_activations && dynamic_cast<Boundary*>(module) == nullptr) {
      throw Error("module '" + path +
                  "' cannot checkpoint its activations, since its calls cannot be seen. Declare it as Shardable");
    }
  }
  return chosen;
}

void shard(torch::nn::Module& root, Job& job, const WrapPolicy& policy, const ShardOptions& options,
           const AdjustOptions& adjust) {
  if (dynamic_cast<Boundary*>(&root) == nullptr) {
    throw Error(
        "the model is not Shardable, so its calls would gather nothing. Declare its holder as "
        "fsdp::libtorch::Shardable<ModelImpl>, in place of TORCH_MODULE(Model)");
  }
  const c10::impl::ExcludeDispatchKeyGuard for_real(kDeferringKey);
  const torch::NoGradGuard no_grad;
  const Survey survey(root, policy);
  if (policy && survey.units.size() == 1) {
    throw Error(
        "the policy picks no module below the root, so the whole model would be gathered at once. Name the class "
        "of its blocks or a smaller size, or call fully_shard if one unit is enough");
  }
  const std::vector<ShardOptions> chosen = choose_options(survey, options, adjust);
  job.check(fsdp_set_weights(job.handle(), nullptr, nullptr, 0));  // A dry run refuses it, before anything changes.

  const std::optional<DType> half_type = half_type_of(survey);
  register_operators();
  DLDevice device{};
  job.check(fsdp_get_device(job.handle(), &device));
  const auto model = std::make_shared<Model>(job, to_torch(device));
  job.keep(std::shared_ptr<Model>(model.get(), [model](Model* own) { own->leave_job(); }));
  for (size_t index = 0; index < survey.units.size(); ++index) {
    const auto& [path, module] = survey.units[index];
    ShardOptions own = chosen[index];
    std::vector<const Member*> members;
    for (const Member& member : survey.parameters) {
      if (member.units.back() == index) members.push_back(&member);
    }
    if (own.precision.parameters == DType::kFloat32) own.precision.parameters = half_type.value_or(DType::kFloat32);
    Unit& unit = add_unit(*model, path.empty() ? "root" : path, members, own);
    if (auto* boundary = dynamic_cast<Boundary*>(module)) boundary->fsdp_unit = model->share(unit);
    for (const Member& member : survey.buffers) {
      if (member.units.back() == index)
        model->buffers.add(job, model->device(), member.names.front(), member.handles, own);
    }
    model->intercepts =
        model->intercepts || unit.type() != c10::kFloat || own.precision.buffers || own.synchronize_batch_norms;
  }
  job.attach(model);
}

}  // namespace
}  // namespace fsdp::libtorch::detail

namespace fsdp::libtorch {

void fully_shard(torch::nn::Module& model, Job& job, const ShardOptions& options, const AdjustOptions& adjust) {
  detail::shard(model, job, {}, options, adjust);
}

void auto_wrap(torch::nn::Module& model, Job& job, const WrapPolicy& policy, const ShardOptions& options,
               const AdjustOptions& adjust) {
  detail::shard(model, job, policy, options, adjust);
}

WrapPolicy by_size(int64_t min_numel) {
  return [min_numel](const torch::nn::Module& /*module*/, int64_t numel) { return numel >= min_numel; };
}

}  // namespace fsdp::libtorch
