// Weights in the caller's memory and in files, and checkpoints.
#include <algorithm>
#include <cstring>

#include "bindings/calls.h"
#include "collectives/agreement.h"
#include "runtime/check.h"
#include "sharding/flat_parameter.h"
#include "sharding/slots.h"
#include "sharding/state_dict.h"

using namespace fsdp;
using namespace fsdp::bindings;

namespace {

const Slot& find_slot(const std::vector<Slot>& slots, const std::string& name) {
  const auto found =
      std::ranges::find_if(slots, [&](const Slot& slot) { return std::ranges::count(slot.names, name) > 0; });
  require(found != slots.end(), "the model has no parameter or buffer named '{}'. Give a name that it was added with",
          name);
  return *found;
}

}  // namespace

fsdp_status fsdp_set_weights(fsdp_job* job, const char* const* names, const DLTensor* values, int32_t count) {
  const auto scatter = [&](JobState& state) {
    state.require_values();
    state.engine().require_idle("set weights");
    StateDict weights;
    together(state.engine().host(), "set weights", [&] {
      if (state.engine().host().rank() != 0) return;
      const std::vector<Slot> slots = model_slots(state.engine());
      require_array(names, count, "the array of names");
      for (const DLTensor& each : to_span(values, count, "the array of tensors")) {
        const std::string name = to_text(names[&each - values], "a name");
        const Tensor tensor = borrow(each, name);
        const StateEntry entry = StateEntry::borrow(tensor.shape(), tensor.dtype(), tensor.data());
        require(weights.emplace(find_slot(slots, name).names.front(), entry).second,
                "'{}' was given twice, under this name or another. Give it once", name);
      }
    });
    scatter_state_dict(state.engine(), weights, Strictness::kLenient);
  };
  return forward(job, [&](Job& /*owner*/) {
    job->notify(&JobHooks::before_using_state);
    job->call(scatter);
    job->notify(&JobHooks::after_setting_state);
  });
}

fsdp_status fsdp_get_weights(fsdp_job* job, const char* name, const DLTensor* values) {
  return call_after(&JobHooks::before_using_state, job, [&](JobState& state) {
    state.require_values();
    state.engine().require_idle("get weights");
    Slot slot;
    Tensor to;
    together(state.engine().host(), "get weights", [&] {
      slot = find_slot(model_slots(state.engine()), to_text(name, "the name"));
      if (values == nullptr) return;
      to = borrow(*values, name);
      require(to.shape() == slot.shape && to.dtype() == slot.dtype, "'{}' needs a tensor of {} {}, not of {} {}", name,
              slot.dtype, slot.shape, to.dtype(), to.shape());
    });
    Staging staging;
    broadcast_slot(state.engine(), slot, staging, [&](int64_t first, const Tensor& piece) {
      if (to.defined()) std::memcpy(to.flatten().slice(first, piece.numel()).data(), piece.data(), piece.bytes());
    });
  });
}

fsdp_status fsdp_fill_weights(fsdp_job* job, const int32_t* parameters, int32_t count, fsdp_fill_function fill,
                              void* data) {
  return call(job, [&](JobState& state) {
    Engine& engine = state.engine();
    state.require_values();
    require_pointer(reinterpret_cast<void*>(fill), "fill");
    engine.require_own_weights("set weights");
    const std::vector<ParameterId> ids = to_parameters(engine, parameters, count);
    std::set<FlatParameter*> changed;
    for (const ParameterId id : ids) changed.insert(engine.place(id).flat);
    Staging staging;
    const auto fill_one = [&](ParameterId id) {
      const Slot slot = weights_slot(engine, id);
      const Piece own = slot.held_by(engine.groups().shard_host().rank());
      staging.for_each_chunk(own, DType::kFloat32, [&](int64_t first, const Tensor& values) {
        const DLTensor range = to_dlpack(state.device(), values, values.shape());
        const int32_t result = fill(data, static_cast<int32_t>(id), first, &range);
        require(result == 0, "your fill of '{}' returned {}", slot.names.front(), result);
        slot.write(first, values);
      });
    };
    // The half-precision copies must follow whatever was written before a failure.
    std::exception_ptr failure;
    const auto fill_all = [&] {
      for (const ParameterId id : ids) prepare_to_write(engine, weights_slot(engine, id));
      try {
        std::ranges::for_each(ids, fill_one);
      } catch (...) {
        failure = std::current_exception();
      }
      std::ranges::for_each(changed, &FlatParameter::refresh_cast_shard);
    };
    engine.update_shards(fill_all, Engine::Casts::kWritten);
    together(engine.host(), "fill weights", [&] {
      if (failure) std::rethrow_exception(failure);
    });
  });
}

