// Python's two ways to fill values into a string: the % operator, and str.format.
#include <algorithm>
#include <cmath>

#include "data/chat/jinja/builtins.h"
#include "data/chat/jinja/operators.h"
#include "data/chat/jinja/print.h"
#include "data/chat/jinja/strings.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

/// How one value is written. The members are those of Python's format specification.
struct FieldSpec {
  std::string_view fill = " ";
  char align = 0, sign = 0, grouping = 0, type = 0;
  size_t width = 0;
  std::optional<size_t> precision;
};

/// Removes the first byte and returns it, if it is one of `choices`. Otherwise it returns zero.
char take_one_of(std::string_view& rest, std::string_view choices) {
  if (rest.empty() || choices.find(rest[0]) == std::string_view::npos) return 0;
  return std::exchange(rest, rest.substr(1))[0];
}

std::optional<size_t> take_count(std::string_view& rest) {
  constexpr size_t kMaxCount = 10'000;
  std::optional<size_t> count;
  while (const char digit = take_one_of(rest, "0123456789")) {
    count = count.value_or(0) * 10 + (digit - '0');
    require(*count <= kMaxCount, "a number in a format is past the limit of {}", kMaxCount);
  }
  return count;
}

std::string unsigned_digits(const Value& value, const FieldSpec& spec) {
  if (value.is_integer() && std::string_view("dxXob\0", 6).find(spec.type) != std::string_view::npos) {
    require(!spec.precision, "formatting an integer with a precision is not supported");
    const auto bits = static_cast<uint64_t>(value.integer());
    const std::string format{'{', ':', spec.type == 0 ? 'd' : spec.type, '}'};
    return fmt::format(fmt::runtime(format), value.integer() < 0 ? -bits : bits);
  }
  const double size = std::fabs(value.number());
  const size_t precision = spec.precision.value_or(6);
  if (spec.type == '%') return fmt::format("{:.{}f}%", size * 100, precision);
  if (Budget unlimited; spec.type == 0 && !spec.precision) return std::string(to_text(Value(size), unlimited).view());
  if (spec.type == 0 || std::string_view("eEfFgG").find(spec.type) == std::string_view::npos) {
    fail("the format type {} is not supported for {}", quote({&spec.type, 1}), value.describe());
  }
  return fmt::format(fmt::runtime(std::string("{:.{}") + spec.type + '}'), size, precision);
}

Text aligned(const Text& text, const FieldSpec& spec, char usual) {
  const size_t missing = spec.width - std::min(spec.width, count_characters(text.view()));
  const char align = spec.align != 0 ? spec.align : usual;
  const size_t left = align == '<' ? 0 : align == '^' ? missing / 2 : missing;
  return pad(text, left, missing - left, spec.fill);
}

Text format_number(const Value& value, FieldSpec spec) {
  std::string digits = unsigned_digits(value, spec);
  if (spec.grouping != 0) {
    require(spec.align != '=' && std::string_view("xXob").find(spec.type) == std::string_view::npos,
            "grouping is supported only for decimal digits that are not padded with zeros");
    for (size_t at = std::min(digits.find_first_not_of("0123456789"), digits.size()); at > 3;) {
      digits.insert(at -= 3, 1, spec.grouping);
    }
  }
  const bool negative = std::signbit(value.number()) && !std::isnan(value.number());
  const std::string sign = negative ? "-" : spec.sign == '+' ? "+" : spec.sign == ' ' ? " " : "";
  if (spec.align != '=') return aligned(Text(sign + digits, value.origin()), spec, '>');
  spec.width -= std::min(spec.width, sign.size());
  Text padded(sign, value.origin());
  padded.append(aligned(Text(digits, value.origin()), spec, '>'));
  return padded;
}

Text format_string(const Text& text, const FieldSpec& spec, char usual_align) {
  return aligned(text.substr(0, character_offset(text.view(), spec.precision.value_or(text.size()))), spec,
                 usual_align);
}

/// Reads what follows a percent sign and its key, and writes the value so.
Text format_percent_field(std::string_view& rest, Value value, Budget& budget) {
  FieldSpec spec;
  bool zeros = false;
  while (const char flag = take_one_of(rest, "-+ 0")) {
    if (flag == '-') spec.align = '<';
    if (flag == '+' || (flag == ' ' && spec.sign == 0)) spec.sign = flag;
    zeros = zeros || flag == '0';
  }
  spec.width = take_count(rest).value_or(0);
  if (take_one_of(rest, ".") != 0) spec.precision = take_count(rest).value_or(0);
  spec.type = take_one_of(rest, "srdixXoeEfFgG");
  if (spec.type == 0) fail("the format {} after a percent sign is not supported", quote(rest.substr(0, 1)));
  if (spec.type == 's' || spec.type == 'r') {
    return format_string(spec.type == 's' ? to_text(value, budget) : to_repr(value, budget), spec, '>');
  }
  if (spec.type == 'i') spec.type = 'd';
  if (spec.type == 'd' && value.is<double>()) value = Value(truncate(value.number())).with_origin(value.origin());
  if (zeros && spec.align == 0) std::tie(spec.fill, spec.align) = std::pair("0", '=');
  return format_number(value, spec);
}

