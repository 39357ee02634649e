// The methods of Python's strings, dicts and lists.
#include <unicode/uchar.h>

#include "data/chat/jinja/builtins.h"
#include "data/chat/jinja/operators.h"
#include "data/chat/jinja/print.h"
#include "data/chat/jinja/strings.h"
#include "data/tokenizer/unicode.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

Value refuse_method(const Value& subject, Call& call) {
  fail("the method '{}' of {} is not supported", call.name, subject.describe());
}

/// Takes a string argument, and pays for reading it and the subject.
Value take_part(const Value& subject, Call& call, std::string_view parameter) {
  Value part = call.take(parameter);
  call.budget.spend_on_scan(subject.text().footprint() + part.text().size());
  return part;
}

template <Ends kEnds>
Value strip_method(const Value& subject, Call& call) {
  const Value characters = call.take("chars", Value(None()));
  Text stripped = strip(subject.text(), characters, kEnds);
  call.budget.spend_on_copy(stripped.footprint());
  call.budget.spend(subject.text().size() - stripped.size() +
                    (characters.is_absent() ? 0 : 2 * characters.text().size()));
  return Value(std::move(stripped));
}

template <Case kCase>
Value case_method(const Value& subject, Call& call) {
  return Value(change_case(subject.text(), kCase, call.budget));
}

template <bool kFromRight>
Value split_method(const Value& subject, Call& call) {
  const Value separator = call.take("sep", Value(None()));
  const size_t bytes = subject.text().footprint();
  call.budget.spend_on_scan(separator.is_absent() ? 4 * bytes : bytes + separator.text().size());
  return Value(split(subject.text(), separator, call.take("maxsplit", Value(-1)).integer(), kFromRight, call.budget));
}

Value split_lines_method(const Value& subject, Call& call) {
  call.budget.spend(subject.text().footprint() / 2);
  return Value(split_lines(subject.text(), call.take_flag("keepends"), call.budget));
}

template <bool kFromRight>
Value partition_method(const Value& subject, Call& call) {
  const Value separator = take_part(subject, call, "sep");
  List parts = split(subject.text(), separator, 1, kFromRight, call.budget);
  const bool found = parts.items.size() == 2;
  if (!found) parts.items.insert(kFromRight ? parts.items.begin() : parts.items.end(), Value(Text()));
  return Value(List{{parts.items[0], found ? separator : Value(Text()), parts.items[1]}, List::Kind::kTuple});
}

/// Takes the optional start and end of a search, and returns that part of the subject with its index.
std::pair<Value, size_t> take_window(const Value& subject, Call& call) {
  const Value none{None()};
  const Value begin = call.take("start", none), end = call.take("end", none);
  if (begin.is<None>() && end.is<None>()) return {subject, 0};
  const size_t before =
      begin.is<None>() ? 0 : length_of(get_slice(subject, none, begin, none, call.budget), call.budget);
  return {get_slice(subject, begin, end, none, call.budget), before};
}

template <bool kAtEnd>
Value has_affix(const Value& subject, Call& call) {
  const Value given = call.take("affix");
  const Value window = take_window(subject, call).first;
  const auto* choices = given.get<List>();
  const bool several = choices != nullptr && choices->kind == List::Kind::kTuple;
  return Value(std::ranges::any_of(several ? std::span(choices->items) : std::span(&given, 1), [&](const Value& each) {
    const std::string_view text = window.text().view(), affix = each.text().view();
    call.budget.spend_on_copy(affix.size());
    return kAtEnd ? text.ends_with(affix) : text.starts_with(affix);
  }));
}

template <bool kAtEnd>
Value remove_affix(const Value& subject, Call& call) {
  const Value given = take_part(subject, call, "affix");
  const std::string_view text = subject.text().view(), affix = given.text().view();
  if (kAtEnd ? !text.ends_with(affix) : !text.starts_with(affix)) return subject;
  return Value(subject.text().substr(text.substr(kAtEnd ? 0 : affix.size(), text.size() - affix.size())));
}

template <bool kFromRight, bool kMustExist>
Value find_method_of_string(const Value& subject, Call& call) {
  const Value part = take_part(subject, call, "sub");
  const auto [window, before] = take_window(subject, call);
  const std::string_view text = window.text().view();
  const size_t found = kFromRight ? find_last(text, part.text().view()) : find_first(text, part.text().view());
  if (found != std::string_view::npos) return Value(before + count_characters(text.substr(0, found)));
  require(!kMustExist, "'{}' does not find its substring", call.name);
  return Value(-1);
}

