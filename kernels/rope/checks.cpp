#include "kernels/rope/rope.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

/// `kernel` turns the first `rotated` elements of each head.
Check rope_check(std::string_view name, decltype(&k::rope) kernel, int64_t rotated) {
  return {name, [kernel, rotated](Bench& b) -> Operation {
            const Tensor x = b.random(sequences(b, 2));
            const Tensor y = b.zeros(x.shape());
            const Tensor angles = b.random_floats({x.shape()[1], rotated});
            return {[=, &b] { kernel(b.backend, y, x, angles, kHeadSize); }, {y}, {x}};
          }};
}

}  // namespace

std::vector<Check> rope_checks() {
  return {rope_check("rope", k::rope, kHeadSize), rope_check("rope backward", k::rope_backward, kHeadSize),
          rope_check("rope, partial", k::rope, kHeadSize / 4)};
}

}  // namespace fsdp::selftest
