// Seeded data, comparisons and scratch folders.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "io/file.h"

namespace fsdp::test {

/// Normal values.
std::vector<float> random_floats(int64_t count, uint64_t seed, float deviation = 1);
/// Uniform in [0, bound).
std::vector<int32_t> random_ids(int64_t count, int32_t bound, uint64_t seed);

/// |actual - expected| <= absolute + relative * |expected| everywhere. NaN is close to nothing.
testing::AssertionResult all_close(std::span<const float> actual, std::span<const double> expected, double relative,
                                   double absolute);
testing::AssertionResult same_bits(std::span<const float> actual, std::span<const float> expected);

/// `action` throws fsdp::Error with each of `parts` in its message.
testing::AssertionResult fails_with(const std::function<void()>& action, const std::vector<std::string_view>& parts);

/// A new folder, with a space in its name, that is removed with this object.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const Path& path() const { return path_; }
  Path operator/(const Path& name) const { return path_ / name; }
  /// Writes a file in it, and returns the path.
  Path write(const Path& name, std::string_view contents) const;

 private:
  Path path_;
};

std::string file_contents(const Path& path);

}  // namespace fsdp::test
