#include "data/chat/jinja/operators.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "data/chat/jinja/print.h"
#include "data/chat/jinja/strings.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

[[noreturn]] void fail_operands(Operator operation, const Value& left, const Value& right) {
  fail("'{}' cannot be applied to {} and {}", spelling_of(operation), left.describe(), right.describe());
}

void check_overflow(bool overflowed) { require(!overflowed, "an integer is too large for 64 bits"); }

int64_t integer_power(int64_t base, int64_t exponent) {
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) check_overflow(__builtin_mul_overflow(result, base, &result));
    if (exponent > 1) check_overflow(__builtin_mul_overflow(base, base, &base));
  }
  return result;
}

/// A quotient is rounded down, so a remainder has the sign of the divisor.
int64_t calculate_integers(Operator operation, int64_t left, int64_t right) {
  int64_t result = 0;
  switch (operation) {
    case Operator::kAdd: check_overflow(__builtin_add_overflow(left, right, &result)); return result;
    case Operator::kSubtract: check_overflow(__builtin_sub_overflow(left, right, &result)); return result;
    case Operator::kMultiply: check_overflow(__builtin_mul_overflow(left, right, &result)); return result;
    case Operator::kPower: return integer_power(left, right);
    default: break;
  }
  if (right == -1) return operation == Operator::kModulo ? 0 : calculate_integers(Operator::kSubtract, 0, left);
  const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
  return operation == Operator::kModulo ? left % right + (rounded_up ? right : 0) : left / right - (rounded_up ? 1 : 0);
}

double calculate_floats(Operator operation, double left, double right) {
  switch (operation) {
    case Operator::kAdd: return left + right;
    case Operator::kSubtract: return left - right;
    case Operator::kMultiply: return left * right;
    case Operator::kDivide: return left / right;
    case Operator::kPower:
      require(std::isfinite(std::pow(left, right)), "{} ** {} is not a finite real number", left, right);
      return std::pow(left, right);
    default: break;
  }
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  if (operation == Operator::kModulo) return std::copysign(remainder, right);
  return std::copysign(std::round((left - remainder) / right), left / right);
}

Value calculate_numbers(Operator operation, const Value& left, const Value& right) {
  const bool divides =
      operation == Operator::kDivide || operation == Operator::kFloorDivide || operation == Operator::kModulo;
  require(!divides || right.number() != 0, "a number is divided by zero");
  const bool fractional = operation == Operator::kDivide || (operation == Operator::kPower && right.number() < 0);
  if (fractional || left.is<double>() || right.is<double>()) {
    return Value(calculate_floats(operation, left.number(), right.number()));
  }
  return Value(calculate_integers(operation, left.integer(), right.integer()));
}

/// Returns the value if it is a list or a tuple, which are what can be added, repeated and ordered.
const List* plain_sequence(const Value& value) {
  const auto* list = value.get<List>();
  return list != nullptr && (list->kind == List::Kind::kList || list->kind == List::Kind::kTuple) ? list : nullptr;
}

Value add_texts(Value left, const Text& right, Budget& budget) {
  budget.spend_on_copy(left.text().footprint() + right.footprint());
  Text sum = std::move(left).take_text();
  if (!sum.is_markup && !right.is_markup) {
    sum.append(right);
  } else {
    sum = escape_html(sum);
    sum.append(escape_html(right));
    budget.spend_on_scan(sum.footprint());
  }
  return Value(std::move(sum));
}

Value multiply_sequence(const Value& sequence, int64_t times, Budget& budget) {
  if (const auto* text = sequence.get<Text>()) return Value(repeat(*text, times, budget));
  const List& once = *plain_sequence(sequence);
  List all{{}, once.kind};
  for (int64_t i = 0; i < times && !once.items.empty(); ++i) {
    budget.spend(once.items.size());
    all.items.insert(all.items.end(), once.items.begin(), once.items.end());
    check_item_count(all.items.size());
  }
  return Value(std::move(all));
}

bool equals(const Value& left, const Value& right, Budget& budget) {
  budget.spend(1);
  if (const auto* text = left.get<Text>()) {
    if (!right.is<Text>() || text->size() != right.text().size()) return false;
    budget.spend_on_copy(text->size());
    return text->view() == right.text().view();
  }
  if (left.is_integer() && right.is_integer()) return left.integer() == right.integer();
  if (left.is_number()) return right.is_number() && left.number() == right.number();
  if (left.is_absent()) return right.is_absent() && left.is<None>() == right.is<None>();
  if (const auto* list = left.get<List>()) {
    const auto* other = right.get<List>();
    if (other == nullptr || other->kind != list->kind) return false;
    if (!list->has_indices()) fail_operands(Operator::kEqual, left, right);
    return std::ranges::equal(list->items, other->items,
                              [&](const Value& one, const Value& two) { return equals(one, two, budget); });
  }
  if (const auto* dict = left.get<Dict>()) {
    const auto* other = right.get<Dict>();
    return other != nullptr && other->entries().size() == dict->entries().size() &&
           std::ranges::all_of(dict->entries(), [&](const Dict::Entry& entry) {
             return compare(Operator::kIn, entry.first, right, budget) &&
                    equals(entry.second, *other->find(entry.first), budget);
           });
  }
  if (const auto* space = left.get<Namespace>()) {
    return right.is<Namespace>() && right.get<Namespace>()->attributes == space->attributes;
  }
  return left.get<Function>() == right.get<Function>() && left.loop() == right.loop();
}

