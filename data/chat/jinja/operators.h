// Python's operators on values, and the ways that Jinja has to look inside one.
#pragma once

#include "data/chat/jinja/value.h"

namespace fsdp::data::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};
std::string_view spelling_of(Operator operation);

/// Evaluates one of the operators from kAdd to kConcatenate. Integers have 64 bits, and throw where they overflow.
Value calculate(Operator operation, Value left, const Value& right, Budget& budget);
/// Evaluates one of the operators from kEqual on.
bool compare(Operator operation, const Value& left, const Value& right, Budget& budget);
/// Rounds towards zero.
int64_t truncate(double number);

/// Returns the indices of the keys in ascending or descending order. Equal keys keep their order.
std::vector<size_t> sorted_order(const std::vector<Value>& keys, bool descending, Budget& budget);

/// Returns what a loop over the value gets, as a list. This uses a generator up.
Value iterate(const Value& value, Budget& budget);
size_t length_of(const Value& value, Budget& budget);

/// Evaluates value.name, where a method hides a key of that name. `name` must outlive the result.
Value get_attribute(const Value& value, std::string_view name);
/// Evaluates value[key], where a key hides a method of that name.
Value get_item(const Value& value, const Value& key, Budget& budget);
/// Evaluates value[begin:end:step], where each of the three may be none.
Value get_slice(const Value& value, const Value& begin, const Value& end, const Value& step, Budget& budget);

}  // namespace fsdp::data::jinja
