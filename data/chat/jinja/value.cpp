#include "data/chat/jinja/value.h"

#include <array>
#include <cmath>

#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

constexpr size_t kMostUnindexedKeys = 16;

/// Equal numbers are one key, whatever their types. No UTF-8 starts with the byte 0xFF.
std::string identity_of(const Value& key) {
  if (const auto* text = key.get<Text>()) return std::string(text->view());
  if (key.is_integer()) return fmt::format("\xFF{}", key.integer());
  if (key.is<double>()) return fmt::format("\xFF{}", key.number() + 0.0);
  if (!key.is_absent()) fail("{} cannot be a key of a dict", key.describe());
  return key.is<None>() ? "\xFFnone" : "\xFFundefined";
}

}  // namespace

void Budget::fail_exhausted() { fail("rendering takes more than the limit of {} steps", kMaxSteps); }

void check_item_count(size_t count) {
  require(count <= kMaxItems, "a list or a dict grows past the limit of {} items", kMaxItems);
}

Value::Value(List list) {
  check_item_count(list.items.size());
  for (const Value& item : list.items) contain(item);
  data_ = std::make_shared<List>(std::move(list));
}

Value::Value(Dict dict) {
  for (const auto& [key, value] : dict.entries()) contain(value);
  data_ = std::make_shared<Dict>(std::move(dict));
}

Value::Value(Function function) {
  contain(function.subject);
  data_ = std::make_shared<Function>(std::move(function));
}

Value::Value(std::shared_ptr<Loop> loop) {
  contain(loop->items());
  data_ = std::move(loop);
}

Value Value::borrowing(Text& text) {
  Value value;
  value.data_ = std::shared_ptr<Text>(std::shared_ptr<void>(), &text);
  return value;
}

void Value::contain(const Value& inner) {
  nesting_ = std::max(nesting_, inner.nesting_ + 1);
  require(nesting_ <= kMaxNesting, "lists and dicts nest deeper than the limit of {}", kMaxNesting);
}

Loop* Value::loop() const {
  const auto* loop = std::get_if<std::shared_ptr<Loop>>(&data_);
  return loop != nullptr ? loop->get() : nullptr;
}

int64_t Value::integer() const {
  if (const auto* flag = get<bool>()) return *flag ? 1 : 0;
  if (!is<int64_t>()) fail("an integer is needed, and not {}", describe());
  return *get<int64_t>();
}

double Value::number() const {
  if (!is_number()) fail("a number is needed, and not {}", describe());
  return is<double>() ? *get<double>() : static_cast<double>(integer());
}

const Text& Value::text() const {
  if (!is<Text>()) fail("a string is needed, and not {}", describe());
  return *get<Text>();
}

Text Value::take_text() && {
  const auto* shared = std::get_if<std::shared_ptr<Text>>(&data_);
  if (shared != nullptr && shared->use_count() == 1) return std::move(**shared);
  return text();
}

bool Value::truth() const {
  if (const auto* flag = get<bool>()) return *flag;
  if (const auto* string = get<Text>()) return string->size() > 0;
  if (const auto* list = get<List>()) return list->kind == List::Kind::kGenerator || !list->items.empty();
  if (const auto* dict = get<Dict>()) return !dict->entries().empty();
  return is_number() ? number() != 0 : !is_absent();
}

std::string Value::describe() const {
  constexpr std::array kTypes{"an undefined value", "none",   "a boolean", "an integer", "a float",
                              "a string",           "a list", "a dict",    "a function", "a loop",
                              "a namespace"};
  constexpr std::array kLists{"a list", "a tuple", "a range", "a view of a dict", "a generator"};
  if (const auto* list = get<List>()) return kLists[static_cast<size_t>(list->kind)];
  const auto* undefined = get<Undefined>();
  if (undefined != nullptr && !undefined->name.empty()) return "the undefined " + quote(undefined->name);
  return kTypes[data_.index()];
}

Value Value::with_origin(Origin origin) && {
  origin_ = origin;
  return std::move(*this);
}

const Value* Dict::find(const Value& key) const {
  return key.is<Text>() ? find(key.text().view()) : find(identity_of(key));
}

const Value* Dict::find(std::string_view key) const {
  const std::optional<size_t> found = position(key);
  return found ? &entries_[*found].second : nullptr;
}

void Dict::set(Value key, Value value) {
  const std::string identity = identity_of(key);
  if (const std::optional<size_t> found = position(identity)) {
    entries_[*found].second = std::move(value);
    return;
  }
  check_item_count(entries_.size() + 1);
  const bool indexed = !index_.empty() || !key.is<Text>() || entries_.size() >= kMostUnindexedKeys;
  entries_.emplace_back(std::move(key), std::move(value));
  if (!indexed) return;
  for (size_t i = index_.size(); i < entries_.size(); ++i) index_.emplace(identity_of(entries_[i].first), i);
}

std::optional<size_t> Dict::position(std::string_view identity) const {
  if (!index_.empty()) {
    const auto found = index_.find(std::string(identity));
    return found == index_.end() ? std::nullopt : std::optional(found->second);
  }
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (entries_[i].first.text().view() == identity) return i;
  }
  return {};
}

const Value* Loop::at(size_t iteration) {
  const std::vector<Value>& all = items_.get<List>()->items;
  if (!keeps) return iteration < all.size() ? &all[iteration] : nullptr;
  while (kept_.size() <= iteration && examined_ < all.size()) {
    if (const size_t next = examined_++; keeps(all[next])) kept_.push_back(next);
  }
  return iteration < kept_.size() ? &all[kept_[iteration]] : nullptr;
}

size_t Loop::length() {
  const size_t most = items_.get<List>()->items.size();
  at(most);
  return keeps ? kept_.size() : most;
}

Value make_tuple(Value first, Value second) {
  return Value(List{{std::move(first), std::move(second)}, List::Kind::kTuple});
}

}  // namespace fsdp::data::jinja
