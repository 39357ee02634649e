#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace fsdp::data {

/// A token, and whether the model learns to predict it. Cached records hold these as they are.
class MarkedToken {
 public:
  MarkedToken(int32_t id, bool is_target) : bits_(is_target ? id : ~id) {}

  int32_t id() const { return is_target() ? bits_ : ~bits_; }
  bool is_target() const { return bits_ >= 0; }

 private:
  int32_t bits_;
};

/// A record's tokens, as they are put together.
struct Sample {
  void add_context(std::span<const int32_t> ids) {
    for (const int32_t id : ids) tokens.emplace_back(id, false);
  }
  /// The very first token is no target, since nothing comes before it.
  void add_targets(std::span<const int32_t> ids) {
    for (const int32_t id : ids) tokens.emplace_back(id, !tokens.empty());
  }

  std::vector<MarkedToken> tokens;
  bool lacks_words = false;  // The chat template has dropped a part of an answer that is to be learnt.
};

}  // namespace fsdp::data
