#pragma once

#include <initializer_list>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "fsdp/core/data_format.h"
#include "io/json.h"

namespace fsdp::data {

using Keys = std::initializer_list<const char*>;

/// With this as its value, a key of Columns names a column to ignore: {"context", "none"}.
inline constexpr std::string_view kNoColumn = "none";

/// Returns `columns` with its keys in lower case. Throws if a key is not one that can be named.
Columns check_columns(const Columns& columns);

/// The members of a record, a message or any other object, with a memory of which of them were used. A key such as
/// "system_prompt" also finds " System Prompt". Tables have null where a row lacks a value, so a null member is absent.
class Fields {
 public:
  struct Field {
    std::string key;        // Lookups use this. It is empty if the field is ignored.
    std::string_view name;  // This is how the data spells it.
    const OrderedJson* value;
    bool taken = false;
  };

  /// Error messages call the object `name`. It must outlive this, and any other kind of value has no fields.
  Fields(const OrderedJson& object, std::string name);
  /// Returns a record's fields, of which those that `columns` names have its keys in place of their own.
  static Fields of_record(const OrderedJson& record, const Columns& columns);

  const std::string& name() const { return name_; }
  const std::vector<Field>& all() const { return fields_; }

  /// Returns whether --columns names a column for the key.
  bool is_named(const std::string& key) const;
  /// Returns the column that --columns names for the key, or else the key.
  std::string column_of(const std::string& key) const { return is_named(key) ? columns_->at(key) : key; }

  bool has(std::string_view key) const { return find(key) != nullptr; }
  /// Returns false for a blank value too, which is what a CSV file has in the columns that a row does not use.
  bool filled(std::string_view key) const;
  /// Returns the first of `keys` that is filled, or null.
  const char* first_filled(Keys keys) const;
  /// Returns the first of `keys` that is filled, or else the first that is blank, or null.
  const char* first_of(Keys keys) const;

  /// These throw if there is no such key.
  const OrderedJson& operator[](std::string_view key) const { return *at(key).value; }
  const OrderedJson& take(std::string_view key);
  std::string take_text(std::string_view key);
  /// Takes a list or an object, which may be written as a string.
  OrderedJson take_unpacked(std::string_view key);
  /// Returns the key as the data spells it, in quotes.
  std::string spelled(std::string_view key) const;

  /// Throws if any of `keys` is filled. `reason` follows the key in the message, and ends with a remedy.
  void refuse(Keys keys, std::string_view reason) const;
  /// Returns the names of all fields, for an error message.
  std::string list() const;
  /// Adds the names of the filled fields that were not taken, each after `prefix`.
  void add_untaken(std::set<std::string>& names, const std::string& prefix = {}) const;

 private:
  const Field* find(std::string_view key) const;
  const Field& at(std::string_view key) const;

  std::string name_;
  std::vector<Field> fields_;
  const Columns* columns_ = nullptr;  // Only a record has them.
};

/// Returns a column's name in lower case, without white space around it, and with underscores between its words.
std::string fold_name(std::string_view name);

}  // namespace fsdp::data
