#include "trainer/run_record.h"

#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <charconv>

#include "io/json.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::trainer {
namespace {

constexpr const char* kRecordFormat = "fsdp.cpp run";
constexpr int kRecordVersion = 1;
constexpr int64_t kMaxRecordBytes = int64_t{64} << 20;
constexpr std::string_view kStampStart = "step ";

constexpr std::array kWeightNames{"model.safetensors", "model.safetensors.index.json",
                                  "model-[0-9]*-of-*[0-9].safetensors"};
constexpr std::array kOtherModelNames{"config.json",         "generation_config.json",
                                      "tokenizer.json",      "tokenizer_config.json",
                                      "added_tokens.json",   "special_tokens_map.json",
                                      "vocab.json",          "vocab.txt",
                                      "merges.txt",          "tokenizer.model",
                                      "spiece.model",        "tekken.json",
                                      "chat_template.jinja", "additional_chat_templates/*.jinja"};

bool matches_any(std::span<const char* const> patterns, const std::string& name) {
  return std::ranges::any_of(patterns,
                             [&](const char* pattern) { return fnmatch(pattern, name.c_str(), FNM_PATHNAME) == 0; });
}

bool stays_within_folder(const Path& name) {
  return name.is_relative() && name.has_filename() && std::find(name.begin(), name.end(), "..") == name.end();
}

RunRecord parse_record(const Json& json) {
  require(json.at("format") == kRecordFormat && json.at("version") == kRecordVersion,
          "it is of another format or a later version");
  RunRecord record;
  if (json.contains("options")) {
    Recipe& recipe = record.recipe.emplace();
    json.at("options").get_to(recipe.options);
    json.at("made_from").get_to(recipe.fixed);
    json.at("settings").get_to(recipe.free);
    json.at("ranks").get_to(recipe.ranks);
  }
  json.at("model_files").get_to(record.model_files);
  if (json.contains("model_contents")) json.at("model_contents").get_to(record.model_contents);
  json.at("model_stamp").get_to(record.model_stamp);
  const Json& pending = json.at("pending");
  pending.at("overwrite").get_to(record.overwriting);
  pending.at("model").get_to(record.installs_model);
  pending.at("checkpoint").get_to(record.installs_checkpoint);
  pending.at("stale_model_files").get_to(record.stale_model_files);
  pending.at("stale_steps").get_to(record.stale_steps);
  require(std::ranges::all_of(record.stale_model_files, stays_within_folder) &&
              std::ranges::all_of(record.model_files, [](const auto& file) { return stays_within_folder(file.first); }),
          "it lists a file outside the model's folder");
  return record;
}

}  // namespace

std::string identify_contents(const Path& path) {
  constexpr int64_t kMaxReadBytes = int64_t{4} << 30;
  const File file(path, File::Mode::kRead);
  return file.size() > kMaxReadBytes ? fingerprint(file.map().bytes()) : fmt::format("{:016x}", checksum(file));
}

bool names_weights(const std::string& name) { return matches_any(kWeightNames, name); }

std::map<std::string, int64_t> list_model_files(const Path& folder) {
  std::map<std::string, int64_t> files;
  for (const Path& inner : {Path(), Path("additional_chat_templates")}) {
    std::error_code absent;
    for (const auto& entry : std::filesystem::directory_iterator(folder / inner, absent)) {
      const std::string name = inner / entry.path().filename();
      if (!entry.is_regular_file() || (!names_weights(name) && !matches_any(kOtherModelNames, name))) continue;
      files[name] = static_cast<int64_t>(entry.file_size());
    }
  }
  return files;
}

bool holds_run_metrics(const Path& path) {
  std::error_code absent;
  if (!std::filesystem::is_regular_file(path, absent)) return false;
  const Mapping lines = File(path, File::Mode::kRead).map();
  const std::string first(lines.text().substr(0, std::min<size_t>(lines.text().find('\n'), 1024)));
  return fnmatch(R"({"step": *, "loss": *, "grad_norm": *, "lr": *, "step_ms": *, "peak_bytes": *})", first.c_str(),
                 0) == 0;
}

std::optional<RunRecord> RunRecord::read(const Path& run) {
  const Path path = run / kFile;
  if (!present(path)) return std::nullopt;
  try {
    return parse_record(read_json_object(path, kMaxRecordBytes));
  } catch (const std::exception& error) {
    fail("{} is not the record of a run that this fsdp can read ({}). Move it away, and give all of the run's options",
         path.string(), error.what());
  }
}

RunRecord RunRecord::read_or_infer(const Path& run) {
  if (std::optional<RunRecord> record = read(run)) return std::move(*record);
  RunRecord record;
  if (!holds_run_metrics(run / "metrics.jsonl") && !holds_run_metrics(run / "metrics.jsonl.old")) return record;
  record.model_files = list_model_files(run / "model");
  if (const Path stamp = run / ".exported"; std::filesystem::is_regular_file(stamp)) {
    record.model_stamp = File(stamp, File::Mode::kRead).map().text();
  }
  return record;
}

void RunRecord::write(const Path& run) const {
  Json json{{"format", kRecordFormat}, {"version", kRecordVersion}, {"model_stamp", model_stamp}};
  json["model_files"] = model_files;
  json["model_contents"] = model_contents;
  if (recipe) {
    json["options"] = recipe->options;
    json["made_from"] = recipe->fixed;
    json["settings"] = recipe->free;
    json["ranks"] = recipe->ranks;
  }
  Json& pending = json["pending"];
  pending["overwrite"] = overwriting;
  pending["model"] = installs_model;
  pending["checkpoint"] = installs_checkpoint;
  pending["stale_model_files"] = stale_model_files;
  pending["stale_steps"] = stale_steps;
  write_file(run / kDraft, json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
  commit(run / kDraft, run / kFile);
}

bool RunRecord::has_weights(const Path& run) const {
  bool any = false;
  for (const auto& [name, bytes] : model_files) {
    if (!names_weights(name)) continue;
    std::error_code absent;
    if (std::filesystem::file_size(run / "model" / name, absent) != static_cast<uintmax_t>(bytes)) return false;
    any = true;
  }
  return any;
}

bool RunRecord::was_edited(const Path& run, const std::string& name) const {
  const auto written = model_contents.find(name);
  const Path path = place(run, name);
  return written != model_contents.end() && present(path) && identify_contents(path) != written->second;
}

std::optional<int64_t> RunRecord::finished_step() const {
  if (!model_stamp.starts_with(kStampStart)) return std::nullopt;
  int64_t step = 0;
  std::from_chars(model_stamp.data() + kStampStart.size(), model_stamp.data() + model_stamp.size(), step);
  return step;
}

}  // namespace fsdp::trainer
