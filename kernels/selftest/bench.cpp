#include "kernels/selftest/bench.h"

#include <iterator>

#include "generated/check_lists.h"
#include "kernels/elementwise/elementwise.h"
#include "kernels/sums/sums.h"
#include "runtime/hash.h"

namespace fsdp::selftest {

uint64_t Bench::next_key() { return derive_key(rank_, keys_++); }

Tensor Bench::random_as(DType dtype, const Shape& shape, float deviation) {
  const Tensor drawn = Tensor::empty(cpu_.device(), shape, DType::kFloat32);
  const Tensor rounded = Tensor::empty(cpu_.device(), shape, precision_);
  const Tensor typed = Tensor::empty(cpu_.device(), shape, dtype);
  kernels::fill_random(cpu_, drawn, 0, {.scale = deviation, .key = next_key()});
  kernels::copy(cpu_, rounded, drawn);
  kernels::copy(cpu_, typed, rounded);
  Tensor tensor = Tensor::empty(backend.device(), shape, dtype);
  upload(backend.device(), tensor, typed);
  return tensor;
}

Tensor Bench::ids(int64_t count, int64_t bound) {
  std::vector<int32_t> values(count);
  for (int32_t& id : values) id = static_cast<int32_t>(next_key() % bound);
  return to_device(backend.device(), values, {count});
}

Tensor Bench::zeros_as(DType dtype, const Shape& shape) {
  Tensor tensor = Tensor::empty(backend.device(), shape, dtype);
  kernels::zero(backend, tensor);
  return tensor;
}

std::vector<float> Bench::read(const Tensor& tensor) {
  if (tensor.dtype() == DType::kInt64) return {static_cast<float>(kernels::read_exact_total(backend, tensor))};
  // The values are widened on the CPU, so that no kernel under test takes part.
  const Tensor stored = Tensor::empty(cpu_.device(), tensor.shape(), tensor.dtype());
  download(backend.device(), stored, tensor);
  std::vector<float> values(tensor.numel());
  kernels::copy(cpu_, Tensor::borrow(values), stored.flatten());
  return values;
}

std::vector<Check> kernel_checks() {
  std::vector<Check> checks;
  for (CheckList* list : kCheckLists) std::ranges::move(list(), std::back_inserter(checks));
  return checks;
}

}  // namespace fsdp::selftest
