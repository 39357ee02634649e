#include "data/sample_order.h"

#include <bit>
#include <cmath>
#include <utility>

#include "runtime/hash.h"

namespace fsdp::data {
namespace {

/// A Feistel network: a bijection on numbers of 2 * half_bits bits, whatever its round function is.
uint64_t permute(uint64_t value, int half_bits, uint64_t key) {
  constexpr uint64_t kRounds = 8;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  uint64_t left = value >> half_bits;
  uint64_t right = value & mask;
  for (uint64_t round = 0; round < kRounds; ++round) {
    left = std::exchange(right, left ^ (derive_key(key, right * kRounds + round) & mask));
  }
  return left << half_bits | right;
}

}  // namespace

int64_t SampleOrder::operator[](int64_t position) const {
  if (!key_) return position % samples_;
  const uint64_t key = derive_key(*key_, static_cast<uint64_t>(position / samples_));
  const auto samples = static_cast<uint64_t>(samples_);
  const int half_bits = static_cast<int>(std::bit_width(samples) + 1) / 2;
  // Following the permutation until it comes back into range gives a permutation of the range, in a few steps.
  uint64_t sample = position % samples_;
  do {
    sample = permute(sample, half_bits, key);
  } while (sample >= samples);
  return static_cast<int64_t>(sample);
}

int64_t share_of(int64_t samples, double share) {
  constexpr double kRoundingError = 1e-15;
  return static_cast<int64_t>(std::ceil(static_cast<double>(samples) * share * (1 - kRoundingError)));
}

}  // namespace fsdp::data
