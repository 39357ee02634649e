#include "trainer/dealer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>

#include "runtime/arithmetic.h"

namespace fsdp::trainer {
namespace {

struct Part {
  std::vector<int64_t> items;
  int64_t length = 0;
};

/// Gives each item, from the longest down, to the part that is the shortest so far.
std::vector<Part> fill_greedily(std::span<const int64_t> lengths, int64_t count) {
  std::vector<int64_t> items(lengths.size());
  std::iota(items.begin(), items.end(), 0);
  std::ranges::stable_sort(items, std::greater(), [&](int64_t item) { return lengths[item]; });
  using LengthAndPart = std::pair<int64_t, int64_t>;
  std::priority_queue<LengthAndPart, std::vector<LengthAndPart>, std::greater<>> shortest;
  for (int64_t part = 0; part < count; ++part) shortest.emplace(0, part);
  std::vector<Part> parts(count);
  for (const int64_t item : items) {
    const int64_t part = shortest.top().second;
    shortest.pop();
    parts[part].items.push_back(item);
    shortest.emplace(parts[part].length += lengths[item], part);
  }
  return parts;
}

/// Makes the exchange of two items that brings the parts closest, if any brings them closer.
void even_out(Part& longer, Part& shorter, std::span<const int64_t> lengths) {
  constexpr size_t kMostPairs = 1024;  // Parts of more items are even already.
  if (longer.items.size() * shorter.items.size() > kMostPairs) return;
  const int64_t gap = longer.length - shorter.length;
  int64_t moved = 0, *given = nullptr, *taken = nullptr;
  for (int64_t& out : longer.items) {
    for (int64_t& in : shorter.items) {
      const int64_t difference = lengths[out] - lengths[in];
      if (std::abs(gap - 2 * difference) < std::abs(gap - 2 * moved))
        std::tie(moved, given, taken) = std::tuple(difference, &out, &in);
    }
  }
  if (given == nullptr) return;
  std::swap(*given, *taken);
  longer.length -= moved;
  shorter.length += moved;
}

int64_t total_of(std::span<const int64_t> items, std::span<const int64_t> lengths) {
  int64_t total = 0;
  for (const int64_t item : items) total += lengths[item];
  return total;
}

}  // namespace

bool packs(const detail::BoundObjective& objective, const Dataset& data) {
  return objective.takes_packed && data.lengths_vary() && dynamic_cast<const SequenceDataset*>(&data) != nullptr;
}

Lengths::Lengths(const Dataset& data) : longest(data.max_length()) {
  constexpr int64_t kMostLookedAt = 4096;
  const int64_t count = std::min(data.size(), kMostLookedAt);
  int64_t tokens = 0, targets = 0;
  for (int64_t i = 0; i < count; ++i) {
    tokens += data.length(i * data.size() / count);
    targets += data.count_targets(i * data.size() / count);
  }
  mean = static_cast<double>(std::max<int64_t>(tokens, 1)) / static_cast<double>(std::max<int64_t>(count, 1));
  target_share = static_cast<double>(targets) / static_cast<double>(std::max<int64_t>(tokens, 1));
}

int64_t Lengths::capacity(int64_t micro_batch) const {
  return longest + (micro_batch - 1) * std::min<int64_t>(std::llround(std::ceil(1.25 * mean)), longest);
}

int64_t usual_micro_batch(const detail::BoundObjective& objective, const Dataset& data) {
  constexpr double kUsualTokens = 4096;
  return packs(objective, data) ? std::llround(std::ceil(kUsualTokens / Lengths(data).mean)) : data.usual_micro_batch();
}

std::vector<std::vector<int64_t>> balance(std::span<const int64_t> lengths, int64_t parts) {
  constexpr int kPasses = 4;
  std::vector<Part> filled = fill_greedily(lengths, parts);
  const auto sort_longest_first = [&] { std::ranges::stable_sort(filled, std::greater(), &Part::length); };
  for (int pass = 0; pass < kPasses; ++pass) {
    sort_longest_first();
    for (int64_t i = 0; i < parts / 2; ++i) even_out(filled[i], filled[parts - 1 - i], lengths);
  }
  sort_longest_first();
  std::vector<std::vector<int64_t>> items;
  for (Part& part : filled) std::ranges::sort(items.emplace_back(std::move(part.items)));
  return items;
}

Dealer::Dealer(const detail::BoundObjective& objective, const Dataset& data, int64_t micro_batch,
               std::optional<int64_t> packed_parts)
    : data_(data),
      to_pack_(packs(objective, data) ? dynamic_cast<const SequenceDataset*>(&data) : nullptr),
      micro_batch_(micro_batch),
      packed_parts_(to_pack_ != nullptr ? packed_parts : std::nullopt),
      capacity_(to_pack_ != nullptr ? Lengths(data).capacity(micro_batch) : 0) {}

std::vector<Samples> Dealer::divide(const data::SampleOrder& order, int64_t start, int64_t count) const {
  const int64_t usual = std::min(packed_parts_.value_or(ceil_div(count, micro_batch_)), count);
  std::vector<std::vector<int64_t>> parts(usual);
  if (to_pack_ == nullptr) {
    for (int64_t i = 0; i < count; ++i) parts[i / micro_batch_].push_back(i);
  } else {
    std::vector<int64_t> lengths(count);
    for (int64_t i = 0; i < count; ++i) lengths[i] = data_.length(order[start + i]);
    parts = balance(lengths, usual);
    while (std::ssize(parts) < count && total_of(parts.front(), lengths) > capacity_) {
      parts = balance(lengths, std::min(std::ssize(parts) + usual, count));
    }
  }

  std::vector<Samples> micro_batches;
  int64_t position = start;
  for (std::vector<int64_t>& part : parts) {
    for (int64_t& each : part) each = order[start + each];
    position += micro_batches.emplace_back(Samples{std::move(part), position}).size();
  }
  return micro_batches;
}

Batch Dealer::load(nn::Context& context, const Samples& samples) const {
  if (to_pack_ == nullptr || samples.size() == 0) return data_.load(context, samples);
  std::vector<Sequence> sequences;
  sequences.reserve(samples.size());
  for (const int64_t sample : samples.indices) sequences.push_back(to_pack_->read(sample));
  return pack(context, sequences);
}

}  // namespace fsdp::trainer
