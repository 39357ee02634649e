#include "data/token_stream.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "io/text.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

/// llm.c's header is 256 int32s, of which these are the first.
struct Header {
  int32_t magic;
  int32_t version;
  uint32_t tokens;
};
constexpr size_t kHeaderBytes = 1024;
constexpr int32_t kMagicUInt16 = 20240520;
constexpr int32_t kMagicUInt32 = 20240801;

Header header_of(std::string_view bytes) {
  Header header{};
  if (bytes.size() >= sizeof header) std::memcpy(&header, bytes.data(), sizeof header);
  return header;
}

/// Copies tokens, up to the first that is outside the vocabulary. Returns its index and its value, if there is one.
template <class Token>
std::optional<std::pair<size_t, uint64_t>> widen(const std::byte* from, std::span<int32_t> to, uint64_t vocabulary) {
  const auto* tokens = reinterpret_cast<const Token*>(from);
  for (size_t i = 0; i < to.size(); ++i) {
    if (tokens[i] >= vocabulary) return std::pair<size_t, uint64_t>(i, tokens[i]);
    to[i] = static_cast<int32_t>(tokens[i]);
  }
  return {};
}

/// Returns true if the file reads as pairs of a low and a high `Half` of wider tokens. No vocabulary reaches 2^22, so
/// high halves are tiny beside low ones, whereas true tokens are alike at even and odd places.
template <class Half>
bool looks_like_halves(const SharedBytes& file) {
  constexpr size_t kMostHalves = size_t{1} << 16;
  constexpr uint64_t kHighLimit = 64, kLowOverHigh = 8, kLeastEvidence = 64;
  const std::span halves = file.values<Half>().first(std::min(file.size() / sizeof(Half), kMostHalves));
  uint64_t low = 0, high = 0;
  for (size_t i = 0; i + 1 < halves.size(); i += 2) {
    if (halves[i + 1] == static_cast<Half>(-1)) continue;  // A negative number, such as the label -100.
    if (halves[i + 1] >= kHighLimit) return false;
    low += halves[i];
    high += halves[i + 1];
  }
  return halves.size() >= 4 && low >= kLeastEvidence && low > kLowOverHigh * high;
}

}  // namespace

TokenStream::TokenStream(SharedBytes bytes, int width, std::string name)
    : parts_{{std::move(bytes), width, name}}, size_(parts_.front().size()), name_(std::move(name)) {
  require(size() > 0, "{} is empty. Give a file with data in it", name_);
}

TokenStream::TokenStream(std::vector<int32_t> tokens, std::string name)
    : TokenStream(SharedBytes::adopt(std::move(tokens)), sizeof(int32_t), std::move(name)) {}

bool TokenStream::has_header(std::string_view bytes) {
  const int32_t magic = header_of(bytes).magic;
  return magic == kMagicUInt16 || magic == kMagicUInt32;
}

TokenStream TokenStream::parse(const SharedBytes& file, const std::string& name, std::optional<int> width) {
  const size_t bytes = file.size();
  if (!has_header(file.text())) {
    refuse_packed_file(file.text(), name);
    if (!width && looks_like_halves<uint16_t>(file)) {
      const char* likely = looks_like_halves<uint32_t>(file) ? "int64" : "uint32";
      fail(
          "{} has no header, and every second uint16 in it is tiny, as if its tokens were int32 or int64. Say which "
          "they are: probably --format {}, or else --format uint16",
          name, likely);
    }
    require(width || bytes % 2 == 0,
            "{} has no header, so it should be uint16 tokens, but it has an odd number of bytes ({}). "
            "Write it again, or if it is text, add --format text",
            name, bytes);
    require(bytes % width.value_or(2) == 0,
            "{} has {} bytes, which is no whole number of tokens of {} bytes. Check --format, or write it again", name,
            bytes, width.value_or(2));
    return {file, width.value_or(2), name};
  }
  const Header header = header_of(file.text());
  const bool narrow = header.magic == kMagicUInt16;
  const int stored_width = narrow ? 2 : 4;
  require(header.version == (narrow ? 1 : 7), "{} has version {} of llm.c's header, and only {} is known", name,
          header.version, narrow ? 1 : 7);
  const size_t expected = kHeaderBytes + size_t{header.tokens} * stored_width;
  require(bytes == expected, "{} has {} bytes, but the {} tokens in its header need {}. Write or fetch it again", name,
          bytes, header.tokens, expected);
  return {file.slice(kHeaderBytes), stored_width, name};
}

TokenStream TokenStream::join(std::span<const TokenStream> streams, std::string name) {
  TokenStream all = streams.front();
  for (const TokenStream& stream : streams.subspan(1)) {
    all.parts_.insert(all.parts_.end(), stream.parts_.begin(), stream.parts_.end());
    all.size_ += stream.size_;
  }
  all.name_ = std::move(name);
  return all;
}

bool TokenStream::may_change() const {
  return std::ranges::any_of(parts_, [](const Part& part) { return part.bytes.is_watched(); });
}

std::string TokenStream::fingerprint() const {
  uint64_t hash = derive_key(0, static_cast<uint64_t>(first_));
  for (const Part& part : parts_) hash = derive_key(hash, fsdp::fingerprint(part.bytes.bytes()));
  return fmt::format("{} tokens with hash {:08x}", size_, hash >> 32);
}

TokenStream TokenStream::slice(int64_t first, int64_t count, std::string name) const {
  TokenStream part = *this;
  part.first_ += first;
  part.size_ = count;
  part.name_ = std::move(name);
  return part;
}

void TokenStream::Part::read(int64_t first, std::span<int32_t> tokens, int64_t vocabulary) const {
  bytes.require_unchanged();  // Reading past the end of a file that was cut short would be a crash.
  const std::byte* from = bytes.bytes().data() + first * width;
  const auto outside = width == 1   ? widen<uint8_t>(from, tokens, vocabulary)
                       : width == 2 ? widen<uint16_t>(from, tokens, vocabulary)
                       : width == 4 ? widen<uint32_t>(from, tokens, vocabulary)
                                    : widen<uint64_t>(from, tokens, vocabulary);
  bytes.require_unchanged();
  if (!outside) return;
  fail("token {} at position {} of {} is outside the model's vocabulary of {}. {}", outside->second,
       first + outside->first, name, vocabulary,
       width == 1 && !name.ends_with(".npy") ? "Text is read as bytes, which needs a vocabulary of 256"
                                             : "Tokenize the data with this model's tokenizer");
}

void TokenStream::read(int64_t first, std::span<int32_t> tokens, int64_t vocabulary) const {
  require(first >= 0 && first + std::ssize(tokens) <= size(), "{} has no tokens {} to {}", name_, first,
          first + std::ssize(tokens));
  first += first_;
  for (const Part& part : parts_) {
    if (const int64_t count = std::min(part.size() - first, std::ssize(tokens)); count > 0) {
      part.read(first, tokens.first(count), vocabulary);
      tokens = tokens.subspan(count);
    }
    first = std::max<int64_t>(first - part.size(), 0);
  }
}

void TokenStream::check(int64_t first, int64_t count, int64_t vocabulary) const {
  const auto always_fits = [&](const Part& part) { return part.width <= 2 && vocabulary >= 1 << (8 * part.width); };
  if (std::ranges::all_of(parts_, always_fits)) return;
  std::vector<int32_t> piece(size_t{1} << 16);
  for (int64_t done = 0; done < count; done += std::ssize(piece)) {
    read(first + done, std::span(piece).first(std::min(std::ssize(piece), count - done)), vocabulary);
  }
}

}  // namespace fsdp::data
