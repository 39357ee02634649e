#include "trainer/run_state.h"

#include <locale>
#include <sstream>

#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::trainer {
namespace {

constexpr std::string_view kFile = "file/";
constexpr std::string_view kOption = "option/";
constexpr std::string_view kReference = "reference/";
constexpr const char* kAdapterConfig = "adapter/config";
constexpr std::string_view kAdapterNote = "adapter/note/";

std::map<std::string, std::string> starting_with(std::string_view prefix, const ExtraState& extra) {
  std::map<std::string, std::string> found;
  for (const auto& [name, value] : extra) {
    if (name.starts_with(prefix)) found[name.substr(prefix.size())] = value;
  }
  return found;
}

/// The numbers under `name`, which have spaces between them. False unless all are there.
template <class... Numbers>
bool scan(const ExtraState& extra, const std::string& name, Numbers&... numbers) {
  const auto found = extra.find(name);
  if (found == extra.end()) return false;
  std::istringstream text(found->second);
  text.imbue(std::locale::classic());
  return !(text >> ... >> numbers).fail();
}

/// An option that `before` does not know is newer than it, and counts as unchanged.
std::string list_changes(const RunState::Options& now, const RunState::Options& before) {
  std::string text;
  for (const auto& [name, value] : now) {
    const auto found = before.find(name);
    if (found == before.end() || found->second == value) continue;
    text += fmt::format("{}--{} is {} and was {}", text.empty() ? "" : "; ", name, quote(value), quote(found->second));
  }
  return text;
}

RunState::Options without(RunState::Options options, std::initializer_list<const char*> names) {
  for (const char* name : names) options.erase(name);
  return options;
}

RunState::Options affecting_weights(const RunState::Options& options) {
  return without(options, {"keep", kKeepBest, kValidationData});
}

bool begins_to_keep_best(const RunState::Options& now, const RunState::Options& before) {
  return now.contains(kKeepBest) && !before.contains(kKeepBest);
}

/// Throws if a run that has no step left is given settings that only a step could put into effect.
void refuse_idle_changes(const RunState::Options& now, const RunState::Options& before) {
  constexpr std::string_view kRemedy = "To train again, give another --out, or --overwrite in place of --resume";
  require(!begins_to_keep_best(now, before),
          "the run has taken its last step without --keep-best, so it has no best step to export. {}", kRemedy);
  // Fewer --steps end a run, and change its schedule.
  if (!list_changes({{"steps", now.at("steps")}}, before).empty()) return;
  // A job that is queued once too often may meet other machines, which decide these settings.
  const RunState::Options chosen =
      without(affecting_weights(now), {"device", "threads", "shard-size", "micro-batch", kPackedParts, kSamplesInPass});
  const std::string idle = list_changes(chosen, before);
  require(idle.empty(), "the run has taken its last step, so other settings would change nothing: {}. {}", idle,
          kRemedy);
}

}  // namespace

RunState RunState::read(const Checkpoint& checkpoint) {
  const ExtraState extra = checkpoint.extra();
  RunState state{.fixed = options_in(extra), .files = files_in(extra), .references = starting_with(kReference, extra)};
  state.free = state.fixed;
  std::tm& day = state.today;
  require(
      scan(extra, "samples", state.position.samples) && state.position.samples >= 0 &&
          scan(extra, "option/micro-batch", state.micro_batch) && state.micro_batch > 0 &&
          scan(extra, "option/keep", state.keep) && scan(extra, "option/lr", state.lr) &&
          scan(extra, "option/warmup", state.warmup_steps) &&
          scan(extra, "date", day.tm_year, day.tm_mon, day.tm_mday, day.tm_wday),
      "{} was not written by fsdp train, so it has no place in the data to go on from. Export it, and train from that",
      checkpoint.folder().string());
  scan(extra, "option/global-batch", state.global_batch);
  scan(extra, std::string(kOption) + kPackedParts, state.packed_parts);
  if (const auto name = state.fixed.find("param-dtype"); name != state.fixed.end()) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      if (name->second == to_string(dtype)) state.param_dtype = dtype;
    }
  }
  if (int version = 1; !scan(extra, "sampling", version) || version == 1) state.sampling = Sampling::kVersion1;
  day.tm_year -= 1900;
  day.tm_mon -= 1;
  if (LossScaler::State scale{}; scan(extra, "loss_scale", scale.scale, scale.clean_steps))
    state.position.loss_scale = scale;
  return state;
}

ModelFiles RunState::files_in(const ExtraState& extra) { return starting_with(kFile, extra); }

RunState::Options RunState::options_in(const ExtraState& extra) { return starting_with(kOption, extra); }

std::optional<models::AdapterDescription> RunState::adapter_in(const ExtraState& extra) {
  if (!extra.contains(kAdapterConfig)) return {};
  return {{extra.at(kAdapterConfig), starting_with(kAdapterNote, extra)}};
}

ExtraState RunState::to_extra() const {
  ExtraState extra{
      {"samples", std::to_string(position.samples)},
      {"sampling", std::to_string(static_cast<int>(sampling))},
      {"date", fmt::format("{} {} {} {}", today.tm_year + 1900, today.tm_mon + 1, today.tm_mday, today.tm_wday)}};
  if (const auto& scale = position.loss_scale)
    extra["loss_scale"] = fmt::format("{} {}", scale->scale, scale->clean_steps);
  for (const Options* options : {&fixed, &free}) {
    for (const auto& [name, value] : *options) extra[std::string(kOption) + name] = value;
  }
  for (const auto& [name, contents] : files) extra[std::string(kFile) + name] = contents;
  for (const auto& [key, scores] : references) extra[std::string(kReference) + key] = scores;
  if (!adapter) return extra;
  extra[kAdapterConfig] = adapter->config;
  for (const auto& [key, note] : adapter->notes) extra[std::string(kAdapterNote) + key] = note;
  return extra;
}

void RunState::check_continues(const RunState& saved, bool steps_left, const Logger& log) const {
  const std::string refused = list_changes(fixed, saved.fixed);
  require(refused.empty(),
          "cannot resume, because --out holds another run: {}. Give what it had, or start a new run in another "
          "--out. To start that from this one, fsdp export it",
          refused);
  if (!steps_left) {
    refuse_idle_changes(free, saved.free);
  } else if (begins_to_keep_best(free, saved.free)) {
    log.warn("--keep-best can choose only among the steps to come, since the run did not keep its earlier ones");
  }
  if (const std::string allowed = list_changes(free, saved.free); !allowed.empty()) {
    const bool same_bits = !steps_left || list_changes(affecting_weights(free), saved.free).empty();
    log.warn(fmt::format("resuming with other settings: {}{}", allowed,
                         same_bits ? "" : ". The result may not have the bits of an unbroken run"));
  }
}

void warn_of_other_samples(std::string_view difference, const Logger& log) {
  log.warn(fmt::format("the run might not go on with the same samples, since release 0.1.0 began it: {}", difference));
}

}  // namespace fsdp::trainer
