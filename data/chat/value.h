// The values of a Jinja template, with Python's meaning. What is not implemented throws; nothing is guessed.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace fsdp::data::jinja {

inline constexpr size_t kMaxTextBytes = size_t{32} << 20;

class Value;
using List = std::vector<Value>;
using Dict = std::map<std::string, Value, std::less<>>;
struct None {};

class Value {
 public:
  /// Makes an undefined value.
  Value() = default;
  explicit Value(None none) : data_(none) {}
  explicit Value(bool flag) : data_(flag) {}
  explicit Value(int64_t number) : data_(number) {}
  explicit Value(std::string text);
  explicit Value(List list);
  explicit Value(Dict dict);

  bool truth() const;
  /// Returns the value as a template prints it.
  std::string text() const;
  int64_t number() const;
  const List& list() const;

  /// Evaluates value[key] and value.key. The result is undefined if there is no such key.
  Value at(const Value& key) const;
  /// Evaluates value[begin:end], where either may be undefined.
  Value slice(const Value& begin, const Value& end) const;
  /// Evaluates `value | name`.
  Value filter(std::string_view name) const;
  /// Evaluates `value is name`.
  bool test(std::string_view name) const;
  /// Evaluates value + right, value == right, value in right and the like.
  Value apply(std::string_view operation, const Value& right) const;

 private:
  template <class T>
  const T* find() const;
  std::string_view type_name() const { return kTypeNames[data_.index()]; }
  bool equals(const Value& other) const;
  bool contains(const Value& item) const;

  static constexpr std::array<std::string_view, 7> kTypeNames{"undefined", "none", "boolean", "integer",
                                                              "string",    "list", "mapping"};
  std::variant<std::monostate, None, bool, int64_t, std::shared_ptr<const std::string>, std::shared_ptr<const List>,
               std::shared_ptr<const Dict>>
      data_;
};

}  // namespace fsdp::data::jinja
