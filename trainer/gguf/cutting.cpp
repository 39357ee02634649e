#include "trainer/gguf/cutting.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::gguf {
namespace {

using data::AddedToken;
using data::Metaspace;
using data::Splitter;
using data::TokenizerSpec;

struct KnownPatterns {
  std::string_view name;
  std::vector<std::string> patterns;
  bool ignore_merges;
};

std::vector<KnownPatterns> known_patterns() {
  const std::string gpt2(data::kGpt2Words);
  const auto gpt4 = [](std::string_view letters, std::string_view digits, std::string_view marks) {
    return fmt::format(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{}+|{}| ?[^\s\p{{L}}{}\p{{N}}]+[\r\n]*)"
                       R"(|\s*[\r\n]+|\s+(?!\S)|\s+)",
                       letters, digits, marks);
  };
  const std::string gpt4o = fmt::format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*)"
                                        R"(|\s*[\r\n]+|\s+(?!\S)|\s+)",
                                        R"([^\r\n\p{L}\p{N}]?)", R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])",
                                        R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
  return {{"gpt-2", {gpt2}, false},
          {"smollm", {R"(\p{N})", gpt2}, false},
          {"llama-bpe", {gpt4(R"(\p{L})", R"(\p{N}{1,3})", "")}, true},
          {"dbrx", {gpt4(R"(\p{L})", R"(\p{N}{1,3})", "")}, false},
          {"qwen2", {gpt4(R"(\p{L})", R"(\p{N})", "")}, false},
          {"qwen35", {gpt4(R"([\p{L}\p{M}])", R"(\p{N})", R"(\p{M})")}, false},
          {"tekken", {std::string(data::kTekkenWords)}, true},
          {"gpt-4o", {gpt4o}, false}};
}

/// ignore_merges makes no difference if the merges turn each token's own text into that token.
bool merges_reach_every_token(const TokenizerSpec& spec) {
  const data::Bpe bpe(spec);
  std::vector<int32_t> merged;
  return std::ranges::all_of(spec.vocabulary, [&](const data::Token& token) {
    merged.clear();
    bpe.merge(token.bytes, merged);
    return merged.size() <= 1 || std::ranges::count(spec.added, token.id, &AddedToken::id) > 0;
  });
}

std::string byte_level_name(const TokenizerSpec& spec) {
  // Qwen's tokenizers have NFC, which leaves nearly all text as it is.
  if (!spec.normalizers.empty() && spec.normalizers != std::vector<data::Normalizer>{data::NormalForm::kNfc}) {
    refuse_tokenizer("a normalizer other than NFC");
  }
  std::vector<std::string> patterns;
  for (const data::PreTokenizer& step : spec.pre_tokenizers) {
    const auto* split = std::get_if<Splitter>(&step);
    if (split == nullptr) refuse_tokenizer("add_prefix_space or Metaspace in a byte-level vocabulary");
    // A pattern that stands alone leaves nothing between its matches.
    const bool keeps_matches = split->behavior == Splitter::Behavior::kRemoved && split->invert;
    if (split->behavior != Splitter::Behavior::kIsolated && !(keeps_matches && spec.pre_tokenizers.size() == 1)) {
      refuse_tokenizer("a Split whose behavior is not Isolated");
    }
    patterns.push_back(split->pattern.expression());
  }
  if (patterns.empty() && spec.merges.empty() && !spec.ignore_merges) return "gpt-2";  // Any pattern will do for bytes.
  std::string name;
  for (const KnownPatterns& known : known_patterns()) {
    if (known.patterns != patterns) continue;
    name = known.name;
    if (known.ignore_merges == spec.ignore_merges) return name;
  }
  if (name.empty())
    refuse_tokenizer(patterns.empty() ? "no split pattern" : "the split pattern " + quote(patterns.back()));
  if (!merges_reach_every_token(spec))
    refuse_tokenizer(fmt::format("ignore_merges {} with its pattern", spec.ignore_merges));
  return name;
}

/// Returns where SentencePiece's kind of tokenizer puts a space before text. It must do nothing else but mark spaces.
Metaspace::Prepends space_scheme(const TokenizerSpec& spec) {
  const std::string mark(data::kSpaceMark);
  const data::Normalizer replace = data::Replace{data::Pattern::literal(" "), mark};
  if (spec.ignore_merges) refuse_tokenizer("ignore_merges in a vocabulary that is not byte-level");
  std::vector<data::PreTokenizer> steps = spec.pre_tokenizers;
  if (spec.normalizers.empty() && !steps.empty() && std::holds_alternative<Metaspace>(steps[0])) {
    const auto spans_words = [&](const data::Token& token) { return token.bytes.find(mark, 1) != std::string::npos; };
    if (std::ranges::none_of(spec.vocabulary, spans_words)) {
      std::erase(steps,
                 data::PreTokenizer(Splitter{data::Pattern::literal(mark), Splitter::Behavior::kMergedWithNext}));
    }
    if (steps.size() == 1 && std::get<Metaspace>(steps[0]).mark == mark) return std::get<Metaspace>(steps[0]).prepends;
  }
  // Gemma's splits at spaces, of which the normalizer has left none.
  std::erase(steps, data::PreTokenizer(Splitter{data::Pattern::literal(" "), Splitter::Behavior::kMergedWithPrevious}));
  if (!steps.empty()) refuse_tokenizer("a pre-tokenizer that splits text, in a vocabulary that is not byte-level");
  if (spec.normalizers == std::vector{replace}) return Metaspace::Prepends::kNever;
  if (spec.normalizers != std::vector<data::Normalizer>{data::Prepend{mark}, replace}) {
    refuse_tokenizer("normalizers that do more or less than mark spaces");
  }
  const auto token = std::ranges::find(spec.added, true, &AddedToken::normalized);
  if (token != spec.added.end())
    refuse_tokenizer(fmt::format("Prepend and the normalized token {}", quote(token->content)));
  return Metaspace::Prepends::kAlways;
}

