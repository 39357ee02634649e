#include "data/records/fields.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "data/lower_case.h"
#include "data/records/cell.h"
#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {

std::string fold_name(std::string_view name) {
  std::string key = lower_case(std::string(strip_both(name)));
  std::ranges::replace_if(
      key, [](char letter) { return letter == ' ' || letter == '-'; }, '_');
  return key;
}

Columns check_columns(const Columns& columns) {
  const std::vector<std::string_view> usual{
      "text",      "prompt", "completion",     "instruction",     "input",  "output",
      "messages",  "system", "history",        "reasoning",       "tools",  "weight",
      "input_ids", "labels", "attention_mask", "completion_mask", "chosen", "rejected"};
  Columns checked;
  std::set<std::string> named;
  for (const auto& [given, column] : columns) {
    const std::string key = fold_name(given);
    require(checked.emplace(key, column).second, "--columns has {} twice. Give it once", quote(key));
    if (column == kNoColumn) continue;
    require(std::ranges::count(usual, key) > 0,
            "--columns has {} before an equals sign. Put {} there, and the data's own name after it", quote(given),
            format_list(usual));
    require(!column.empty(), "--columns gives no column for {0}. Name one, or ignore it with {0}={1}", key, kNoColumn);
    require(named.insert(column).second, "--columns names {} twice. Give each column one meaning", quote(column));
  }
  return checked;
}

Fields::Fields(const OrderedJson& object, std::string name) : name_(std::move(name)) {
  if (!object.is_object()) return;
  for (const auto& [spelling, value] : object.get_ref<const OrderedJson::object_t&>()) {
    fields_.push_back({fold_name(spelling), spelling, &value});
  }
}

Fields Fields::of_record(const OrderedJson& record, const Columns& columns) {
  Fields fields(record, "the record");
  fields.columns_ = &columns;
  // All are found before any is renamed, so that two columns can change places.
  std::vector<std::pair<Field*, std::string_view>> renamed;
  for (const auto& [key, column] : columns) {
    if (column == kNoColumn) continue;
    auto field = std::ranges::find(fields.fields_, std::string_view(column), &Field::name);
    if (field == fields.fields_.end()) field = std::ranges::find(fields.fields_, fold_name(column), &Field::key);
    if (field != fields.fields_.end()) renamed.emplace_back(&*field, key);
  }
  for (Field& field : fields.fields_) {
    if (columns.contains(field.key)) field.key.clear();
  }
  for (const auto& [field, key] : renamed) field->key = key;
  return fields;
}

const Fields::Field* Fields::find(std::string_view key) const {
  const Field *found = nullptr, *twin = nullptr;
  for (const Field& field : fields_) {
    if (field.key != key || field.value->is_null()) continue;
    if (field.name == key) return &field;
    twin = std::exchange(found, &field);
  }
  if (twin != nullptr) {
    fail("{} has both {} and {}, and either could be meant. Rename one", name_, quote(twin->name), quote(found->name));
  }
  return found;
}

const Fields::Field& Fields::at(std::string_view key) const {
  if (const Field* field = find(key)) return *field;
  if (const auto null = std::ranges::find(fields_, key, &Field::key); null != fields_.end()) {
    fail("{} has null as its {}. Fill it in, or remove the record", name_, quote(null->name));
  }
  if (columns_ != nullptr) {
    require(!is_named(std::string(key)), "{} has no {}, which --columns names as its {}. It has {}", name_,
            quote(column_of(std::string(key))), key, list());
    fail("{} has no {}: it has {}. Add it, or name its column with --columns {}=NAME", name_, quote(key), list(), key);
  }
  fail("{} has no {}. Add it", name_, quote(key));
}

bool Fields::is_named(const std::string& key) const {
  return columns_ != nullptr && columns_->contains(key) && columns_->at(key) != kNoColumn;
}

bool Fields::filled(std::string_view key) const {
  const Field* field = find(key);
  return field != nullptr && !is_blank(*field->value);
}

const char* Fields::first_filled(Keys keys) const {
  const auto* found = std::ranges::find_if(keys, [&](const char* key) { return filled(key); });
  return found == keys.end() ? nullptr : *found;
}

const char* Fields::first_of(Keys keys) const {
  if (const char* key = first_filled(keys)) return key;
  const auto* found = std::ranges::find_if(keys, [&](const char* key) { return has(key); });
  return found == keys.end() ? nullptr : *found;
}

const OrderedJson& Fields::take(std::string_view key) {
  Field& field = fields_[&at(key) - fields_.data()];
  field.taken = true;
  return *field.value;
}

std::string Fields::take_text(std::string_view key) {
  const OrderedJson& value = take(key);
  std::optional<std::string> text = text_of(value);
  if (!text) fail("{} has a JSON {} as its {}. Make that a string", name_, value.type_name(), spelled(key));
  return std::move(*text);
}

OrderedJson Fields::take_unpacked(std::string_view key) {
  return unpack(take(key), fmt::format("{} in {}", spelled(key), name_));
}

std::string Fields::spelled(std::string_view key) const { return quote(at(key).name); }

void Fields::refuse(Keys keys, std::string_view reason) const {
  const char* key = first_filled(keys);
  if (key == nullptr) return;
  fail("{} has {}, {}, or {}", name_, spelled(key), reason,
       columns_ != nullptr ? fmt::format("ignore the column with --columns {}={}", key, kNoColumn) : "remove the key");
}

std::string Fields::list() const {
  constexpr size_t kMostNames = 16;
  std::string names;
  for (size_t i = 0; i < std::min(fields_.size(), kMostNames); ++i) {
    names += (i == 0 ? "" : i + 1 == fields_.size() ? " and " : ", ") + quote(fields_[i].name);
  }
  return fields_.size() > kMostNames ? names + " and others" : names;
}

void Fields::add_untaken(std::set<std::string>& names, const std::string& prefix) const {
  for (const Field& field : fields_) {
    if (!field.taken && !is_blank(*field.value)) names.insert(prefix + std::string(field.name));
  }
}

}  // namespace fsdp::data
