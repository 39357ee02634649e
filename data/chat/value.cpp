#include "data/chat/value.h"

#include <algorithm>

#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

Value calculate(std::string_view operation, int64_t left, int64_t right) {
  constexpr int64_t kMaxNumber = int64_t{1} << 60;
  require(std::max(std::abs(left), std::abs(right)) <= kMaxNumber, "a number is too large");
  if (operation == "+") return Value(left + right);
  if (operation == "-") return Value(left - right);
  if (operation == "<") return Value(left < right);
  if (operation == ">") return Value(left > right);
  if (operation == "<=") return Value(left <= right);
  if (operation == ">=") return Value(left >= right);
  require(right != 0, "it divides by zero");
  return Value((left % right + right) % right);
}

}  // namespace

Value::Value(std::string text) {
  if (text.size() > kMaxTextBytes) fail("it makes a text of more than {}", format_bytes(kMaxTextBytes));
  data_ = std::make_shared<const std::string>(std::move(text));
}
Value::Value(List list) : data_(std::make_shared<const List>(std::move(list))) {}
Value::Value(Dict dict) : data_(std::make_shared<const Dict>(std::move(dict))) {}

template <class T>
const T* Value::find() const {
  if constexpr (std::is_integral_v<T>) {
    return std::get_if<T>(&data_);
  } else {
    const auto* shared = std::get_if<std::shared_ptr<const T>>(&data_);
    return shared == nullptr ? nullptr : shared->get();
  }
}

bool Value::truth() const {
  if (const auto* string = find<std::string>()) return !string->empty();
  if (const auto* items = find<List>()) return !items->empty();
  if (const auto* dict = find<Dict>()) return !dict->empty();
  return test("number") && number() != 0;
}

std::string Value::text() const {
  if (const auto* string = find<std::string>()) return *string;
  if (const auto* flag = find<bool>()) return *flag ? "True" : "False";
  if (const auto* integer = find<int64_t>()) return std::to_string(*integer);
  require(test("none") || test("undefined"), "printing a {} is not supported", type_name());
  return test("none") ? "None" : "";
}

int64_t Value::number() const {
  if (const auto* flag = find<bool>()) return *flag ? 1 : 0;
  if (const auto* integer = find<int64_t>()) return *integer;
  fail("a value of type {} is not supported as a number", type_name());
}

const List& Value::list() const {
  if (const auto* items = find<List>()) return *items;
  fail("a value of type {} is not supported as a list", type_name());
}

Value Value::at(const Value& key) const {
  if (const auto* dict = find<Dict>()) {
    const auto found = key.test("string") ? dict->find(key.text()) : dict->end();
    return found == dict->end() ? Value() : found->second;
  }
  const int64_t size = std::ssize(list());
  const int64_t index = key.number() < 0 ? key.number() + size : key.number();
  return index >= 0 && index < size ? list()[index] : Value();
}

Value Value::slice(const Value& begin, const Value& end) const {
  const int64_t size = std::ssize(list());
  const auto place = [&](const Value& index, int64_t fallback) {
    const int64_t given = index.test("undefined") ? fallback : index.number();
    return list().begin() + std::clamp<int64_t>(given < 0 ? given + size : given, 0, size);
  };
  return Value(List(place(begin, 0), std::max(place(begin, 0), place(end, size))));
}

Value Value::filter(std::string_view name) const {
  if (name == "trim") return Value(std::string(strip_left(strip_right(text()))));
  if (name == "string") return Value(text());
  require(name == "length", "the filter {} is not supported", quote(name));
  const auto* string = find<std::string>();
  if (string == nullptr) return Value(std::ssize(list()));
  return Value(std::ranges::count_if(*string, [](char byte) { return (byte & 0xC0) != 0x80; }));
}

bool Value::test(std::string_view name) const {
  if (name != "list" && std::ranges::find(kTypeNames, name) != kTypeNames.end()) return name == type_name();
  if (name == "defined") return !test("undefined");
  if (name == "number") return test("boolean") || test("integer");
  if (name == "true" || name == "false") return test("boolean") && truth() == (name == "true");
  require(name == "iterable", "the test {} is not supported", quote(name));
  return !test("none") && !test("number");
}

Value Value::apply(std::string_view operation, const Value& right) const {
  if (operation == "==" || operation == "!=") return Value(equals(right) == (operation == "=="));
  if (operation == "in" || operation == "not in") return Value(right.contains(*this) == (operation == "in"));
  if (operation == "~" || (operation == "+" && test("string") && right.test("string"))) {
    return Value(text() + right.text());
  }
  require(test("number") && right.test("number"), "{} {} {} is not supported", type_name(), operation,
          right.type_name());
  return calculate(operation, number(), right.number());
}

bool Value::equals(const Value& other) const {
  if (test("number") && other.test("number")) return number() == other.number();
  if (data_.index() != other.data_.index()) return false;
  if (const auto* string = find<std::string>()) return *string == *other.find<std::string>();
  require(test("none") || test("undefined"), "comparing a {} is not supported", type_name());
  return true;
}

bool Value::contains(const Value& item) const {
  if (test("mapping")) return at(item).test("defined");
  if (test("string") && item.test("string")) return find<std::string>()->find(item.text()) != std::string::npos;
  return std::ranges::any_of(list(), [&](const Value& each) { return each.equals(item); });
}

}  // namespace fsdp::data::jinja
