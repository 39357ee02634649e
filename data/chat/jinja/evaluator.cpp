#include "data/chat/jinja/evaluator.h"

#include "runtime/check.h"

namespace fsdp::data::jinja {

const Value* Scope::find(std::string_view name, Budget& budget) const {
  for (const Scope* scope = this; scope != nullptr; scope = scope->outer_) {
    budget.spend((scope->variables_.size() + 4) * (name.size() + 32) / 256);
    for (const auto& [known, value] : scope->variables_) {
      if (known == name) return &value;
    }
  }
  return nullptr;
}

void Scope::set(std::string_view name, Value value, Budget& budget) {
  budget.spend(1 + variables_.size() * (name.size() + 32) / 256);
  const auto found = std::ranges::find(variables_, name, &std::pair<std::string_view, Value>::first);
  if (found != variables_.end()) {
    found->second = std::move(value);
  } else {
    variables_.emplace_back(name, std::move(value));
  }
}

Evaluator::Step::Step(Evaluator& evaluator) : evaluator_(evaluator) {
  evaluator.budget_.spend(1);
  require(++evaluator.depth_ <= kMaxDepth, "macros recurse past the limit of {} statements and expressions under way",
          kMaxDepth);
}

Value Evaluator::evaluate(const Expression& expression, Scope& scope) {
  using enum Expression::Kind;
  const Step step(*this);
  if (!expression.name.empty()) budget_.spend(expression.name.size() / 32);
  const auto operand = [&](size_t index) { return evaluate(expression.operands[index], scope); };
  switch (expression.kind) {
    case kConstant: return expression.constant;
    case kVariable: return look_up(expression.name, scope);
    case kBlockText: return std::move(block_text_);
    case kList:
    case kTuple:
    case kDict: return make_collection(expression, scope);
    case kAttribute: return get_attribute(operand(0), expression.name);
    case kItem: {
      const Value whole = operand(0);
      return get_item(whole, operand(1), budget_);
    }
    case kSlice: return slice(expression, scope);
    case kCall: return call(expression, scope);
    case kFilter:
    case kTest: return apply_filter_or_test(expression, scope);
    case kKeyword:
    case kSpread:
    case kSpreadNamed: return operand(0);
    case kNot: return Value(!operand(0).truth());
    case kAnd:
    case kOr: {
      Value left = operand(0);
      return left.truth() == (expression.kind == kOr) ? left : operand(1);
    }
    case kSign:
    case kCalculation: return apply_operator(expression, scope);
    case kComparison: return Value(compare_chain(expression, scope));
    case kConditional: break;
  }
  if (operand(1).truth()) return operand(0);
  return expression.operands.size() > 2 ? operand(2) : Value();
}

/// A filter evaluates its subject before its arguments, so the text is taken before another block can replace it.
Value Evaluator::filter_block(const Expression& filters, Text text, Scope& scope) {
  block_text_ = Value(std::move(text));
  return evaluate(filters, scope);
}

Value Evaluator::call(const Expression& expression, Scope& scope, Value caller) {
  const Value callee = evaluate(expression.operands[0], scope);
  const auto* function = callee.get<Function>();
  if (function == nullptr) fail("{} cannot be called", callee.describe());
  Call given = arguments(function->name, expression, scope);
  given.caller = std::move(caller);
  return given.apply(function->invoke, function->subject);
}

void Evaluator::assign(const Expression& target, Value value, Scope& scope) {
  if (target.kind == Expression::Kind::kVariable) return scope.set(target.name, std::move(value), budget_);
  if (target.kind == Expression::Kind::kAttribute) {
    const Value owner = evaluate(target.operands[0], scope);
    if (!owner.is<Namespace>()) fail("only a namespace's attributes can be set, and not those of {}", owner.describe());
    budget_.spend(4 + target.name.size() / 8);
    return owner.get<Namespace>()->attributes->set(target.name, std::move(value));
  }
  const Value all = iterate(value, budget_);
  const std::vector<Value>& items = all.get<List>()->items;
  require(items.size() == target.operands.size(), "{} values cannot be unpacked into {} names", items.size(),
          target.operands.size());
  for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i], scope);
}

