#include "data/images/idx_folder.h"

#include <algorithm>

#include "data/images/folder_listing.h"
#include "data/images/idx_file.h"
#include "data/lower_case.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

/// Gives one name for copies that are gzipped or not, and for train-images.idx3-ubyte, as some unpackers name it.
std::string canonical_name(const Path& path) {
  std::string name = lower_case(path.filename());
  if (name.ends_with(".gz")) name.resize(name.size() - 3);
  std::ranges::replace_if(
      name, [](char letter) { return letter == '.' || letter == '_'; }, '-');
  return name;
}

/// `kind` is "images" or "labels". A plain copy sorts before a gzipped one, and so is the one that is found.
std::optional<Path> find_file(const Path& folder, Split split, std::string_view kind) {
  std::optional<Path> found;
  for (const auto& entry : list_folder(folder)) {
    const std::string name = canonical_name(entry.path());
    const auto has = [&](std::string_view word) {
      return name.find(fmt::format("{}-{}-idx", word, kind)) != name.npos;
    };
    const bool wanted = split == Split::kTraining ? has("train") : has("t10k") || has("test");
    if (!wanted || !name.ends_with("ubyte") || is_folder(entry)) continue;
    if (!found) found = entry.path();
    require(canonical_name(*found) == name, "{} has both {} and {}. Give a folder with one set of IDX files",
            folder.string(), found->filename().string(), entry.path().filename().string());
  }
  return found;
}

}  // namespace

std::optional<ImageSet> open_idx_folder(const Path& folder, Split split) {
  const std::optional<Path> images_path = find_file(folder, split, "images");
  const std::optional<Path> labels_path = find_file(folder, split, "labels");
  if (!images_path && !labels_path) return {};
  require(images_path && labels_path, "{} has no IDX file of {} beside it. Fetch that too",
          (images_path ? images_path : labels_path)->string(), images_path ? "labels" : "images");

  const IdxFile labels = IdxFile::open(*labels_path);
  require(labels.shape.size() == 1, "{} has {} dimensions, but labels have one. Check the files' names",
          labels_path->string(), labels.shape.size());
  const IdxFile images = IdxFile::open(*images_path);
  const std::vector<int64_t>& sizes = images.shape;
  require(sizes.size() >= 3, "{} has {} dimension(s), but images have three or four. Check the files' names",
          images_path->string(), sizes.size());
  require(sizes[0] == labels.shape[0], "{} has {} images, but {} has {} labels. Give files that belong together",
          images_path->string(), sizes[0], labels_path->string(), labels.shape[0]);
  const ImageShape shape{.height = sizes[1], .width = sizes[2], .channels = sizes.size() == 4 ? sizes[3] : 1};
  shape.check(images_path->string());

  ImageSet set{.name = *images_path, .store = make_packed_store(shape, images.values)};
  for (const uint8_t label : labels.values.values<uint8_t>()) {
    set.entries.push_back({std::ssize(set.entries), label});
    while (set.classes.size() <= label) set.classes.push_back(std::to_string(set.classes.size()));
  }
  return set;
}

}  // namespace fsdp::data