Text format_brace_field(std::string_view rest, const Value& value, Budget& budget) {
  if (rest.empty()) return to_text(value, budget);
  const std::string_view whole = rest;
  FieldSpec spec;
  const size_t fill_size = character_offset(rest, 1);
  const bool has_fill = rest.find_first_of("<>^=", fill_size) == fill_size;
  if (has_fill) spec.fill = std::exchange(rest, rest.substr(fill_size)).substr(0, fill_size);
  spec.align = take_one_of(rest, "<>^=");
  spec.sign = take_one_of(rest, "+- ");
  if (take_one_of(rest, "0") != 0) {
    if (!has_fill) spec.fill = "0";
    if (spec.align == 0 && value.is_number()) spec.align = '=';
  }
  spec.width = take_count(rest).value_or(0);
  spec.grouping = take_one_of(rest, ",_");
  if (take_one_of(rest, ".") != 0) spec.precision = take_count(rest);
  spec.type = take_one_of(rest, value.is_number() ? "dxXobeEfFgG%" : "s");
  if (!rest.empty()) fail("the format {} is not supported for {}", quote(whole), value.describe());
  return value.is_number() ? format_number(value, spec) : format_string(value.text(), spec, '<');
}

/// `name` is a position, a keyword, or empty for the next position.
const Value& brace_argument(std::string_view name, const std::vector<Value>& positional, const Dict& named,
                            size_t& next) {
  std::string_view rest = name;
  const std::optional<size_t> position = name.empty() ? next++ : take_count(rest);
  const Value* found = named.find(name);
  if (position && rest.empty() && *position < positional.size()) found = &positional[*position];
  if (found == nullptr) fail("format has no argument for the field {}", quote(name));
  return *found;
}

}  // namespace

Text format_with_percent(const Text& pattern, const Value& arguments, Budget& budget) {
  require(!pattern.is_markup, "formatting a string that is marked safe is not supported");
  const auto* list = arguments.get<List>();
  const bool is_tuple = list != nullptr && list->kind == List::Kind::kTuple;
  std::span<const Value> unused = is_tuple ? std::span(list->items) : std::span(&arguments, 1);
  Text out;
  for (std::string_view rest = pattern.view();;) {
    const std::string_view plain = rest.substr(0, rest.find('%'));
    out.append(pattern.substr(plain));
    if (plain.size() == rest.size()) break;
    rest.remove_prefix(plain.size() + 1);
    const Value* value = nullptr;
    if (take_one_of(rest, "%") != 0) {
      out.append("%");
      continue;
    }
    if (const size_t close = take_one_of(rest, "(") != 0 ? rest.find(')') : 0; close != 0) {
      if (close != std::string_view::npos && arguments.is<Dict>())
        value = arguments.get<Dict>()->find(rest.substr(0, close));
      if (value != nullptr) rest.remove_prefix(close + 1);
    } else if (!unused.empty()) {
      value = std::exchange(unused, unused.subspan(1)).data();
    }
    if (value == nullptr) fail("the format {} lacks an argument", quote(pattern.view()));
    const Text field = format_percent_field(rest, *value, budget);
    budget.spend(4 + field.footprint() / 2);
    out.append(field);
  }
  // Python lets one argument go unused if it could have had keys.
  const bool has_keys = !is_tuple && (list != nullptr || arguments.is<Dict>() || arguments.is<Undefined>());
  if (!unused.empty() && !has_keys) fail("the format {} has too many arguments", quote(pattern.view()));
  return out;
}

Text format_with_braces(const Text& pattern, Call& call) {
  require(!pattern.is_markup, "formatting a string that is marked safe is not supported");
  const std::vector<Value> positional = call.take_positional();
  const Dict named = call.take_named();
  Text out;
  size_t next = 0;
  for (std::string_view rest = pattern.view();;) {
    const std::string_view plain = rest.substr(0, rest.find_first_of("{}"));
    out.append(pattern.substr(plain));
    rest.remove_prefix(plain.size());
    if (rest.empty()) return out;
    if (rest.starts_with("{{") || rest.starts_with("}}")) {
      out.append(std::exchange(rest, rest.substr(2)).substr(0, 1));
      continue;
    }
    const size_t close = rest.find_first_of("{}", 1);
    if (rest[0] != '{' || close == std::string_view::npos || rest[close] != '}') {
      fail("the format {} has braces that nest or do not match", quote(pattern.view()));
    }
    std::string_view field = std::exchange(rest, rest.substr(close + 1)).substr(1, close - 1);
    const std::string_view name = field.substr(0, field.find_first_of("!:"));
    field.remove_prefix(name.size());
    Value value = brace_argument(name, positional, named, next);
    if (field.starts_with("!r") || field.starts_with("!s")) {
      value = Value(field[1] == 'r' ? to_repr(value, call.budget) : to_text(value, call.budget));
      field.remove_prefix(2);
    }
    take_one_of(field, ":");
    const Text written = format_brace_field(field, value, call.budget);
    call.budget.spend(4 + (written.footprint() + (value.is<Text>() ? value.text().footprint() : 0)) / 4);
    out.append(written);
  }
}

}  // namespace fsdp::data::jinja