Value count_in_string(const Value& subject, Call& call) {
  const Value part = take_part(subject, call, "sub");
  const Value window = take_window(subject, call).first;
  if (!part.truth()) return Value(length_of(window, call.budget) + 1);
  return Value(split(window.text(), part, -1, false, call.budget).items.size() - 1);
}

Value replace_method(const Value& subject, Call& call) {
  if (subject.text().is_markup) fail("'replace' on a string that is marked safe is not supported");
  const Value old_part = take_part(subject, call, "old"), new_part = call.take("new");
  const int64_t most = call.take("count", Value(-1)).integer();
  return Value(replace(subject.text(), old_part.text().view(), new_part.text(), most, call.budget));
}

Value join_method(const Value& subject, Call& call) {
  if (subject.text().is_markup) fail("'join' on a string that is marked safe is not supported");
  const Value parts = iterate(call.take("iterable"), call.budget);
  Text joined;
  for (const Value& part : parts.get<List>()->items) {
    if (&part != parts.get<List>()->items.data()) print(subject, joined, call.budget);
    call.budget.spend_on_copy(part.text().footprint());
    joined.append(part.text());
  }
  return Value(std::move(joined));
}

Value format_method(const Value& subject, Call& call) {
  call.budget.spend(subject.text().footprint());
  return Value(format_with_braces(subject.text(), call));
}

/// Takes a width, and returns how many characters the subject lacks of it.
size_t take_shortfall(const Value& subject, Call& call) {
  const int64_t width = std::max<int64_t>(0, call.take("width").integer());
  check_text_size(width);
  call.budget.spend(width / 2 + subject.text().footprint() / 8);
  return width - std::min<size_t>(width, count_characters(subject.text().view()));
}

template <Ends kEnds>
Value pad_method(const Value& subject, Call& call) {
  const size_t missing = take_shortfall(subject, call);
  // When the padding is odd, Python puts the larger half on the left only if the width is odd too.
  const size_t half = missing / 2 + (missing & (missing + count_characters(subject.text().view())) & 1);
  const size_t left = kEnds == Ends::kLeft ? missing : kEnds == Ends::kRight ? 0 : half;
  return Value(pad(subject.text(), left, missing - left, call.take("fillchar", Value(" ")).text().view()));
}

Value zero_fill(const Value& subject, Call& call) {
  const Text& text = subject.text();
  const size_t sign = text.view().find_first_of("+-") == 0 ? 1 : 0;
  Text filled = text.substr(0, sign);
  filled.append(pad(text.substr(sign, text.size()), take_shortfall(subject, call), 0, "0"));
  return Value(std::move(filled));
}

bool is_letter(UChar32 character) { return (U_GET_GC_MASK(character) & U_GC_L_MASK) != 0; }
bool is_decimal(UChar32 character) { return u_charType(character) == U_DECIMAL_DIGIT_NUMBER; }
bool is_numeric(UChar32 character) { return u_getIntPropertyValue(character, UCHAR_NUMERIC_TYPE) != U_NT_NONE; }
bool is_digit(UChar32 character) {
  return is_decimal(character) || u_getIntPropertyValue(character, UCHAR_NUMERIC_TYPE) == U_NT_DIGIT;
}
bool is_alphanumeric(UChar32 character) { return is_letter(character) || is_numeric(character); }

template <bool (*kAccepts)(UChar32)>
Value consists_of(const Value& subject, Call& call) {
  for (std::string_view rest = subject.text().view(); !rest.empty();) {
    call.budget.spend(1);
    if (!kAccepts(static_cast<UChar32>(take_character(rest)))) return Value(false);
  }
  return Value(subject.truth());
}

Value is_space_method(const Value& subject, Call& call) {
  return Value(subject.truth() && !strip_method<Ends::kLeft>(subject, call).truth());
}

Value is_case_method(const Value& subject, Call& call) {
  return Value(find_test(call.name.substr(std::string_view("is").size()))(subject, call));
}

Value get_method(const Value& subject, Call& call) {
  const Value key = call.take("key");
  Value usual = call.take("default", Value(None()));
  return compare(Operator::kIn, key, subject, call.budget) ? *subject.get<Dict>()->find(key) : usual;
}

