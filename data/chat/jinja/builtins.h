// What a template can call: filters, tests, methods and global functions.
#pragma once

#include <algorithm>
#include <ctime>
#include <deque>

#include "data/chat/jinja/value.h"

namespace fsdp::data::jinja {

/// The arguments of one call. The callee takes its parameters in order, and an argument that is left over is an error.
class Call {
 public:
  Call(std::string_view callee, Budget& steps, std::vector<Value> positional = {}, Dict named = {})
      : name(callee), budget(steps), positional_(std::move(positional)), named_(std::move(named)) {}

  /// Takes the next positional argument or, if there is none, the one with that name.
  std::optional<Value> take_if_given(std::string_view parameter);
  /// Throws if the argument is missing.
  Value take(std::string_view parameter);
  Value take(std::string_view parameter, Value usual) { return take_if_given(parameter).value_or(std::move(usual)); }
  bool take_flag(std::string_view parameter) { return take(parameter, Value(false)).truth(); }
  /// These take all arguments of their kind that are left.
  std::vector<Value> take_positional();
  Dict take_named();

  /// Calls the function, and then throws if it has left an argument.
  template <class Callee>
  auto apply(const Callee& callee, const Value& subject) {
    auto result = callee(subject, *this);
    refuse_leftovers();
    return result;
  }

  std::string_view name;
  Budget& budget;
  Value caller;   // A call block passes its body so.
  int depth = 0;  // Filters such as `map` call filters, and this counts how deep.

 private:
  void refuse_leftovers();

  std::vector<Value> positional_;
  Dict named_;
  size_t positional_taken_ = 0;
  std::vector<std::string_view> named_taken_;
};

using Builtin = Value (*)(const Value& subject, Call& call);
using Test = bool (*)(const Value& subject, Call& call);

template <class Callee>
struct Named {
  std::string_view name;
  Callee callee;
};

/// Returns the entry with that name, or null.
template <class Table>
auto find_named(const Table& table, std::string_view name) {
  const auto found = std::ranges::find_if(table, [&](const auto& entry) { return entry.name == name; });
  return found == std::end(table) ? nullptr : &*found;
}

/// These return null if there is none with that name.
Builtin find_filter(std::string_view name);
Builtin find_sequence_filter(std::string_view name);
Test find_test(std::string_view name);

/// Returns the method, bound to the value, if Python has one with that name. Those that would change the value are
/// undefined, as in the sandbox that transformers uses.
std::optional<Value> find_method(const Value& value, std::string_view name);

/// What the global functions of one rendering share.
struct Globals {
  /// Returns the function with that name, or else an undefined value. `name` must outlive it.
  Value find(std::string_view name);

  std::tm today;
  std::deque<Dict> namespaces{};
};

}  // namespace fsdp::data::jinja
