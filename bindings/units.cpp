// Declaring a model, and its passes.
#include <cmath>

#include "bindings/calls.h"
#include "runtime/check.h"

using namespace fsdp;
using namespace fsdp::bindings;

namespace {

static_assert(static_cast<int>(Init::Kind::kNormal) == FSDP_NORMAL &&
              static_cast<int>(Init::Kind::kUniform) == FSDP_UNIFORM &&
              static_cast<int>(Phase::kBackward) == FSDP_BACKWARD &&
              static_cast<int>(Phase::kRecompute) == FSDP_RECOMPUTE);
static_assert(static_cast<int>(Sync::kShardGroup) == FSDP_SYNC_SHARD_GROUP &&
              static_cast<int>(Sync::kNone) == FSDP_SYNC_NONE);

constexpr size_t kFirstUnitSize = offsetof(fsdp_unit, keep_gathered) + sizeof(int32_t);

ParameterSpec to_spec(const fsdp_parameter& parameter) {
  std::string name = to_text(parameter.name, "a parameter's name");
  const Shape shape = to_shape(parameter.shape, parameter.ndim, name);
  const Init init{to_choice<Init::Kind>(parameter.init, FSDP_UNIFORM, "init"), parameter.init_value};
  require(std::isfinite(init.value), "'{}' has an init_value of {}. Give a finite one", name, init.value);
  require(parameter.reserved[0] == 0 && parameter.reserved[1] == 0,
          "'{}' has reserved fields that are set. Start from zeros", name);
  return {std::move(name), shape, init, parameter.frozen == 0};
}

int32_t count_parameters(const Engine& engine) { return static_cast<int32_t>(engine.parameters().size()); }

}  // namespace

fsdp_status fsdp_add_unit(fsdp_job* job, const fsdp_unit* spec, int32_t* unit, int32_t* first_parameter) {
  return call(job, [&](JobState& state) {
    const fsdp_unit given = read_sized(spec, kFirstUnitSize, "fsdp_unit");
    require_pointer(unit, "unit");
    UnitSpec own{
        .name = to_text(given.name, "the unit's name"),
        .precision = {to_dtype(given.parameter_dtype, "parameter_dtype"), to_dtype(given.reduce_dtype, "reduce_dtype")},
        .reshard_after_forward = given.keep_gathered == 0,
        .flatten = given.unflattened == 0};
    require(state.find_optimizer() == nullptr, "unit {} comes after the optimizer. Add all units first", own.name);
    for (const fsdp_parameter& parameter : to_span(given.parameters, given.count, "the array of parameters")) {
      own.parameters.push_back(to_spec(parameter));
    }
    const int32_t first = count_parameters(state.engine());
    *unit = static_cast<int32_t>(state.engine().add_unit(std::move(own)));
    if (given.heeds_add != 0) job->units_that_heed_add.insert(UnitId{*unit});
    if (first_parameter != nullptr) *first_parameter = first;
  });
}

fsdp_status fsdp_add_alias(fsdp_job* job, int32_t parameter, const char* name) {
  return call(job, [&](JobState& state) {
    const ParameterSpec& spec = state.engine().spec(ParameterId{parameter});
    std::vector names{spec.name};
    names.insert(names.end(), spec.aliases.begin(), spec.aliases.end());
    names.push_back(to_text(name, "the alias"));
    state.engine().host().barrier(fmt::format("'{}' is also '{}'", spec.name, name));
    state.engine().rename({.parameters = {{ParameterId{parameter}, std::move(names)}}});
  });
}

fsdp_status fsdp_add_buffer(fsdp_job* job, const char* name, const int64_t* shape, int32_t ndim, DLDataType dtype,
                            DLTensor* buffer) {
  return call(job, [&](JobState& state) {
    const std::string own_name = to_text(name, "the buffer's name");
    require_pointer(buffer, "buffer");
    const DType stored = to_dtype(dtype, own_name);
    const bool floating = is_compute_type(stored);
    state.engine().add_unit(
        {.name = own_name,
         .precision = {.buffers = floating ? stored : DType::kFloat32},
         .buffers = {{own_name, to_shape(shape, ndim, own_name), floating ? DType::kFloat32 : stored}}});
    const Tensor& values = state.engine().buffers().back().values;
    *buffer = to_dlpack(state.device(), values, job->buffer_shapes.emplace_back(values.shape()));
  });
}

