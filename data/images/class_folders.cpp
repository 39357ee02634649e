#include "data/images/class_folders.h"

#include <sys/stat.h>

#include <algorithm>
#include <map>

#include "data/images/folder_listing.h"
#include "data/images/image_file.h"
#include "data/lower_case.h"
#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

constexpr size_t kMaxClasses = 50'000;  // Their names fit a config.json, however long they are.

/// Returns a hash of a file's size and modification time, or 0 if it is out of reach.
uint64_t stamp_of(const Path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return 0;
  return derive_key(derive_key(status.st_size, status.st_mtim.tv_sec), status.st_mtim.tv_nsec);
}

/// Paths are relative to the folder, and plain strings, since a Path takes several times the memory.
class FileStore final : public ImageStore {
 public:
  FileStore(Path folder, std::vector<std::string> files) : folder_(std::move(folder)), files_(std::move(files)) {
    stamps_.reserve(files_.size());
    for (const std::string& file : files_) stamps_.push_back(stamp_of(folder_ / file));
  }

  Image read(int64_t index) const override { return open(index).decode(); }

  void check(int part, int parts) const override {
    constexpr size_t kMaxReadBytes = size_t{256} << 20;
    size_t bytes = 0;
    for (size_t i = part; i < files_.size() && bytes < kMaxReadBytes; i += parts) bytes += open(i).contents().size();
    // If one of these turned out to be damaged later, replacing it would change the hash, and so prevent a resume.
    const std::vector<size_t> hashed = sampled();
    for (size_t i = part; i < hashed.size(); i += parts) open(hashed[i]).decode();
  }

  uint64_t hash() const override {
    uint64_t hash = 0;
    for (const std::string& file : files_) hash = derive_key(hash, file);
    for (const size_t index : sampled()) hash = derive_key(hash, open(index).contents());
    return hash;
  }

 private:
  std::vector<size_t> sampled() const {
    constexpr size_t kSampled = 64;
    std::vector<size_t> indices(std::min(kSampled, files_.size()));
    for (size_t i = 0; i < indices.size(); ++i) indices[i] = i * files_.size() / indices.size();
    return indices;
  }

  ImageFile open(size_t index) const {
    const Path path = folder_ / files_[index];
    ImageFile file(path);
    require(stamp_of(path) == stamps_[index],
            "{} was changed during the run. Put the earlier image back, unless you mean to train on the new one",
            path.string());
    return file;
  }

  Path folder_;
  std::vector<std::string> files_;
  std::vector<uint64_t> stamps_;  // Each file's stamp from when it was listed.
};

std::vector<std::string_view> extensions_of(ImageTypes types) {
  if (types == ImageTypes::kJpegAndPng) return {".jpg", ".jpeg", ".jfif", ".png"};
  return {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp"};
}

/// Counts what is left out, for one warning.
struct Strays {
  void add(const Path& path) {
    if (count++ == 0) first = path;
    if (idx_file.empty() && path.filename().string().find("ubyte") != std::string::npos) idx_file = path;
  }

  int64_t count = 0;
  Path first, idx_file;
};

/// Adds the images in `root / within` and then those below it, and returns the names of the subfolders that had any.
/// Links to folders are not followed, since they may form a loop.
std::vector<std::string> find_images(const Path& root, const Path& within, std::span<const std::string_view> extensions,
                                     std::vector<std::string>& files, Strays& strays) {
  std::vector<Path> below;
  for (const auto& entry : list_folder(root / within)) {
    const Path relative = within / entry.path().filename();
    if (is_folder(entry) && !entry.is_symlink()) {
      below.push_back(relative);
    } else if (std::ranges::count(extensions, lower_case(relative.extension())) > 0) {
      files.push_back(relative);
    } else {
      strays.add(entry.path());
    }
  }
  std::vector<std::string> with_images;
  for (const Path& folder : below) {
    const size_t before = files.size();
    find_images(root, folder, extensions, files, strays);
    if (files.size() > before) with_images.push_back(folder.filename());
  }
  return with_images;
}

[[noreturn]] void fail_without_images(const Path& folder, const Strays& strays) {
  require(strays.idx_file.empty(),
          "{} has IDX files, such as {}, but not the train-images and train-labels pair in the folder itself. Give the "
          "folder that has both",
          folder.string(), strays.idx_file.string());
  fail(
      "{} has neither IDX files, such as train-images-idx3-ubyte, nor subfolders with .jpg or .png images. Put each "
      "class's images in a subfolder of its own",
      folder.string());
}

}  // namespace

ImageSet open_class_folders(const Path& folder, const Logger& log, ImageTypes types) {
  const std::vector<std::string_view> extensions = extensions_of(types);
  ImageSet set{.name = folder};
  std::vector<std::string> files;
  Strays strays;
  std::map<std::vector<std::string>, std::string> by_subfolders;
  bool alike = false;
  for (const auto& entry : list_folder(folder)) {
    const std::string name = entry.path().filename();
    const auto below =
        is_folder(entry) ? find_images(folder, name, extensions, files, strays) : std::vector<std::string>();
    if (files.size() == set.entries.size()) {
      strays.add(entry.path());
      continue;
    }
    const std::string lower = lower_case(name);
    const auto [twin, unique] = by_subfolders.emplace(below, name);
    const bool has_twin = below.size() > 1 && !unique;
    const bool for_training = lower == "train" || lower == "training";
    require(!(for_training && !below.empty()) && !(has_twin && lower.find("train") != std::string::npos),
            "{} holds parts of a data set, not classes. Give one part, such as {}", set.name, entry.path().string());
    if (has_twin && !std::exchange(alike, true)) {
      log.warn(
          fmt::format("{} and {} have the same subfolders, but are taken for classes. If they are parts of a data "
                      "set, give one of them",
                      (folder / twin->second).string(), entry.path().string()));
    }
    require(find_invalid_utf8(name) == std::string::npos, "the name of the class {} in {} is not UTF-8. Rename it",
            quote(name), set.name);
    require(set.classes.size() < kMaxClasses, "{} has more subfolders than the limit of {} classes", set.name,
            kMaxClasses);
    const auto label = static_cast<int32_t>(set.classes.size());
    set.classes.push_back(to_normal_form(name, NormalForm::kNfc));  // macOS spells accents apart.
    while (set.entries.size() < files.size()) set.entries.push_back({std::ssize(set.entries), label});
  }
  if (files.empty()) fail_without_images(folder, strays);
  if (strays.count > 0) {
    log.warn(fmt::format("leaving out {}{}: only files in a class's folder that end in {} are read",
                         strays.first.string(), strays.count > 1 ? fmt::format(" and {} more", strays.count - 1) : "",
                         format_list(extensions)));
  }
  set.store = std::make_shared<FileStore>(folder, std::move(files));
  return set;
}

}  // namespace fsdp::data
