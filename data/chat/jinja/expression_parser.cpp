#include "data/chat/jinja/expression_parser.h"

#include <array>
#include <charconv>

#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

using ExpressionKind = Expression::Kind;

Expression constant_of(Value value) { return {.kind = ExpressionKind::kConstant, .constant = std::move(value)}; }

}  // namespace

ExpressionParser::Nested::Nested(ExpressionParser& parser) : parser_(parser) {
  require(++parser.nesting_ <= kMaxNesting, "line {}: tags and brackets nest deeper than the limit of {}",
          parser.peek().line, kMaxNesting);
}

bool ExpressionParser::sees(std::string_view spelling, size_t ahead) const {
  const Lexeme& lexeme = peek(ahead);
  return (lexeme.kind == Lexeme::Kind::kSymbol || lexeme.kind == Lexeme::Kind::kName) && lexeme.text == spelling;
}

bool ExpressionParser::skip(std::string_view spelling) {
  if (!sees(spelling)) return false;
  ++next_;
  return true;
}

void ExpressionParser::expect(std::string_view spelling) {
  if (!skip(spelling)) fail_expecting(quote(spelling));
}

std::string ExpressionParser::take_name() {
  if (peek().kind != Lexeme::Kind::kName) fail_expecting("a name");
  return take().text;
}

void ExpressionParser::fail_expecting(std::string_view wanted) const {
  fail("line {}: {} was expected, and not {}", peek().line, wanted,
       peek().kind == Lexeme::Kind::kEnd ? "the end of the template" : quote(peek().text));
}

bool ExpressionParser::took_name(std::string_view name, size_t begin) const {
  return std::ranges::any_of(std::span(lexemes_).subspan(begin, next_ - begin), [&](const Lexeme& lexeme) {
    return lexeme.kind == Lexeme::Kind::kName && lexeme.text == name;
  });
}

Expression ExpressionParser::string_constant(std::string_view text) {
  Expression string{.kind = ExpressionKind::kConstant, .literal = std::make_unique<Text>(text)};
  string.constant = Value::borrowing(*string.literal);
  return string;
}

template <class... Operands>
Expression ExpressionParser::node(Expression::Kind kind, Operands... operands) {
  Expression parent{.kind = kind};
  (add_operand(parent, std::move(operands)), ...);
  return parent;
}

/// A chain such as a + b + c grows in height without any nesting, and destroying it recurses.
void ExpressionParser::add_operand(Expression& parent, Expression operand) const {
  parent.height = std::max(parent.height, operand.height + 1);
  require(parent.height <= kMaxDepth, "line {}: an expression is deeper than the limit of {}", peek().line, kMaxDepth);
  parent.operands.push_back(std::move(operand));
}

template <class ParseItem>
Expression ExpressionParser::tuple_of(const ParseItem& parse_item) {
  Expression first = parse_item();
  if (!sees(",")) return first;
  Expression tuple = node(ExpressionKind::kTuple, std::move(first));
  while (skip(",") && !sees(")") && !sees("}}") && !sees("%}") && !sees("in")) add_operand(tuple, parse_item());
  return tuple;
}

std::optional<Operator> ExpressionParser::take_operator(std::span<const Operator> choices) {
  for (const Operator choice : choices) {
    if (choice == Operator::kNotIn ? sees("in", 1) && skip("not") && skip("in") : skip(spelling_of(choice)))
      return choice;
  }
  return {};
}

Expression ExpressionParser::expressions(bool conditionals) {
  return tuple_of([&] { return conditionals ? expression() : disjunction(); });
}

Expression ExpressionParser::targets() {
  const Nested nested(*this);
  return tuple_of([&] {
    if (skip("(")) {
      Expression inner = targets();
      expect(")");
      return inner;
    }
    Expression variable{.kind = ExpressionKind::kVariable, .name = take_name()};
    if (!skip(".")) return variable;
    Expression attribute = node(ExpressionKind::kAttribute, std::move(variable));
    attribute.name = take_name();
    return attribute;
  });
}

Expression ExpressionParser::expression() {
  const Nested nested(*this);
  Expression value = disjunction();
  while (skip("if")) {
    value = node(ExpressionKind::kConditional, std::move(value), disjunction());
    if (skip("else")) add_operand(value, expression());
  }
  return value;
}

Expression ExpressionParser::disjunction() {
  Expression left = conjunction();
  while (skip("or")) left = node(ExpressionKind::kOr, std::move(left), conjunction());
  return left;
}

Expression ExpressionParser::conjunction() {
  Expression left = negation();
  while (skip("and")) left = node(ExpressionKind::kAnd, std::move(left), negation());
  return left;
}

Expression ExpressionParser::negation() {
  if (!skip("not")) return comparison();
  const Nested nested(*this);
  return node(ExpressionKind::kNot, negation());
}

Expression ExpressionParser::comparison() {
  using enum Operator;
  constexpr std::array kComparisons{kEqual, kNotEqual, kLess, kLessOrEqual, kGreater, kGreaterOrEqual, kIn, kNotIn};
  Expression first = calculation(0);
  std::optional<Operator> operation = take_operator(kComparisons);
  if (!operation) return first;
  Expression chain = node(ExpressionKind::kComparison, std::move(first));
  for (; operation; operation = take_operator(kComparisons)) {
    chain.operators.push_back(*operation);
    add_operand(chain, calculation(0));
  }
  return chain;
}

