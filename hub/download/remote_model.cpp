#include "hub/download/remote_model.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>

#include "fsdp/core/format.h"
#include "io/json.h"
#include "runtime/check.h"

namespace fsdp::hub {
namespace {

constexpr size_t kSha1Digits = 40, kSha256Digits = 64;
constexpr size_t kMaxListingBytes = size_t{32} << 20;
constexpr size_t kMaxNameBytes = 200;

bool is_hash(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

/// No part of such a path is empty or starts with a dot, so it stays within any folder.
bool is_plain_path(const std::string& path) {
  const auto printable = [](char letter) { return letter >= ' ' && letter <= '~' && letter != '\\'; };
  const std::string framed = "/" + path + "/";
  return path.size() <= kMaxNameBytes && std::ranges::all_of(path, printable) && framed.find("/.") == framed.npos &&
         framed.find("//") == framed.npos;
}

/// Reads the number that `text` starts with.
std::optional<int64_t> parse_count(std::string_view text) {
  int64_t count = 0;
  const bool parsed = std::from_chars(text.data(), text.data() + text.size(), count).ec == std::errc();
  return parsed && count >= 0 ? std::optional(count) : std::nullopt;
}

std::optional<Listing> parse_listing(std::string_view text) {
  try {
    const Json json = parse_json_object(text, "the listing");
    Listing listing{.commit = json.at("sha")};
    for (const Json& sibling : json.at("siblings")) {
      if (std::string name = sibling.at("rfilename"); is_plain_path(name)) listing.files.insert(std::move(name));
    }
    return is_commit(listing.commit) ? std::optional(listing) : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

/// Returns where in the file the response's body starts. A server is free to ignore the range that was asked for.
int64_t start_of(const HttpResponse& response, int64_t asked) {
  constexpr std::string_view kUnit = "bytes ";
  if (response.status == 200) return 0;
  const std::string range = response.header("content-range");
  const std::optional<int64_t> start =
      range.starts_with(kUnit) ? parse_count(range.substr(kUnit.size())) : std::nullopt;
  if (!start || *start > asked) throw Transient("the server sent another range than was asked for");
  return *start;
}

}  // namespace

bool is_commit(std::string_view text) { return is_hash(text, kSha1Digits); }

RemoteModel::RemoteModel(const std::string& name, const Logger& log, const std::function<void()>& poll)
    : name_(name), poll_(poll), connection_(name, log, poll) {}

std::string RemoteModel::path_of(const std::string& commit, const std::string& name) const {
  std::string path = fmt::format("/{}/resolve/{}/", name_, commit);
  for (const unsigned char letter : name) {
    const bool plain = std::isalnum(letter) != 0 || letter == '/' || letter == '.' || letter == '-' || letter == '_';
    path += plain ? std::string(1, static_cast<char>(letter)) : fmt::format("%{:02X}", letter);
  }
  return path;
}

Listing RemoteModel::list(const std::string& revision) {
  std::string body;
  const auto receive = [&](const HttpResponse& /*response*/, std::string_view piece) {
    body += piece;
    require(body.size() <= kMaxListingBytes, "its list of files is past the limit of {}. Check HF_ENDPOINT",
            format_bytes(kMaxListingBytes));
  };
  connection_.retry([&] {
    body.clear();
    connection_.send({.path = fmt::format("/api/models/{}/revision/{}", name_, revision), .receive = receive});
  });
  std::optional<Listing> listing = parse_listing(body);
  if (listing && (!is_commit(revision) || listing->commit == revision)) return std::move(*listing);
  throw Unreachable(fmt::format(
      "{} does not answer as the Hub does, with a commit and its files. Check HF_ENDPOINT, and whether your network "
      "asks for a login",
      connection_.origin()));
}

RemoteFile RemoteModel::describe(const std::string& commit, const std::string& name) {
  // The Hub describes an LFS file when it redirects. The server that holds the file has etags of its own.
  std::string etag, size;
  const auto settles = [&](const HttpResponse& response) {
    if (etag.empty()) etag = response.header("x-linked-etag");
    if (size.empty()) size = response.header("x-linked-size");
    return !etag.empty() && !size.empty();
  };
  connection_.retry([&] {
    const HttpResponse response = connection_.send({.path = path_of(commit, name), .settles = settles});
    settles(response);
    if (etag.empty()) etag = response.header("etag");
    if (size.empty()) size = response.header("content-length");
  });
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  const std::optional<int64_t> bytes = parse_count(size);
  require(bytes && (is_hash(etag, kSha1Digits) || is_hash(etag, kSha256Digits)),
          "{} gives no checksum and size for {}, as the Hub would. Check HF_ENDPOINT and your proxy",
          connection_.origin(), name);
  return {commit, name, etag, *bytes};
}

void RemoteModel::transfer(const RemoteFile& file, const File& draft,
                           const std::function<void(int64_t, std::string_view)>& write) {
  const auto attempt = [&] {
    const int64_t first = draft.size();
    if (first >= file.bytes) return;
    std::optional<int64_t> offset;
    const auto receive = [&](const HttpResponse& response, std::string_view piece) {
      if (!offset) offset = start_of(response, first);
      require(std::ssize(piece) <= file.bytes - *offset,
              "{} is longer than the {} bytes that were announced. Check HF_ENDPOINT and your proxy", file.name,
              file.bytes);
      write(*offset, piece);
      *offset += std::ssize(piece);
    };
    connection_.send(
        {.path = path_of(file.commit, file.name), .is_transfer = true, .first_byte = first, .receive = receive});
    if (offset != file.bytes) throw Transient(file.name + " ended early");
  };
  connection_.retry(attempt, [&] { return draft.size(); });
}

bool RemoteModel::verify(const RemoteFile& file, const File& draft) const {
  constexpr int64_t kPieceBytes = 1 << 20;
  if (draft.size() != file.bytes) return false;
  const bool is_lfs = file.etag.size() == kSha256Digits;
  std::string piece;
  int64_t done = 0;
  bool owes_header = !is_lfs;
  const auto next = [&]() -> std::string_view {
    poll_();
    if (std::exchange(owes_header, false)) return piece = fmt::format("blob {}", file.bytes) + '\0';
    piece.resize(std::min(kPieceBytes, file.bytes - done));
    draft.read(done, std::as_writable_bytes(std::span(piece)));
    done += std::ssize(piece);
    return piece;
  };
  return download_module().digest(is_lfs ? "SHA256" : "SHA1", next) == file.etag;
}

}  // namespace fsdp::hub