fsdp_status fsdp_set_frozen(fsdp_job* job, int32_t parameter, int32_t frozen) {
  return call(job, [&](JobState& state) { state.set_trainable(ParameterId{parameter}, frozen == 0); });
}

fsdp_status fsdp_count_parameters(fsdp_job* job, int32_t* count) {
  return call(job, [&](JobState& state) { dereference(count, "count") = count_parameters(state.engine()); });
}

fsdp_status fsdp_describe_parameter(fsdp_job* job, int32_t parameter, fsdp_parameter* description) {
  return call(job, [&](JobState& state) {
    dereference(description, "description") = describe_for_c(state.engine().spec(ParameterId{parameter}));
  });
}

fsdp_status fsdp_gather(fsdp_job* job, int32_t unit, int32_t phase) {
  return call(job, [&](JobState& state) {
    require(state.shares_stream(), "on a GPU, ranks that are threads serve fsdp::nn only. Use processes under mpirun");
    Lease lease = state.engine().acquire(UnitId{unit}, to_choice<Phase>(phase, FSDP_RECOMPUTE, "the phase"));
    job->leases[UnitId{unit}].push_back(std::move(lease));
  });
}

fsdp_status fsdp_release(fsdp_job* job, int32_t unit) {
  return call(job, [&](JobState& state) {
    const std::string& label = state.engine().label(UnitId{unit});
    std::vector<Lease>& leases = job->leases[UnitId{unit}];
    require(!leases.empty(), "{} was released more often than it was gathered. Call fsdp_gather first", label);
    leases.pop_back();
  });
}

fsdp_status fsdp_get_parameter(fsdp_job* job, int32_t parameter, DLTensor* values) {
  return call(job, [&](JobState& state) {
    const ParameterId id{parameter};
    const ParameterSpec& spec = state.engine().spec(id);
    require_pointer(values, "values");
    if (job->summoned) {
      *values = to_dlpack(state.device(), (*job->summoned)[spec.name], spec.shape);
      return;
    }
    // A unit that is only prefetched has memory too, but not yet its values.
    const UnitId unit = state.engine().unit_of(id);
    require(!job->leases[unit].empty(), "parameter '{}' is not gathered. Call fsdp_gather on {} first", spec.name,
            state.engine().label(unit));
    *values = to_dlpack(state.device(), state.engine().parameter(id), spec.shape);
  });
}

fsdp_status fsdp_get_gradient(fsdp_job* job, int32_t parameter, DLTensor* gradient, int32_t* add) {
  return call(job, [&](JobState& state) {
    require_pointer(gradient, "gradient");
    const ParameterId id{parameter};
    const kernels::Output output = state.engine().grad(id);
    const bool fresh = output.write == kernels::Write::kOverwrite;
    const bool heeded = add != nullptr && job->units_that_heed_add.contains(state.engine().unit_of(id));
    if (fresh && !heeded) kernels::zero(state.backend(), output.tensor);
    *gradient = to_dlpack(state.device(), output.tensor, state.engine().spec(id).shape);
    if (add != nullptr) *add = fresh ? 0 : 1;
  });
}

fsdp_status fsdp_reduce(fsdp_job* job, int32_t unit) {
  return call(job, [&](JobState& state) { state.engine().reduce(UnitId{unit}); });
}

fsdp_status fsdp_finish_pass(fsdp_job* job) {
  return call(job, [](JobState& state) { state.engine().finish_backward(); });
}

fsdp_status fsdp_set_sync(fsdp_job* job, int32_t sync) {
  return forward(job, [&](Job& owner) { owner.set_sync(to_choice<Sync>(sync, FSDP_SYNC_NONE, "sync")); });
}

fsdp_status fsdp_set_divide_factors(fsdp_job* job, int32_t unit, float pre, float post) {
  return call(job, [&](JobState& state) { state.engine().set_divide_factors(UnitId{unit}, {pre, post}); });
}

fsdp_status fsdp_get_version(fsdp_job* job, int32_t unit, int64_t* version) {
  return call(job, [&](JobState& state) { dereference(version, "version") = state.engine().updates(UnitId{unit}); });
}
