// Importing whole weights from safetensors files, under other names or only in part.
#include "collectives/agreement.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"
#include "sharding/job_handle.h"
#include "sharding/slots.h"
#include "sharding/weight_files.h"
#include "sharding/weights_writer.h"

namespace fsdp {
namespace {

std::vector<Path> find_weight_files(const Path& path) {
  if (!std::filesystem::is_directory(path)) return {path};
  std::vector<Path> files = weight_files_in(path);
  return files.empty() ? std::vector{path / kWeightsFile} : files;
}

WeightFiles::Rename renaming(const ImportOptions& options) {
  return [&options](std::string name) {
    if (name.starts_with(options.strip_prefix)) name.erase(0, options.strip_prefix.size());
    return options.rename ? options.rename(name) : name;
  };
}

bool holds_a_parameter(const WeightFiles& files, Engine& engine) {
  return std::ranges::any_of(model_slots(engine),
                             [&](const Slot& slot) { return slot.layout != nullptr && files.holds(slot.names); });
}

/// Returns a line such as "it lacks 'head.weight' and 1 more, and holds 'fc.weight', which the model does not have".
std::string describe_misfits(const LoadReport& report) {
  std::string text;
  const auto add = [&](std::string_view before, const std::vector<std::string>& names, std::string_view after) {
    if (names.empty()) return;
    text += fmt::format("{}{} {}{}{}", text.empty() ? "it " : ", and ", before, quote(names.front()),
                        names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : "", after);
  };
  add("has no weights for", report.missing, "");
  add("holds", report.unexpected, ", which the model does not have");
  add("has another shape for", report.other_shape, "");
  return text;
}

/// Returns the remedy if the files have a prefix before a name that the model misses.
std::optional<std::string> suggest_prefix(const LoadReport& report, const ImportOptions& options) {
  if (report.missing.empty()) return std::nullopt;
  const std::string& wanted = report.missing.front();
  for (const std::string& stored : report.unexpected) {
    if (!stored.ends_with("." + wanted)) continue;
    return fmt::format("Give the import a strip_prefix of {}",
                       quote(options.strip_prefix + stored.substr(0, stored.size() - wanted.size())));
  }
  return std::nullopt;
}

}  // namespace

LoadReport Job::import_weights(const std::filesystem::path& path, const ImportOptions& options) {
  handle_->notify(&JobHooks::before_using_state);
  LoadReport report;
  handle_->call([&](JobState& job) {
    job.require_values();
    require(!path.empty(), "the path to import from is empty, which this call does not allow");
    Engine& engine = job.engine();
    engine.require_idle("import weights");
    engine.require_own_weights("import weights");
    std::optional<WeightFiles> files;
    together(engine.host(), "open weights", [&] {
      report = files.emplace(find_weight_files(path), renaming(options)).leave_out_misfits(engine);
      const std::string misfits = describe_misfits(report);
      const bool lenient = options.strictness == Strictness::kLenient;
      if (!misfits.empty() && (!lenient || !holds_a_parameter(*files, engine))) {
        fail("{} does not fit the model{}: {}. {}", path.string(), lenient ? " at all" : "", misfits,
             suggest_prefix(report, options)
                 .value_or(lenient ? "Give the import a rename"
                                   : "Give the import a rename, or make it lenient to take what fits"));
      }
      files->verify(engine);
      if (!misfits.empty()) job.log().warn(fmt::format("{} is imported in part: {}", path.string(), misfits));
    });
    files->load(engine);
  });
  handle_->notify(&JobHooks::after_setting_state);
  return report;
}

}  // namespace fsdp
