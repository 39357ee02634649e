#include "data/images/folder_listing.h"

#include <algorithm>
#include <array>

#include "runtime/check.h"

namespace fsdp::data {

namespace fs = std::filesystem;

std::vector<fs::directory_entry> list_folder(const Path& folder) {
  constexpr std::array<std::string_view, 5> kClutter{"Thumbs.db", "desktop.ini", "__MACOSX", "lost+found", "@eaDir"};
  std::vector<fs::directory_entry> entries;
  std::error_code error;
  for (fs::directory_iterator next(folder, error); !error && next != fs::directory_iterator(); next.increment(error)) {
    const std::string name = next->path().filename();
    if (!name.starts_with('.') && std::ranges::find(kClutter, name) == kClutter.end()) entries.push_back(*next);
  }
  require(!error, "cannot list the folder {}: {}", folder.string(), error.message());
  std::ranges::sort(entries, {}, [](const auto& entry) -> const std::string& { return entry.path().native(); });
  return entries;
}

bool is_folder(const fs::directory_entry& entry) {
  std::error_code unreadable;  // It then counts as a file, and opening it gives the reason.
  return entry.is_directory(unreadable);
}

}  // namespace fsdp::data
