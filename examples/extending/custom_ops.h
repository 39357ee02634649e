// The operations of docs/extending.md. They use installed headers only, and tests/nn/custom_op_test.cpp runs them.
#pragma once

#include <cmath>

#include "fsdp/core/error.h"
#include "fsdp/nn/custom_op.h"
#include "fsdp/nn/math.h"

namespace example {

namespace nn = fsdp::nn;

/// Composed of other operations, with the gradient that autograd derives.
inline nn::Variable composed_swiglu(const nn::Variable& gate, const nn::Variable& up) { return nn::silu(gate) * up; }

/// The same with a backward of its own, which keeps two tensors where autograd would keep three.
inline nn::Variable lean_swiglu(const nn::Variable& gate, const nn::Variable& up) {
  const auto forward = [&] { return nn::silu(gate) * up; };
  const auto backward = [=](const nn::Variable& dy) {
    const nn::Variable s = nn::sigmoid(gate);
    return std::vector{dy * up * s * (1 + gate * (1 - s)), dy * gate * s};
  };
  return nn::custom_op("swiglu", {gate, up}, forward, backward);
}

/// Forward is a kernel of its own, and backward reads forward's result.
inline nn::Variable cube_root(const nn::Variable& x) {
  const auto kernel = [](const nn::KernelArguments& arguments) {
    if (arguments.on_gpu()) throw fsdp::Error("cube_root has no GPU kernel. Run it on the CPU");
    const std::span in = arguments.input<float>(0);
    const std::span out = arguments.output<float>(0);
    for (size_t i = 0; i < in.size(); ++i) out[i] = std::cbrt(in[i]);
  };
  const auto forward = [&](nn::Variables& saved) {
    saved = nn::launch({.name = "cube_root", .inputs = {x}, .outputs = {{x.shape()}}}, kernel);
    return saved[0];
  };
  const auto backward = [](const nn::Variable& dy, const nn::Variables& saved) {
    return std::vector{dy / (3 * saved[0] * saved[0])};
  };
  return nn::custom_op("cube_root", {x}, forward, backward);
}

}  // namespace example
