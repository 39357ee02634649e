// Tensors for testing kernels on any device, and their values in fp64.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <ostream>
#include <vector>

#include "kernels/kernels.h"
#include "tests/support/expect.h"

namespace fsdp::test {

using Values = std::vector<double>;

inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr DType kFp32 = DType::kFloat32;
inline constexpr std::array kWrites{kernels::Write::kOverwrite, kernels::Write::kAdd};

/// The relative error of rounding to `dtype`.
double roundoff(DType dtype);
/// Rounds to nearest, ties to even, by arithmetic that shares nothing with the kernels'.
double round_to(DType dtype, double value);

Values tabulate(int64_t count, const std::function<double(int64_t)>& value);
double dot(const Values& a, const Values& b);
/// Returns the gradient of `function` at `point`, by central differences.
Values numeric_gradient(Values point, const std::function<double(const Values&)>& function);
testing::AssertionResult agree(const Values& actual, const Values& expected, double relative, double absolute);

struct Layout {
  DType dtype = kFp32;
  bool aligned = true;  // Tensors are aligned to 16 bytes, or else only to one element.
};

std::ostream& operator<<(std::ostream& stream, const Layout& layout);

/// Every tensor made here lies between guards of NaN, so a read past either end spoils the result, and a write there
/// fails the test when the workbench is destroyed.
class Workbench {
 public:
  Workbench(std::unique_ptr<Backend> backend, Layout layout);
  Workbench(const Workbench&) = delete;
  Workbench& operator=(const Workbench&) = delete;
  ~Workbench();

  Backend& backend() const { return *backend_; }
  DType dtype() const { return layout_.dtype; }

  Tensor tensor(const Values& values, const Shape& shape, DType type);
  Tensor ids(const std::vector<int32_t>& values);
  Tensor scalar(double value) { return tensor({value}, {}, kFp32); }
  /// Normal values, different for each tensor.
  Tensor random(const Shape& shape, DType type, float deviation = 1);
  Tensor random(const Shape& shape) { return random(shape, dtype()); }
  /// Full of NaN.
  Tensor blank(const Shape& shape, DType type);
  Tensor blank(const Shape& shape) { return blank(shape, dtype()); }

  /// Blank if it is to be overwritten, and otherwise random.
  struct Result : kernels::Output {
    Values before;  // Zeros if it is to be overwritten.
  };
  Result result(const Shape& shape, DType type, kernels::Write write);

  Values read(const Tensor& from) const;

  /// Allows one rounding to the tensor's dtype, and `absolute` for the fp32 arithmetic before it.
  testing::AssertionResult holds(const Tensor& actual, const Values& expected, double absolute) const;
  testing::AssertionResult holds(const Result& actual, Values expected, double absolute) const;
  /// Checks `product` + `addend`. cuBLASLt and cuDNN may round a product to a half type before they add anything to it,
  /// so on a GPU each element is allowed that rounding too.
  testing::AssertionResult holds_product(const Tensor& actual, const Values& product, const Values& addend,
                                         double absolute) const;
  testing::AssertionResult holds_product(const Result& actual, const Values& product, double absolute) const {
    return holds_product(actual.tensor, product, actual.before, absolute);
  }
  /// Equal after rounding `expected` to the tensor's dtype, where NaN equals NaN.
  testing::AssertionResult equals(const Tensor& actual, Values expected) const;

 private:
  Tensor guarded(const void* elements, const Shape& shape, DType type);
  std::vector<uint16_t> read_bits(const Tensor& from) const;

  struct Guard {
    Tensor tensor;
    uint16_t pattern;
  };

  std::unique_ptr<Backend> backend_;
  Layout layout_;
  std::vector<Guard> guards_;
  uint64_t seed_ = 0;
};

/// Runs on the device under test, once for each layout.
class Kernel : public testing::TestWithParam<Layout>, public Workbench {
 protected:
  Kernel();
};

/// Runs on the device under test, in fp32.
class Fp32Kernel : public testing::Test, public Workbench {
 protected:
  Fp32Kernel();
};

}  // namespace fsdp::test
