#pragma once

#include "data/chat/jinja/syntax.h"

namespace fsdp::data::jinja {

/// The variables of the template, a macro's call, a loop's iteration or another block. An `if` has none of its own.
class Scope : public std::enable_shared_from_this<Scope> {
 public:
  explicit Scope(Scope* outer) : outer_(outer) {}

  /// Looks here, and then in the scopes around. It returns null if none has the name.
  const Value* find(std::string_view name, Budget& budget) const;
  /// `name` must outlive the scope.
  void set(std::string_view name, Value value, Budget& budget);
  void clear() { variables_.clear(); }

 private:
  Scope* outer_;
  std::vector<std::pair<std::string_view, Value>> variables_;
};

/// Evaluates the expressions of one rendering.
class Evaluator {
 public:
  Evaluator(const Dict& variables, const std::tm& today, Budget& budget)
      : variables_(variables), globals_{today}, budget_(budget) {}

  /// Pays for a statement or an expression, and counts it as under way while it lives.
  class Step {
   public:
    explicit Step(Evaluator& evaluator);
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step() { --evaluator_.depth_; }

   private:
    Evaluator& evaluator_;
  };

  Value evaluate(const Expression& expression, Scope& scope);
  /// Evaluates the filters of a block on the text that its body wrote.
  Value filter_block(const Expression& filters, Text text, Scope& scope);
  /// Evaluates a kCall. `caller` is the body of a call block, or is undefined.
  Value call(const Expression& expression, Scope& scope, Value caller = {});
  void assign(const Expression& target, Value value, Scope& scope);

 private:
  Value look_up(std::string_view name, const Scope& scope);
  Value make_collection(const Expression& expression, Scope& scope);
  Value slice(const Expression& expression, Scope& scope);
  Value apply_operator(const Expression& expression, Scope& scope);
  bool compare_chain(const Expression& expression, Scope& scope);
  Value apply_filter_or_test(const Expression& expression, Scope& scope);
  Call arguments(std::string_view name, const Expression& expression, Scope& scope);

  const Dict& variables_;
  Globals globals_;
  Budget& budget_;
  Value block_text_;
  int depth_ = 0;
};

}  // namespace fsdp::data::jinja
