#include "tests/support/expect.h"

#include <bit>
#include <cmath>
#include <cstdlib>
#include <random>

#include "runtime/check.h"

namespace fsdp::test {
namespace {

template <class Expected, class Matches>
testing::AssertionResult compare(std::span<const float> actual, std::span<const Expected> expected, Matches matches) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values instead of " << expected.size();
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!matches(actual[i], expected[i])) {
      return testing::AssertionFailure() << fmt::format("value {} of {} is {} instead of {}", i, actual.size(),
                                                        actual[i], expected[i]);
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace

std::vector<float> random_floats(int64_t count, uint64_t seed, float deviation) {
  std::mt19937_64 generator(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

std::vector<int32_t> random_ids(int64_t count, int32_t bound, uint64_t seed) {
  std::mt19937_64 generator(seed);
  std::vector<int32_t> ids(count);
  for (int32_t& id : ids) id = static_cast<int32_t>(generator() % bound);
  return ids;
}

testing::AssertionResult all_close(std::span<const float> actual, std::span<const double> expected, double relative,
                                   double absolute) {
  return compare(actual, expected,
                 [&](float a, double b) { return std::abs(a - b) <= absolute + relative * std::abs(b); });
}

testing::AssertionResult same_bits(std::span<const float> actual, std::span<const float> expected) {
  return compare(actual, expected,
                 [](float a, float b) { return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b); });
}

testing::AssertionResult fails_with(const std::function<void()>& action, const std::vector<std::string_view>& parts) {
  try {
    action();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    for (const std::string_view part : parts) {
      if (message.find(part) == std::string_view::npos) {
        return testing::AssertionFailure() << "'" << part << "' is not in: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

/// A name such as first/model may be one on the Hub, which no test and none of its commands is to ask.
[[maybe_unused]] const int kStaysOffline = setenv("HF_HUB_OFFLINE", "1", 1);

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "fsdp test-XXXXXX";
  require(mkdtemp(name.data()) != nullptr, "cannot make {}", name);
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Path ScratchFolder::write(const Path& name, std::string_view contents) const {
  make_folder((path_ / name).parent_path());
  File(path_ / name, File::Mode::kCreate).append(contents);
  return path_ / name;
}

std::string file_contents(const Path& path) { return std::string(File(path, File::Mode::kRead).map().text()); }

}  // namespace fsdp::test
