// Version 3 of GGUF, the format that llama.cpp loads, written in order so that no tensor has to be whole in memory.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "io/file.h"

namespace fsdp::gguf {

using Value = std::variant<bool, uint32_t, int32_t, float, std::string, std::vector<int32_t>, std::vector<float>,
                           std::vector<std::string>>;
using Metadata = std::vector<std::pair<std::string, Value>>;

/// The numbers are ggml's.
enum class Type : uint8_t { kFloat32 = 0, kFloat16 = 1, kQ8 = 8, kBFloat16 = 30 };

/// Q8_0 stores this many elements of a row as one fp16 scale and an int8 each.
inline constexpr int64_t kQ8BlockElements = 32;
inline constexpr int64_t kQ8BlockBytes = 2 + kQ8BlockElements;

struct TensorHeader {
  int64_t bytes() const;

  std::string name;
  std::vector<int64_t> shape;  // As in PyTorch, the length of a row comes last. The file has it first.
  Type type = Type::kFloat32;
};

/// Writes under a temporary name, so that nothing is left after a failure. It replaces no file.
class Writer {
 public:
  /// Throws unless a new file can have that name.
  static void require_free(const Path& path);

  Writer(Path path, const Metadata& metadata, std::vector<TensorHeader> tensors);

  /// Adds the next bytes of the tensors, which come in the order of their headers. No call may span two of them.
  void append(std::span<const std::byte> bytes);
  /// Throws unless every tensor is complete.
  void commit();

 private:
  struct PartialFile {
    explicit PartialFile(const Path& path);
    PartialFile(const PartialFile&) = delete;
    PartialFile& operator=(const PartialFile&) = delete;
    ~PartialFile();

    File file;
  };

  Path path_;
  std::vector<TensorHeader> tensors_;
  PartialFile partial_;
  size_t current_ = 0;
  int64_t start_bytes_ = 0, done_bytes_ = 0;  // These are of the current tensor.
};

}  // namespace fsdp::gguf
