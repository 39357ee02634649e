#include "data/images/image_data.h"

#include "collectives/agreement.h"
#include "data/images/idx_folder.h"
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

}  // namespace

ImageSet open_training_images(const Path& folder, Communicator& ranks, const Logger& log, ImageTypes types) {
  return *open_together(folder, ranks, [&] {
    std::optional<ImageSet> images = open_idx_folder(folder, Split::kTraining);
    return images ? std::move(*images) : open_class_folders(folder, log, types);
  });
}

std::optional<ImageSet> open_test_images(const Path& folder, Communicator& ranks) {
  return open_together(folder, ranks, [&] { return open_idx_folder(folder, Split::kTest); });
}

ImageSet open_evaluation_images(const Path& folder, Communicator& ranks, const Logger& log) {
  std::optional<ImageSet> images = open_test_images(folder, ranks);
  return images ? std::move(*images) : open_training_images(folder, ranks, log);
}

}  // namespace fsdp::data
