// The ways to look inside a value: loops, attributes, items and slices.
#include <algorithm>

#include "data/chat/jinja/builtins.h"
#include "data/chat/jinja/operators.h"
#include "data/chat/jinja/strings.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

Value cycle_through(const Value& subject, Call& call) {
  const std::vector<Value> choices = call.take_positional();
  require(!choices.empty(), "loop.cycle needs something to cycle through");
  return choices[subject.loop()->index % choices.size()];
}

std::optional<Value> loop_attribute(const Value& value, std::string_view name) {
  Loop& loop = *value.loop();
  if (name == "index0") return Value(loop.index);
  if (name == "index") return Value(loop.index + 1);
  if (name == "first") return Value(loop.index == 0);
  if (name == "last") return Value(loop.at(loop.index + 1) == nullptr);
  if (name == "length") return Value(loop.length());
  if (name == "revindex") return Value(loop.length() - loop.index);
  if (name == "revindex0") return Value(loop.length() - loop.index - 1);
  if (name == "depth" || name == "depth0") return Value(name == "depth" ? 1 : 0);
  if (name == "cycle") return Value(Function{"cycle", cycle_through, value});
  require(name != "changed", "loop.changed is not supported");
  const Value* neighbour = name == "nextitem"                     ? loop.at(loop.index + 1)
                           : name == "previtem" && loop.index > 0 ? loop.at(loop.index - 1)
                                                                  : nullptr;
  return neighbour != nullptr ? std::optional(*neighbour) : std::nullopt;
}

/// Returns what Python's getattr finds.
std::optional<Value> own_attribute(const Value& value, std::string_view name) {
  if (value.is<Undefined>()) fail("{} has no attribute {}", value.describe(), quote(name));
  if (value.loop() != nullptr) return loop_attribute(value, name);
  if (const auto* space = value.get<Namespace>()) {
    const Value* found = space->attributes->find(name);
    return found != nullptr ? std::optional(*found) : std::nullopt;
  }
  return find_method(value, name);
}

/// A negative index counts from the end.
std::optional<size_t> resolve_index(int64_t index, size_t length) {
  if (index < 0) index += static_cast<int64_t>(length);
  return index >= 0 && static_cast<size_t>(index) < length ? std::optional<size_t>(index) : std::nullopt;
}

struct SliceIndices {
  int64_t first, step, count;

  size_t operator[](int64_t i) const { return static_cast<size_t>(first + i * step); }
};

SliceIndices resolve_slice(const Value& begin, const Value& end, const Value& step, int64_t length) {
  const int64_t stride = step.is<None>() ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  require(stride != 0, "the step of a slice cannot be zero");
  const int64_t lowest = stride < 0 ? -1 : 0, highest = lowest + length;
  const auto bound = [&](const Value& given, int64_t usual) {
    if (given.is<None>()) return usual;
    return std::clamp(given.integer() < 0 ? given.integer() + length : given.integer(), lowest, highest);
  };
  const int64_t first = bound(begin, stride < 0 ? highest : lowest), last = bound(end, stride < 0 ? lowest : highest);
  const int64_t distance = std::max<int64_t>(0, stride < 0 ? first - last : last - first);
  return {first, stride, (distance + std::abs(stride) - 1) / std::abs(stride)};
}

}  // namespace

Value iterate(const Value& value, Budget& budget) {
  const auto* list = value.get<List>();
  if (list != nullptr && list->kind != List::Kind::kGenerator) return value;
  List all;
  if (list != nullptr) {
    all.items.assign(list->items.begin() + static_cast<ptrdiff_t>(list->taken), list->items.end());
    list->taken = list->items.size();
  } else if (const auto* dict = value.get<Dict>()) {
    for (const auto& [key, item] : dict->entries()) all.items.push_back(key);
  } else if (const auto* text = value.get<Text>()) {
    check_item_count(count_characters(text->view()));
    budget.spend(4 * text->footprint());
    const std::vector<uint32_t> offsets = character_offsets(text->view());
    for (size_t i = 1; i < offsets.size(); ++i) all.items.emplace_back(text->substr(offsets[i - 1], offsets[i]));
  } else if (!value.is<Undefined>()) {
    fail("{} has no items to loop over", value.describe());
  }
  budget.spend(all.items.size());
  return Value(std::move(all));
}

size_t length_of(const Value& value, Budget& budget) {
  if (const auto* text = value.get<Text>()) {
    budget.spend_on_copy(text->size());
    return count_characters(text->view());
  }
  if (const auto* dict = value.get<Dict>()) return dict->entries().size();
  if (value.is<Undefined>()) return 0;
  const auto* list = value.get<List>();
  if (list == nullptr || list->kind == List::Kind::kGenerator) fail("{} has no length", value.describe());
  return list->items.size();
}

Value get_attribute(const Value& value, std::string_view name) {
  if (std::optional<Value> attribute = own_attribute(value, name)) return *std::move(attribute);
  const auto* dict = value.get<Dict>();
  const Value* found = dict != nullptr ? dict->find(name) : nullptr;
  return found != nullptr ? *found : Value(Undefined{name});
}

Value get_item(const Value& value, const Value& key, Budget& budget) {
  if (key.is<Text>()) budget.spend_on_copy(key.text().size());
  if (const auto* dict = value.get<Dict>(); dict != nullptr && !key.is<List>() && !key.is<Dict>()) {
    if (const Value* found = dict->find(key)) return *found;
  }
  if (key.is<Text>()) return own_attribute(value, key.text().view()).value_or(Value());
  if (value.is<Undefined>()) fail("{} has no items", value.describe());
  if (!key.is_integer()) return {};
  if (const auto* list = value.get<List>(); list != nullptr && list->has_indices()) {
    if (const auto index = resolve_index(key.integer(), list->items.size())) return list->items[*index];
  } else if (const auto* text = value.get<Text>()) {
    budget.spend_on_scan(text->footprint());
    if (const auto index = resolve_index(key.integer(), count_characters(text->view()))) {
      return Value(text->substr(character_offset(text->view(), *index), character_offset(text->view(), *index + 1)));
    }
  }
  return {};
}

Value get_slice(const Value& value, const Value& begin, const Value& end, const Value& step, Budget& budget) {
  if (const auto* text = value.get<Text>()) {
    budget.spend_on_scan(text->footprint());
    const std::vector<uint32_t> offsets = character_offsets(text->view());
    const SliceIndices indices = resolve_slice(begin, end, step, std::ssize(offsets) - 1);
    if (indices.step == 1) return Value(text->substr(offsets[indices[0]], offsets[indices[indices.count]]));
    budget.spend(indices.count);
    Text part;
    part.is_markup = text->is_markup;
    for (int64_t i = 0; i < indices.count; ++i) part.append(*text, offsets[indices[i]], offsets[indices[i] + 1]);
    return Value(std::move(part));
  }
  const auto* list = value.get<List>();
  if (list == nullptr || !list->has_indices()) fail("{} cannot be sliced", value.describe());
  const SliceIndices indices = resolve_slice(begin, end, step, std::ssize(list->items));
  budget.spend(indices.count);
  List part{{}, list->kind};
  part.items.reserve(indices.count);
  for (int64_t i = 0; i < indices.count; ++i) part.items.push_back(list->items[indices[i]]);
  return Value(std::move(part));
}

}  // namespace fsdp::data::jinja
