// The filters that work on the items of a list, a dict or a string.
#include <charconv>

#include "data/chat/jinja/builtins.h"
#include "data/chat/jinja/operators.h"
#include "data/chat/jinja/print.h"
#include "data/chat/jinja/strings.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

std::vector<Value> items_of(const Value& value, Budget& budget) {
  std::vector<Value> items = iterate(value, budget).get<List>()->items;
  budget.spend(items.size());
  return items;
}

Value generator_of(std::vector<Value> items) { return Value(List{std::move(items), List::Kind::kGenerator}); }

/// Follows an `attribute` argument, such as "function.name" or 0, from an item. None leads to the item itself.
Value follow_path(Value item, const Value& path, Budget& budget, const Value& usual = Value(None())) {
  if (!path.is<Text>()) return path.is<None>() ? item : get_item(item, path, budget);
  budget.spend_on_scan(path.text().size());
  for (const List parts = split(path.text(), Value("."), -1, false, budget); const Value& part : parts.items) {
    const std::string_view name = part.text().view();
    uint32_t index = 0;
    const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), index);
    item = get_item(item, error == std::errc() && end == name.data() + name.size() ? Value(index) : part, budget);
    if (item.is<Undefined>() && !usual.is<None>()) item = usual;
  }
  return item;
}

/// Returns what each item is compared by. Jinja ignores the case of strings unless it is told otherwise.
std::vector<Value> keys_of(const std::vector<Value>& items, const Value& path, bool case_sensitive, Budget& budget) {
  std::vector<Value> keys;
  keys.reserve(items.size());
  for (const Value& item : items) {
    const Value key = follow_path(item, path, budget);
    keys.push_back(key.is<Text>() && !case_sensitive ? Value(change_case(key.text(), Case::kLower, budget)) : key);
  }
  return keys;
}

/// Takes the two arguments that say how items are compared.
std::vector<Value> take_keys(const std::vector<Value>& items, Call& call) {
  const bool case_sensitive = call.take_flag("case_sensitive");
  const Value path = call.take("attribute", Value(None()));
  if (path.is<Text>() && path.text().view().find(',') != std::string_view::npos) {
    fail("'{}' by several attributes is not supported", call.name);
  }
  return keys_of(items, path, case_sensitive, call.budget);
}

Value sorted_by(const std::vector<Value>& items, const std::vector<Value>& keys, bool descending, Budget& budget) {
  List sorted;
  for (const size_t i : sorted_order(keys, descending, budget)) sorted.items.push_back(items[i]);
  return Value(std::move(sorted));
}

std::vector<Value> pairs_of(const Value& value, Call& call) {
  if (!value.is<Dict>()) fail("'{}' needs a dict, and not {}", call.name, value.describe());
  std::vector<Value> pairs;
  for (const auto& [key, item] : value.get<Dict>()->entries()) pairs.push_back(make_tuple(key, item));
  call.budget.spend(5 * pairs.size());
  return pairs;
}

Value items_filter(const Value& value, Call& call) {
  return generator_of(value.is<Undefined>() ? std::vector<Value>() : pairs_of(value, call));
}

Value dictsort_filter(const Value& value, Call& call) {
  const std::vector<Value> pairs = pairs_of(value, call);
  const bool case_sensitive = call.take_flag("case_sensitive");
  const Value by = call.take("by", Value("key"));
  require(by.text().view() == "key" || by.text().view() == "value", "'dictsort' sorts by key or by value");
  const std::vector<Value> keys = keys_of(pairs, Value(by.text().view() == "key" ? 0 : 1), case_sensitive, call.budget);
  return sorted_by(pairs, keys, call.take_flag("reverse"), call.budget);
}

/// Jinja puts each key in a list, so keys that are equal need not have an order.
Value sort_filter(const Value& value, Call& call) {
  const std::vector<Value> items = items_of(value, call.budget);
  const bool descending = call.take_flag("reverse");
  std::vector<Value> keys = take_keys(items, call);
  for (Value& key : keys) key = Value(List{{key}});
  return sorted_by(items, keys, descending, call.budget);
}

Value unique_filter(const Value& value, Call& call) {
  const std::vector<Value> items = items_of(value, call.budget), keys = take_keys(items, call);
  Dict seen;
  std::vector<Value> kept;
  for (size_t i = 0; i < items.size(); ++i) {
    call.budget.spend(8 + (keys[i].is<Text>() ? keys[i].text().size() / 8 : 0));
    if (seen.find(keys[i]) != nullptr) continue;
    seen.set(keys[i], Value());
    kept.push_back(items[i]);
  }
  return generator_of(std::move(kept));
}

template <Operator kBeats>
Value extreme_filter(const Value& value, Call& call) {
  const std::vector<Value> items = items_of(value, call.budget), keys = take_keys(items, call);
  size_t best = 0;
  for (size_t i = 1; i < keys.size(); ++i) {
    if (compare(kBeats, keys[i], keys[best], call.budget)) best = i;
  }
  return items.empty() ? Value() : items[best];
}

Value sum_filter(const Value& value, Call& call) {
  const Value path = call.take("attribute", Value(None()));
  Value sum = call.take("start", Value(0));
  for (const Value& item : items_of(value, call.budget)) {
    sum = calculate(Operator::kAdd, std::move(sum), follow_path(item, path, call.budget), call.budget);
  }
  return sum;
}

