#include "data/tokenizer/stages.h"

#include <algorithm>

#include "fsdp/core/format.h"

namespace fsdp::data::stages {
namespace {

constexpr size_t kMaxSteps = 16;
constexpr size_t kMaxInsertedBytes = 16;

/// Returns the enumerator that has the same place in its enumeration as `name` has in `names`.
template <class Enum>
Enum named(std::string_view name, std::initializer_list<std::string_view> names, std::string_view what) {
  const auto* found = std::ranges::find(names, name);
  require(found != names.end(), "it has the {} {}", what, quote(name));
  return static_cast<Enum>(found - names.begin());
}

Pattern pattern_of(const Json& step) {
  const Json& pattern = field(step, "pattern");
  return pattern.contains("Regex") ? Pattern(text(pattern, "Regex")) : Pattern::literal(text(pattern, "String"));
}

const std::string& inserted_text(const Json& step, const char* key) {
  const std::string& inserted = text(step, key);
  require(inserted.size() <= kMaxInsertedBytes, "it inserts {}, which is longer than {} bytes", quote(inserted),
          kMaxInsertedBytes);
  return inserted;
}

Normalizer read_normalizer(const std::string& type, const Json& step) {
  if (type == "Prepend") return Prepend{inserted_text(step, "prepend")};
  if (type == "Replace") return Replace{pattern_of(step), inserted_text(step, "content")};
  return named<NormalForm>(type, {"NFC", "NFD", "NFKC", "NFKD"}, "normalizer");
}

/// Older files have add_prefix_space in place of a prepend_scheme.
Metaspace read_metaspace(const Json& step) {
  Metaspace metaspace{text(step, "replacement")};
  require(!metaspace.mark.empty() && character_start(metaspace.mark, metaspace.mark.size() - 1) == 0,
          "its Metaspace has the replacement {}, which is not one character", quote(metaspace.mark));
  if (!field(step, "prepend_scheme").is_null()) {
    metaspace.prepends =
        named<Metaspace::Prepends>(text(step, "prepend_scheme"), {"never", "first", "always"}, "prepend_scheme");
  }
  if (!flag(step, "add_prefix_space", true)) metaspace.prepends = Metaspace::Prepends::kNever;
  return metaspace;
}

void read_pre_tokenizer(const std::string& type, const Json& step, TokenizerSpec& spec) {
  require(!spec.byte_level, "it has the pre-tokenizer {} after ByteLevel", quote(type));
  std::vector<PreTokenizer>& steps = spec.pre_tokenizers;
  if (type == "ByteLevel") {
    spec.byte_level = true;
    if (flag(step, "add_prefix_space", true)) steps.emplace_back(Metaspace{" "});
    if (flag(step, "use_regex", true)) steps.emplace_back(Splitter{Pattern(kGpt2Words)});
  } else if (type == "Metaspace") {
    const Metaspace metaspace = read_metaspace(step);
    // The library tells the first piece by its offset, which a replacement at the start may move.
    for (const Normalizer& normalizer : spec.normalizers) {
      const auto* replace = std::get_if<Replace>(&normalizer);
      const bool is_safe = replace == nullptr || replace->content == " " || replace->content == metaspace.mark;
      require(is_safe || metaspace.prepends != Metaspace::Prepends::kFirst,
              "it has the prepend_scheme 'first' after a Replace that writes something other than a space");
    }
    steps.emplace_back(metaspace);
    if (flag(step, "split", true)) {
      steps.emplace_back(Splitter{Pattern::literal(metaspace.mark), Splitter::Behavior::kMergedWithNext});
    }
  } else if (type == "Digits") {
    steps.emplace_back(Splitter{Pattern(flag(step, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)")});
  } else {
    require(type == "Split", "it has the pre-tokenizer {}", quote(type));
    const auto behavior = named<Splitter::Behavior>(
        text(step, "behavior"), {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"},
        "Split behavior");
    steps.emplace_back(Splitter{pattern_of(step), behavior, flag(step, "invert", false)});
  }
}

/// Accepts the steps with which SentencePiece's vocabularies are decoded, in their order.
DecoderSpec read_decoder(const Json& stage) {
  DecoderSpec decoder{.joins_with_spaces = stage.is_null()};
  bool fused = false;
  for_each_step(stage, "decoders", [&](const std::string& type, const Json& step) {
    const bool is_first = decoder.space_mark.empty() && !decoder.byte_fallback && !fused;
    if (type == "Replace" && is_first && text(step, "content") == " " && field(step, "pattern").contains("String")) {
      decoder.space_mark = text(field(step, "pattern"), "String");
    } else if (type == "Metaspace" && is_first) {
      const Metaspace metaspace = read_metaspace(step);
      decoder.space_mark = metaspace.mark;
      if (metaspace.prepends != Metaspace::Prepends::kNever) decoder.strips = DecoderSpec::Strips::kMarksOfFirstToken;
    } else if (type == "ByteFallback" && !fused) {
      decoder.byte_fallback = true;
    } else if (type == "Strip" && fused && decoder.strips == DecoderSpec::Strips::kNothing &&
               text(step, "content") == " " && field(step, "start") == 1 && field(step, "stop") == 0) {
      decoder.strips = DecoderSpec::Strips::kFirstSpace;
    } else {
      require(type == "Fuse", "it has the decoder {}, and not as SentencePiece's tokenizers do", quote(type));
      fused = true;
    }
  });
  return decoder;
}

}  // namespace

void read(const Json& file, TokenizerSpec& spec) {
  for_each_step(field(file, "normalizer"), "normalizers", [&](const std::string& type, const Json& step) {
    require(spec.normalizers.size() < kMaxSteps, "it has more than {} normalizers", kMaxSteps);
    spec.normalizers.push_back(read_normalizer(type, step));
  });
  for_each_step(field(file, "pre_tokenizer"), "pretokenizers", [&](const std::string& type, const Json& step) {
    require(spec.pre_tokenizers.size() < kMaxSteps, "it has more than {} pre-tokenizers", kMaxSteps);
    read_pre_tokenizer(type, step, spec);
  });
  if (!spec.byte_level) {
    spec.decoder = read_decoder(field(file, "decoder"));
    return;
  }
  for_each_step(field(file, "decoder"), "decoders", [](const std::string& type, const Json& /*step*/) {
    require(type == "ByteLevel", "it has the decoder {} for a byte-level vocabulary", quote(type));
  });
}

}  // namespace fsdp::data::stages
