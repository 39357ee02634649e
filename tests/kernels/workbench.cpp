#include "tests/kernels/workbench.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "runtime/check.h"
#include "tests/kernels/workspace_watch.h"
#include "tests/support/ranks.h"

namespace fsdp::test {
namespace {

struct Format {
  int fraction_bits;
  int bias;

  double step(double value) const { return std::ldexp(1, std::max(std::ilogb(value), 1 - bias) - fraction_bits); }
  uint32_t infinity() const { return (2U * bias + 1) << fraction_bits; }
};

Format format_of(DType dtype) {
  if (dtype == DType::kFloat16) return {10, 15};
  return {dtype == kFp32 ? 23 : 7, 127};
}

uint16_t encode_half(DType dtype, double value) {
  const Format format = format_of(dtype);
  const double magnitude = std::abs(round_to(dtype, value));
  uint32_t bits = format.infinity() + (std::isnan(value) ? 1 : 0);
  if (std::isfinite(magnitude)) {
    const int binade = std::max(std::ilogb(magnitude), 1 - format.bias) + format.bias - 1;
    bits = (binade << format.fraction_bits) + static_cast<uint32_t>(magnitude / format.step(magnitude));
  }
  return bits | (std::signbit(value) ? 0x8000 : 0);
}

double decode_half(DType dtype, uint16_t half) {
  const Format format = format_of(dtype);
  const int bits = half & 0x7fff;
  if (bits > static_cast<int>(format.infinity())) return kNaN;
  const int binade = std::max((bits >> format.fraction_bits) - 1, 0);
  const double finite =
      std::ldexp(bits - (binade << format.fraction_bits), binade + 1 - format.bias - format.fraction_bits);
  return (half == bits ? 1 : -1) * (bits == static_cast<int>(format.infinity()) ? kInfinity : finite);
}

testing::AssertionResult compare(const Values& actual, const Values& expected,
                                 const std::function<bool(double, double)>& matches) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values instead of " << expected.size();
  }
  const auto [found, wanted] = std::mismatch(actual.begin(), actual.end(), expected.begin(), matches);
  if (found == actual.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << fmt::format("value {} of {} is {} instead of {}", found - actual.begin(),
                                                    actual.size(), *found, *wanted);
}

}  // namespace

double roundoff(DType dtype) { return std::ldexp(1, -format_of(dtype).fraction_bits - 1); }

double round_to(DType dtype, double value) {
  if (!std::isfinite(value)) return value;
  const Format format = format_of(dtype);
  const double rounded = std::nearbyint(value / format.step(value)) * format.step(value);
  return std::abs(rounded) < std::ldexp(2, format.bias) ? rounded : std::copysign(kInfinity, value);
}

Values tabulate(int64_t count, const std::function<double(int64_t)>& value) {
  Values values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = value(i);
  return values;
}

