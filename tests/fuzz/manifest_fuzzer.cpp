#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "io/json.h"
#include "runtime/hash.h"
#include "sharding/checkpoint/manifest.h"
#include "tests/fuzz/harness.h"

/// No mutation would get past the checksum, so each input is given the right one.
void fsdp::test::fuzz(std::string_view input) {
  Json json = parse_json_object(input, "the input");
  json.erase("checksum");
  const std::string body = json.dump();
  json["checksum"] = fmt::format("{:016x}", checksum(std::as_bytes(std::span(body))));
  const Manifest manifest = Manifest::parse(json.dump(), "the input");
  for (const Manifest::Array& array : manifest.arrays) {
    int64_t numel = 0;
    for (const Manifest::Range& range : array.ranges) {
      insist(range.part >= 0 && range.part < std::ssize(manifest.parts) && range.numel >= 0, "ranges lie in parts");
      numel += range.numel;
    }
    insist(numel == array.shape.numel(), "ranges cover their array");
  }
  insist(Manifest::parse(manifest.text(), "its copy").text() == manifest.text(), "a manifest reads back as written");
}
