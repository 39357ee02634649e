#include "data/tokenizer/bpe.h"

#include <algorithm>
#include <functional>
#include <span>
#include <utility>

namespace fsdp::data {
namespace {

constexpr int32_t kNone = -1;

/// Packs two numbers into one that sorts as the pair (high, low) would.
uint64_t pack(uint32_t high, uint32_t low) { return static_cast<uint64_t>(high) << 32 | low; }

/// A token in a linked list. Once it has merged into its left neighbour, its id is kNone.
struct Symbol {
  int32_t id, previous, next;
};

}  // namespace

Bpe::Bpe(const TokenizerSpec& spec)
    : spec_(spec), rules_(2 * spec.merges.size()), whole_words_(2 * spec.vocabulary.size()) {
  fallback_ids_.fill(kNoToken);
  for (const Token& token : spec.vocabulary) {
    if (const auto byte = fallback_byte(token.bytes); byte && spec.byte_fallback) fallback_ids_[*byte] = token.id;
    std::string_view rest = token.bytes;
    if (rest.empty()) continue;
    const char32_t letter = take_letter(rest);
    if (!rest.empty()) continue;
    if (letter >= letter_ids_.size()) letter_ids_.resize(letter + 1, kNoToken);
    letter_ids_[letter] = token.id;
  }
  int32_t rank = 0;
  for (const Merge& each : spec.merges) rules_[pack(each.left, each.right)] = {rank++, each.result};
  learn_joints();

  std::vector<int32_t> merged;
  for (const Token& token : spec.vocabulary) {
    merged.clear();
    if (!spec.ignore_merges) merge(token.bytes, merged);
    if (spec.ignore_merges || merged == std::vector{token.id}) whole_words_.emplace(token.bytes, token.id);
  }
}

char32_t Bpe::take_letter(std::string_view& word) const {
  const auto byte = static_cast<unsigned char>(word[0]);
  if (!spec_.byte_level && byte >= 0x80) return take_character(word);
  word.remove_prefix(1);
  return byte;
}

void Bpe::learn_joints() {
  std::unordered_map<int32_t, std::string_view> bytes(2 * spec_.vocabulary.size());
  for (const Token& token : spec_.vocabulary) bytes[token.id] = token.bytes;
  for (const Merge& each : spec_.merges) {
    std::string_view left = bytes[each.left], right = bytes[each.right];
    if (left.empty() || right.empty()) continue;
    if (fallback_byte(left) || fallback_byte(right)) unknown_letters_join_ = true;
    left.remove_prefix(spec_.byte_level ? left.size() - 1 : character_start(left, left.size() - 1));
    joints_.insert(pack(take_letter(left), take_letter(right)));
  }
  // A letter that is dropped lets its neighbours meet, and unknown tokens fuse.
  for (char32_t byte = 0; byte < kByteTokens; ++byte) {
    const bool is_letter = spec_.byte_level || byte < 0x80;
    if (fallback_ids_[byte] == kNoToken && (!is_letter || id_of(byte) == kNoToken)) unknown_letters_join_ = true;
  }
}

std::string_view Bpe::take_part(std::string_view& word) const {
  std::string_view rest = word;
  for (char32_t left = take_letter(rest); !rest.empty();) {
    std::string_view after = rest;
    const char32_t right = take_letter(after);
    const bool known = id_of(left) != kNoToken && id_of(right) != kNoToken;
    if (known ? !joints_.contains(pack(left, right)) : !unknown_letters_join_) break;
    left = right;
    rest = after;
  }
  const std::string_view part = word.substr(0, word.size() - rest.size());
  word = rest;
  return part;
}

/// As in the library, an unknown token waits for the next known letter, so fallback bytes may overtake it.
void Bpe::append_letters(std::string_view word, std::vector<int32_t>& tokens) const {
  const auto fallback_id = [&](char byte) { return fallback_ids_[static_cast<unsigned char>(byte)]; };
  bool unknown_waits = false;
  while (!word.empty()) {
    const std::string_view before = word;
    const int32_t id = id_of(take_letter(word));
    const std::string_view bytes = before.substr(0, before.size() - word.size());
    if (id != kNoToken) {
      if (std::exchange(unknown_waits, false)) tokens.push_back(spec_.unknown);
      tokens.push_back(id);
    } else if (std::ranges::count(bytes, kNoToken, fallback_id) == 0) {
      for (const char byte : bytes) tokens.push_back(fallback_id(byte));
    } else if (spec_.unknown != kNoToken) {
      if (std::exchange(unknown_waits, true) && !spec_.fuse_unknown) tokens.push_back(spec_.unknown);
    }
  }
  if (unknown_waits) tokens.push_back(spec_.unknown);
}

const Bpe::Rule* Bpe::find_rule(int32_t left, int32_t right) const {
  const auto found = rules_.find(pack(left, right));
  return found == rules_.end() ? nullptr : &found->second;
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& tokens) const {
  const auto is_whole = [&](std::string_view part) {
    const auto whole = whole_words_.find(part);
    if (whole != whole_words_.end()) tokens.push_back(whole->second);
    return whole != whole_words_.end();
  };
  if (is_whole(word)) return;
  if (spec_.byte_level) {
    merge(word, tokens);  // Its words are short already.
    return;
  }
  while (!word.empty()) {
    const std::string_view part = take_part(word);
    if (spec_.ignore_merges || !is_whole(part)) merge(part, tokens);
  }
}

/// Applies the rule of lowest rank, leftmost first, until none applies. The heap keeps a long word from taking
/// quadratic time. Its entries go stale as their neighbours merge, and are checked as they come out.
int32_t Bpe::merge(std::string_view word, std::vector<int32_t>& tokens) const {
  const size_t done = tokens.size();
  append_letters(word, tokens);
  std::vector<Symbol> symbols;
  symbols.reserve(tokens.size() - done);
  for (const int32_t id : std::span(tokens).subspan(done)) {
    const auto at = static_cast<int32_t>(symbols.size());
    symbols.push_back({id, at - 1, at + 1});
  }
  tokens.resize(done);
  const auto end = static_cast<int32_t>(symbols.size());
  const auto rule_at = [&](int32_t at) {
    return at == kNone || symbols[at].next == end ? nullptr : find_rule(symbols[at].id, symbols[symbols[at].next].id);
  };

  std::vector<uint64_t> heap;
  heap.reserve(2 * symbols.size());
  const auto consider = [&](int32_t at) {
    const Rule* rule = rule_at(at);
    if (rule == nullptr) return;
    heap.push_back(pack(rule->rank, at));
    std::ranges::push_heap(heap, std::greater());
  };
  for (int32_t at = 0; at < end; ++at) consider(at);
  int32_t last_rank = 0;
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, std::greater());
    const uint64_t entry = heap.back();
    heap.pop_back();
    const auto at = static_cast<int32_t>(entry);
    Symbol& left = symbols[at];
    const Rule* rule = left.id == kNone ? nullptr : rule_at(at);
    if (rule == nullptr || pack(rule->rank, at) != entry) continue;

    symbols[left.next].id = kNone;
    left.id = rule->result;
    last_rank = rule->rank;
    left.next = symbols[left.next].next;
    if (left.next != end) symbols[left.next].previous = at;
    consider(left.previous);
    consider(at);
  }
  for (int32_t at = 0; at != end; at = symbols[at].next) tokens.push_back(symbols[at].id);
  return last_rank;
}

}  // namespace fsdp::data
