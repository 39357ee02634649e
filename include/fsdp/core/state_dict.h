// A model's or an optimizer's state in host memory, under the names that it has without sharding. A Job reads and loads
// it.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "fsdp/core/dtype.h"
#include "fsdp/core/shape.h"

namespace fsdp {

/// A dense array, or in a sharded state dict one rank's range of it. Copies share the elements.
class StateEntry {
 public:
  StateEntry() = default;
  /// Makes a whole array of zeros.
  explicit StateEntry(const Shape& shape, DType dtype = DType::kFloat32) : StateEntry(shape, dtype, 0, shape.numel()) {}
  /// Makes zeros for `numel` elements of the flattened array, from `first` on.
  StateEntry(const Shape& shape, DType dtype, int64_t first, int64_t numel);
  /// Copies a whole fp32 array.
  StateEntry(const Shape& shape, std::span<const float> values);
  /// Refers to a whole array in memory that the caller keeps alive.
  static StateEntry borrow(const Shape& shape, DType dtype, void* data);

  /// The shape of the whole array, whatever range of it is here.
  const Shape& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  int64_t first() const { return first_; }
  int64_t numel() const { return numel_; }

  std::span<std::byte> bytes() const { return {data_.get(), static_cast<size_t>(numel_ * size_of(dtype_))}; }
  /// Returns the elements, and throws unless they are of this type: float, int32_t or int64_t.
  template <class T = float>
  std::span<T> values() const {
    static_assert(std::is_same_v<T, float> || std::is_same_v<T, int32_t> || std::is_same_v<T, int64_t>);
    require_dtype(std::is_same_v<T, float> ? DType::kFloat32 : sizeof(T) == 4 ? DType::kInt32 : DType::kInt64);
    return {reinterpret_cast<T*>(data_.get()), static_cast<size_t>(numel_)};
  }

 private:
  void require_dtype(DType expected) const;

  Shape shape_{0};
  DType dtype_ = DType::kFloat32;
  int64_t first_ = 0;
  int64_t numel_ = 0;
  std::shared_ptr<std::byte> data_;
};

using StateDict = std::map<std::string, StateEntry>;

enum class StateOf : uint8_t {
  /// The master weights and the buffers, in fp32 if they are floating. A tied parameter is under each of its names.
  kModel,
  /// "NAME/step" for each parameter that is updated, and its rule's state, such as "NAME/exp_avg".
  kOptimizer,
};

enum class GatherTo : uint8_t { kAllRanks, kRankZero };

/// Whether a name that only one side has is an error. In a state dict, a different shape always is.
enum class Strictness : uint8_t { kStrict, kLenient };

struct LoadReport {
  std::vector<std::string> missing;  // These arrays stay as they were.
  std::vector<std::string> unexpected;
  std::vector<std::string> other_shape{};  // Only a lenient import passes over these, and they too stay as they were.
};

struct ImportOptions {
  /// A lenient import takes what fits, and leaves the rest of the model as it is, as a new head needs.
  Strictness strictness = Strictness::kStrict;
  /// It is taken off the stored names that start with it, as "model." might be.
  std::string strip_prefix{};
  /// Then this turns a stored name into the model's, or into nothing for a tensor that is to be ignored.
  std::function<std::optional<std::string>(const std::string& stored)> rename{};
};

/// Joins the sharded state dicts of a sharding group, in any order, and needs no job. Buffers come from the first. If
/// it is lenient, it leaves out an array that the shards do not cover.
StateDict consolidate(std::span<const StateDict> shards, Strictness strictness = Strictness::kStrict);

/// How this rank's shards of the flat parameters are laid out.
struct ShardMetadata {
  /// A parameter, of which the shard holds `numel` elements from `first` on, at `offset` in the shard.
  struct Member {
    std::string name;
    std::vector<std::string> aliases;
    Shape shape;
    int64_t first = 0, numel = 0, offset = 0;
  };
  struct Shard {
    std::string label;  // Such as "unit h.0". It says more if the unit has several flat parameters.
    int64_t numel = 0;
    int64_t padding = 0;  // The elements that belong to no member.
    std::vector<Member> members;
  };

  int rank = 0;  // This rank's place in its sharding group, which has `ranks` ranks.
  int ranks = 1;
  std::vector<Shard> shards;
  std::vector<std::string> buffers;
};

}  // namespace fsdp
