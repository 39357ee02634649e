#pragma once

#include "data/chat/jinja/lexer.h"
#include "data/chat/jinja/syntax.h"

namespace fsdp::data::jinja {

/// Reads lexemes one by one, and parses the expressions among them with Jinja's precedence.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Lexeme> lexemes) : lexemes_(std::move(lexemes)) {}

  /// Counts a level of nesting while it lives.
  class Nested {
   public:
    explicit Nested(ExpressionParser& parser);
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;
    ~Nested() { --parser_.nesting_; }

   private:
    ExpressionParser& parser_;
  };

  const Lexeme& peek(size_t ahead = 0) const { return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)]; }
  const Lexeme& take() { return lexemes_[std::min(next_++, lexemes_.size() - 1)]; }
  /// These look for a symbol or a name that is spelled so.
  bool sees(std::string_view spelling, size_t ahead = 0) const;
  bool skip(std::string_view spelling);
  void expect(std::string_view spelling);
  std::string take_name();
  [[noreturn]] void fail_expecting(std::string_view wanted) const;

  size_t position() const { return next_; }
  /// Returns whether the name occurs among the lexemes that were taken since `begin`.
  bool took_name(std::string_view name, size_t begin) const;

  Expression expression();
  /// Parses expressions with commas between them as a tuple. Those after `if` and `in` have no `a if b else c`.
  Expression expressions(bool conditionals = true);
  /// Parses what a value is assigned to: a name, a namespace's attribute, or a tuple of targets.
  Expression targets();
  /// Parses a filter that has no bar before it, and any that follow.
  Expression filters(Expression subject);

  static Expression string_constant(std::string_view text);

 private:
  template <class... Operands>
  Expression node(Expression::Kind kind, Operands... operands);
  void add_operand(Expression& parent, Expression operand) const;
  template <class ParseItem>
  Expression tuple_of(const ParseItem& parse_item);
  std::optional<Operator> take_operator(std::span<const Operator> choices);

  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression calculation(size_t level);
  Expression signed_value();
  Expression primary();
  Expression number();
  Expression collection(Expression::Kind kind, std::string_view end);
  Expression postfix(Expression value);
  Expression subscript(Expression value);
  Expression filters_and_tests(Expression value);
  Expression filter(Expression subject);
  Expression test(Expression subject);
  void add_arguments(Expression& call);

  std::vector<Lexeme> lexemes_;
  size_t next_ = 0;
  int nesting_ = 0;
};

}  // namespace fsdp::data::jinja