Value view_method(const Value& subject, Call& call) {
  List view{{}, List::Kind::kView};
  for (const auto& [key, value] : subject.get<Dict>()->entries()) {
    call.budget.spend(5);
    view.items.push_back(call.name == "items" ? make_tuple(key, value) : call.name == "keys" ? key : value);
  }
  return Value(std::move(view));
}

/// Nothing can change a list or a dict, so each is its own copy.
Value copy_method(const Value& subject, Call& /*call*/) { return subject; }

Value index_in_list(const Value& subject, Call& call) {
  const Value wanted = call.take("value");
  const std::vector<Value>& items = subject.get<List>()->items;
  for (size_t i = 0; i < items.size(); ++i) {
    if (compare(Operator::kEqual, items[i], wanted, call.budget)) return Value(i);
  }
  fail("'index' does not find its item");
}

Value count_in_list(const Value& subject, Call& call) {
  const Value wanted = call.take("value");
  return Value(std::ranges::count_if(subject.get<List>()->items, [&](const Value& item) {
    return compare(Operator::kEqual, item, wanted, call.budget);
  }));
}

// Each table names all of its type's methods, since a template can tell whether one is defined. A null entry is one
// that the sandbox hides.
using Methods = std::initializer_list<Named<Builtin>>;

const Methods kStringMethods{{"strip", strip_method<Ends::kBoth>},
                             {"lstrip", strip_method<Ends::kLeft>},
                             {"rstrip", strip_method<Ends::kRight>},
                             {"startswith", has_affix<false>},
                             {"endswith", has_affix<true>},
                             {"split", split_method<false>},
                             {"rsplit", split_method<true>},
                             {"splitlines", split_lines_method},
                             {"partition", partition_method<false>},
                             {"rpartition", partition_method<true>},
                             {"removeprefix", remove_affix<false>},
                             {"removesuffix", remove_affix<true>},
                             {"replace", replace_method},
                             {"join", join_method},
                             {"format", format_method},
                             {"find", find_method_of_string<false, false>},
                             {"rfind", find_method_of_string<true, false>},
                             {"index", find_method_of_string<false, true>},
                             {"rindex", find_method_of_string<true, true>},
                             {"count", count_in_string},
                             {"upper", case_method<Case::kUpper>},
                             {"lower", case_method<Case::kLower>},
                             {"capitalize", case_method<Case::kCapitalized>},
                             {"title", case_method<Case::kTitle>},
                             {"rjust", pad_method<Ends::kLeft>},
                             {"ljust", pad_method<Ends::kRight>},
                             {"center", pad_method<Ends::kBoth>},
                             {"zfill", zero_fill},
                             {"isalpha", consists_of<is_letter>},
                             {"isalnum", consists_of<is_alphanumeric>},
                             {"isdecimal", consists_of<is_decimal>},
                             {"isdigit", consists_of<is_digit>},
                             {"isnumeric", consists_of<is_numeric>},
                             {"isspace", is_space_method},
                             {"islower", is_case_method},
                             {"isupper", is_case_method},
                             {"casefold", refuse_method},
                             {"encode", refuse_method},
                             {"expandtabs", refuse_method},
                             {"format_map", refuse_method},
                             {"isascii", refuse_method},
                             {"isidentifier", refuse_method},
                             {"isprintable", refuse_method},
                             {"istitle", refuse_method},
                             {"maketrans", refuse_method},
                             {"swapcase", refuse_method},
                             {"translate", refuse_method}};

const Methods kDictMethods{{"get", get_method},     {"items", view_method}, {"keys", view_method},
                           {"values", view_method}, {"copy", copy_method},  {"fromkeys", refuse_method},
                           {"clear", nullptr},      {"pop", nullptr},       {"popitem", nullptr},
                           {"setdefault", nullptr}, {"update", nullptr}};

const Methods kListMethods{{"index", index_in_list}, {"count", count_in_list}, {"copy", copy_method}};

}  // namespace

std::optional<Value> find_method(const Value& value, std::string_view name) {
  const Named<Builtin>* found = nullptr;
  if (value.is<Dict>()) found = find_named(kDictMethods, name);
  if (value.is<Text>()) found = find_named(kStringMethods, name);
  if (value.is<List>() && value.get<List>()->has_indices()) found = find_named(kListMethods, name);
  if (found == nullptr) return {};
  return found->callee != nullptr ? Value(Function{found->name, found->callee, value}) : Value(Undefined{found->name});
}

}  // namespace fsdp::data::jinja
