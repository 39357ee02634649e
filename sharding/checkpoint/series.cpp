#include "sharding/checkpoint/series.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "collectives/agreement.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kCommitted = "step-";
constexpr std::string_view kPending = "saving-";
constexpr std::string_view kRemoved = "removing-";
constexpr const char* kRemovedMark = ".removed";

std::string name_of(std::string_view prefix, int64_t step) { return fmt::format("{}{}", prefix, step); }

/// The steps of the entries that are named exactly `prefix`, a number and `suffix`. Others are not ours to touch.
std::vector<int64_t> list(const Path& folder, std::string_view prefix, std::string_view suffix = {}) {
  std::vector<int64_t> steps;
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  // A link to a file system that is not mounted must not pass for a run that never saved.
  std::error_code absent;
  require(!error || !fs::exists(fs::symlink_status(folder, absent)), "cannot list {}: {}", folder.string(),
          error.message());
  for (const fs::directory_entry& entry : entries) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(prefix)) continue;
    int64_t step = -1;
    std::from_chars(name.data() + prefix.size(), name.data() + name.size(), step);
    if (step >= 0 && name == name_of(prefix, step).append(suffix)) steps.push_back(step);
  }
  std::ranges::sort(steps);
  return steps;
}

void remove_tree(const Path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  require(!error, "cannot remove {}: {}", path.string(), error.message());
}

bool is_checkpoint_file(const Path& path) {
  const Path name = path.filename();
  return name == kManifestFile || fnmatch("rank-[0-9][0-9][0-9][0-9][0-9].safetensors", name.c_str(), 0) == 0;
}

std::vector<Path> entries_of(const Path& folder) {
  std::error_code absent;
  return {fs::directory_iterator(folder, absent), {}};
}

/// A symbolic link never counts as holding other files, since only the link itself is ever removed.
bool holds_other_files(const Path& checkpoint) {
  return !fs::is_symlink(checkpoint) && !std::ranges::all_of(entries_of(checkpoint), is_checkpoint_file);
}

/// The mark comes first, so that nothing is ever both listed and partial.
void remove_in_place(const Path& checkpoint) {
  if (!present(checkpoint / kRemovedMark)) write_file(checkpoint / kRemovedMark, "");
  for (const Path& file : entries_of(checkpoint)) {
    if (is_checkpoint_file(file)) remove_tree(file);
  }
}

}  // namespace

Path CheckpointSeries::committed(int64_t step) const { return folder_ / name_of(kCommitted, step); }

Path CheckpointSeries::pending(int64_t step) const { return folder_ / name_of(kPending, step); }

std::vector<int64_t> CheckpointSeries::steps() const {
  std::vector<int64_t> steps = list(folder_, kCommitted);
  std::erase_if(steps, [this](int64_t step) { return present(committed(step) / kRemovedMark); });
  return steps;
}

void CheckpointSeries::check_name(int64_t step, const Manifest& manifest) const {
  if (manifest.step == step) return;
  throw DamagedCheckpoint(fmt::format("{} is of step {}, though its folder is named for step {}",
                                      (committed(step) / kManifestFile).string(), manifest.step, step));
}

void CheckpointSeries::tidy() const {
  // On a file system that cannot exchange two folders, one that is being replaced steps aside for a moment.
  for (const int64_t step : list(folder_, kPending, kSteppedAside)) {
    const Path aside = pending(step) += kSteppedAside;
    fs::exists(committed(step)) ? remove_tree(aside) : fsdp::commit(aside, committed(step));
  }
  for (const int64_t step : list(folder_, kCommitted)) {
    if (present(committed(step) / kRemovedMark)) remove_in_place(committed(step));
  }
  for (const std::string_view prefix : {kPending, kRemoved}) {
    std::error_code harmless;
    for (const int64_t step : list(folder_, prefix)) fs::remove_all(folder_ / name_of(prefix, step), harmless);
  }
}

void CheckpointSeries::begin(int64_t step) const {
  require(step >= 0, "a checkpoint cannot be of step {}", step);
  tidy();
  remove_tree(pending(step));
  make_folder(pending(step));
}

void CheckpointSeries::adopt(const Path& from, int64_t step) const {
  const Path to = committed(step);
  if (!holds_other_files(to)) return fsdp::commit(from, to);
  // `from` stays whole until `to` is.
  remove_in_place(to);
  for (const Path& file : entries_of(from)) {
    const Path copy = to / file.filename();
    std::error_code error;
    fs::create_hard_link(file, copy, error);
    if (error) fs::copy_file(file, copy, error);
    require(!error, "cannot write {}: {}", copy.string(), error.message());
    File(copy, File::Mode::kRead).sync();
  }
  fsdp::commit(to / kRemovedMark, from / kRemovedMark);
  remove_tree(from);
}

void CheckpointSeries::commit(int64_t step, int64_t keep, const Logger& log) const {
  adopt(pending(step), step);
  std::vector<int64_t> older = steps();
  std::erase_if(older, [step](int64_t each) { return each >= step; });
  for (int64_t i = 0; keep > 0 && i + keep <= std::ssize(older); ++i) {
    try {
      remove(older[i]);
    } catch (const Error& error) {
      log.warn(fmt::format("{}. Remove it by hand", error.what()));
    }
  }
}

/// The checkpoint loses its name first, so that nothing is ever both named and partial.
void CheckpointSeries::remove(int64_t step) const {
  if (holds_other_files(committed(step))) return remove_in_place(committed(step));
  const Path doomed = folder_ / name_of(kRemoved, step);
  fsdp::commit(committed(step), doomed);
  remove_tree(doomed);
}

void CheckpointSeries::clear() const {
  tidy();
  for (const int64_t step : steps()) remove(step);
}

void CheckpointSeries::set_aside(int64_t step) const {
  const std::string name = "damaged-" + name_of(kCommitted, step);
  Path place = folder_ / name;
  for (int copy = 2; fs::exists(place); ++copy) place = folder_ / fmt::format("{}.{}", name, copy);
  fsdp::commit(committed(step), place);
}

std::optional<Checkpoint> CheckpointSeries::open_newest(Communicator& host, const Logger& log) const {
  std::vector<int64_t> untried;
  together(host, "list checkpoints", [&] {
    if (host.rank() != 0) return;
    tidy();
    untried = steps();
  });

  std::vector<std::pair<int64_t, std::string>> damaged;
  std::optional<Checkpoint> sound;
  while (!sound) {
    std::array<int64_t, 1> step{untried.empty() ? -1 : untried.back()};
    if (!untried.empty()) untried.pop_back();
    host.broadcast(Tensor::borrow(step), 0, "newest checkpoint").wait();
    if (step[0] < 0) break;
    try {
      Checkpoint opened(committed(step[0]), host);
      check_name(step[0], opened.manifest());
      sound = std::move(opened);
    } catch (const DamagedCheckpoint& damage) {
      damaged.emplace_back(step[0], damage.what());
    }
  }
  if (damaged.empty()) return sound;
  if (!sound) {
    throw DamagedCheckpoint(
        fmt::format("no checkpoint in {} is sound. In the newest of {}, {}. Restore it from a copy, or "
                    "start afresh in another folder",
                    folder_.string(), damaged.size(), damaged.front().second));
  }
  together(host, "set damaged checkpoints aside", [&] {
    if (host.rank() != 0) return;
    for (const auto& [step, damage] : damaged) {
      log.warn(fmt::format("{}. Falling back to step {}, and keeping that one as damaged-step-{}", damage,
                           sound->step(), step));
      set_aside(step);
    }
  });
  return sound;
}

}  // namespace fsdp
