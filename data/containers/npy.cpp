#include "data/containers/npy.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

/// The header is a Python dictionary: {'descr': '<u2', 'fortran_order': False, 'shape': (1000,), }
struct NpyHeader {
  NpyHeader(std::string_view bytes, const std::string& name) {
    constexpr size_t kVersionAt = 6, kLengthAt = 8, kLongestPreamble = 12;
    require(bytes.starts_with(kNpyMagic), "{} is not a .npy file. Write it with numpy.save, or leave out --format",
            name);
    require(bytes.size() >= kLongestPreamble, "{} ends within its header. Write or fetch it again", name);
    const size_t length_bytes = bytes[kVersionAt] == 1 ? 2 : 4;
    uint32_t length = 0;
    std::memcpy(&length, &bytes[kLengthAt], length_bytes);
    size_bytes = kLengthAt + length_bytes + length;
    require(size_bytes <= bytes.size(), "{} ends within its header. Write or fetch it again", name);
    text = bytes.substr(kLengthAt + length_bytes, length);
  }

  /// Returns what lies between `open` and `close` after `key`, or nothing if the key has another kind of value.
  std::optional<std::string_view> find(std::string_view key, char open, char close) const {
    const size_t at = text.find(key);
    const size_t begin = at == text.npos ? at : text.find_first_not_of(": ", at + key.size());
    if (begin == text.npos || text[begin] != open) return {};
    const size_t end = text.find(close, begin + 1);
    return end == text.npos ? std::nullopt : std::optional(text.substr(begin + 1, end - begin - 1));
  }

  std::string_view text;
  size_t size_bytes;
};

/// Returns the size of a token in bytes.
int width_of_dtype(std::string_view dtype, const std::string& name) {
  constexpr std::string_view kRemedy = "Save token ids with numpy.save(path, ids.astype('uint32'))";
  require(!dtype.ends_with('O'),
          "{} holds pickled Python objects, as rows of uneven lengths become. Join them with numpy.concatenate, or "
          "write them as records with \"input_ids\"",
          name);
  const bool is_integer = dtype.size() == 3 && (dtype[1] == 'u' || dtype[1] == 'i') &&
                          std::string_view("1248").find(dtype[2]) != std::string_view::npos;
  require(is_integer, "{} holds {} of dtype {}, and tokens are integers. {}", name,
          dtype.find('f') == 1 ? "floats" : "values", quote(dtype), kRemedy);
  require(dtype[0] != '>', "{} is big-endian. {}", name, kRemedy);
  return dtype[2] - '0';
}

/// Axes of length 1 do not count. Others are refused, since rows may be samples with padding.
uint64_t count_npy_values(std::string_view shape, const std::string& name) {
  uint64_t count = 1;
  for (size_t at = 0; (at = shape.find_first_not_of(", L", at)) != shape.npos;) {
    uint64_t length = 0;
    const auto [end, error] = std::from_chars(shape.data() + at, shape.data() + shape.size(), length);
    require(error == std::errc(), "the header of {} is damaged. Write or fetch it again", name);
    require(count == 1 || length == 1,
            "{} has the shape ({}), and its rows may be padded samples or pieces of one text. For one text, save "
            "array.reshape(-1). For samples, write each row without its padding as a record with \"input_ids\"",
            name, shape);
    count *= length;
    at = end - shape.data();
  }
  return count;
}

/// Read as unsigned, a negative token of a narrow type could lie within a vocabulary.
template <class Token>
void refuse_negative_tokens(const SharedBytes& tokens, const std::string& name) {
  const std::span values = tokens.values<Token>();
  const auto negative = std::ranges::find_if(values, [](Token token) { return token < 0; });
  if (negative == values.end()) return;
  fail("{} has the negative token {} at position {}. Save the ids alone, in a type that holds them, such as uint32",
       name, int{*negative}, negative - values.begin());
}

}  // namespace

TokenStream parse_npy(const SharedBytes& file, const std::string& name) {
  const NpyHeader header(file.text(), name);
  require(!header.find("'descr'", '[', ']'), "{} holds a structured array. Save the field with the token ids alone",
          name);
  const auto dtype = header.find("'descr'", '\'', '\''), shape = header.find("'shape'", '(', ')');
  require(dtype && shape && header.size_bytes % sizeof(int64_t) == 0,
          "the header of {} is damaged. Write or fetch it again", name);
  const int width = width_of_dtype(*dtype, name);
  const uint64_t count = count_npy_values(*shape, name);
  const SharedBytes tokens = file.slice(header.size_bytes);
  require(tokens.size() % width == 0 && tokens.size() / width == count,
          "{} has {} bytes after its header, which promises {} tokens of {} bytes each. Write or fetch it again", name,
          tokens.size(), count, width);
  if (dtype->ends_with("i1")) refuse_negative_tokens<int8_t>(tokens, name);
  if (dtype->ends_with("i2")) refuse_negative_tokens<int16_t>(tokens, name);
  return {tokens, width, name};
}

}  // namespace fsdp::data