/// Returns the added tokens, with the flags that llama.cpp will give them.
std::vector<AddedToken> flagged_by_llama_cpp(std::vector<AddedToken> tokens, bool as_phi3) {
  for (AddedToken& token : tokens) {
    token.lstrip = false;
    token.rstrip = as_phi3 && token.content != "<unk>" && token.content != "<s>" && token.content != "<|endoftext|>";
  }
  return tokens;
}

/// Returns a short chat as the model's template writes it, or nothing if it cannot.
std::string sample_chat(data::ModelTokenizer& model) {
  if (model.named_templates().empty()) return "";
  const OrderedJson messages = OrderedJson::parse(R"([{"role": "user", "content": "Hello"},
      {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Bye"}])");
  try {
    return data::render_chat(model.chat_template(), messages, OrderedJson::object(), true, {.tm_mday = 1});
  } catch (const Error&) {
    return "";
  }
}

std::vector<std::string> pieces_of(std::string_view text, const TokenizerSpec& spec) {
  std::vector<std::string> pieces{""};
  data::WordCutter(spec).cut(text, data::Place::kStart,
                             {.added_token = [&](int32_t /*id*/) { pieces.emplace_back(); },
                              .word = [&](std::string_view word) { pieces.back() += word; }});
  return pieces;
}

void choose_stripping(const TokenizerSpec& spec, std::string_view chat, Cutting& cutting) {
  const auto has = [&](std::string_view content) {
    return std::ranges::count(spec.added, content, &AddedToken::content) > 0;
  };
  const auto writes_chat = [&](bool as_phi3) {
    return pieces_of(chat, {.added = flagged_by_llama_cpp(spec.added, as_phi3)}) ==
           pieces_of(chat, {.added = spec.added});
  };
  cutting.strips_as_phi3 = has("<unk>") && has("<s>") && has("</s>") && has("<|endoftext|>") &&
                           (flagged_by_llama_cpp(spec.added, true) == spec.added || !writes_chat(false));
  const std::vector<AddedToken> theirs = flagged_by_llama_cpp(spec.added, cutting.strips_as_phi3);
  const auto differing = std::ranges::mismatch(spec.added, theirs).in1;
  if (differing == spec.added.end()) return;
  const std::string what =
      fmt::format("other rules than llama.cpp for stripping white space beside {}", quote(differing->content));
  if (!writes_chat(cutting.strips_as_phi3)) {
    refuse_tokenizer(what + ", and a chat template that writes white space beside such tokens");
  }
  cutting.warnings.push_back(fmt::format("the tokenizer has {}. Write no white space beside such tokens", what));
}

/// llama.cpp adds a space either everywhere or nowhere, and Metaspace lies in between. A chat model gets what is right
/// for its template, and any other what is right for plain text.
void choose_spaces(const TokenizerSpec& spec, std::string_view chat, Cutting& cutting) {
  cutting.adds_space = space_scheme(spec) != Metaspace::Prepends::kNever;
  if (!cutting.adds_space || !spec.normalizers.empty()) return;
  const auto writes_chat = [&](std::string_view prefix) {
    const std::vector<data::Normalizer> steps{
        data::Prepend{std::string(prefix)}, data::Replace{data::Pattern::literal(" "), std::string(data::kSpaceMark)}};
    return pieces_of(chat, {.added = spec.added, .normalizers = steps}) == pieces_of(chat, spec);
  };
  if (!writes_chat(data::kSpaceMark) && writes_chat("")) {
    cutting.adds_space = false;
    cutting.warnings.emplace_back(
        "llama.cpp will put no space before text, which is right for this model's chats. Start a plain prompt with "
        "one");
  } else {
    cutting.warnings.emplace_back(
        "llama.cpp puts a space before the text and after each special token, even where this tokenizer's Metaspace "
        "does not. Only plain text that starts with no space is sure to get the same tokens");
  }
}

}  // namespace

void refuse_tokenizer(std::string_view what) {
  fail(
      "the tokenizer has {}, so llama.cpp would give other tokens than transformers. Export the model as a folder "
      "instead",
      what);
}

Cutting choose_cutting(data::ModelTokenizer& model) {
  const TokenizerSpec& spec = model.tokenizer().spec();
  const auto token = std::ranges::find(spec.added, true, &AddedToken::single_word);
  if (token != spec.added.end()) refuse_tokenizer(fmt::format("single_word on {}", quote(token->content)));
  const std::string chat = sample_chat(model);
  Cutting cutting;
  choose_stripping(spec, chat, cutting);
  if (spec.byte_level) {
    cutting.pre_tokenizer = byte_level_name(spec);
  } else {
    choose_spaces(spec, chat, cutting);
  }
  return cutting;
}

}  // namespace fsdp::gguf
