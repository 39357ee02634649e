#include "data/images/image_set.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "data/sample_order.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

class PackedStore final : public ImageStore {
 public:
  PackedStore(const ImageShape& shape, SharedBytes pixels) : shape_(shape), pixels_(std::move(pixels)) {}

  Image read(int64_t index) const override {
    pixels_.require_unchanged();
    const std::span bytes = pixels_.bytes().subspan(index * shape_.numel(), shape_.numel());
    Image image{shape_, SharedBytes::adopt(std::vector(bytes.begin(), bytes.end()))};
    pixels_.require_unchanged();
    return image;
  }
  std::optional<ImageShape> shape() const override { return shape_; }
  uint64_t hash() const override {
    constexpr size_t kMaxReadBytes = size_t{4} << 30;
    if (pixels_.size() > kMaxReadBytes) return derive_key(shape_.width, fingerprint(pixels_.bytes()));
    return derive_key(shape_.width, checksum(pixels_.bytes()));
  }

 private:
  ImageShape shape_;
  SharedBytes pixels_;
};

}  // namespace

std::shared_ptr<const ImageStore> make_packed_store(const ImageShape& shape, SharedBytes pixels) {
  return std::make_shared<PackedStore>(shape, std::move(pixels));
}

std::string ImageSet::identity() const {
  uint64_t hash = store->hash();
  for (const Entry& entry : entries) hash = derive_key(hash, classes[entry.label]);
  return fmt::format("{} images with hash {:016x}", entries.size(), hash);
}

std::pair<ImageSet, ImageSet> ImageSet::hold_out(double fraction, std::optional<uint64_t> seed) const {
  std::vector<int64_t> to_keep(classes.size());
  for (const Entry& entry : entries) ++to_keep[entry.label];
  // Rounding the running total, and not each class, keeps the fraction right when classes are small.
  int64_t seen = 0, held = 0;
  for (int64_t& count : to_keep) {
    if (count == 0) continue;
    seen += count;
    const int64_t share = std::min(std::lround(static_cast<double>(seen) * fraction) - held, count - 1);
    held += share;
    count -= share;
  }
  require(held > 0, "--val-fraction {} holds out none of the {} images in {}. Raise it, or give --val-data", fraction,
          entries.size(), name);

  const SampleOrder order(std::ssize(entries), seed ? std::optional(derive_key(*seed, "validation")) : std::nullopt);
  std::vector<bool> is_kept(entries.size());
  for (int64_t position = 0; position < std::ssize(entries); ++position) {
    const int64_t index = order[position];
    is_kept[index] = to_keep[entries[index].label]-- > 0;
  }
  ImageSet kept{.name = name, .classes = classes, .store = store};
  ImageSet held_out = kept;
  for (size_t i = 0; i < entries.size(); ++i) (is_kept[i] ? kept : held_out).entries.push_back(entries[i]);
  return {std::move(kept), std::move(held_out)};
}

std::optional<std::string> ImageSet::relabel(const std::vector<std::string>& names) {
  std::map<std::string_view, int32_t> labels;
  for (int32_t label = 0; label < std::ssize(names); ++label) labels.emplace(names[label], label);
  std::vector<Entry> relabelled = entries;
  for (Entry& entry : relabelled) {
    const auto found = labels.find(classes[entry.label]);
    if (found == labels.end()) return classes[entry.label];
    entry.label = found->second;
  }
  entries = std::move(relabelled);
  classes = names;
  return {};
}

}  // namespace fsdp::data