Value Evaluator::look_up(std::string_view name, const Scope& scope) {
  const Value* found = scope.find(name, budget_);
  if (found == nullptr) found = variables_.find(name);
  return found != nullptr ? *found : globals_.find(name);
}

Value Evaluator::make_collection(const Expression& expression, Scope& scope) {
  List list{{}, expression.kind == Expression::Kind::kTuple ? List::Kind::kTuple : List::Kind::kList};
  budget_.spend(4);
  list.items.reserve(expression.operands.size());
  for (const Expression& item : expression.operands) list.items.push_back(evaluate(item, scope));
  if (expression.kind != Expression::Kind::kDict) return Value(std::move(list));
  Dict dict;
  for (size_t i = 0; i < list.items.size(); i += 2) {
    budget_.spend(4 + (list.items[i].is<Text>() ? list.items[i].text().size() / 8 : 0));
    dict.set(list.items[i], list.items[i + 1]);
  }
  return Value(std::move(dict));
}

Value Evaluator::slice(const Expression& expression, Scope& scope) {
  const Value all = make_collection(expression, scope);
  const std::vector<Value>& parts = all.get<List>()->items;
  return get_slice(parts[0], parts[1], parts[2], parts[3], budget_);
}

Value Evaluator::apply_operator(const Expression& expression, Scope& scope) {
  const Operator operation = expression.operators[0];
  Value left = evaluate(expression.operands[0], scope);
  if (expression.kind == Expression::Kind::kCalculation) {
    const Value right = evaluate(expression.operands[1], scope);
    return calculate(operation, std::move(left), right, budget_);
  }
  if (!left.is<double>()) return calculate(operation, Value(0), left, budget_);
  return Value(operation == Operator::kSubtract ? -left.number() : left.number());
}

bool Evaluator::compare_chain(const Expression& expression, Scope& scope) {
  Value left = evaluate(expression.operands[0], scope);
  for (size_t i = 0; i < expression.operators.size(); ++i) {
    Value right = evaluate(expression.operands[i + 1], scope);
    if (!compare(expression.operators[i], left, right, budget_)) return false;
    left = std::move(right);
  }
  return true;
}

Value Evaluator::apply_filter_or_test(const Expression& expression, Scope& scope) {
  const bool is_test = expression.kind == Expression::Kind::kTest;
  require(expression.filter != nullptr || expression.test != nullptr, "the {} '{}' is not supported",
          is_test ? "test" : "filter", expression.name);
  const Value subject = evaluate(expression.operands[0], scope);
  Call given = arguments(expression.name, expression, scope);
  return is_test ? Value(given.apply(expression.test, subject)) : given.apply(expression.filter, subject);
}

Call Evaluator::arguments(std::string_view name, const Expression& expression, Scope& scope) {
  std::vector<Value> positional;
  Dict named;
  const auto add_named = [&](std::string_view keyword, Value value) {
    budget_.spend(4 + keyword.size() / 8);
    require(named.find(keyword) == nullptr, "'{}' is given an argument twice", name);
    named.set(keyword, std::move(value));
  };
  budget_.spend(2);
  for (const Expression& argument : std::span(expression.operands).subspan(1)) {
    Value value = evaluate(argument, scope);
    if (argument.kind == Expression::Kind::kKeyword) {
      add_named(argument.name, std::move(value));
    } else if (argument.kind == Expression::Kind::kSpreadNamed) {
      if (!value.is<Dict>()) fail("** needs a dict, and not {}", value.describe());
      for (const auto& [key, item] : value.get<Dict>()->entries()) add_named(key.text().view(), item);
    } else if (argument.kind == Expression::Kind::kSpread) {
      const Value all = iterate(value, budget_);
      budget_.spend(all.get<List>()->items.size());
      positional.insert(positional.end(), all.get<List>()->items.begin(), all.get<List>()->items.end());
    } else {
      positional.push_back(std::move(value));
    }
  }
  return {name, budget_, std::move(positional), std::move(named)};
}

}  // namespace fsdp::data::jinja
