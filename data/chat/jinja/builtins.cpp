#include "data/chat/jinja/builtins.h"

#include <array>

#include "data/chat/jinja/operators.h"
#include "data/chat/jinja/print.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

Value make_range(const Value& /*subject*/, Call& call) {
  constexpr size_t kMaxRange = 100'000;  // This is the limit of Jinja's sandbox.
  const std::vector<Value> bounds = call.take_positional();
  require(!bounds.empty() && bounds.size() <= 3, "range takes one to three integers");
  const int64_t end = bounds[bounds.size() == 1 ? 0 : 1].integer(), step = bounds.size() == 3 ? bounds[2].integer() : 1;
  require(step != 0, "the step of a range cannot be zero");
  List range{{}, List::Kind::kRange};
  for (int64_t next = bounds.size() == 1 ? 0 : bounds[0].integer(); step > 0 ? next < end : next > end;) {
    require(range.items.size() < kMaxRange, "a range is longer than the limit of {}", kMaxRange);
    range.items.emplace_back(next);
    if (__builtin_add_overflow(next, step, &next)) break;
  }
  call.budget.spend(range.items.size());
  return Value(std::move(range));
}

/// Takes what Python's dict does: a dict or a list of pairs, and then keywords.
Dict take_entries(Call& call) {
  Dict dict;
  const auto add = [&](const Value& key, const Value& value) {
    call.budget.spend(8 + (key.is<Text>() ? key.text().size() / 8 : 0));
    dict.set(key, value);
  };
  const std::vector<Value> sources = call.take_positional();
  require(sources.size() <= 1, "{} takes at most one argument without a name", call.name);
  if (!sources.empty() && sources[0].is<Dict>()) {
    for (const auto& [key, value] : sources[0].get<Dict>()->entries()) add(key, value);
  } else if (!sources.empty()) {
    for (const Value pairs = iterate(sources[0], call.budget); const Value& pair : pairs.get<List>()->items) {
      const Value both = iterate(pair, call.budget);
      const std::vector<Value>& items = both.get<List>()->items;
      require(items.size() == 2, "{} needs pairs of a key and a value", call.name);
      add(items[0], items[1]);
    }
  }
  for (const Dict named = call.take_named(); const auto& [key, value] : named.entries()) add(key, value);
  return dict;
}

Value make_dict(const Value& /*subject*/, Call& call) { return Value(take_entries(call)); }

Value raise_exception(const Value& /*subject*/, Call& call) {
  constexpr size_t kMostBytes = 400;
  std::string message(to_text(call.take("message"), call.budget).view().substr(0, kMostBytes));
  std::ranges::replace_if(
      message, [](unsigned char byte) { return byte < ' '; }, ' ');
  fail("the template refuses the chat with \"{}\"", message);
}

Value refuse_function(const Value& /*subject*/, Call& call) { fail("the function '{}' is not supported", call.name); }

/// Python's datetime.now() has no time zone, and has the microseconds that a std::tm lacks.
Value format_date(const std::tm& today, Call& call) {
  const Value format = call.take("format");
  std::string pattern;
  for (std::string_view rest = format.text().view(); !rest.empty();) {
    const std::string_view piece = rest.substr(0, rest[0] == '%' ? 2 : 1);
    pattern += piece == "%z" || piece == "%Z" ? "" : piece == "%f" ? "000000" : piece;
    rest.remove_prefix(piece.size());
  }
  std::array<char, 1024> written{};
  call.budget.spend(32 + format.text().size());
  const size_t size = std::strftime(written.data(), written.size(), pattern.c_str(), &today);
  require(size > 0 || pattern.empty(), "strftime_now gives more than the limit of {} bytes", written.size() - 1);
  return Value(std::string_view(written.data(), size));
}

}  // namespace

std::optional<Value> Call::take_if_given(std::string_view parameter) {
  if (positional_taken_ < positional_.size()) return std::move(positional_[positional_taken_++]);
  const Value* found = named_.find(parameter);
  if (found == nullptr) return {};
  named_taken_.push_back(parameter);
  return *found;
}

Value Call::take(std::string_view parameter) {
  std::optional<Value> value = take_if_given(parameter);
  require(value.has_value(), "'{}' needs the argument '{}'", name, parameter);
  return *std::move(value);
}

std::vector<Value> Call::take_positional() {
  positional_.erase(positional_.begin(), positional_.begin() + static_cast<ptrdiff_t>(positional_taken_));
  positional_taken_ = 0;
  return std::exchange(positional_, {});
}

Dict Call::take_named() {
  Dict rest;
  for (const auto& [key, value] : named_.entries()) {
    budget.spend(1 + named_taken_.size());
    if (std::ranges::find(named_taken_, key.text().view()) == named_taken_.end()) rest.set(key, value);
  }
  named_ = {};
  named_taken_.clear();
  return rest;
}

void Call::refuse_leftovers() {
  require(positional_taken_ == positional_.size(), "'{}' is given too many arguments", name);
  if (named_taken_.size() >= named_.entries().size()) return;
  fail("'{}' does not take the argument {}", name, quote(take_named().entries().front().first.text().view()));
}

Value Globals::find(std::string_view name) {
  const auto function = [&](auto invoke) { return Value(Function{name, invoke}); };
  if (name == "range") return function(make_range);
  if (name == "dict") return function(make_dict);
  if (name == "raise_exception") return function(raise_exception);
  if (name == "strftime_now") return function([this](const Value&, Call& call) { return format_date(today, call); });
  if (name == "namespace") {
    return function(
        [this](const Value&, Call& call) { return Value(Namespace{&namespaces.emplace_back(take_entries(call))}); });
  }
  if (name == "cycler" || name == "joiner" || name == "lipsum") return function(refuse_function);
  return Value(Undefined{name});
}

}  // namespace fsdp::data::jinja
