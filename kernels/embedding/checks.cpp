#include "kernels/embedding/embedding.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

Operation embedding(Bench& b) {
  const Tensor table = b.random({vocabulary(b), width(b)});
  const Tensor ids = b.ids(b.rows, vocabulary(b));
  const Tensor y = b.zeros(narrow(b));
  return {[=, &b] { k::embedding(b.backend, y, table, ids); }, {y}, {y}};
}

Operation embedding_backward(Bench& b) {
  const Tensor dy = b.random(narrow(b));
  const Tensor ids = b.ids(b.rows, vocabulary(b));
  const Tensor dtable = b.floats({vocabulary(b), width(b)});
  return {[=, &b] { k::embedding_backward(b.backend, dtable, dy, ids); }, {dtable}, {dy}};
}

}  // namespace

std::vector<Check> embedding_checks() { return {{"embedding", embedding}, {"embedding backward", embedding_backward}}; }

}  // namespace fsdp::selftest