Value join_filter(const Value& value, Call& call) {
  const Value separator = call.take("d", Value(Text())), path = call.take("attribute", Value(None()));
  const std::vector<Value> items = items_of(value, call.budget);
  Text joined;
  for (const Value& item : items) {
    if (&item != items.data()) print(separator, joined, call.budget);
    print(follow_path(item, path, call.budget), joined, call.budget);
  }
  return Value(std::move(joined));
}

Value first_filter(const Value& value, Call& call) {
  const auto* list = value.get<List>();
  if (list != nullptr && list->kind == List::Kind::kGenerator) {
    return list->taken < list->items.size() ? list->items[list->taken++] : Value();
  }
  if (value.is<Text>()) return get_item(value, Value(0), call.budget);
  const Value all = iterate(value, call.budget);
  return all.truth() ? all.get<List>()->items.front() : Value();
}

Value last_filter(const Value& value, Call& call) {
  if (length_of(value, call.budget) == 0) return {};
  if (value.is<Text>()) return get_item(value, Value(-1), call.budget);
  return iterate(value, call.budget).get<List>()->items.back();
}

Value reverse_filter(const Value& value, Call& call) {
  if (value.is<Text>()) return get_slice(value, Value(None()), Value(None()), Value(-1), call.budget);
  std::vector<Value> items = items_of(value, call.budget);
  std::ranges::reverse(items);
  const bool was_generator = value.is<List>() && value.get<List>()->kind == List::Kind::kGenerator;
  return was_generator ? Value(List{std::move(items)}) : generator_of(std::move(items));
}

/// A filter or a test that another filter applies to each item, with the arguments that follow its name.
template <class Callee>
class InnerCall {
 public:
  InnerCall(Value name, Callee (*find)(std::string_view), Call& outer)
      : name_(std::move(name)),
        callee_(find(name_.text().view())),
        outer_(outer),
        positional_(outer.take_positional()),
        named_(outer.take_named()) {
    require(outer.depth < kMaxNesting, "filters call filters deeper than the limit of {}", kMaxNesting);
  }

  auto operator()(const Value& item) const {
    if (callee_ == nullptr) fail("{} is not supported in '{}'", quote(name_.text().view()), outer_.name);
    outer_.budget.spend(4 + positional_.size() + 4 * named_.entries().size());
    Call call(name_.text().view(), outer_.budget, positional_, named_);
    call.depth = outer_.depth + 1;
    return call.apply(callee_, item);
  }

 private:
  Value name_;
  Callee callee_;
  Call& outer_;
  std::vector<Value> positional_;
  Dict named_;
};

/// Filters that give generators treat any false value, even none, as empty.
std::vector<Value> items_if_true(const Value& value, Budget& budget) {
  return value.truth() ? items_of(value, budget) : std::vector<Value>();
}

Value map_filter(const Value& value, Call& call) {
  std::vector<Value> items = items_if_true(value, call.budget);
  if (std::optional<Value> name = call.take_if_given("")) {
    const InnerCall filter(*std::move(name), find_filter, call);
    for (Value& item : items) item = filter(item);
  } else {
    const Value path = call.take("attribute"), usual = call.take("default", Value(None()));
    for (Value& item : items) item = follow_path(item, path, call.budget, usual);
  }
  return generator_of(std::move(items));
}

template <bool kKeeps, bool kByAttribute>
Value select_filter(const Value& value, Call& call) {
  const Value path = kByAttribute ? call.take("attribute") : Value(None());
  std::optional<InnerCall<Test>> test;
  if (std::optional<Value> name = call.take_if_given("")) test.emplace(*std::move(name), find_test, call);
  std::vector<Value> kept;
  for (const Value& item : items_if_true(value, call.budget)) {
    const Value examined = follow_path(item, path, call.budget);
    if ((test ? (*test)(examined) : examined.truth()) == kKeeps) kept.push_back(item);
  }
  return generator_of(std::move(kept));
}

Value length_filter(const Value& value, Call& call) { return Value(length_of(value, call.budget)); }

const std::initializer_list<Named<Builtin>> kSequenceFilters{
    {"count", length_filter},
    {"dictsort", dictsort_filter},
    {"first", first_filter},
    {"items", items_filter},
    {"join", join_filter},
    {"last", last_filter},
    {"length", length_filter},
    {"list", [](const Value& value, Call& call) { return Value(List{items_of(value, call.budget)}); }},
    {"map", map_filter},
    {"max", extreme_filter<Operator::kGreater>},
    {"min", extreme_filter<Operator::kLess>},
    {"reject", select_filter<false, false>},
    {"rejectattr", select_filter<false, true>},
    {"reverse", reverse_filter},
    {"select", select_filter<true, false>},
    {"selectattr", select_filter<true, true>},
    {"sort", sort_filter},
    {"sum", sum_filter},
    {"unique", unique_filter}};

}  // namespace

Builtin find_sequence_filter(std::string_view name) {
  const auto* found = find_named(kSequenceFilters, name);
  return found != nullptr ? found->callee : nullptr;
}

}  // namespace fsdp::data::jinja
