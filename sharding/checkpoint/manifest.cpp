#include "sharding/checkpoint/manifest.h"

#include <nlohmann/json.hpp>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <unordered_set>

#include "fsdp/core/format.h"
#include "io/json.h"
#include "io/text.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp {
namespace {

constexpr const char* kFormat = "fsdp.cpp checkpoint";
constexpr std::array kDTypes{DType::kFloat32, DType::kInt32, DType::kInt64, DType::kUInt8};

std::string hex(uint64_t checksum) { return fmt::format("{:016x}", checksum); }

/// Hashes the object without its own checksum, with sorted keys and no white space. No later version may change this.
std::string checksum_of(const Json& json) {
  const std::string text = json.dump();
  return hex(checksum(std::as_bytes(std::span(text))));
}

const Json& field(const Json& object, const char* key, bool (Json::*is_right)() const noexcept) {
  const auto found = object.find(key);
  require(found != object.end() && ((*found).*is_right)(), "it has no valid '{}'", key);
  return *found;
}

const Json& list(const Json& object, const char* key) { return field(object, key, &Json::is_array); }

const std::string& string(const Json& object, const char* key) {
  return field(object, key, &Json::is_string).get_ref<const std::string&>();
}

int64_t count(const Json& value, int64_t bound = Shape::kMaxNumel) {
  require(value.is_number_unsigned() && value.get<uint64_t>() < static_cast<uint64_t>(bound),
          "a count is out of range");
  return value.get<int64_t>();
}

int64_t count(const Json& object, const char* key) { return count(field(object, key, &Json::is_number)); }

Manifest::Part parse_part(const Json& json, int index) {
  require(string(json, "file") == part_name(index), "part {} is not named {}", index, part_name(index));
  Manifest::Part part{.bytes = count(json, "bytes")};
  const std::string& digits = string(json, "xxh3");
  std::from_chars(digits.data(), digits.data() + digits.size(), part.checksum, 16);
  require(hex(part.checksum) == digits, "part {} has no valid checksum", index);
  return part;
}

Manifest::Array parse_array(const Json& json, int64_t parts) {
  Manifest::Array array;
  for (const Json& name : list(json, "names")) {
    require(name.is_string(), "an array's name is not a string");
    array.names.push_back(name.get<std::string>());
  }
  require(!array.names.empty(), "an array has no name");
  const std::string name = quote(array.names.front());

  const auto* dtype = std::ranges::find(kDTypes, string(json, "dtype"), [](DType each) { return to_string(each); });
  require(dtype != kDTypes.end(), "{} has an unknown dtype", name);
  array.dtype = *dtype;
  std::vector<int64_t> extents;
  for (const Json& extent : list(json, "shape")) extents.push_back(count(extent));
  array.shape = Shape(extents);

  int64_t left = array.shape.numel();
  for (const Json& pair : list(json, "stretches")) {
    require(pair.is_array() && pair.size() == 2, "{} has a range that is not a pair", name);
    const Manifest::Range range{static_cast<int>(count(pair[0], parts)), count(pair[1], left + 1)};
    require(array.ranges.empty() || array.ranges.back().part < range.part, "{} has ranges out of order", name);
    array.ranges.push_back(range);
    left -= range.numel;
  }
  require(left == 0, "the ranges of {} do not cover it", name);
  return array;
}

Manifest parse_version_1(const Json& json) {
  Manifest manifest{.step = count(json, "step")};
  for (const Json& part : list(json, "parts")) {
    manifest.parts.push_back(parse_part(part, static_cast<int>(manifest.parts.size())));
  }
  std::unordered_set<std::string> names;
  for (const Json& array : list(json, "arrays")) {
    for (const std::string& name : manifest.arrays.emplace_back(parse_array(array, std::ssize(manifest.parts))).names) {
      require(names.insert(name).second, "it lists {} twice", quote(name));
    }
  }
  return manifest;
}

}  // namespace

Manifest Manifest::parse(std::string_view text, const std::string& origin) {
  int64_t version = 0;
  try {
    Json json = parse_json_object(text, "it");
    require(string(json, "format") == kFormat, "its format is not '{}'", kFormat);
    version = count(json, "version");
    const std::string recorded = string(json, "checksum");
    json.erase("checksum");
    require(recorded == checksum_of(json), "it does not match its own checksum{}",
            version == kVersion ? "" : fmt::format(", and claims format version {}", version));
    if (version == kVersion) return parse_version_1(json);
  } catch (const Error& error) {
    throw DamagedCheckpoint(fmt::format("{} is damaged: {}", origin, error.what()));
  }
  fail("{} has format version {}, and this release reads version {}. Use the release that wrote it, or a later one",
       origin, version, kVersion);
}

Manifest Manifest::read(const Path& checkpoint) {
  const Path path = checkpoint / kManifestFile;
  require_present(path);
  std::string text;
  try {
    text = read_text(path, kMaxBytes);
  } catch (const Error& error) {
    throw DamagedCheckpoint(error.what());
  }
  return parse(text, path.string());
}

std::string Manifest::text() const {
  Json json{
      {"format", kFormat}, {"version", kVersion}, {"step", step}, {"parts", Json::array()}, {"arrays", Json::array()}};
  for (const Part& part : parts) {
    const std::string file = part_name(static_cast<int>(json["parts"].size()));
    json["parts"].push_back({{"file", file}, {"bytes", part.bytes}, {"xxh3", hex(part.checksum)}});
  }
  for (const Array& array : arrays) {
    Json ranges = Json::array();
    for (const Range& each : array.ranges) ranges.push_back({each.part, each.numel});
    json["arrays"].push_back({{"names", array.names},
                              {"dtype", to_string(array.dtype)},
                              {"shape", std::vector(array.shape.extents().begin(), array.shape.extents().end())},
                              {"stretches", std::move(ranges)}});
  }

  // What a reader wants first comes first, and each part and array has a line.
  std::string text =
      fmt::format("{{\n  \"format\": \"{}\",\n  \"version\": {},\n  \"step\": {},\n  \"checksum\": \"{}\"", kFormat,
                  kVersion, step, checksum_of(json));
  for (const char* key : {"parts", "arrays"}) {
    text += fmt::format(",\n  \"{}\": [", key);
    for (const Json& item : json[key]) text += (text.back() == '[' ? "\n    " : ",\n    ") + item.dump();
    text += "\n  ]";
  }
  text += "\n}\n";
  require(std::ssize(text) <= kMaxBytes, "the checkpoint's manifest would pass its limit of {}",
          format_bytes(kMaxBytes));
  return text;
}

std::string part_name(int part) { return fmt::format("rank-{:05}.safetensors", part); }

void require_present(const Path& path) {
  if (access(path.c_str(), R_OK) == 0) return;
  const int error = errno;
  if (error == ENOENT || error == ENOTDIR) throw DamagedCheckpoint(path.string() + " is missing");
  fail("cannot read {}: {}. Check its permissions and its file system", path.string(),
       std::generic_category().message(error));
}

Manifest::Part measure_part(const Path& path) {
  const File file(path, File::Mode::kRead);
  return {file.size(), checksum(file)};
}

}  // namespace fsdp
