#include "kernels/rope/rope.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

Operation rope(Bench& b) {
  const std::vector<Tensor> in{b.random(sequences(b, 2)), b.random(sequences(b, 1)), b.random(sequences(b, 1))};
  const Tensor qkv = b.zeros(sequences(b, 4));
  const Tensor angles = b.random_floats({qkv.shape()[1], kHeadSize});
  return {[=, &b] { k::rope(b.backend, qkv, in[0], in[1], in[2], angles); }, {qkv}, in};
}

Operation rope_backward(Bench& b) {
  const std::vector<Tensor> out{b.zeros(sequences(b, 2)), b.zeros(sequences(b, 1)), b.zeros(sequences(b, 1))};
  const Tensor dqkv = b.random(sequences(b, 4));
  const Tensor angles = b.random_floats({dqkv.shape()[1], kHeadSize});
  return {[=, &b] { k::rope_backward(b.backend, out[0], out[1], out[2], dqkv, angles); }, out, {dqkv}};
}

}  // namespace

std::vector<Check> rope_checks() { return {{"rope", rope}, {"rope backward", rope_backward}}; }

}  // namespace fsdp::selftest
