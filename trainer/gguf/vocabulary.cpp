#include "trainer/gguf/vocabulary.h"

#include <algorithm>
#include <array>
#include <set>

#include "fsdp/core/format.h"
#include "runtime/check.h"
#include "trainer/gguf/cutting.h"

namespace fsdp::gguf {
namespace {

/// The numbers are llama.cpp's. It prints no control token, and finds those and the user's own whole in a text.
enum TokenType : int32_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

/// llama.cpp stops at these whatever the file says.
constexpr std::array<std::string_view, 9> kKnownStops{"<|eot_id|>",      "<|eom_id|>",    "<|im_end|>",
                                                      "<|end|>",         "<end_of_turn>", "<|endoftext|>",
                                                      "<|end_of_text|>", "</s>",          "<eos>"};

class VocabularyPlanner {
 public:
  VocabularyPlanner(data::ModelTokenizer& model, int64_t vocabulary, Metadata& metadata)
      : model_(model),
        tokenizer_(model.tokenizer()),
        spec_(tokenizer_.spec()),
        metadata_(metadata),
        texts_(vocabulary),
        types_(vocabulary, kUnused) {}

  void run(const Cutting& cutting) {
    set("model", std::string(spec_.byte_level ? "gpt2" : "llama"));
    set("pre", cutting.pre_tokenizer);
    set("add_space_prefix", cutting.adds_space);
    list_tokens();
    set_named_tokens();
    set_stop_tokens();
    if (spec_.byte_level) {
      set("merges", merges());
    } else {
      require_all_bytes();
      set("scores", scores());
    }
    set("tokens", std::move(texts_));
    set("token_type", std::move(types_));
  }

 private:
  void set(std::string_view key, Value value) {
    metadata_.emplace_back(fmt::format("tokenizer.ggml.{}", key), std::move(value));
  }
  void set_token(std::string_view role, int32_t id) {
    set(fmt::format("{}_token_id", role), static_cast<uint32_t>(id));
  }
  bool in_model(int32_t id) const { return id < std::ssize(texts_); }

  void list_tokens() {
    for (const data::Token& token : spec_.vocabulary) {
      if (!in_model(token.id)) continue;
      texts_[token.id] = token.spelling;
      types_[token.id] = spec_.byte_fallback && data::fallback_byte(token.spelling) ? kByte : kNormal;
    }
    // An added token may lie beyond the model, as that of an image does in a model for text alone.
    for (const data::AddedToken& token : spec_.added) {
      if (in_model(token.id)) list_added_token(token);
    }
    for (const data::Token& token : spec_.vocabulary) {
      require(in_model(token.id) || tokenizer_.find_added(token.spelling),
              "the tokenizer has the token {}, which is outside the model's vocabulary of {}. Give the model its own",
              token.id, texts_.size());
    }
    // A model's embeddings are often padded, and llama.cpp wants a token of its own for each.
    const std::set<std::string> taken(texts_.begin(), texts_.end());
    for (size_t id = 0; id < texts_.size(); ++id) {
      if (texts_[id].find('\0') != std::string::npos) refuse_tokenizer("a token with a zero byte");
      if (!texts_[id].empty()) continue;
      for (texts_[id] = fmt::format("[PAD{}]", id); taken.contains(texts_[id]);) texts_[id] += '_';
      types_[id] = kUnused;
    }
  }

  void list_added_token(const data::AddedToken& token) {
    const bool is_marked =
        !spec_.byte_level && !token.special && token.content.find(data::kSpaceMark) != std::string::npos;
    // Gemma's runs of space marks are added tokens, but spaces reach them by merging, and they print as spaces.
    if ((is_marked && !token.normalized && types_[token.id] == kNormal) || types_[token.id] == kByte) return;
    texts_[token.id] = is_marked && !spec_.normalizers.empty() ? tokenizer_.decode(token.id) : token.content;
    types_[token.id] = token.special ? kControl : kUserDefined;
  }

  void set_named_tokens() {
    const std::map<std::string, std::string> spellings = model_.special_tokens();
    const auto named = [&](const char* name) -> std::optional<int32_t> {
      const auto found = spellings.find(name);
      const std::optional<int32_t> id = found == spellings.end() ? std::nullopt : tokenizer_.find_added(found->second);
      return id && in_model(*id) ? id : std::nullopt;
    };
    if (spec_.prefix.size() > 1) refuse_tokenizer("more than one token before each text");
    set("add_bos_token", !spec_.prefix.empty());
    set("add_eos_token", false);
    // Without a token here, llama.cpp would take an arbitrary one.
    set_token("bos", spec_.prefix.empty() ? named("bos_token").value_or(model_.end_of_text()) : spec_.prefix[0]);
    if (const auto padding = named("pad_token")) set_token("padding", *padding);
    if (const auto unknown = named("unk_token"); unknown && !spec_.byte_level) {
      set_token("unknown", *unknown);
      types_[*unknown] = kUnknown;
    }
  }

