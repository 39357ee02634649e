#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fsdp::data::jinja {

/// Says where a piece of text came from. Whoever renders a template numbers its data, from kFirstDataOrigin on.
using Origin = uint32_t;
inline constexpr Origin kTemplateOrigin = 0;
/// Empty spans with these origins stand at the two ends of what a generation block wrote.
inline constexpr Origin kGenerationBegin = 1, kGenerationEnd = 2;
inline constexpr Origin kFirstDataOrigin = 3;

struct Span {
  uint32_t begin, end;
  Origin origin;
};

/// A string that remembers which of its bytes came from which data, through whatever a template does to it. That is how
/// a marker that the template wrote is told from the same letters in someone's message.
class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes, Origin origin = kTemplateOrigin) { append(bytes, origin); }

  std::string_view view() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  /// Returns the parts that are not the template's own, in order. Empty data leaves an empty span, to show its place.
  std::span<const Span> spans() const { return spans_; }
  /// Returns the bytes that it takes in memory.
  size_t footprint() const { return bytes_.size() + spans_.size() * sizeof(Span); }

  /// These throw if the result is larger than kMaxTextBytes.
  void append(std::string_view bytes, Origin origin = kTemplateOrigin);
  void append(const Text& other) { append(other, 0, other.size()); }
  void append(const Text& other, size_t begin, size_t end);

  Text substr(size_t begin, size_t end) const;
  /// `part` lies within view().
  Text substr(std::string_view part) const;

  /// Appends what `convert` makes of each run of `other` that has one origin.
  template <class Convert>
  void append_converted(const Text& other, const Convert& convert) {
    size_t done = 0;
    for (const Span& span : other.spans_) {
      append(convert(other.view().substr(done, span.begin - done)));
      append(convert(other.view().substr(span.begin, span.end - span.begin)), span.origin);
      done = span.end;
    }
    append(convert(other.view().substr(done)));
  }

  /// Jinja's `safe` filter sets this. Adding plain text to such markup escapes the plain text for HTML.
  bool is_markup = false;

 private:
  void add_span(size_t begin, size_t end, Origin origin);

  std::string bytes_;
  std::vector<Span> spans_;
};

/// Throws if a text of that size is past the limit.
void check_text_size(size_t bytes);

}  // namespace fsdp::data::jinja
