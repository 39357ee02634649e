#include "data/tokenizer/bpe.h"

#include <algorithm>
#include <functional>

namespace fsdp::data {
namespace {

constexpr int32_t kNone = -1;

/// Packs two numbers into one that sorts as the pair (high, low) would.
uint64_t pack(int32_t high, int32_t low) { return static_cast<uint64_t>(high) << 32 | static_cast<uint32_t>(low); }

/// A token in a linked list. Once it has merged into its left neighbour, its id is kNone.
struct Symbol {
  int32_t id, previous, next;
};

}  // namespace

Bpe::Bpe(const TokenizerSpec& spec) : rules_(2 * spec.merges.size()), whole_words_(2 * spec.vocabulary.size()) {
  byte_ids_.fill(kNone);
  for (const Token& token : spec.vocabulary) {
    if (token.bytes.size() == 1) byte_ids_[static_cast<unsigned char>(token.bytes[0])] = token.id;
  }
  int32_t rank = 0;
  for (const Merge& each : spec.merges) rules_[pack(each.left, each.right)] = {rank++, each.result};

  std::vector<int32_t> merged;
  for (const Token& token : spec.vocabulary) {
    merged.clear();
    if (!spec.ignore_merges) merge(token.bytes, merged);
    if (spec.ignore_merges || merged == std::vector{token.id}) whole_words_.emplace(token.bytes, token.id);
  }
}

const Bpe::Rule* Bpe::find_rule(int32_t left, int32_t right) const {
  const auto found = rules_.find(pack(left, right));
  return found == rules_.end() ? nullptr : &found->second;
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& tokens) const {
  const auto whole = whole_words_.find(word);
  if (whole == whole_words_.end()) return merge(word, tokens);
  tokens.push_back(whole->second);
}

/// Applies the rule of lowest rank, leftmost first, until none applies. The heap keeps a long word from taking
/// quadratic time. Its entries go stale as their neighbours merge, and are checked as they come out.
void Bpe::merge(std::string_view word, std::vector<int32_t>& tokens) const {
  std::vector<Symbol> symbols;
  symbols.reserve(word.size());
  for (const char byte : word) {
    const int32_t id = byte_ids_[static_cast<unsigned char>(byte)];
    const auto at = static_cast<int32_t>(symbols.size());
    if (id != kNone) symbols.push_back({id, at - 1, at + 1});
  }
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
    left.next = symbols[left.next].next;
    if (left.next != end) symbols[left.next].previous = at;
    consider(left.previous);
    consider(at);
  }
  for (int32_t at = 0; at != end; at = symbols[at].next) tokens.push_back(symbols[at].id);
}

}  // namespace fsdp::data
