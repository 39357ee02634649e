#include "io/safetensors.h"
#include "tests/fuzz/harness.h"

void fsdp::test::fuzz(std::string_view input) {
  const SafetensorsReader reader(file_with(input));
  for (const auto& [name, tensor] : reader.tensors()) {
    insist(tensor.bytes() >= 0 && tensor.offset_bytes + tensor.bytes() <= std::ssize(input), "tensors lie in the file");
    std::vector<int64_t> memory(tensor.shape.numel());
    reader.read(name, 0, Tensor::borrow(memory.data(), tensor.shape.numel(), tensor.dtype));
  }
}