/// The order of UTF-8 bytes is that of the code points.
std::partial_ordering order(Operator operation, const Value& left, const Value& right, Budget& budget) {
  budget.spend(1);
  if (left.is_integer() && right.is_integer()) return left.integer() <=> right.integer();
  if (left.is_number() && right.is_number()) return left.number() <=> right.number();
  if (left.is<Text>() && right.is<Text>()) {
    budget.spend_on_copy(std::min(left.text().size(), right.text().size()));
    return left.text().view() <=> right.text().view();
  }
  const List *one = plain_sequence(left), *two = plain_sequence(right);
  if (one == nullptr || two == nullptr || one->kind != two->kind) fail_operands(operation, left, right);
  for (size_t i = 0; i < std::min(one->items.size(), two->items.size()); ++i) {
    if (!equals(one->items[i], two->items[i], budget)) return order(operation, one->items[i], two->items[i], budget);
  }
  return one->items.size() <=> two->items.size();
}

bool contains(const Value& whole, const Value& part, Budget& budget) {
  if (const auto* text = whole.get<Text>()) {
    if (!part.is<Text>()) fail_operands(Operator::kIn, part, whole);
    budget.spend_on_copy(text->size());
    return find_first(text->view(), part.text().view()) != std::string_view::npos;
  }
  if (const auto* dict = whole.get<Dict>()) {
    budget.spend_on_scan(part.is<Text>() ? part.text().size() : 0);
    return dict->find(part) != nullptr;
  }
  if (whole.is<Undefined>()) return false;
  const auto* list = whole.get<List>();
  if (list == nullptr) fail_operands(Operator::kIn, part, whole);
  for (size_t i = list->taken; i < list->items.size(); ++i) {
    if (list->kind == List::Kind::kGenerator) ++list->taken;
    if (equals(list->items[i], part, budget)) return true;
  }
  return false;
}

}  // namespace

std::string_view spelling_of(Operator operation) {
  constexpr std::array<std::string_view, 16> kSpellings{"+",  "-",  "*", "/",  "//", "%",  "**", "~",
                                                        "==", "!=", "<", "<=", ">",  ">=", "in", "not in"};
  return kSpellings[static_cast<size_t>(operation)];
}

Value calculate(Operator operation, Value left, const Value& right, Budget& budget) {
  if (operation == Operator::kConcatenate) {
    Text joined = left.is<Text>() ? std::move(left).take_text() : to_text(left, budget);
    budget.spend_on_copy(joined.footprint());
    joined.is_markup = false;
    print(right, joined, budget);
    return Value(std::move(joined));
  }
  if (operation == Operator::kAdd && left.is<Text>() && right.is<Text>()) {
    return add_texts(std::move(left), right.text(), budget);
  }
  if (left.is_number() && right.is_number()) return calculate_numbers(operation, left, right);
  if (operation == Operator::kModulo && left.is<Text>()) {
    budget.spend(left.text().footprint());
    return Value(format_with_percent(left.text(), right, budget));
  }
  const List *one = plain_sequence(left), *two = plain_sequence(right);
  if (operation == Operator::kAdd && one != nullptr && two != nullptr && one->kind == two->kind) {
    budget.spend(one->items.size() + two->items.size());
    List sum = *one;
    sum.items.insert(sum.items.end(), two->items.begin(), two->items.end());
    return Value(std::move(sum));
  }
  if (operation == Operator::kMultiply) {
    if ((one != nullptr || left.is<Text>()) && right.is_integer())
      return multiply_sequence(left, right.integer(), budget);
    if ((two != nullptr || right.is<Text>()) && left.is_integer())
      return multiply_sequence(right, left.integer(), budget);
  }
  fail_operands(operation, left, right);
}

bool compare(Operator operation, const Value& left, const Value& right, Budget& budget) {
  switch (operation) {
    case Operator::kEqual: return equals(left, right, budget);
    case Operator::kNotEqual: return !equals(left, right, budget);
    case Operator::kIn: return contains(right, left, budget);
    case Operator::kNotIn: return !contains(right, left, budget);
    case Operator::kLess: return std::is_lt(order(operation, left, right, budget));
    case Operator::kLessOrEqual: return std::is_lteq(order(operation, left, right, budget));
    case Operator::kGreater: return std::is_gt(order(operation, left, right, budget));
    default: return std::is_gteq(order(operation, left, right, budget));
  }
}

int64_t truncate(double number) {
  check_overflow(!(std::fabs(number) < 0x1p63));
  return static_cast<int64_t>(number);
}

std::vector<size_t> sorted_order(const std::vector<Value>& keys, bool descending, Budget& budget) {
  std::vector<size_t> indices(keys.size());
  std::iota(indices.begin(), indices.end(), 0);
  // A heap stays within bounds even where large integers and floats have no consistent order.
  std::ranges::partial_sort(indices, indices.end(), [&](size_t one, size_t two) {
    const std::partial_ordering found = order(Operator::kLess, keys[one], keys[two], budget);
    require(found != std::partial_ordering::unordered, "sorting a float that is not a number is not supported");
    if (std::is_eq(found)) return one < two;
    return descending ? std::is_gt(found) : std::is_lt(found);
  });
  return indices;
}

}  // namespace fsdp::data::jinja
