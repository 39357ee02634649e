#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

struct SortChoices {
  static constexpr const char* kName = "sort_choices";

  FSDP_HOST_DEVICE int32_t expert_of(int64_t choice) const {
    return choices[choice] >= 0 && choices[choice] < experts ? choices[choice] : experts - 1;
  }

  int32_t* positions;
  int32_t* offsets;
  float* counts;
  const int32_t* choices;
  int64_t count;
  int32_t experts;
};

/// Where each token's rows lie. A token's choices are neighbours in both arrays.
struct TokenRows {
  FSDP_HOST_DEVICE float weight(int64_t choice) const { return weights != nullptr ? weights[choice] : 1; }
  /// Returns the offset of a choice's row in the matrix of sorted rows.
  FSDP_HOST_DEVICE int64_t start(int64_t choice) const { return positions[choice] * columns; }

  const int32_t* positions;
  const float* weights;  // Optional.
  int64_t tokens, per_token, columns;
};

struct DispatchRows {
  static constexpr const char* kName = "dispatch_rows";

  Out rows;
  In x;
  TokenRows map;
};

struct CombineRows {
  static constexpr const char* kName = "combine_rows";

  Out y;
  In rows;
  TokenRows map;
};

struct CombineRowsBackwardWeights {
  static constexpr const char* kName = "combine_rows_backward_weights";

  Out dweights;  // It is fp32.
  In dy, rows;
  TokenRows map;
};

using RoutingCalls = List<SortChoices, DispatchRows, CombineRows, CombineRowsBackwardWeights>;

}  // namespace fsdp::kernels::call