  /// A file can name three tokens that end generation. The first is also a chat template's eos_token.
  void set_stop_tokens() {
    constexpr std::array kRoles{"eos", "eot", "eom"};
    std::vector<int32_t> stops{model_.end_of_text()};
    require(in_model(stops[0]), "the eos_token is outside the model's vocabulary of {}. Name another", texts_.size());
    for (const std::vector<int32_t>& more : {model_.end_of_turn(), model_.stop_tokens()}) {
      for (const int32_t id : more) {
        if (in_model(id) && std::ranges::count(stops, id) == 0) stops.push_back(id);
      }
    }
    for (size_t i = stops.size() - 1; i > 0 && stops.size() > kRoles.size(); --i) {
      if (std::ranges::count(kKnownStops, texts_[stops[i]]) > 0) stops.erase(stops.begin() + static_cast<ptrdiff_t>(i));
    }
    require(stops.size() <= kRoles.size(),
            "the model has more stop tokens than the {} that a GGUF file can name. Shorten the eos_token_id of its "
            "generation_config.json",
            kRoles.size());
    for (size_t i = 0; i < stops.size(); ++i) {
      set_token(kRoles[i], stops[i]);
      if (types_[stops[i]] == kUserDefined) types_[stops[i]] = kControl;
    }
  }

  /// Of a merge that is listed twice, the library takes the last and llama.cpp would take the first.
  std::vector<std::string> merges() const {
    std::vector<std::string> listed;
    std::set<std::pair<int32_t, int32_t>> seen;
    for (size_t rank = spec_.merges.size(); rank > 0; --rank) {
      const auto [left, right, result] = spec_.merges[rank - 1];
      if (in_model(left) && in_model(right) && seen.emplace(left, right).second) {
        listed.push_back(texts_[left] + " " + texts_[right]);
      }
    }
    std::ranges::reverse(listed);
    return listed;
  }

  void require_all_bytes() const {
    std::set<int> bytes;
    for (size_t id = 0; id < texts_.size(); ++id) {
      if (types_[id] == kByte || texts_[id].size() == 1) {
        bytes.insert(data::fallback_byte(texts_[id]).value_or(texts_[id][0]));
      }
    }
    if (bytes.size() < data::kByteTokens) refuse_tokenizer("no byte_fallback for some bytes");
  }

  /// For such a vocabulary llama.cpp knows no merges. It joins any two neighbours that spell a token, the highest score
  /// first. But whatever comes to spell a token in a text has merged just as that token's text does by itself. So only
  /// the merge that ends that ever makes the token, and its rank gives the score.
  std::vector<float> scores() const {
    const auto lowest = -static_cast<float>(spec_.merges.size());
    std::vector<float> by_id(texts_.size(), lowest);
    std::vector<int32_t> merged;
    for (const data::Token& token : spec_.vocabulary) {
      if (!in_model(token.id)) continue;
      merged.clear();
      const int32_t rank = tokenizer_.bpe().merge(token.bytes, merged);
      if (merged.size() == 1) by_id[token.id] = static_cast<float>(-rank);
      if (merged.size() == 2 && types_[token.id] == kNormal && !tokenizer_.find_added(token.spelling)) {
        refuse_tokenizer(fmt::format("no merge for the two halves of its token {}", quote(token.spelling)));
      }
    }
    return by_id;
  }

  data::ModelTokenizer& model_;
  const data::Tokenizer& tokenizer_;
  const data::TokenizerSpec& spec_;
  Metadata& metadata_;
  std::vector<std::string> texts_;
  std::vector<int32_t> types_;
};

}  // namespace

void plan_vocabulary(data::ModelTokenizer& model, int64_t vocabulary, Plan& plan) {
  const Cutting cutting = choose_cutting(model);
  plan.warnings.insert(plan.warnings.end(), cutting.warnings.begin(), cutting.warnings.end());
  // llama.cpp strips white space after added tokens just if the name has "phi3" in it.
  const std::string name = cutting.strips_as_phi3 ? "phi3" : plan.architecture == "phi3" ? "phi" : plan.architecture;
  plan.metadata.emplace_back("general.name", name);
  VocabularyPlanner(model, vocabulary, plan.metadata).run(cutting);

  std::vector<std::string> others;
  for (const auto& [use, source] : model.named_templates()) {
    plan.metadata.emplace_back(use == "default" ? "tokenizer.chat_template" : "tokenizer.chat_template." + use, source);
    if (use != "default") others.push_back(use);
  }
  if (!others.empty()) plan.metadata.emplace_back("tokenizer.chat_templates", others);
}

}  // namespace fsdp::gguf
