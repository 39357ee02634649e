#pragma once

#include <optional>
#include <string>
#include <utility>

#include "data/images/image.h"

namespace fsdp::data {

/// Where images lie. Any thread may read them.
class ImageStore {
 public:
  virtual ~ImageStore() = default;

  virtual Image read(int64_t index) const = 0;
  /// That of every image, if the format says that they have the same.
  virtual std::optional<ImageShape> shape() const { return {}; }
  /// Throws if an image is damaged in one of `parts` equal parts, as far as that can be seen quickly.
  virtual void check(int /*part*/, int /*parts*/) const {}
  /// Tells it from other images, wherever they lie. Checkpoints keep it, so it never changes.
  virtual uint64_t hash() const = 0;
};

/// Images of one shape, one after the other.
std::shared_ptr<const ImageStore> make_packed_store(const ImageShape& shape, SharedBytes pixels);

/// Images with a class each.
struct ImageSet {
  struct Entry {
    int64_t image;  // In the store.
    int32_t label;  // In `classes`.
  };

  /// The same for copies of the data, and for no other.
  std::string identity() const;
  /// Returns what is left for training, and what is held out: the `fraction` of each class, but never all of one.
  /// `seed` chooses the images. Without a seed they are the last of their class.
  std::pair<ImageSet, ImageSet> hold_out(double fraction, std::optional<uint64_t> seed) const;
  /// Numbers the classes as `names` does. If one that has images is not among them, returns it and changes nothing.
  std::optional<std::string> relabel(const std::vector<std::string>& names);

  std::string name;  // For messages.
  std::vector<std::string> classes;
  std::vector<Entry> entries;
  std::shared_ptr<const ImageStore> store;
};

}  // namespace fsdp::data
