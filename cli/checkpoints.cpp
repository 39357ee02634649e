// The commands that read a run without ranks: fsdp export and inspect.
#include <algorithm>

#include "cli/check.h"
#include "cli/commands.h"

namespace fsdp::cli {
namespace {

using Arrays = std::vector<CheckpointContents::Array>;

/// Returns the text as it is, unless it could steer a terminal.
std::string shown(const std::string& text) {
  const bool plain = std::ranges::all_of(text, [](char letter) { return letter >= ' ' && letter <= '~'; });
  return plain ? text : quote(text);
}

std::string count_arrays(std::string_view section, const Arrays& arrays) {
  double numel = 0;
  for (const auto& array : arrays) numel += static_cast<double>(array.shape.numel());
  return fmt::format("{}: {} arrays, {} elements\n", section, arrays.size(), format_count(numel));
}

std::string list_arrays(const Arrays& arrays) {
  std::string lines;
  for (const auto& [names, dtype, shape] : arrays) {
    lines += fmt::format("  {:<52} {} {}", shown(names.front()), to_string(dtype), to_string(shape));
    for (const std::string& alias : std::span(names).subspan(1)) lines += ", tied to " + shown(alias);
    lines += '\n';
  }
  return lines;
}

std::string list_extra(const std::map<std::string, std::string>& extra) {
  constexpr size_t kShort = 64;
  std::string lines = fmt::format("extra: {} entries\n", extra.size());
  for (const auto& [name, value] : extra) {
    const bool whole = value.size() <= kShort && value.find('\n') == std::string::npos;
    lines += fmt::format("  {:<52} {}\n", shown(name), whole ? shown(value) : format_bytes(std::ssize(value)));
  }
  return lines;
}

}  // namespace

void run(const ExportCommand& command, Console& console) {
  if (console.process.rank() != 0) return;
  if (const auto* gguf = std::get_if<GgufOptions>(&command.options)) {
    export_gguf(command.source, command.out, *gguf, console.log);
  } else if (const auto* folder = std::get_if<ExportOptions>(&command.options)) {
    export_model(command.source, command.out, *folder, console.log);
  } else {
    export_adapter(command.source, command.out, console.log);
  }
}

void run(const InspectCommand& command, Console& console) {
  if (console.process.rank() != 0) return;
  const CheckpointContents contents = inspect_checkpoint(command.checkpoint);
  console.print(
      fmt::format("{}: step {}, format version {}\n", contents.folder.string(), contents.step, contents.version));
  console.print(count_arrays("model", contents.model) + list_arrays(contents.model) +
                count_arrays("optimizer", contents.optimizer));
  if (!contents.base.empty())
    console.print(fmt::format("base: {} arrays, left out and named by their fingerprints\n", contents.base.size()));

  const auto damaged = std::ranges::find_if(contents.parts, [](const auto& part) { return part.damage.has_value(); });
  if (damaged != contents.parts.end()) {
    console.print("files:\n");
    for (const auto& part : contents.parts)
      console.print(fmt::format("  {}  {}\n", part.name, part.damage.value_or("sound")));
    fail("{}. Restore it from a copy, or use an earlier checkpoint", damaged->damage.value_or(""));
  }
  console.print(list_extra(contents.extra) + "files:\n");
  for (const auto& part : contents.parts)
    console.print(fmt::format("  {:<52} {}\n", part.name, format_bytes(part.bytes)));
  console.print("every checksum matches\n");
}

}  // namespace fsdp::cli
