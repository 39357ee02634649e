// An event file is a sequence of checksummed records, each an Event in Protocol Buffers' wire format.
#include "trainer/event_file.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <chrono>
#include <cstring>
#include <set>

namespace fsdp::trainer {
namespace {

constexpr std::string_view kNameStart = "events.out.tfevents.";
constexpr std::string_view kNameEnd = ".fsdp";

// A field's key is its number, times 8, plus its wire type: 0 for a varint, 1 and 5 for 8 and 4 bytes, 2 for a string.
constexpr char kEventWallTime = 1 * 8 + 1;
constexpr char kEventStep = 2 * 8 + 0;
constexpr char kEventFileVersion = 3 * 8 + 2;
constexpr char kEventSummary = 5 * 8 + 2;
constexpr char kEventSessionLog = 7 * 8 + 2;
constexpr char kSessionStatus = 1 * 8 + 0;
constexpr char kSummaryValue = 1 * 8 + 2;
constexpr char kValueTag = 1 * 8 + 2;
constexpr char kValueNumber = 2 * 8 + 5;

constexpr uint64_t kSessionStart = 1;

template <class Number>
std::string fixed(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

std::string sized(std::string_view bytes) { return varint(bytes.size()).append(bytes); }

/// CRC-32C, scrambled as the format asks.
std::string masked_crc(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82F63B78);
  }
  return fixed<uint32_t>(std::rotr(~crc, 15) + 0xA282EAD8);
}

std::string frame(std::string_view event) {
  const std::string length = fixed<uint64_t>(event.size());
  return (length + masked_crc(length)).append(event) + masked_crc(event);
}

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string make_record(const std::string& fields) { return frame(kEventWallTime + fixed(unix_seconds()) + fields); }

/// Of an event that this file's code wrote, where the step follows the wall time. 0 if it has none.
int64_t step_of(std::string_view event) {
  constexpr size_t kTimeBytes = 1 + sizeof(double);
  if (event.size() <= kTimeBytes || event[kTimeBytes] != kEventStep) return 0;
  uint64_t step = 0;
  for (size_t at = kTimeBytes + 1, shift = 0; at < event.size() && shift < 64; ++at, shift += 7) {
    step |= static_cast<uint64_t>(event[at] & 0x7f) << shift;
    if ((event[at] & 0x80) == 0) break;
  }
  return static_cast<int64_t>(step);
}

/// The records up to `last_step`, as far as they are whole and sound.
std::string_view first_records(std::string_view file, int64_t last_step) {
  constexpr size_t kHeaderBytes = sizeof(uint64_t) + sizeof(uint32_t);
  std::string_view rest = file;
  while (rest.size() >= kHeaderBytes) {
    uint64_t length = 0;
    std::memcpy(&length, rest.data(), sizeof length);
    const std::string_view event = rest.substr(kHeaderBytes, length);
    const std::string record = frame(event);
    if (!rest.starts_with(record) || step_of(event) > last_step) break;
    rest.remove_prefix(record.size());
  }
  return file.substr(0, file.size() - rest.size());
}

/// Those that runs wrote, oldest first.
std::set<Path> event_files_in(const Path& folder) {
  std::set<Path> files;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kNameStart) && name.ends_with(kNameEnd)) files.insert(entry.path());
  }
  return files;
}

File start_file(const Path& folder, int64_t kept_steps) {
  make_folder(folder);
  EventFile::drop_after(folder, kept_steps);
  // TensorBoard reads files in the order of their names, which must hold even if this host's clock is behind.
  const std::set<Path> earlier = event_files_in(folder);
  double seconds = 0;
  if (!earlier.empty()) {
    const std::string last = earlier.rbegin()->filename();
    std::from_chars(last.data() + kNameStart.size(), last.data() + last.size(), seconds);
  }
  seconds = std::max(seconds + 0.002, unix_seconds());
  File file(folder / fmt::format("{}{:.3f}{}", kNameStart, seconds, kNameEnd), File::Mode::kCreate);
  file.append(make_record(kEventFileVersion + sized("brain.Event:2")));
  if (earlier.empty()) return file;
  // A session's start makes a TensorBoard that is watching forget the steps from there on. It passes over the first
  // start that it sees, so there are two.
  const std::string start = make_record(kEventStep + varint(kept_steps + 1) + kEventSessionLog +
                                        sized(kSessionStatus + varint(kSessionStart)));
  file.append(start + start);
  return file;
}

}  // namespace

EventFile::EventFile(const Path& folder, int64_t kept_steps) : file_(start_file(folder, kept_steps)) {}

void EventFile::drop_after(const Path& folder, int64_t last_step) {
  for (const Path& path : event_files_in(folder)) {
    const size_t kept_bytes = first_records(File(path, File::Mode::kRead).map().text(), last_step).size();
    std::filesystem::resize_file(path, kept_bytes);
  }
}

void EventFile::record(int64_t step, std::span<const Scalar> scalars) const {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    summary += kSummaryValue + sized(kValueTag + sized(tag) + kValueNumber + fixed(static_cast<float>(value)));
  }
  file_.append(make_record(kEventStep + varint(step) + kEventSummary + sized(summary)));
}

}  // namespace fsdp::trainer
