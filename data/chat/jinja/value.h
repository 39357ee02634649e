// The values of a Jinja template, with Python's meaning.
#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <variant>

#include "data/chat/jinja/limits.h"
#include "data/chat/jinja/text.h"

namespace fsdp::data::jinja {

class Call;
class Dict;
class Loop;
struct Function;
struct List;

struct Undefined {
  std::string_view name;  // Error messages say by it what was missing. It may be empty.
};
struct None {};
/// This is the only value that a template can change. The rendering owns its attributes, so a cycle leaks nothing.
struct Namespace {
  Dict* attributes;
};

/// A cheap handle. Lists and dicts nest at most kMaxNesting deep, so code may recurse over them.
class Value {
 public:
  Value() = default;
  explicit Value(Undefined undefined) : data_(undefined) {}
  explicit Value(None none) : data_(none) {}
  template <std::integral Integer>
  explicit Value(Integer number) : data_(std::conditional_t<std::same_as<Integer, bool>, bool, int64_t>(number)) {}
  explicit Value(double number) : data_(number) {}
  explicit Value(std::string_view text) : Value(Text(text)) {}
  explicit Value(Text text) : data_(std::make_shared<Text>(std::move(text))) {}
  explicit Value(List list);
  explicit Value(Dict dict);
  explicit Value(Function function);
  explicit Value(Namespace space) : data_(space) {}
  explicit Value(std::shared_ptr<Loop> loop);
  /// Refers to a text that outlives the result. Threads that share a template then share no reference count.
  static Value borrowing(Text& text);

  /// Returns null unless the value is a T.
  template <class T>
  const T* get() const {
    if constexpr (std::is_same_v<T, Text> || std::is_same_v<T, List> || std::is_same_v<T, Dict> ||
                  std::is_same_v<T, Function>) {
      const auto* shared = std::get_if<std::shared_ptr<T>>(&data_);
      return shared != nullptr ? shared->get() : nullptr;
    } else {
      return std::get_if<T>(&data_);
    }
  }
  template <class T>
  bool is() const {
    return get<T>() != nullptr;
  }
  Loop* loop() const;
  /// Returns true for none and for undefined, which both leave an optional argument at its default.
  bool is_absent() const { return is<None>() || is<Undefined>(); }
  /// Booleans are integers, and integers are numbers, as in Python.
  bool is_integer() const { return is<int64_t>() || is<bool>(); }
  bool is_number() const { return is_integer() || is<double>(); }

  /// These throw if the value has another type.
  int64_t integer() const;
  double number() const;
  const Text& text() const;
  /// Returns the text, without a copy if no other value shares it.
  Text take_text() &&;

  bool truth() const;
  /// Names the value's type for an error message, such as "a list".
  std::string describe() const;

  /// What is printed of a value has this origin. A text keeps the origins of its own parts.
  Origin origin() const { return origin_; }
  Value with_origin(Origin origin) &&;

 private:
  void contain(const Value& inner);

  std::variant<Undefined, None, bool, int64_t, double, std::shared_ptr<Text>, std::shared_ptr<List>,
               std::shared_ptr<Dict>, std::shared_ptr<Function>, std::shared_ptr<Loop>, Namespace>
      data_;
  Origin origin_ = kTemplateOrigin;
  int nesting_ = 0;
};

struct List {
  /// A view is what dict.items() and its like return. A generator is what filters such as `map` return: it is always
  /// true, has no length, and gives each item only once.
  enum class Kind : uint8_t { kList, kTuple, kRange, kView, kGenerator };

  bool has_indices() const { return kind != Kind::kView && kind != Kind::kGenerator; }

  std::vector<Value> items;
  Kind kind = Kind::kList;
  mutable size_t taken = 0;  // A generator has given this many items.
};

/// Keeps its keys in the order of their insertion. They are strings, numbers or none.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  const Value* find(const Value& key) const;
  const Value* find(std::string_view key) const;
  void set(Value key, Value value);
  void set(std::string_view key, Value value) { set(Value(key), std::move(value)); }
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  /// `identity` is a string key's bytes. For any other key, it is bytes that no string has.
  std::optional<size_t> position(std::string_view identity) const;

  std::vector<Entry> entries_;
  std::unordered_map<std::string, size_t> index_;  // It stays empty while a search of the entries is faster.
};

/// A macro, a global function, or a method with the value that it belongs to.
struct Function {
  std::string_view name;
  std::function<Value(const Value& subject, Call& call)> invoke;
  Value subject{};
};

/// The `loop` variable. Like Jinja, it applies the loop's `if` to an item only when that item is needed.
class Loop {
 public:
  /// `items` is a list.
  explicit Loop(Value items) : items_(std::move(items)) {}

  const Value& items() const { return items_; }
  /// Returns the item of the iteration with that number, or null if there is none.
  const Value* at(size_t iteration);
  size_t length();

  std::function<bool(const Value&)> keeps;  // It is empty if the loop has no `if`.
  size_t index = 0;

 private:
  Value items_;
  size_t examined_ = 0;
  std::vector<size_t> kept_;
};

/// Throws if a list of that length is past the limit.
void check_item_count(size_t count);

Value make_tuple(Value first, Value second);

}  // namespace fsdp::data::jinja
