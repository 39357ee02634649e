// CLI11 has a TOML reader, but it cuts a quoted string at '#' without a word.
#include "cli/config_file.h"

#include <toml++/toml.h>

#include <algorithm>

#include "cli/check.h"
#include "cli/commands.h"

namespace fsdp::cli {
namespace {

constexpr int64_t kMaxConfigBytes = int64_t{16} << 10;  // Which also bounds how deep dotted keys can nest.

std::string spell(const toml::node& value, const std::string& origin) {
  if (const auto* text = value.as_string()) return text->get();
  if (const auto* whole = value.as_integer()) return std::to_string(whole->get());
  if (const auto* real = value.as_floating_point()) return fmt::format("{}", real->get());
  if (const auto* flag = value.as_boolean()) return flag->get() ? "true" : "false";
  fail("{}: a value must be a quoted string, a number, true or false, or a list of those", origin);
}

ConfigEntry make_entry(std::string_view key, const toml::node& value, const std::filesystem::path& path) {
  ConfigEntry entry{.name = fmt::format("--{}", key),
                    .origin = fmt::format("{}, line {}", path.string(), value.source().begin.line)};
  std::ranges::replace(entry.name, '_', '-');
  require(!value.is_table(), "{}: the table {} is not named after a command. Put its keys at the top", entry.origin,
          quote(key));
  if (const toml::array* list = value.as_array()) {
    for (const toml::node& element : *list) entry.values.push_back(spell(element, entry.origin));
  } else {
    entry.values.push_back(spell(value, entry.origin));
  }
  return entry;
}

}  // namespace

std::vector<ConfigEntry> read_config_file(const std::filesystem::path& path, std::string_view command) {
  toml::table top;
  try {
    top = toml::parse(data::read_text(path, kMaxConfigBytes));
  } catch (const toml::parse_error& error) {
    fail("{}, line {}: this is not TOML ({}). Write key = value, with text in quotes", path.string(),
         error.source().begin.line, error.description());
  }
  const std::vector<std::string_view> commands = command_names();
  std::vector<ConfigEntry> entries;
  for (const auto& [key, value] : top) {
    if (value.is_table() && std::ranges::find(commands, key.str()) != commands.end()) continue;
    entries.push_back(make_entry(key.str(), value, path));
  }
  const auto read_table = [&](std::string_view name) {
    if (const auto* table = top.get_as<toml::table>(name)) {
      for (const auto& [key, value] : *table) entries.push_back(make_entry(key.str(), value, path));
    }
  };
  if (command == "plan") read_table("train");  // That is the run which it describes.
  read_table(command);
  return entries;
}

}  // namespace fsdp::cli
