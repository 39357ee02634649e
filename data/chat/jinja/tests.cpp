// The tests that may follow `is`.
#include "data/chat/jinja/builtins.h"
#include "data/chat/jinja/operators.h"
#include "data/chat/jinja/print.h"
#include "data/chat/jinja/strings.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

template <class Type>
bool has_type(const Value& value, Call& /*call*/) {
  return value.is<Type>();
}

template <Operator kOperation>
bool compares(const Value& value, Call& call) {
  return compare(kOperation, value, call.take("other"), call.budget);
}

bool leaves_remainder(const Value& value, const Value& divisor, int remainder, Budget& budget) {
  return compare(Operator::kEqual, calculate(Operator::kModulo, value, divisor, budget), Value(remainder), budget);
}

/// Jinja's undefined value has a length and can be indexed, so it counts.
bool is_sequence(const Value& value, Call& /*call*/) {
  return value.is<Text>() || value.is<Dict>() || value.is<Undefined>() ||
         (value.is<List>() && value.get<List>()->has_indices());
}

bool is_iterable(const Value& value, Call& call) {
  return is_sequence(value, call) || value.is<List>() || value.loop() != nullptr;
}

/// Whether two equal strings or numbers are one object is an accident of Python's, so only these can be asked about.
bool is_same_as(const Value& value, Call& call) {
  const Value other = call.take("other");
  if (other.is<None>()) return value.is<None>();
  if (!other.is<bool>()) fail("'sameas' is supported only with none, true and false, and not {}", other.describe());
  return value.is<bool>() && value.truth() == other.truth();
}

template <Case kCase, Case kOther>
bool has_case(const Value& value, Call& call) {
  const Text text = to_text(value, call.budget);
  return change_case(text, kCase, call.budget).view() == text.view() &&
         change_case(text, kOther, call.budget).view() != text.view();
}

const std::initializer_list<Named<Test>> kTests{
    {"defined", [](const Value& value, Call&) { return !value.is<Undefined>(); }},
    {"undefined", has_type<Undefined>},
    {"none", has_type<None>},
    {"boolean", has_type<bool>},
    {"integer", has_type<int64_t>},
    {"float", has_type<double>},
    {"string", has_type<Text>},
    {"mapping", has_type<Dict>},
    {"number", [](const Value& value, Call&) { return value.is_number(); }},
    {"true", [](const Value& value, Call&) { return value.is<bool>() && value.truth(); }},
    {"false", [](const Value& value, Call&) { return value.is<bool>() && !value.truth(); }},
    {"callable", [](const Value& value,
                    Call&) { return value.is<Function>() || value.is<Undefined>() || value.loop() != nullptr; }},
    {"escaped", [](const Value& value, Call&) { return value.is<Text>() && value.text().is_markup; }},
    {"sequence", is_sequence},
    {"iterable", is_iterable},
    {"sameas", is_same_as},
    {"lower", has_case<Case::kLower, Case::kUpper>},
    {"upper", has_case<Case::kUpper, Case::kLower>},
    {"even", [](const Value& value, Call& call) { return leaves_remainder(value, Value(2), 0, call.budget); }},
    {"odd", [](const Value& value, Call& call) { return leaves_remainder(value, Value(2), 1, call.budget); }},
    {"divisibleby",
     [](const Value& value, Call& call) { return leaves_remainder(value, call.take("num"), 0, call.budget); }},
    {"in", compares<Operator::kIn>},
    {"==", compares<Operator::kEqual>},
    {"eq", compares<Operator::kEqual>},
    {"equalto", compares<Operator::kEqual>},
    {"!=", compares<Operator::kNotEqual>},
    {"ne", compares<Operator::kNotEqual>},
    {"<", compares<Operator::kLess>},
    {"lt", compares<Operator::kLess>},
    {"lessthan", compares<Operator::kLess>},
    {"<=", compares<Operator::kLessOrEqual>},
    {"le", compares<Operator::kLessOrEqual>},
    {">", compares<Operator::kGreater>},
    {"gt", compares<Operator::kGreater>},
    {"greaterthan", compares<Operator::kGreater>},
    {">=", compares<Operator::kGreaterOrEqual>},
    {"ge", compares<Operator::kGreaterOrEqual>}};

}  // namespace

Test find_test(std::string_view name) {
  const auto* found = find_named(kTests, name);
  return found != nullptr ? found->callee : nullptr;
}

}  // namespace fsdp::data::jinja
