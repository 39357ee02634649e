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
  /// Returns the shape of every image, if the format says that all have the same.
  virtual std::optional<ImageShape> shape() const { return {}; }
  /// Throws if an image is damaged in one of `parts` equal parts, as far as that can be seen quickly.
  virtual void check(int /*part*/, int /*parts*/) const {}
  /// The hash tells these images from others, wherever they lie. Checkpoints keep it, so it never changes.
  virtual uint64_t hash() const = 0;
};

/// Stores images of one shape, one after the other.
std::shared_ptr<const ImageStore> make_packed_store(const ImageShape& shape, SharedBytes pixels);

/// Images with a class each.
struct ImageSet {
  struct Entry {
    int64_t image;  // This is an index into the store.
    int32_t label;  // This is an index into `classes`.
  };

  /// Returns a text that is the same for copies of the data, and for no other data.
  std::string identity() const;
  /// Returns what is left for training, and what is held out: the `fraction` of each class, but never all of one.
  /// `seed` chooses the images. Without a seed they are the last of their class.
  std::pair<ImageSet, ImageSet> hold_out(double fraction, std::optional<uint64_t> seed) const;
  /// Numbers the classes as `names` does. If one that has images is not among them, returns it and changes nothing.
  std::optional<std::string> relabel(const std::vector<std::string>& names);

  std::string name;  // Error messages name the set by it.
  std::vector<std::string> classes;
  std::vector<Entry> entries;
  std::shared_ptr<const ImageStore> store;
};

}  // namespace fsdp::data
