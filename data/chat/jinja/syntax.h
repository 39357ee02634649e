// A parsed template.
#pragma once

#include "data/chat/jinja/builtins.h"
#include "data/chat/jinja/operators.h"

namespace fsdp::data::jinja {

struct Expression {
  /// Each comment lists the operands.
  enum class Kind : uint8_t {
    kConstant,
    kVariable,
    kList,         // The items.
    kTuple,        // The items.
    kDict,         // Each key, and then its value.
    kAttribute,    // The value that has the attribute `name`.
    kItem,         // The value, and the key.
    kSlice,        // The value, and the begin, end and step.
    kCall,         // The function, and the arguments.
    kFilter,       // The subject, and the arguments.
    kTest,         // The subject, and the arguments.
    kKeyword,      // The value of the argument `name`.
    kSpread,       // The list of a *arguments.
    kSpreadNamed,  // The dict of a **arguments.
    kBlockText,    // None. It stands for what the body of a filter block or a set block writes.
    kNot,          // The value.
    kAnd,          // The two sides.
    kOr,           // The two sides.
    kSign,         // The number.
    kCalculation,  // The two sides.
    kComparison,   // Two or more values, with one of `operators` between each and the next.
    kConditional,  // The value if true, the condition, and perhaps the value if false.
  };

  Kind kind;
  std::vector<Expression> operands{};
  std::string name{};
  std::vector<Operator> operators{};
  Value constant{};
  std::unique_ptr<Text> literal{};  // A constant string borrows this.
  Builtin filter = nullptr;         // As in Jinja, an unknown filter or test is an error only if it is reached.
  Test test = nullptr;
  int height = 1;
};

struct Statement;
using Body = std::vector<Statement>;

struct Parameter {
  std::string name;
  std::optional<Expression> usual;
};

struct Statement {
  /// Each comment lists the expressions, and then the bodies.
  enum class Kind : uint8_t {
    kPrint,       // The value. Text outside tags is a constant.
    kIf,          // The conditions. A body for each, and perhaps that of the else.
    kFor,         // The target, the items, and perhaps a condition. The body, and perhaps that of the else.
    kSet,         // The target, and the value. The body, if it is a set block.
    kFilter,      // The filters. The body.
    kWith,        // Each target, and then its value. The body.
    kMacro,       // None. The body.
    kCallBlock,   // The call. The body, which the macro gets as `caller`.
    kGeneration,  // None. The body.
    kBreak,
    kContinue,
  };

  Kind kind;
  int line;
  std::vector<Expression> expressions{};
  std::vector<Body> bodies{};

  // These are for macros and call blocks.
  std::string name{};
  std::vector<Parameter> parameters{};
  bool takes_varargs = false, takes_kwargs = false;
};

/// Throws, with the line, if the syntax is wrong or is not supported.
Body parse(std::string_view source);

}  // namespace fsdp::data::jinja
