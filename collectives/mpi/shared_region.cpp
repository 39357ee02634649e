#include "collectives/mpi/shared_region.h"

#include <sys/mman.h>

#include <limits>
#include <random>

#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::mpi {

SharedRegion::~SharedRegion() {
  std::error_code ignored;
  if (!created_.empty()) std::filesystem::remove(created_, ignored);
}

int64_t SharedRegion::create(int64_t spare_bytes) {
  std::random_device entropy;
  const int64_t name = std::uniform_int_distribution<int64_t>(1, std::numeric_limits<int64_t>::max())(entropy);
  try {
    const File file(path_of(name), File::Mode::kCreateNew);
    created_ = file.path();
    std::error_code error;
    const auto space = std::filesystem::space(folder_, error);
    const bool bounded = !error && space.capacity > 0;  // A tmpfs without a limit reports no capacity.
    const auto free_bytes = static_cast<int64_t>(space.available);
    require(!bounded || free_bytes >= bytes_ + spare_bytes, "{} has {} free, and {} are needed", folder_.string(),
            format_bytes(free_bytes), format_bytes(bytes_ + spare_bytes));
    file.reserve(bytes_);
    map(file);
    return name;
  } catch (const Error& error) {
    problem_ = error.what();
    return kNoName;
  }
}

void SharedRegion::open(int64_t name) {
  try {
    map(File(path_of(name), File::Mode::kUpdate));
  } catch (const Error& error) {
    problem_ = error.what();
  }
}

Path SharedRegion::path_of(int64_t name) const { return folder_ / fmt::format("fsdp-{:016x}", name); }

void SharedRegion::map(const File& file) {
  const auto mapping = std::make_shared<Mapping>(file.map());
  require(std::ssize(mapping->bytes()) == bytes_, "{} has changed its size", file.path().string());
  madvise(mapping->bytes().data(), bytes_, MADV_HUGEPAGE);  // A hint: failure is harmless.
  data_ = {mapping, mapping->bytes().data()};
}

}  // namespace fsdp::mpi
