#include "data/chat/jinja/template.h"

#include "data/chat/jinja/evaluator.h"
#include "data/chat/jinja/print.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

/// Runs the statements of one rendering.
class Interpreter {
 public:
  Interpreter(const Dict& variables, const std::tm& today, Budget& budget)
      : evaluator_(variables, today, budget), budget_(budget) {}

  Text render(const Body& body) {
    Text out;
    try {
      run(body, *make_scope(nullptr), out);
    } catch (const Error& error) {
      fail("line {}: {}", line_, error.what());
    }
    return out;
  }

 private:
  enum class Flow : uint8_t { kNext, kBreak, kContinue };

  /// Only its block owns a scope. A macro refers weakly to the scope that holds it, since they would form a cycle.
  std::shared_ptr<Scope> make_scope(Scope* outer) {
    budget_.spend(2);
    return std::make_shared<Scope>(outer);
  }

  Flow run(const Body& body, Scope& scope, Text& out) {
    for (const Statement& statement : body) {
      if (const Flow flow = run(statement, scope, out); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow run(const Statement& statement, Scope& scope, Text& out) {
    using enum Statement::Kind;
    line_ = statement.line;
    const Evaluator::Step step(evaluator_);
    switch (statement.kind) {
      case kPrint: print(evaluator_.evaluate(statement.expressions[0], scope), out, budget_); break;
      case kIf: return run_if(statement, scope, out);
      case kFor: return run_for(statement, scope, out);
      case kSet:
      case kFilter: return run_set_or_filter(statement, scope, out);
      case kWith: return run_with(statement, scope, out);
      case kMacro: scope.set(statement.name, make_macro(statement, scope), budget_); break;
      case kCallBlock:
        print(evaluator_.call(statement.expressions[0], scope, make_macro(statement, scope)), out, budget_);
        break;
      case kGeneration:
        out.append("", kGenerationBegin);
        run(statement.bodies[0], *make_scope(&scope), out);
        out.append("", kGenerationEnd);
        break;
      case kBreak: return Flow::kBreak;
      case kContinue: return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Flow run_if(const Statement& statement, Scope& scope, Text& out) {
    for (size_t i = 0; i < statement.bodies.size(); ++i) {
      if (i == statement.expressions.size() || evaluator_.evaluate(statement.expressions[i], scope).truth()) {
        return run(statement.bodies[i], scope, out);
      }
    }
    return Flow::kNext;
  }

  Flow run_for(const Statement& statement, Scope& scope, Text& out) {
    const Expression& target = statement.expressions[0];
    const auto loop = std::make_shared<Loop>(iterate(evaluator_.evaluate(statement.expressions[1], scope), budget_));
    if (statement.expressions.size() > 2) {
      loop->keeps = [this, &statement, outer = scope.weak_from_this()](const Value& item) {
        const std::shared_ptr<Scope> inner = make_scope(enter(outer, "loop"));
        evaluator_.assign(statement.expressions[0], item, *inner);
        return evaluator_.evaluate(statement.expressions[2], *inner).truth();
      };
    }
    const Value loop_variable(loop);
    const std::shared_ptr<Scope> inner = make_scope(&scope);
    // Jinja runs the else unless some iteration has reached the end of the body.
    bool finished_once = false;
    for (size_t i = 0; const Value* item = loop->at(i); ++i) {
      loop->index = i;
      inner->clear();
      evaluator_.assign(target, *item, *inner);
      inner->set("loop", loop_variable, budget_);
      const Flow flow = run(statement.bodies[0], *inner, out);
      if (flow == Flow::kBreak) break;
      finished_once = finished_once || flow == Flow::kNext;
    }
    if (finished_once || statement.bodies.size() == 1) return Flow::kNext;
    return run(statement.bodies[1], *make_scope(&scope), out);
  }

  Flow run_set_or_filter(const Statement& statement, Scope& scope, Text& out) {
    Value value;
    if (statement.bodies.empty()) {
      value = evaluator_.evaluate(statement.expressions.back(), scope);
    } else {
      Text text;
      if (const Flow flow = run(statement.bodies[0], *make_scope(&scope), text); flow != Flow::kNext) return flow;
      value = evaluator_.filter_block(statement.expressions.back(), std::move(text), scope);
    }
    if (statement.kind == Statement::Kind::kFilter) {
      print(value, out, budget_);
    } else {
      evaluator_.assign(statement.expressions[0], std::move(value), scope);
    }
    return Flow::kNext;
  }

  Flow run_with(const Statement& statement, Scope& scope, Text& out) {
    const std::shared_ptr<Scope> inner = make_scope(&scope);
    for (size_t i = 0; i < statement.expressions.size(); i += 2) {
      evaluator_.assign(statement.expressions[i], evaluator_.evaluate(statement.expressions[i + 1], scope), *inner);
    }
    return run(statement.bodies[0], *inner, out);
  }

  /// A scope that is alive belongs to a block that is still running, and so do all the scopes around it.
  static Scope* enter(const std::weak_ptr<Scope>& scope, std::string_view user) {
    require(!scope.expired(), "using '{}' after the block that made it has ended is not supported", user);
    return scope.lock().get();
  }

  Value make_macro(const Statement& macro, Scope& scope) {
    budget_.spend(6);
    return Value(Function{macro.name, [this, &macro, outer = scope.weak_from_this()](const Value&, Call& call) {
                            return call_macro(macro, *make_scope(enter(outer, macro.name)), call);
                          }});
  }

  Value call_macro(const Statement& macro, Scope& scope, Call& call) {
    for (const auto& [name, usual] : macro.parameters) {
      std::optional<Value> value = call.take_if_given(name);
      if (!value) value = usual ? evaluator_.evaluate(*usual, scope) : Value(Undefined{name});
      scope.set(name, *std::move(value), budget_);
    }
    if (macro.takes_varargs) scope.set("varargs", Value(List{call.take_positional(), List::Kind::kTuple}), budget_);
    if (macro.takes_kwargs) scope.set("kwargs", Value(call.take_named()), budget_);
    if (call.caller.is<Function>()) scope.set("caller", call.caller, budget_);
    const int calling_line = line_;
    Text out;
    run(macro.bodies[0], scope, out);
    line_ = calling_line;
    return Value(std::move(out));
  }

  Evaluator evaluator_;
  Budget& budget_;
  int line_ = 1;
};

}  // namespace

Template::Template(std::string_view source) : body_(std::make_shared<const Body>(parse(source))) {}

Text Template::render(const Dict& variables, const std::tm& today, Budget& budget) const {
  return Interpreter(variables, today, budget).render(*body_);
}

}  // namespace fsdp::data::jinja