/// Each level binds more tightly than the one before. Unlike Python's, Jinja's ** groups from the left.
Expression ExpressionParser::calculation(size_t level) {
  using enum Operator;
  static const std::array<std::vector<Operator>, 4> kLevels{
      {{kAdd, kSubtract}, {kConcatenate}, {kMultiply, kDivide, kFloorDivide, kModulo}, {kPower}}};
  if (level == kLevels.size()) return filters_and_tests(signed_value());
  Expression left = calculation(level + 1);
  while (const std::optional<Operator> operation = take_operator(kLevels[level])) {
    left = node(ExpressionKind::kCalculation, std::move(left), calculation(level + 1));
    left.operators = {*operation};
  }
  return left;
}

Expression ExpressionParser::signed_value() {
  const std::optional<Operator> sign = take_operator(std::array{Operator::kAdd, Operator::kSubtract});
  if (!sign) return postfix(primary());
  const Nested nested(*this);
  Expression value = node(ExpressionKind::kSign, signed_value());
  value.operators = {*sign};
  return value;
}

Expression ExpressionParser::primary() {
  if (skip("true") || skip("True")) return constant_of(Value(true));
  if (skip("false") || skip("False")) return constant_of(Value(false));
  if (skip("none") || skip("None")) return constant_of(Value(None()));
  if (peek().kind == Lexeme::Kind::kName) return {.kind = ExpressionKind::kVariable, .name = take_name()};
  if (peek().kind == Lexeme::Kind::kInteger || peek().kind == Lexeme::Kind::kFloat) return number();
  if (peek().kind == Lexeme::Kind::kString) {
    std::string joined;
    while (peek().kind == Lexeme::Kind::kString) joined += take().text;
    return string_constant(joined);
  }
  if (skip("[")) return collection(ExpressionKind::kList, "]");
  if (skip("{")) return collection(ExpressionKind::kDict, "}");
  if (!skip("(")) fail_expecting("a value");
  Expression inner = sees(")") ? node(ExpressionKind::kTuple) : expressions();
  expect(")");
  return inner;
}

Expression ExpressionParser::number() {
  const Lexeme& lexeme = take();
  const auto read = [&](auto number) {
    const std::errc error = std::from_chars(lexeme.text.data(), lexeme.text.data() + lexeme.text.size(), number).ec;
    require(error == std::errc(), "line {}: a number is too large for 64 bits", lexeme.line);
    return constant_of(Value(number));
  };
  return lexeme.kind == Lexeme::Kind::kInteger ? read(int64_t{0}) : read(0.0);
}

Expression ExpressionParser::collection(Expression::Kind kind, std::string_view end) {
  Expression all = node(kind);
  while (!skip(end)) {
    add_operand(all, expression());
    if (kind == ExpressionKind::kDict) {
      expect(":");
      add_operand(all, expression());
    }
    if (!sees(end)) expect(",");
  }
  return all;
}

Expression ExpressionParser::postfix(Expression value) {
  while (true) {
    if (skip("[")) {
      value = subscript(std::move(value));
    } else if (sees("(")) {
      value = node(ExpressionKind::kCall, std::move(value));
      add_arguments(value);
    } else if (!skip(".")) {
      return value;
    } else if (peek().kind == Lexeme::Kind::kInteger) {
      value = node(ExpressionKind::kItem, std::move(value), number());
    } else {
      value = node(ExpressionKind::kAttribute, std::move(value));
      value.name = take_name();
    }
  }
}

Expression ExpressionParser::subscript(Expression value) {
  const auto bound = [&] { return sees(":") || sees("]") ? constant_of(Value(None())) : expression(); };
  if (sees("]")) fail_expecting("an index");
  Expression item = node(ExpressionKind::kItem, std::move(value), bound());
  if (skip(":")) {
    item.kind = ExpressionKind::kSlice;
    add_operand(item, bound());
    skip(":");
    add_operand(item, bound());
  }
  expect("]");
  return item;
}

Expression ExpressionParser::filters_and_tests(Expression value) {
  while (sees("|") || sees("is")) value = take().text == "|" ? filter(std::move(value)) : test(std::move(value));
  return value;
}

Expression ExpressionParser::filters(Expression subject) {
  do {
    subject = filter(std::move(subject));
  } while (skip("|"));
  return subject;
}

Expression ExpressionParser::filter(Expression subject) {
  Expression call = node(ExpressionKind::kFilter, std::move(subject));
  call.name = take_name();
  call.filter = find_filter(call.name);
  if (sees("(")) add_arguments(call);
  return call;
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = skip("not");
  Expression call = node(ExpressionKind::kTest, std::move(subject));
  call.name = take_name();
  call.test = find_test(call.name);
  // One argument needs no brackets, as in `x is divisibleby 3`.
  const bool starts_value = peek().kind != Lexeme::Kind::kSymbol || sees("[") || sees("{");
  if (sees("(")) {
    add_arguments(call);
  } else if (starts_value && !sees("else") && !sees("or") && !sees("and")) {
    add_operand(call, postfix(primary()));
  }
  return negated ? node(ExpressionKind::kNot, std::move(call)) : std::move(call);
}

void ExpressionParser::add_arguments(Expression& call) {
  expect("(");
  while (!skip(")")) {
    if (sees("*") || sees("**")) {
      const ExpressionKind kind = take().text == "*" ? ExpressionKind::kSpread : ExpressionKind::kSpreadNamed;
      add_operand(call, node(kind, expression()));
    } else if (sees("=", 1)) {
      std::string name = take_name();
      expect("=");
      add_operand(call, node(ExpressionKind::kKeyword, expression()));
      call.operands.back().name = std::move(name);
    } else {
      add_operand(call, expression());
    }
    if (!sees(")")) expect(",");
  }
}

}  // namespace fsdp::data::jinja