double dot(const Values& a, const Values& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

Values numeric_gradient(Values point, const std::function<double(const Values&)>& function) {
  constexpr double kStep = 1e-5;  // Truncation and rounding are then both near 1e-10.
  return tabulate(std::ssize(point), [&](int64_t i) {
    const double centre = point[i];
    point[i] = centre + kStep;
    const double above = function(point);
    point[i] = centre - kStep;
    const double below = function(point);
    point[i] = centre;
    return (above - below) / (2 * kStep);
  });
}

testing::AssertionResult agree(const Values& actual, const Values& expected, double relative, double absolute) {
  return compare(actual, expected,
                 [&](double a, double b) { return std::abs(a - b) <= absolute + relative * std::abs(b); });
}

std::ostream& operator<<(std::ostream& stream, const Layout& layout) {
  return stream << to_string(layout.dtype) << (layout.aligned ? "" : "_unaligned");
}

Workbench::Workbench(std::unique_ptr<Backend> backend, Layout layout) : backend_(std::move(backend)), layout_(layout) {}

Workbench::~Workbench() {
  for (const Guard& guard : guards_) {
    const std::vector<uint16_t> bits = read_bits(guard.tensor);
    EXPECT_EQ(std::ranges::count(bits, guard.pattern), std::ssize(bits)) << "a kernel wrote outside a tensor";
  }
}

Tensor Workbench::guarded(const void* elements, const Shape& shape, DType type) {
  constexpr int64_t kGuardNumel = 32;
  const int64_t first = kGuardNumel + (layout_.aligned ? 0 : 1);
  const Tensor whole = Tensor::empty(backend().device(), {first + shape.numel() + kGuardNumel}, type);
  // A NaN in all three dtypes, which neither arithmetic nor a copy from a neighbour's guard would reproduce.
  const auto pattern = static_cast<uint16_t>(0x7f81 + guards_.size() / 2 % 63);
  std::vector<uint16_t> bits(whole.bytes() / 2, pattern);
  if (shape.numel() > 0) std::memcpy(&bits[first * size_of(type) / 2], elements, shape.numel() * size_of(type));
  upload(backend().device(), whole, Tensor::borrow(bits.data(), whole.numel(), type));
  guards_.push_back({whole.slice(0, first), pattern});
  guards_.push_back({whole.slice(first + shape.numel(), kGuardNumel), pattern});
  return whole.slice(first, shape.numel()).reshape(shape);
}

std::vector<uint16_t> Workbench::read_bits(const Tensor& from) const {
  std::vector<uint16_t> bits(from.bytes() / 2);
  if (!bits.empty()) download(backend().device(), Tensor::borrow(bits.data(), from.numel(), from.dtype()), from);
  return bits;
}

Tensor Workbench::tensor(const Values& values, const Shape& shape, DType type) {
  require(std::ssize(values) == shape.numel(), "{} values do not fill {}", values.size(), shape);
  if (type == kFp32) return guarded(std::vector<float>(values.begin(), values.end()).data(), shape, type);
  std::vector<uint16_t> halves(values.size());
  std::ranges::transform(values, halves.begin(), [&](double value) { return encode_half(type, value); });
  return guarded(halves.data(), shape, type);
}

Tensor Workbench::ids(const std::vector<int32_t>& values) {
  return guarded(values.data(), {std::ssize(values)}, DType::kInt32);
}

Tensor Workbench::random(const Shape& shape, DType type, float deviation) {
  const std::vector<float> values = random_floats(shape.numel(), ++seed_, deviation);
  return tensor({values.begin(), values.end()}, shape, type);
}

Tensor Workbench::blank(const Shape& shape, DType type) { return tensor(Values(shape.numel(), kNaN), shape, type); }

Workbench::Result Workbench::result(const Shape& shape, DType type, kernels::Write write) {
  if (write == kernels::Write::kOverwrite) return {{blank(shape, type), write}, Values(shape.numel())};
  const Tensor start = random(shape, type);
  return {{start, write}, read(start)};
}

Values Workbench::read(const Tensor& from) const {
  const std::vector<uint16_t> bits = read_bits(from);
  return tabulate(from.numel(), [&](int64_t i) -> double {
    if (from.dtype() != kFp32) return decode_half(from.dtype(), bits[i]);
    return std::bit_cast<float>(std::array{bits[2 * i], bits[2 * i + 1]});
  });
}

testing::AssertionResult Workbench::holds(const Tensor& actual, const Values& expected, double absolute) const {
  const Format format = format_of(actual.dtype());
  return agree(read(actual), expected, roundoff(actual.dtype()), absolute + format.step(0) / 2);
}

testing::AssertionResult Workbench::holds(const Result& actual, Values expected, double absolute) const {
  std::ranges::transform(expected, actual.before, expected.begin(), std::plus());
  return holds(actual.tensor, expected, absolute);
}

testing::AssertionResult Workbench::holds_product(const Tensor& actual, const Values& product, const Values& addend,
                                                  double absolute) const {
  const DType type = actual.dtype();
  const bool rounds_first = type != kFp32 && backend().device().space() == Space::kDevice;
  const Values values = read(actual);
  for (size_t i = 0; i < values.size(); ++i) {
    const double early = rounds_first && addend.at(i) != 0 ? roundoff(type) * std::abs(product.at(i)) : 0;
    testing::AssertionResult result = agree({values[i]}, {product.at(i) + addend.at(i)}, roundoff(type),
                                            absolute + format_of(type).step(0) / 2 + early * (1 + roundoff(type)));
    if (!result) return result << ", at element " << i;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult Workbench::equals(const Tensor& actual, Values expected) const {
  for (double& value : expected) value = round_to(actual.dtype(), value);
  return compare(read(actual), expected, [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); });
}

Kernel::Kernel() : Workbench(watch_workspace(open_backend()), GetParam()) {}

Fp32Kernel::Fp32Kernel() : Workbench(watch_workspace(open_backend()), {}) {}

INSTANTIATE_TEST_SUITE_P(, Kernel,
                         testing::Values(Layout{kFp32, true}, Layout{kFp32, false}, Layout{DType::kBFloat16, true},
                                         Layout{DType::kBFloat16, false}, Layout{DType::kFloat16, true},
                                         Layout{DType::kFloat16, false}),
                         testing::PrintToStringParamName());

}  // namespace fsdp::test
