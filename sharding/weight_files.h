#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>

#include "fsdp/core/state_dict.h"
#include "io/safetensors.h"
#include "sharding/engine.h"

namespace fsdp {

struct Slot;

/// The files that a model.safetensors.index.json lists.
std::vector<Path> read_weights_index(const Path& path);

/// A folder's model.safetensors, or else the files of its index, or else none.
std::vector<Path> weight_files_in(const Path& folder);

/// A model's parameters and buffers in one or more safetensors files. Floating ones are fp32, bf16 or fp16. Experts
/// that the model stacks may be stored stacked or apart: see sharding/expert_tensors.h.
class WeightFiles {
 public:
  /// Turns a stored name into the model's, or into nothing for a tensor that is to be ignored.
  using Rename = std::function<std::optional<std::string>(const std::string& stored)>;
  using Names = std::set<std::string>;

  /// Reads the headers only. What is `left_out` keeps the values that it has, whatever the files hold for it.
  explicit WeightFiles(const std::vector<Path>& paths, const Rename& rename = {}, Names left_out = {});

  /// Throws unless the files hold these and nothing else, each under at least one of its names. Integer buffers may be
  /// absent: they are counters, such as batch norm's, which older files lack.
  void check(std::span<const ParameterSpec> parameters, std::span<const BufferSpec> buffers = {}) const;

  /// Forgets the tensors that the model has no place for, and lets it keep the values that the files lack.
  LoadReport leave_out_misfits(Engine& engine);

  /// Returns whether the files hold a tensor under any of its `names`.
  bool holds(const std::vector<std::string>& names) const { return !find(names).empty() || stores_apart(names); }
  /// Returns the narrowest dtype that the files use for all of such a tensor.
  DType dtype_of(const std::vector<std::string>& names) const;
  /// Reads such a tensor's elements from `first` on into a flat host tensor. Refuses NaN, and tied weights that are
  /// stored twice with different values. Only a buffer, such as an attention mask, may hold an infinity.
  enum class Kind : uint8_t { kParameter, kBuffer };
  void read(const std::vector<std::string>& names, int64_t first, const Tensor& to, Kind kind = Kind::kParameter) const;

  /// Checks, and then each rank reads the ranges that it owns.
  void load(Engine& engine) const;
  /// Throws what load() would on this rank, and changes nothing.
  void verify(Engine& engine) const { read_own(engine, false); }

 private:
  struct Entry {
    const SafetensorsReader* file;
    const StoredTensor* tensor;
  };

  std::vector<Entry> find(const std::vector<std::string>& names) const;
  bool stores_apart(const std::vector<std::string>& names) const;
  std::vector<Slot> as_stored(const Slot& slot) const;
  void check_slots(const std::vector<Slot>& slots) const;
  void check_stored(const Slot& slot, std::set<const StoredTensor*>& claimed) const;
  void read_own(Engine& engine, bool keep) const;
  static void read_entry(const Entry& entry, int64_t first, const Tensor& to, Kind kind);

  std::vector<std::unique_ptr<SafetensorsReader>> files_;
  std::map<std::string, Entry> entries_;
  Names left_out_;
  Names apart_;  // These are the stacked arrays that some entry is an expert of.
};

}  // namespace fsdp
