// What a checkpoint's manifest.json says. docs/checkpoints.md describes the format.
#pragma once

#include <string>
#include <vector>

#include "fsdp/core/dtype.h"
#include "fsdp/core/error.h"
#include "fsdp/core/shape.h"
#include "io/file.h"

namespace fsdp {

inline constexpr const char* kManifestFile = "manifest.json";

/// A file of a checkpoint is missing or is not what was written. The message names it.
class DamagedCheckpoint : public Error {
 public:
  using Error::Error;
};

struct Manifest {
  static constexpr int64_t kVersion = 1;
  static constexpr int64_t kMaxBytes = int64_t{128} << 20;

  struct Part {
    int64_t bytes = 0;
    uint64_t checksum = 0;
  };

  /// The next `numel` elements of an array, and the part that holds them.
  struct Range {
    int part = 0;
    int64_t numel = 0;
  };

  struct Array {
    std::vector<std::string> names;  // Each starts with its section, as in "model/". Parts use the first.
    Shape shape;
    DType dtype = DType::kFloat32;
    std::vector<Range> ranges;
  };

  /// Throws DamagedCheckpoint, or Error for a sound manifest of a later version.
  static Manifest parse(std::string_view text, const std::string& origin);
  static Manifest read(const Path& checkpoint);
  std::string text() const;

  int64_t step = 0;
  std::vector<Part> parts;  // There is a part for each rank of the sharding group.
  std::vector<Array> arrays;
};

/// Returns the name of a part's file, such as "rank-00003.safetensors".
std::string part_name(int part);

/// Throws DamagedCheckpoint if the file is missing. One that may not be read could be sound, so that is a plain Error.
void require_present(const Path& path);

/// Reads a whole file, in bounded memory.
Manifest::Part measure_part(const Path& path);

}  // namespace fsdp
