#pragma once

#include <array>

#include "fsdp/core/shape.h"
#include "kernels/call.h"
#include "kernels/map/functions.h"

namespace fsdp::kernels::call {

/// Says where in an operand to find the i-th element of a map. Dimensions run from the innermost outwards, and those
/// that can be merged are, so a dense operand has one and costs no division.
struct Walk {
  struct Position {
    int64_t offset;
    int64_t run;  // This many elements, from here on, lie strides[0] apart.
  };

  FSDP_HOST_DEVICE Position locate(int64_t index) const {
    const int64_t run = extents[0] - (dims > 1 ? index % extents[0] : index);
    int64_t offset = 0;
    for (int dim = 0; dim + 1 < dims; ++dim) {
      const int64_t outer = index / extents[dim];
      offset += (index - outer * extents[dim]) * strides[dim];
      index = outer;
    }
    return {offset + index * strides[dims - 1], run};
  }

  int dims = 1;
  std::array<int64_t, Shape::kMaxDims> extents{1};
  std::array<int64_t, Shape::kMaxDims> strides{};
};

struct MapInput {
  In x;  // Without data, every element is `number`.
  float number = 0;
  Walk walk;
};

struct Formula {
  enum class Kind : uint8_t {
    kValue,
    kIntComparison,  // a and b hold the bits of int32 values.
    kGradientOfA,    // c is the gradient of the result, here and below.
    kGradientOfB,
  };

  Function function;
  Kind kind = Kind::kValue;
};

/// Unlike those of other calls, the operands may also be int32 or bool.
struct Map {
  static constexpr const char* kName = "map";

  Out y;
  Walk y_walk;
  MapInput a, b, c;
  int64_t numel;
  Formula formula;
};

using MapCalls = List<Map>;

}  // namespace fsdp::kernels::call
