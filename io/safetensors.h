// The safetensors format, read and written by ranges so that no tensor has to be whole in memory.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/file.h"
#include "runtime/tensor.h"

namespace fsdp {

struct TensorInfo {
  std::string name;
  DType dtype = DType::kFloat32;
  Shape shape;
};

/// A tensor and its place in a file.
struct StoredTensor : TensorInfo {
  int64_t offset_bytes = 0;
  int64_t bytes() const { return shape.numel() * size_of(dtype); }
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;
using Metadata = std::map<std::string, std::string>;

class SafetensorsReader {
 public:
  /// Checks the header against itself and against the file's size, and reads no data.
  explicit SafetensorsReader(const Path& path);

  const Path& path() const { return file_.path(); }
  const StoredTensors& tensors() const { return tensors_; }
  const Metadata& metadata() const { return metadata_; }

  /// Fills the host tensor `to`, of the stored dtype, with the elements of `name` from `first` on.
  void read(std::string_view name, int64_t first, const Tensor& to) const;

 private:
  File file_;
  StoredTensors tensors_;
  Metadata metadata_;
};

/// Writes under a temporary name, so `path` is untouched until commit() and nothing is left after a failure.
class SafetensorsWriter {
 public:
  SafetensorsWriter(Path path, std::vector<TensorInfo> tensors, const Metadata& metadata);
  SafetensorsWriter(const SafetensorsWriter&) = delete;
  SafetensorsWriter& operator=(const SafetensorsWriter&) = delete;
  ~SafetensorsWriter();

  /// Adds the next elements of `name`, from a host tensor. Tensors may be written in any order.
  void append(std::string_view name, const Tensor& from);

  /// Throws unless every tensor is complete.
  void commit();

 private:
  Path path_;
  StoredTensors tensors_;
  std::map<std::string_view, int64_t> written_;
  std::string header_;
  File file_;
};

}  // namespace fsdp