fsdp_status fsdp_summon(fsdp_job* job, const int32_t* units, int32_t count) {
  return call(job, [&](JobState& state) {
    state.engine().require_idle("summon parameters");
    std::set<UnitId> ids;
    for (const int32_t unit : to_span(units, count, "the array of units")) ids.insert(UnitId{unit});
    if (units == nullptr) {
      for (const ParameterId id : state.engine().parameters()) ids.insert(state.engine().unit_of(id));
    }
    job->summoned.emplace(state.engine(), std::vector(ids.begin(), ids.end()));
  });
}

fsdp_status fsdp_end_summon(fsdp_job* job, int32_t write_back) {
  return call(job, [&](JobState& /*state*/) {
    require(job->summoned.has_value(), "nothing is summoned. Call fsdp_summon first");
    if (write_back == 0) job->summoned->discard_edits();
    job->summoned.reset();
  });
}

fsdp_status fsdp_save(fsdp_job* job, const char* folder, int64_t step, int64_t keep, const void* extra, size_t bytes) {
  return forward(job, [&](Job& owner) {
    if (bytes > 0) require_pointer(extra, "extra");
    owner.save(to_text(folder, "the folder for checkpoints"), step, keep, {static_cast<const char*>(extra), bytes});
  });
}

fsdp_status fsdp_wait_for_save(fsdp_job* job) {
  return forward(job, [](Job& owner) { owner.wait_for_save(); });
}

fsdp_status fsdp_load(fsdp_job* job, const char* folder, int64_t* step, const void** extra, size_t* bytes) {
  return forward(job, [&](Job& owner) {
    require_pointer(step, "step");
    Job::Saved saved = owner.load(to_text(folder, "the folder of checkpoints")).value_or(Job::Saved{-1});
    job->loaded_extra = std::move(saved.extra);
    *step = saved.step;
    if (extra != nullptr) *extra = job->loaded_extra.c_str();
    if (bytes != nullptr) *bytes = job->loaded_extra.size();
  });
}

fsdp_status fsdp_export(fsdp_job* job, const char* folder, int32_t dtype) {
  return forward(job, [&](Job& owner) {
    owner.export_weights(to_text(folder, "the folder to export to"), to_dtype(dtype, "the dtype"));
  });
}

fsdp_status fsdp_import(fsdp_job* job, const char* path) {
  return forward(job, [&](Job& owner) { owner.import_weights(to_text(path, "the path to import from")); });
}

fsdp_status fsdp_import_with(fsdp_job* job, const char* path, const fsdp_import_options* options) {
  constexpr size_t kFirstSize = offsetof(fsdp_import_options, lenient) + sizeof(int32_t);
  return forward(job, [&](Job& owner) {
    const fsdp_import_options given = read_sized(options, kFirstSize, "fsdp_import_options");
    const auto rename = [&](const std::string& stored) {
      const char* name = given.rename != nullptr ? given.rename(given.data, stored.c_str()) : stored.c_str();
      return name != nullptr ? std::optional<std::string>(name) : std::nullopt;
    };
    const LoadReport report = owner.import_weights(to_text(path, "the path to import from"),
                                                   {given.lenient != 0 ? Strictness::kLenient : Strictness::kStrict,
                                                    given.strip_prefix != nullptr ? given.strip_prefix : "", rename});
    if (given.report == nullptr) return;
    for (const std::string& name : report.missing) given.report(given.data, FSDP_MISSING, name.c_str());
    for (const std::string& name : report.unexpected) given.report(given.data, FSDP_UNEXPECTED, name.c_str());
    for (const std::string& name : report.other_shape) given.report(given.data, FSDP_OTHER_SHAPE, name.c_str());
  });
}
