#include "kernels/nf4/nf4.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

Operation decode_nf4(Bench& b) {
  const std::vector<float> weights = b.read(b.random_floats(wide(b)));
  std::vector<k::Nf4Block> encoded(weights.size() / k::Nf4Block::kWeights);
  k::encode_nf4_now(encoded, weights);
  const std::span bytes(reinterpret_cast<const uint8_t*>(encoded.data()), encoded.size() * sizeof(k::Nf4Block));
  const Tensor blocks = to_device(b.backend.device(), bytes, {std::ssize(bytes)});
  const Tensor y = b.zeros(wide(b));
  return {[=, &b] { k::decode_nf4(b.backend, y, blocks); }, {y}, {blocks}};
}

}  // namespace

std::vector<Check> nf4_checks() { return {{"decode nf4", decode_nf4}}; }

}  // namespace fsdp::selftest
