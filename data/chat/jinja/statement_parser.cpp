#include "data/chat/jinja/expression_parser.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {
namespace {

class StatementParser {
 public:
  explicit StatementParser(std::string_view source) : in_(lex(source)) {}

  /// Parses up to the tag that starts with one of `ends`, and leaves that word to be taken. With no `ends`, it parses
  /// the whole template.
  Body body(std::initializer_list<std::string_view> ends) {
    const ExpressionParser::Nested nested(in_);
    const int first_line = in_.peek().line;
    Body statements;
    while (in_.peek().kind != Lexeme::Kind::kEnd) {
      Statement statement{.kind = Statement::Kind::kPrint, .line = in_.peek().line};
      if (in_.peek().kind == Lexeme::Kind::kText) {
        statement.expressions.push_back(ExpressionParser::string_constant(in_.take().text));
      } else if (in_.skip("{{")) {
        statement.expressions.push_back(in_.expressions());
        in_.expect("}}");
      } else {
        in_.expect("{%");
        if (std::ranges::any_of(ends, [&](std::string_view end) { return in_.sees(end); })) return statements;
        read_tag(statement);
        in_.expect("%}");
      }
      statements.push_back(std::move(statement));
    }
    if (ends.size() > 0) fail("line {}: a block is not closed with '{}'", first_line, *std::rbegin(ends));
    return statements;
  }

 private:
  void read_tag(Statement& statement) {
    using enum Statement::Kind;
    const std::string word = in_.take_name();
    if (word == "if") return read_if(statement);
    if (word == "for") return read_for(statement);
    if (word == "set") return read_set(statement);
    if (word == "with") return read_with(statement);
    if (word == "macro" || word == "call") return read_macro(statement, word == "macro" ? kMacro : kCallBlock);
    if (word == "filter") {
      statement.kind = kFilter;
      statement.expressions.push_back(in_.filters({.kind = Expression::Kind::kBlockText}));
      return add_last_body(statement, "endfilter");
    }
    if (word == "generation") {
      statement.kind = kGeneration;
      return add_callable_body(statement, "endgeneration");
    }
    if (word == "break" || word == "continue") {
      require(in_loop_, "line {}: '{}' is outside a loop", statement.line, word);
      statement.kind = word == "break" ? kBreak : kContinue;
      return;
    }
    const bool closes = word.starts_with("end") || word == "else" || word == "elif";
    fail("line {}: the tag '{}' {}", statement.line, word, closes ? "matches no open block" : "is not supported");
  }

  void add_body(Statement& statement, std::initializer_list<std::string_view> ends) {
    in_.skip(":");
    in_.expect("%}");
    statement.bodies.push_back(body(ends));
  }

  void add_last_body(Statement& statement, std::string_view end) {
    add_body(statement, {end});
    in_.expect(end);
  }

  /// Jinja makes a function of such a body, so it cannot leave a loop that is around it.
  void add_callable_body(Statement& statement, std::string_view end) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    add_last_body(statement, end);
    in_loop_ = was_in_loop;
  }

  void read_if(Statement& statement) {
    statement.kind = Statement::Kind::kIf;
    do {
      statement.expressions.push_back(in_.expressions(/*conditionals=*/false));
      add_body(statement, {"elif", "else", "endif"});
    } while (in_.skip("elif"));
    if (in_.skip("else")) add_body(statement, {"endif"});
    in_.expect("endif");
  }

  void read_for(Statement& statement) {
    statement.kind = Statement::Kind::kFor;
    statement.expressions.push_back(in_.targets());
    in_.expect("in");
    statement.expressions.push_back(in_.expressions(/*conditionals=*/false));
    if (in_.skip("if")) statement.expressions.push_back(in_.expression());
    require(!in_.sees("recursive"), "line {}: 'recursive' loops are not supported", statement.line);
    const bool was_in_loop = std::exchange(in_loop_, true);
    add_body(statement, {"else", "endfor"});
    in_loop_ = was_in_loop;
    if (in_.skip("else")) add_body(statement, {"endfor"});
    in_.expect("endfor");
  }

  void read_set(Statement& statement) {
    statement.kind = Statement::Kind::kSet;
    statement.expressions.push_back(in_.targets());
    if (in_.skip("=")) return statement.expressions.push_back(in_.expressions());
    Expression text{.kind = Expression::Kind::kBlockText};
    statement.expressions.push_back(in_.skip("|") ? in_.filters(std::move(text)) : std::move(text));
    add_last_body(statement, "endset");
  }

  void read_with(Statement& statement) {
    statement.kind = Statement::Kind::kWith;
    while (!in_.sees("%}")) {
      if (!statement.expressions.empty()) in_.expect(",");
      statement.expressions.push_back(in_.targets());
      in_.expect("=");
      statement.expressions.push_back(in_.expression());
    }
    add_last_body(statement, "endwith");
  }

  void read_macro(Statement& statement, Statement::Kind kind) {
    const bool is_macro = kind == Statement::Kind::kMacro;
    statement.kind = kind;
    statement.name = is_macro ? in_.take_name() : "caller";
    if (is_macro || in_.sees("(")) read_parameters(statement);
    if (!is_macro) {
      statement.expressions.push_back(in_.expression());
      require(statement.expressions[0].kind == Expression::Kind::kCall, "line {}: a call block needs a call",
              statement.line);
    }
    const size_t begin = in_.position();
    add_callable_body(statement, is_macro ? "endmacro" : "endcall");
    // A macro takes further arguments only if it reads them.
    const auto reads = [&](std::string_view name) {
      return in_.took_name(name, begin) && find_named(statement.parameters, name) == nullptr;
    };
    statement.takes_varargs = reads("varargs");
    statement.takes_kwargs = reads("kwargs");
  }

  void read_parameters(Statement& statement) {
    in_.expect("(");
    while (!in_.skip(")")) {
      Parameter& parameter = statement.parameters.emplace_back(Parameter{in_.take_name(), {}});
      if (in_.skip("=")) parameter.usual = in_.expression();
      if (!in_.sees(")")) in_.expect(",");
    }
  }

  ExpressionParser in_;
  bool in_loop_ = false;
};

}  // namespace

Body parse(std::string_view source) { return StatementParser(source).body({}); }

}  // namespace fsdp::data::jinja
