#pragma once

#include <cstdint>
#include <optional>

namespace fsdp::data {

/// Which sample comes at each position of an endless run of epochs. It holds no table and no state, so every rank can
/// ask about any position at once, for data of any size.
class SampleOrder {
 public:
  /// With a key, each epoch is shuffled in its own way.
  SampleOrder(int64_t samples, std::optional<uint64_t> shuffle_key) : samples_(samples), key_(shuffle_key) {}

  int64_t operator[](int64_t position) const;

 private:
  int64_t samples_;
  std::optional<uint64_t> key_;
};

/// `share` times `samples`, rounded up. A product that is whole in decimal, such as 0.07 times 100, is not raised.
int64_t share_of(int64_t samples, double share);

}  // namespace fsdp::data
