#include <algorithm>
#include <cstdlib>

#include "fsdp/core/format.h"
#include "fsdp/data.h"
#include "io/text.h"
#include "runtime/arithmetic.h"

namespace fsdp {

int64_t Dataset::usual_micro_batch() const {
  constexpr int64_t kTokens = 4096;
  return ceil_div(kTokens, std::max<int64_t>(max_length(), 1));
}

Batch Dataset::stand_in(nn::Context& context, int64_t rows, int64_t length) const {
  const auto distance = [&](int64_t sample) { return std::abs(this->length(sample) - length); };
  int64_t nearest = 0;
  for (int64_t sample = 1; lengths_vary() && sample < size() && distance(nearest) > 0; ++sample) {
    if (distance(sample) < distance(nearest)) nearest = sample;
  }
  return load(context, {.indices = std::vector(rows, nearest)});
}

std::string Dataset::describe() const { return counted(size(), "sample"); }

std::string Dataset::fingerprint() const { return counted(size(), "sample"); }

std::string data::read_text(const Path& path, int64_t max_bytes) { return fsdp::read_text(path, max_bytes); }

}  // namespace fsdp
