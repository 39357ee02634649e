#include "data/records.h"

#include <algorithm>

#include "runtime/arithmetic.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

/// Collects addresses: a few on the heap, and more in a temporary file, whose pages the system can drop.
class IndexWriter {
 public:
  void add(const int32_t* start) {
    constexpr size_t kMostOnHeap = 8192;
    if (pending_.size() == kMostOnHeap) flush();
    pending_.push_back(start);
  }

  SharedBytes finish() && {
    if (!file_) return SharedBytes::adopt(std::move(pending_));
    flush();
    return SharedBytes(file_->map());
  }

 private:
  void flush() {
    if (!file_) file_.emplace(File::temporary());
    file_->write(file_->size(), std::as_bytes(std::span(pending_)));
    pending_.clear();
  }

  std::vector<const int32_t*> pending_;
  std::optional<File> file_;
};

}  // namespace

static_assert(sizeof(MarkedToken) == sizeof(int32_t));

void Records::append(std::string& bytes, const Sample& sample) {
  const auto count = static_cast<int32_t>(sample.tokens.size());
  bytes.append(reinterpret_cast<const char*>(&count), sizeof count);
  bytes.append(reinterpret_cast<const char*>(sample.tokens.data()), sample.tokens.size() * sizeof(MarkedToken));
}

void Records::append_note(std::string& bytes, std::string note) {
  const int64_t words = ceil_div<int64_t>(std::ssize(note), sizeof(int32_t));
  note.resize(words * sizeof(int32_t), ' ');
  const auto inverted = static_cast<int32_t>(~words);
  bytes.append(reinterpret_cast<const char*>(&inverted), sizeof inverted);
  bytes += note;
}

Records::Records(Index index, std::string name)
    : index_(std::make_shared<const Index>(std::move(index))),
      starts_(index_->starts->values<const int32_t*>()),
      name_(std::move(name)) {}

Records::Records(SharedBytes bytes, const std::string& name) : Records(scan(std::move(bytes), name), name) {
  require(size() > 0, "{} is empty. Give a file with data in it", name_);
}

Records::Index Records::scan(SharedBytes bytes, const std::string& name) {
  Index index;
  IndexWriter starts;
  const std::span words = bytes.values<int32_t>();
  for (size_t at = 0; at < words.size();) {
    const bool is_note = words[at] < 0;
    const size_t count = is_note ? ~words[at] : words[at];
    require(count < words.size() - at, "the cached tokens of {} are damaged. Remove them", name);
    if (is_note) {
      index.notes.push_back(bytes.text().substr((at + 1) * sizeof(int32_t), count * sizeof(int32_t)));
    } else {
      starts.add(&words[at]);
    }
    at += 1 + count;
  }
  index.starts = std::move(starts).finish();
  index.files.push_back(std::move(bytes));
  return index;
}

Records Records::join(std::span<const Records> parts, std::string name) {
  Index all;
  IndexWriter starts;
  for (const Records& part : parts) {
    all.files.insert(all.files.end(), part.index_->files.begin(), part.index_->files.end());
    all.notes.insert(all.notes.end(), part.index_->notes.begin(), part.index_->notes.end());
    for (const int32_t* start : part.starts_) starts.add(start);
  }
  all.starts = std::move(starts).finish();
  return {std::move(all), std::move(name)};
}

std::span<const MarkedToken> Records::cut(int64_t record, int64_t length) const {
  const std::span tokens = (*this)[record];
  int64_t kept = std::min(std::ssize(tokens), length + 1);
  while (kept > 0 && !tokens[kept - 1].is_target()) --kept;
  return tokens.first(kept);
}

Records Records::select(const std::function<bool(int64_t record)>& wanted, std::string name) const {
  int64_t first_left_out = 0;
  while (first_left_out < size() && wanted(first_left_out)) ++first_left_out;
  if (first_left_out == size()) return {Index{.files = index_->files, .starts = index_->starts}, std::move(name)};
  IndexWriter starts;
  for (int64_t record = 0; record < size(); ++record) {
    if (record < first_left_out || (record > first_left_out && wanted(record))) starts.add(starts_[record]);
  }
  return {Index{.files = index_->files, .starts = std::move(starts).finish()}, std::move(name)};
}

std::string Records::describe_losses(int64_t length) const {
  int64_t too_long = 0, useless = 0, longest = 0;
  for (int64_t record = 0; record < size(); ++record) {
    const int64_t needed = std::ssize(cut(record, std::ssize((*this)[record]))) - 1;
    too_long += needed > length ? 1 : 0;
    useless += cut(record, length).empty() ? 1 : 0;
    longest = std::max(longest, needed);
  }
  if (too_long == 0) {
    return useless == 0
               ? ""
               : fmt::format("{} of the {} records in {} have no target, and are skipped", useless, size(), name_);
  }
  return fmt::format(
      "{} of the {} records in {} are cut to --seq-len {}{}. The longest needs {}", too_long, size(), name_, length,
      useless == 0 ? "" : fmt::format(", and {} are left with no target, and skipped", useless), longest);
}

}  // namespace fsdp::data
