// A template comes with a model that anyone may have made, so its size, nesting and running time are all limited.
#pragma once

#include <cstddef>

namespace fsdp::data::jinja {

inline constexpr size_t kMaxTemplateBytes = size_t{256} << 10;
inline constexpr size_t kMaxTextBytes = size_t{32} << 20;
inline constexpr size_t kMaxItems = size_t{1} << 20;
/// Tags, brackets, and lists or dicts within each other may nest this deep.
inline constexpr int kMaxNesting = 100;
/// This many statements and expressions may be under way at once. It bounds recursion, and so the use of the stack.
inline constexpr int kMaxDepth = 1000;
inline constexpr size_t kMaxSteps = size_t{1} << 25;

/// Counts the work of rendering. Whatever takes time or memory in proportion to a size pays in that proportion, so
/// kMaxSteps bounds both: to a few seconds, and to about a gibibyte.
class Budget {
 public:
  void spend(size_t steps) {
    spent_ += steps;
    if (is_exhausted()) fail_exhausted();
  }
  bool is_exhausted() const { return spent_ > kMaxSteps; }
  /// Pays for bytes that are copied or compared in bulk.
  void spend_on_copy(size_t bytes) { spend(1 + bytes / 32); }
  /// Pays for bytes that are examined one at a time.
  void spend_on_scan(size_t bytes) { spend(1 + bytes / 8); }

 private:
  [[noreturn]] static void fail_exhausted();

  size_t spent_ = 0;
};

}  // namespace fsdp::data::jinja
