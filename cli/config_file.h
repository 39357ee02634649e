#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace fsdp::cli {

/// A key of a TOML file, spelt as on the command line.
struct ConfigEntry {
  std::string name;  // "--seq-len", for seq-len or seq_len.
  std::vector<std::string> values;
  std::string origin;  // The file and line.
};

/// The keys at the top of the file, then those in the table named after `command`. Other commands' tables are skipped,
/// except that plan reads train's before its own.
std::vector<ConfigEntry> read_config_file(const std::filesystem::path& path, std::string_view command);

}  // namespace fsdp::cli
