#include "data/chat/template.h"

#include <algorithm>
#include <array>
#include <optional>

#include "data/chat/lexer.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {

struct Rendering {
  std::vector<Dict> scopes;  // Each iteration of a loop has its own scope.
  std::tm today;
  std::string output;
  int64_t turns = 0;
};

namespace {

using Kind = Lexeme::Kind;
using Expression = std::function<Value(const Rendering&)>;
using Statement = std::function<void(Rendering&)>;
using Words = std::initializer_list<std::string_view>;

constexpr int kMaxDepth = 64;
constexpr int64_t kMaxTurns = int64_t{1} << 18;

Expression constant(const Value& value) {
  return [value](const Rendering& /*state*/) { return value; };
}

Expression variable(const std::string& name) {
  return [name](const Rendering& state) {
    for (size_t i = state.scopes.size(); i-- > 0;) {
      if (const auto found = state.scopes[i].find(name); found != state.scopes[i].end()) return found->second;
    }
    return Value();
  };
}

Expression unsupported(const std::string& what) {
  return [what](const Rendering& /*state*/) -> Value { fail("{} is not supported", what); };
}

Statement print(Expression value) {
  return [value = std::move(value)](Rendering& state) {
    state.output += value(state).text();
    if (state.output.size() > kMaxTextBytes) fail("it makes a text of more than {}", format_bytes(kMaxTextBytes));
  };
}

std::string format_date(const std::tm& day, const std::string& format) {
  std::string text;
  for (size_t at = 0; at < format.size(); ++at) {
    if (format[at] != '%') {
      text += format[at];
      continue;
    }
    const std::string code = format.substr(at++, 2);
    require(code.find_first_of("aAbBdemyY") == 1, "{} in strftime_now is not supported", quote(code));
    std::array<char, 64> field{};
    text.append(field.data(), std::strftime(field.data(), field.size(), code.c_str(), &day));
  }
  return text;
}

Expression call(const std::string& name, const std::vector<Expression>& arguments) {
  if (arguments.size() != 1 || (name != "strftime_now" && name != "raise_exception")) {
    return unsupported("the function " + quote(name));
  }
  return [name, argument = arguments[0]](const Rendering& state) {
    const std::string text = argument(state).text();
    if (name == "raise_exception") fail("it says {}", quote(text));
    return Value(format_date(state.today, text));
  };
}

Expression call_method(Expression object, const std::string& name, const std::vector<Expression>& arguments) {
  if (name != "strip" || !arguments.empty()) return unsupported("the method " + quote(name));
  return [object = std::move(object)](const Rendering& state) {
    const Value value = object(state);
    require(value.test("string"), "strip needs a string");
    return value.filter("trim");
  };
}

void run_loop(Rendering& state, const std::string& name, const Value& items, const Statement& body) {
  if (items.test("undefined")) return;
  const int64_t size = std::ssize(items.list());
  for (int64_t i = 0; i < size; ++i) {
    require(++state.turns <= kMaxTurns, "its loops turn more than {} times", kMaxTurns);
    Dict loop{{"index", Value(i + 1)},
              {"index0", Value(i)},
              {"first", Value(i == 0)},
              {"last", Value(i == size - 1)},
              {"length", Value(size)}};
    state.scopes.push_back({{name, items.list()[i]}, {"loop", Value(std::move(loop))}});
    body(state);
    state.scopes.pop_back();
  }
}

/// Recursive descent that builds closures, with a function for each level of Jinja's precedence.
class Parser {
 public:
  explicit Parser(std::string_view source) : lexemes_(lex(source)) {}

  Statement parse() {
    Statement body = block();
    if (peek().kind != Kind::kEnd) refuse();
    return body;
  }

