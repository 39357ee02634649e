// The part of Jinja that chat templates use, with the settings that transformers gives it. Running a model's own
// template is the only way to be sure of its system prompt and white space. Whatever is outside that part throws, by
// name: syntax when it is parsed, and filters and functions when they are reached.
#pragma once

#include <ctime>
#include <functional>

#include "data/chat/value.h"

namespace fsdp::data::jinja {

inline constexpr size_t kMaxTemplateBytes = size_t{64} << 10;

struct Rendering;

/// A parsed template, which threads may share.
class Template {
 public:
  explicit Template(std::string_view source);

  /// `today` is what strftime_now formats.
  std::string render(Dict variables, const std::tm& today) const;

 private:
  std::function<void(Rendering&)> body_;
};

}  // namespace fsdp::data::jinja
