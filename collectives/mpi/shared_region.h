#pragma once

#include <memory>
#include <string>

#include "io/file.h"

namespace fsdp::mpi {

/// Zeroed memory that the ranks of a host share: one creates it, and the others open it by its name. The name lasts
/// only as long as the creator's object, and the memory as long as anyone's data(). Failure is an answer, not an error.
class SharedRegion {
 public:
  SharedRegion(Path folder, int64_t bytes) : folder_(std::move(folder)), bytes_(bytes) {}
  SharedRegion(const SharedRegion&) = delete;
  SharedRegion& operator=(const SharedRegion&) = delete;
  ~SharedRegion();

  static constexpr int64_t kNoName = 0;

  /// Returns the name, or kNoName. Leaves `spare_bytes` of the folder free.
  int64_t create(int64_t spare_bytes);
  void open(int64_t name);

  /// The memory, which is null until create() or open() succeeds.
  const std::shared_ptr<std::byte>& data() const { return data_; }
  /// Why create() or open() failed.
  const std::string& problem() const { return problem_; }

 private:
  Path path_of(int64_t name) const;
  void map(const File& file);

  Path folder_;
  int64_t bytes_;
  Path created_;
  std::shared_ptr<std::byte> data_;
  std::string problem_;
};

}  // namespace fsdp::mpi
