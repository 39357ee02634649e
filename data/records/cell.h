// What one value of a record means. Every cell of a CSV file is a string, and a typed table has null wherever a row
// lacks something, so the same value can arrive in several forms.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "io/json.h"

namespace fsdp::data {

/// Templates look keys up one by one, so an object that reaches a template may have only this many.
inline constexpr size_t kMaxTemplateKeys = 1024;

/// Returns true for null, an empty list or object, and a string of nothing but spaces and tabs.
bool is_empty(const OrderedJson& cell);
/// Also returns true for other white space, and for an empty list or object that is written as a string. Those are
/// nothing in an optional column, though they may be the words of a text or an answer.
bool is_blank(const OrderedJson& cell);

/// Returns a string as it is, and a number as a CSV file would have it. Anything else has no text.
std::optional<std::string> text_of(const OrderedJson& cell);

/// Returns whether `text` contains the cell's own, apart from the white space at its ends.
bool is_within(const OrderedJson& cell, std::string_view text);

/// Returns the value of a number or a boolean, or of a string that spells one, such as "1.0" or "TRUE".
std::optional<double> number_of(const OrderedJson& cell);

/// Returns a list or an object, from a cell that is one or is a string of its JSON or of Python's repr of it. Errors
/// call the cell `name`.
OrderedJson unpack(const OrderedJson& cell, std::string_view name);

/// Returns the value as a template gets it. Unless `keep_nulls` is set, objects at any depth lose their nulls.
OrderedJson for_template(const OrderedJson& value, bool keep_nulls = false);

}  // namespace fsdp::data
