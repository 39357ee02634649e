#include "data/images/image_data.h"

#include <algorithm>

#include "collectives/agreement.h"
#include "data/images/folder_listing.h"
#include "data/images/idx_folder.h"
#include "data/lower_case.h"
#include "data/splits.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

using OpenImages = std::function<std::optional<ImageSet>()>;

std::optional<ImageSet> open_together(const Path& folder, Communicator& ranks, const OpenImages& open) {
  std::optional<ImageSet> images;
  std::string identity = "none";
  together(ranks, "images opened", [&] {
    std::error_code unreadable;  // Listing it gives the reason.
    require(!std::filesystem::is_regular_file(folder, unreadable),
            "{} is a file, but an image model reads a folder: of IDX files, or with a subfolder for each class",
            folder.string());
    images = open();
    if (!images) return;
    identity = images->identity();
    images->store->check(ranks.rank(), ranks.size());
  });
  require_agreement(ranks, "the data", identity);
  return images;
}

bool has_subfolders(const Path& folder) { return std::ranges::any_of(list_folder(folder), is_folder); }

/// The parts of a data set that a folder has in place of classes. Either may be empty.
struct SplitFolders {
  Path training, held_out;
};

/// A lone train/ among other folders may be a class, which open_class_folders() judges.
SplitFolders find_split_folders(const Path& folder) {
  std::vector<Path> folders;
  for (const auto& entry : list_folder(folder)) {
    if (is_folder(entry)) folders.push_back(entry.path());
  }
  const auto first_named = [&](std::span<const std::string_view> names) {
    for (const std::string_view name : names) {
      const auto found = std::ranges::find(folders, name, [](const Path& each) { return lower_case(each.filename()); });
      if (found != folders.end()) return *found;
    }
    return Path();
  };
  SplitFolders parts{first_named(kTrainingNames), first_named(kHeldOutNames)};
  if (parts.training.empty()) {
    const auto is_held_out = [](const Path& each) {
      return std::ranges::count(kHeldOutNames, lower_case(each.filename())) > 0 && has_subfolders(each);
    };
    return std::ranges::all_of(folders, is_held_out) ? parts : SplitFolders();
  }
  if (parts.held_out.empty()) return folders.size() == 1 && has_subfolders(parts.training) ? parts : SplitFolders();
  require(has_subfolders(parts.training),
          "{} and {} are parts of a data set, not classes. Put each class's images in a subfolder of its own in them",
          parts.training.string(), parts.held_out.string());
  return parts;
}

}  // namespace

ImageSet open_training_images(const Path& folder, Communicator& ranks, const Logger& log, ImageTypes types) {
  return *open_together(folder, ranks, [&] {
    if (std::optional<ImageSet> images = open_idx_folder(folder, Split::kTraining)) return std::move(*images);
    const SplitFolders parts = find_split_folders(folder);
    require(!parts.training.empty() || parts.held_out.empty(),
            "{} has no train folder. To train on {} all the same, give that", folder.string(), parts.held_out.string());
    if (parts.training.empty()) return open_class_folders(folder, log, types);
    log.info(fmt::format("the training images are those in {}", parts.training.string()));
    return open_class_folders(parts.training, log, types);
  });
}

std::optional<ImageSet> open_test_images(const Path& folder, Communicator& ranks, const Logger& log) {
  return open_together(folder, ranks, [&]() -> std::optional<ImageSet> {
    if (std::optional<ImageSet> images = open_idx_folder(folder, Split::kTest)) return images;
    const SplitFolders parts = find_split_folders(folder);
    if (parts.held_out.empty()) return {};
    require(has_subfolders(parts.held_out),
            "{} has no subfolders, so its images have no classes to score. Sort them into a subfolder for each class, "
            "or give {} alone",
            parts.held_out.string(), parts.training.string());
    log.info(fmt::format("the validation images are those in {}", parts.held_out.string()));
    return open_class_folders(parts.held_out, log);
  });
}

ImageSet open_evaluation_images(const Path& folder, Communicator& ranks, const Logger& log) {
  std::optional<ImageSet> images = open_test_images(folder, ranks, log);
  return images ? std::move(*images) : open_training_images(folder, ranks, log);
}

}  // namespace fsdp::data
