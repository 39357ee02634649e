// Weights in the caller's memory and in files, and checkpoints.
#include <algorithm>
#include <cstring>

#include "bindings/arguments.h"
#include "bindings/guest.h"
#include "collectives/agreement.h"
#include "runtime/check.h"
#include "sharding/slots.h"
#include "sharding/weight_files.h"

using namespace fsdp;
using namespace fsdp::bindings;

namespace {

constexpr const char* kExtraName = "caller";

const Slot& find_slot(const std::vector<Slot>& slots, const std::string& name) {
  const auto found =
      std::ranges::find_if(slots, [&](const Slot& slot) { return std::ranges::count(slot.names, name) > 0; });
  require(found != slots.end(), "the model has no parameter or buffer named '{}'. Give a name that it was added with",
          name);
  return *found;
}

Path agreed_path(Guest& guest, const char* path, std::string_view name) {
  const std::string text = to_text(path, name);
  require_agreement(guest.engine.host(), name, text);
  return std::filesystem::absolute(text);  // A save outlasts the call, and the program may change its folder.
}

/// Finding none means starting afresh, so a folder that holds something else of use must not pass for an empty one.
std::optional<Checkpoint> open(Guest& guest, const Path& folder) {
  const auto has = [&](const Path& name) {
    std::error_code unreadable;
    return guest.engine.any_rank(std::filesystem::exists(folder / name, unreadable));
  };
  if (has(kManifestFile)) return Checkpoint(folder, guest.engine.host());
  std::optional<Checkpoint> newest = CheckpointSeries(folder).open_newest(guest.engine.host(), guest.log);
  if (newest) return newest;
  require(!has("checkpoints"), "{} has no checkpoints itself. Give {}", folder.string(),
          (folder / "checkpoints").string());
  require(!has(kWeightsFile) && !has(kWeightsIndexFile), "{} holds exported weights, not checkpoints. Use fsdp_import",
          folder.string());
  return std::nullopt;
}

template <class Body>
fsdp_status call_with_state(fsdp_job* job, const Body& body) {
  return call(job, [&](Guest& guest) {
    require(!guest.device().dry(), "a dry run has no values to set, get, save or load. Leave that out of it");
    body(guest);
  });
}

std::vector<Path> find_weight_files(const Path& path) {
  if (!std::filesystem::is_directory(path)) return {path};
  std::vector<Path> files = weight_files_in(path);
  return files.empty() ? std::vector{path / kWeightsFile} : files;
}

}  // namespace

fsdp_status fsdp_set_weights(fsdp_job* job, const char* const* names, const DLTensor* values, int32_t count) {
  return call_with_state(job, [&](Guest& guest) {
    guest.engine.require_idle("set weights");
    StateDict state;
    together(guest.engine.host(), "set weights", [&] {
      if (guest.engine.host().rank() != 0) return;
      const std::vector<Slot> slots = model_slots(guest.engine);
      require_array(names, count, "the array of names");
      for (const DLTensor& each : to_span(values, count, "the array of tensors")) {
        const std::string name = to_text(names[&each - values], "a name");
        const Tensor tensor = borrow(each, name);
        const StateEntry entry{tensor.shape(), 0, tensor.flatten()};
        require(state.emplace(find_slot(slots, name).names.front(), entry).second,
                "'{}' was given twice, under this name or another. Give it once", name);
      }
    });
    scatter_state_dict(guest.engine, state, Strictness::kLenient);
  });
}

fsdp_status fsdp_get_weights(fsdp_job* job, const char* name, const DLTensor* values) {
  return call_with_state(job, [&](Guest& guest) {
    guest.engine.require_idle("get weights");
    Slot slot;
    Tensor to;
    together(guest.engine.host(), "get weights", [&] {
      slot = find_slot(model_slots(guest.engine), to_text(name, "the name"));
      if (values == nullptr) return;
      to = borrow(*values, name);
      require(to.shape() == slot.shape && to.dtype() == slot.dtype, "'{}' needs a tensor of {} {}, not of {} {}", name,
              slot.dtype, slot.shape, to.dtype(), to.shape());
    });
    Staging staging;
    broadcast_slot(guest.engine, slot, staging, [&](int64_t first, const Tensor& piece) {
      if (to.defined()) std::memcpy(to.flatten().slice(first, piece.numel()).data(), piece.data(), piece.bytes());
    });
  });
}

fsdp_status fsdp_save(fsdp_job* job, const char* folder, int64_t step, int64_t keep, const void* extra, size_t bytes) {
  return call_with_state(job, [&](Guest& guest) {
    require(step >= 0, "cannot save step {}. Steps count from 0", step);
    if (bytes > 0) require_pointer(extra, "extra");
    const Path path = agreed_path(guest, folder, "the folder for checkpoints");
    if (guest.writer) guest.writer->wait();
    together(guest.engine.host(), "look for later steps", [&] {
      const std::vector<int64_t> steps = CheckpointSeries(path).steps();
      if (steps.empty() || steps.back() <= step) return;
      fail("cannot save step {} in {}, which has step {}. Load that, or remove it, or save to another folder", step,
           path.string(), steps.back());
    });
    if (const std::string settings = fmt::format("{} {}", keep, path.string()); settings != guest.writer_settings) {
      guest.writer_settings.clear();
      guest.writer.emplace(guest.engine, CheckpointSeries(path), CheckpointOptions{.keep = keep, .log = guest.log});
      guest.writer_settings = settings;
    }
    ExtraState state;
    if (bytes > 0) state[kExtraName].assign(static_cast<const char*>(extra), bytes);
    guest.writer->save(step, guest.optimizer_or_null(), std::move(state));
  });
}

fsdp_status fsdp_wait_for_save(fsdp_job* job) {
  return call_with_state(job, [](Guest& guest) {
    if (guest.writer) guest.writer->wait();
  });
}

fsdp_status fsdp_load(fsdp_job* job, const char* folder, int64_t* step, const void** extra, size_t* bytes) {
  return call_with_state(job, [&](Guest& guest) {
    require_pointer(step, "step");
    guest.engine.require_idle("load a checkpoint");
    if (guest.writer) guest.writer->wait();
    const std::optional<Checkpoint> checkpoint = open(guest, agreed_path(guest, folder, "the folder of checkpoints"));
    if (checkpoint) checkpoint->load(guest.engine, guest.optimizer_or_null());
    guest.started = true;  // Also without a checkpoint, so that a wrong order shows in the first run.
    guest.loaded_extra = checkpoint ? checkpoint->extra()[kExtraName] : "";
    *step = checkpoint ? checkpoint->step() : -1;
    if (extra != nullptr) *extra = guest.loaded_extra.c_str();
    if (bytes != nullptr) *bytes = guest.loaded_extra.size();
  });
}

fsdp_status fsdp_export(fsdp_job* job, const char* folder, int32_t dtype) {
  return call_with_state(job, [&](Guest& guest) {
    const ExportOptions options{.dtype = to_dtype(dtype, "the dtype")};
    const Path path = agreed_path(guest, folder, "the folder to export to");
    together(guest.engine.host(), "make a folder", [&] {
      if (guest.engine.host().rank() == 0) make_folder(path);
    });
    save_weights(guest.engine, path, options);
  });
}

fsdp_status fsdp_import(fsdp_job* job, const char* path) {
  return call_with_state(job, [&](Guest& guest) {
    const Path source = to_text(path, "the path to import from");
    guest.engine.require_idle("import weights");
    std::optional<WeightFiles> files;
    together(guest.engine.host(), "open weights",
             [&] { files.emplace(find_weight_files(source)).verify(guest.engine); });
    files->load(guest.engine);
  });
}
