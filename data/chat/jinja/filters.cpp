// The filters that work on one string or number. Those for lists and dicts are in sequence_filters.cpp.
#include <charconv>
#include <cmath>

#include "data/chat/jinja/builtins.h"
#include "data/chat/jinja/operators.h"
#include "data/chat/jinja/print.h"
#include "data/chat/jinja/strings.h"
#include "data/tokenizer/unicode.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

Value string_filter(const Value& value, Call& call) {
  return value.is<Text>() ? value : Value(to_text(value, call.budget));
}

/// Turns the value into a string, and calls that string's method.
Value call_string_method(std::string_view method, const Value& value, Call& call) {
  const Value text = string_filter(value, call);
  return find_method(text, method)->get<Function>()->invoke(text, call);
}

Value same_named_method(const Value& value, Call& call) { return call_string_method(call.name, value, call); }

Value title_filter(const Value& value, Call& call) {
  return Value(change_case(to_text(value, call.budget), Case::kSpacedTitle, call.budget));
}

Value center_filter(const Value& value, Call& call) {
  Call with_width("center", call.budget, {call.take("width", Value(80))});
  return call_string_method("center", value, with_width);
}

Value default_filter(const Value& value, Call& call) {
  Value usual = call.take("default_value", Value(Text()));
  const bool if_false = call.take_flag("boolean");
  return value.is<Undefined>() || (if_false && !value.truth()) ? usual : value;
}

Value safe_filter(const Value& value, Call& call) {
  Text text = to_text(value, call.budget);
  text.is_markup = true;
  return Value(std::move(text));
}

Value escape_filter(const Value& value, Call& call) {
  Text escaped = escape_html(to_text(value, call.budget));
  call.budget.spend_on_scan(escaped.footprint());
  return Value(std::move(escaped));
}

Value replace_filter(const Value& value, Call& call) {
  const Text text = to_text(value, call.budget);
  const Text old_part = to_text(call.take("old"), call.budget), new_part = to_text(call.take("new"), call.budget);
  const Value most = call.take("count", Value(None()));
  return Value(replace(text, old_part.view(), new_part, most.is<None>() ? -1 : most.integer(), call.budget));
}

Value format_filter(const Value& value, Call& call) {
  List positional{call.take_positional(), List::Kind::kTuple};
  Dict named = call.take_named();
  require(positional.items.empty() || named.entries().empty(), "'format' takes arguments with names or without them");
  const Value arguments = named.entries().empty() ? Value(std::move(positional)) : Value(std::move(named));
  return calculate(Operator::kModulo, string_filter(value, call), arguments, call.budget);
}

/// An indentation is a string, or a number of spaces.
Text indentation_of(const Value& width, Budget& budget) {
  return width.is<Text>() ? to_text(width, budget) : repeat(Text(" "), width.integer(), budget);
}

Value indent_filter(const Value& value, Call& call) {
  const Value indentation(indentation_of(call.take("width", Value(4)), call.budget));
  const bool first = call.take_flag("first"), blank = call.take_flag("blank");
  Text text = value.text();
  text.append("\n");
  call.budget.spend(text.footprint() / 2);
  const List lines = split_lines(text, false, call.budget);
  Text indented;
  indented.is_markup = text.is_markup;
  for (const Value& line : lines.items) {
    const bool is_first = &line == lines.items.data();
    if (!is_first) indented.append("\n");
    if (is_first ? first : blank || line.truth()) print(indentation, indented, call.budget);
    indented.append(line.text());
  }
  return Value(std::move(indented));
}

Value truncate_filter(const Value& value, Call& call) {
  const int64_t length = call.take("length", Value(255)).integer();
  const bool cuts_words = call.take_flag("killwords");
  const Value end = call.take("end", Value("..."));
  const int64_t leeway = call.take("leeway", Value(5)).integer();
  const auto end_length = static_cast<int64_t>(length_of(end, call.budget));
  require(length >= end_length && leeway >= 0, "'truncate' needs a length that holds its end, and no negative leeway");
  if (static_cast<int64_t>(length_of(value, call.budget)) - leeway <= length) return value;
  const std::string_view kept =
      value.text().view().substr(0, character_offset(value.text().view(), length - end_length));
  const Value start(value.text().substr(cuts_words ? kept : kept.substr(0, kept.rfind(' '))));
  return calculate(Operator::kAdd, start, end, call.budget);
}

