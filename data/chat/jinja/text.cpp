#include "data/chat/jinja/text.h"

#include <algorithm>

#include "data/chat/jinja/limits.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data::jinja {

void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes) fail("a text grows past the limit of {}", format_bytes(kMaxTextBytes));
}

void Text::append(std::string_view bytes, Origin origin) {
  check_text_size(footprint() + bytes.size());
  if (origin != kTemplateOrigin) add_span(size(), size() + bytes.size(), origin);
  bytes_ += bytes;
}

void Text::append(const Text& other, size_t begin, size_t end) {
  check_text_size(footprint() + end - begin);
  auto span = std::ranges::partition_point(other.spans_, [&](const Span& each) { return each.end < begin; });
  for (; span != other.spans_.end() && span->begin <= end; ++span) {
    const size_t first = std::max<size_t>(span->begin, begin), last = std::min<size_t>(span->end, end);
    // A span that merely touches the part stays behind, unless one of the two is empty.
    if (first < last || span->begin == span->end || begin == end) {
      add_span(size() + first - begin, size() + last - begin, span->origin);
    }
  }
  bytes_.append(other.bytes_, begin, end - begin);
}

Text Text::substr(size_t begin, size_t end) const {
  Text part;
  part.append(*this, begin, end);
  part.is_markup = is_markup;
  return part;
}

Text Text::substr(std::string_view part) const {
  const auto begin = static_cast<size_t>(part.data() - bytes_.data());
  return substr(begin, begin + part.size());
}

void Text::add_span(size_t begin, size_t end, Origin origin) {
  if (!spans_.empty() && spans_.back().origin == origin && spans_.back().end == begin) {
    spans_.back().end = static_cast<uint32_t>(end);
  } else {
    spans_.push_back({static_cast<uint32_t>(begin), static_cast<uint32_t>(end), origin});
  }
}

}  // namespace fsdp::data::jinja
