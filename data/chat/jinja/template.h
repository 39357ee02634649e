// The Jinja that chat templates use, with the settings that transformers gives it: the immutable sandbox, trim_blocks,
// lstrip_blocks, loop controls, generation blocks, and its own tojson, raise_exception and strftime_now. Whatever is
// not implemented throws, by name: syntax when it is parsed, and filters, tests and methods when they are reached.
#pragma once

#include <ctime>

#include "data/chat/jinja/value.h"

namespace fsdp::data::jinja {

struct Statement;

/// A parsed template, which threads may share.
class Template {
 public:
  explicit Template(std::string_view source);

  /// `today` is what strftime_now formats. The result says which of its parts came from which of the variables' data.
  Text render(const Dict& variables, const std::tm& today, Budget& budget) const;

 private:
  std::shared_ptr<const std::vector<Statement>> body_;
};

}  // namespace fsdp::data::jinja