/// This is the filter that transformers puts in the place of Jinja's, with the arguments of Python's json.dumps.
Value to_json_filter(const Value& value, Call& call) {
  JsonStyle style{.ensure_ascii = call.take_flag("ensure_ascii")};
  if (const Value indent = call.take("indent", Value(None())); !indent.is<None>()) {
    style.indent = indentation_of(indent, call.budget).view();
    style.item_separator = ",";
  }
  if (const Value separators = call.take("separators", Value(None())); !separators.is<None>()) {
    const Value pair = iterate(separators, call.budget);
    const std::vector<Value>& both = pair.get<List>()->items;
    require(both.size() == 2, "the separators of 'tojson' must be a pair");
    style.item_separator = both[0].text().view();
    style.key_separator = both[1].text().view();
    call.budget.spend_on_copy(style.item_separator.size() + style.key_separator.size());
  }
  style.sort_keys = call.take_flag("sort_keys");
  return Value(to_json(value, style, call.budget));
}

/// Reads a whole string as Python's int or float does. `base` is given for integers only.
template <class Number, class... Base>
std::optional<Number> parse_number(const Text& text, Budget& budget, Base... base) {
  budget.spend(text.size());
  std::string digits(strip_right(strip_left(text.view())));
  if (digits.starts_with('+') && !digits.starts_with("+-")) digits.erase(0, 1);
  if (!digits.starts_with('_') && !digits.ends_with('_') && digits.find("__") == std::string::npos)
    std::erase(digits, '_');
  Number number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base...);
  if (error == std::errc::invalid_argument || end != digits.data() + digits.size()) return {};
  require(error == std::errc(), "a number in a string does not fit in 64 bits");
  return number;
}

std::optional<double> as_float(const Value& value, Budget& budget) {
  if (value.is_number() || value.is<Undefined>()) return value.number();
  return value.is<Text>() ? parse_number<double>(value.text(), budget) : std::nullopt;
}

/// A number that is made from data is still that data when it is printed.
template <class Number>
Value converted_from(const Value& value, Number number) {
  const bool has_span = value.is<Text>() && !value.text().spans().empty();
  return Value(number).with_origin(has_span ? value.text().spans().front().origin : value.origin());
}

Value float_filter(const Value& value, Call& call) {
  Value usual = call.take("default", Value(0.0));
  const std::optional<double> number = as_float(value, call.budget);
  return number ? converted_from(value, *number) : usual;
}

Value int_filter(const Value& value, Call& call) {
  Value usual = call.take("default", Value(0));
  require(call.take("base", Value(10)).integer() == 10, "'int' supports only the base 10");
  if (value.is_integer()) return converted_from(value, value.integer());
  if (value.is<Text>()) {
    if (const auto whole = parse_number<int64_t>(value.text(), call.budget, 10)) return converted_from(value, *whole);
  }
  const std::optional<double> number = as_float(value, call.budget);
  return number && std::isfinite(*number) ? converted_from(value, truncate(*number)) : usual;
}

Value abs_filter(const Value& value, Call& call) {
  if (value.is<double>()) return Value(std::fabs(value.number()));
  return calculate(value.integer() < 0 ? Operator::kSubtract : Operator::kAdd, Value(0), value, call.budget);
}

Value round_filter(const Value& value, Call& call) {
  const int64_t places = call.take("precision", Value(0)).integer();
  const Value method = call.take("method", Value("common"));
  require(places >= 0 && places <= 22, "'round' supports only precisions from 0 to 22");
  const std::string_view how = method.text().view();
  if (how == "common") {
    // Python rounds the exact binary value to decimal digits, as printing does.
    if (value.is_integer()) return Value(value.integer());
    return Value(*parse_number<double>(Text(fmt::format("{:.{}f}", value.number(), places)), call.budget));
  }
  require(how == "ceil" || how == "floor", "the method of 'round' must be common, ceil or floor");
  const double scale = std::pow(10.0, static_cast<double>(places)), scaled = value.number() * scale;
  return Value(static_cast<double>(truncate(how == "ceil" ? std::ceil(scaled) : std::floor(scaled))) / scale);
}

const std::initializer_list<Named<Builtin>> kFilters{
    {"abs", abs_filter},
    {"capitalize", same_named_method},
    {"center", center_filter},
    {"d", default_filter},
    {"default", default_filter},
    {"e", escape_filter},
    {"escape", escape_filter},
    {"float", float_filter},
    {"format", format_filter},
    {"indent", indent_filter},
    {"int", int_filter},
    {"lower", same_named_method},
    {"replace", replace_filter},
    {"round", round_filter},
    {"safe", safe_filter},
    {"string", string_filter},
    {"title", title_filter},
    {"tojson", to_json_filter},
    {"trim", [](const Value& value, Call& call) { return call_string_method("strip", value, call); }},
    {"truncate", truncate_filter},
    {"upper", same_named_method}};

}  // namespace

Builtin find_filter(std::string_view name) {
  const auto* found = find_named(kFilters, name);
  return found != nullptr ? found->callee : find_sequence_filter(name);
}

}  // namespace fsdp::data::jinja