 private:
  const Lexeme& peek(size_t ahead = 0) const { return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)]; }

  /// Shows the tag as far as it was understood.
  [[noreturn]] void refuse() const {
    require(peek().kind != Kind::kEnd, "an if or a for is not closed");
    size_t first = at_;
    while (first > 0 && !(lexemes_[first].kind == Kind::kSymbol && lexemes_[first].text.starts_with('{'))) --first;
    std::string tag = lexemes_[first].text;
    for (size_t i = first + 1; i <= at_; ++i) tag += " " + lexemes_[i].text;
    fail("{} is not supported in {}", quote(peek().text), quote(tag));
  }

  bool sees(Words words, size_t ahead = 0) const {
    const Lexeme& next = peek(ahead);
    return (next.kind == Kind::kName || next.kind == Kind::kSymbol) && std::ranges::count(words, next.text) > 0;
  }

  bool accept(std::string_view word) {
    const bool found = sees({word});
    at_ += found ? 1 : 0;
    return found;
  }

  void expect(Words words) {
    for (const std::string_view word : words) {
      if (!accept(word)) refuse();
    }
  }

  std::string take(Kind kind) {
    if (peek().kind != kind) refuse();
    return lexemes_[at_++].text;
  }

  template <class Result>
  Result nested(Result (Parser::*rule)()) {
    require(++depth_ <= kMaxDepth, "it nests deeper than {} levels", kMaxDepth);
    Result result = (this->*rule)();
    --depth_;
    return result;
  }

  /// Parses a block, up to the end of the template or to the keyword of the tag that closes the block.
  Statement block() {
    std::vector<Statement> statements;
    while (peek().kind != Kind::kEnd) {
      if (peek().kind == Kind::kText) {
        statements.push_back(print(constant(Value(take(Kind::kText)))));
      } else if (accept("{{")) {
        statements.push_back(print(expression()));
        expect({"}}"});
      } else {
        expect({"{%"});
        if (sees({"elif", "else", "endif", "endfor", "endgeneration"})) break;
        statements.push_back(nested(&Parser::statement));
        expect({"%}"});
      }
    }
    return [statements = std::move(statements)](Rendering& state) {
      for (const Statement& each : statements) each(state);
    };
  }

  Statement body() {
    expect({"%}"});
    return block();
  }

  Statement statement() {
    if (accept("if")) return branches();
    if (accept("for")) return loop();
    if (accept("generation")) {
      Statement inner = body();
      expect({"endgeneration"});
      return [inner = std::move(inner)](Rendering& state) {
        state.scopes.emplace_back();
        inner(state);
        state.scopes.pop_back();
      };
    }
    expect({"set"});
    const std::string name = take(Kind::kName);
    expect({"="});
    return [name, value = expression()](Rendering& state) { state.scopes.back()[name] = value(state); };
  }

  Statement branches() {
    std::vector<std::pair<Expression, Statement>> cases;
    do {
      Expression condition = disjunction();
      cases.emplace_back(std::move(condition), body());
    } while (accept("elif"));
    if (accept("else")) cases.emplace_back(constant(Value(true)), body());
    expect({"endif"});
    return [cases = std::move(cases)](Rendering& state) {
      const auto chosen = std::ranges::find_if(cases, [&](const auto& each) { return each.first(state).truth(); });
      if (chosen != cases.end()) chosen->second(state);
    };
  }

  Statement loop() {
    const std::string name = take(Kind::kName);
    const bool unpacks = sees({","});
    while (accept(",")) take(Kind::kName);
    expect({"in"});
    Expression items = disjunction();
    if (unpacks) items = unsupported("a loop with several variables");
    Statement inner = body();
    expect({"endfor"});
    return [name, items = std::move(items), inner = std::move(inner)](Rendering& state) {
      run_loop(state, name, items(state), inner);
    };
  }

  Expression expression() { return nested(&Parser::conditional); }

  Expression conditional() {
    Expression value = disjunction();
    if (!accept("if")) return value;
    Expression condition = disjunction();
    Expression otherwise = accept("else") ? expression() : constant(Value());
    return [value = std::move(value), condition = std::move(condition), otherwise = std::move(otherwise)](
               const Rendering& state) { return condition(state).truth() ? value(state) : otherwise(state); };
  }

  /// Parses operands of the next level of precedence, and joins them from the left.
  Expression chain(Words operations, Expression (Parser::*operand)()) {
    Expression left = (this->*operand)();
    while (sees(operations)) {
      const std::string operation = take(peek().kind);
      left = join(std::move(left), operation, (this->*operand)());
    }
    return left;
  }

  static Expression join(Expression left, const std::string& operation, Expression right) {
    return [left = std::move(left), operation, right = std::move(right)](const Rendering& state) {
      const Value first = left(state);
      if (operation != "or" && operation != "and") return first.apply(operation, right(state));
      return first.truth() == (operation == "or") ? first : right(state);
    };
  }

  Expression disjunction() { return chain({"or"}, &Parser::conjunction); }
  Expression conjunction() { return chain({"and"}, &Parser::negation); }

  Expression negation() {
    if (!accept("not")) return comparison();
    return [value = nested(&Parser::negation)](const Rendering& state) { return Value(!value(state).truth()); };
  }

  Expression comparison() {
    Expression left = sum();
    const bool negated = sees({"in"}, 1) && accept("not");
    if (!sees({"==", "!=", "<", ">", "<=", ">=", "in"})) return left;
    const std::string operation = (negated ? "not " : "") + take(peek().kind);
    return join(std::move(left), operation, sum());
  }

  Expression sum() { return chain({"+", "-"}, &Parser::concatenation); }
  Expression concatenation() { return chain({"~"}, &Parser::remainder); }
  Expression remainder() { return chain({"%"}, &Parser::filtered); }

  Expression filtered() {
    Expression value = accept("-") ? join(constant(Value(int64_t{0})), "-", subscripted()) : subscripted();
    while (sees({"|", "is"})) {
      const bool is_test = take(peek().kind) == "is";
      const bool negated = is_test && accept("not");
      const std::string name = take(Kind::kName);
      value = [value = std::move(value), is_test, negated, name](const Rendering& state) {
        return is_test ? Value(value(state).test(name) != negated) : value(state).filter(name);
      };
      if (accept("(") && !items(")").empty()) value = unsupported(quote(name) + " with arguments");
    }
    return value;
  }

  Expression subscripted() {
    if (sees({"loop"}) && !sees({"index", "index0", "first", "last", "length"}, 2)) {
      fail("loop.{} is not supported", peek(2).text);
    }
    Expression value = primary();
    while (sees({".", "["})) value = accept(".") ? attribute(std::move(value)) : subscript(std::move(value));
    return value;
  }

  static Expression look_up(Expression object, Expression key) {
    return [object = std::move(object), key = std::move(key)](const Rendering& state) {
      return object(state).at(key(state));
    };
  }

  Expression attribute(Expression object) {
    const std::string name = take(Kind::kName);
    if (accept("(")) return call_method(std::move(object), name, items(")"));
    return look_up(std::move(object), constant(Value(name)));
  }

  Expression subscript(Expression object) {
    expect({"["});
    Expression begin = sees({":"}) ? constant(Value()) : expression();
    if (accept("]")) return look_up(std::move(object), std::move(begin));
    expect({":"});
    Expression end = sees({"]"}) ? constant(Value()) : expression();
    expect({"]"});
    return [object = std::move(object), begin = std::move(begin), end = std::move(end)](const Rendering& state) {
      return object(state).slice(begin(state), end(state));
    };
  }

  /// Parses the elements of a list, or a call's arguments.
  std::vector<Expression> items(std::string_view end) {
    std::vector<Expression> found;
    while (!accept(end)) {
      const bool named = sees({"="}, 1);
      at_ += named ? 2 : 0;
      found.push_back(expression());
      if (named) found.back() = unsupported("a named argument");
      if (!sees({end})) expect({","});
    }
    return found;
  }

  Expression primary() {
    if (peek().kind == Kind::kNumber) return constant(Value(std::stol(take(Kind::kNumber))));
    if (peek().kind == Kind::kString) return constant(Value(take(Kind::kString)));
    if (accept("(")) {
      Expression inner = expression();
      expect({")"});
      return inner;
    }
    if (accept("[")) {
      return [elements = items("]")](const Rendering& state) {
        List list(elements.size());
        std::ranges::transform(elements, list.begin(), [&](const Expression& each) { return each(state); });
        return Value(std::move(list));
      };
    }
    if (accept("true") || accept("True")) return constant(Value(true));
    if (accept("false") || accept("False")) return constant(Value(false));
    if (accept("none") || accept("None")) return constant(Value(None()));
    const std::string name = take(Kind::kName);
    return accept("(") ? call(name, items(")")) : variable(name);
  }

  std::vector<Lexeme> lexemes_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace

Template::Template(std::string_view source) {
  require(source.size() <= kMaxTemplateBytes, "it is longer than {}", format_bytes(kMaxTemplateBytes));
  body_ = Parser(source).parse();
}

std::string Template::render(Dict variables, const std::tm& today) const {
  // A template may ask whether these functions are defined.
  for (const char* function : {"strftime_now", "raise_exception"}) variables.emplace(function, true);
  Rendering state{.today = today};
  state.scopes.push_back(std::move(variables));
  body_(state);
  return std::move(state.output);
}

}  // namespace fsdp::data::jinja
