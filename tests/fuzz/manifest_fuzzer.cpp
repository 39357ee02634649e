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
    for (const Manifest::TimedSpan& span : array.spans) {
      insist(span.part >= 0 && span.part < std::ssize(manifest.parts) && span.numel >= 0, "spans lie in parts");
      numel += span.numel;
    }
    insist(numel == array.shape.numel(), "spans cover their array");
  }
  insist(Manifest::parse(manifest.text(), "its copy").text() == manifest.text(), "a manifest reads back as written");
}
