#include "hub/download/connection.h"

#include <dlfcn.h>
#include <strings.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <thread>

#include "fsdp/core/format.h"
#include "io/hub_cache.h"
#include "io/text.h"
#include "runtime/check.h"
#include "runtime/modules.h"

namespace fsdp::hub {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr int kMaxAttempts = 7;
/// A machine with no way to the Hub should learn that soon.
constexpr int kMaxAttemptsAtFirstContact = 2;
constexpr double kFirstBackoffSeconds = 0.25;
constexpr double kMaxWaitSeconds = 300;  // The Hub counts requests in windows of five minutes.
constexpr double kDefaultTimeoutSeconds = 10;
constexpr int kMaxRedirects = 10;
constexpr size_t kMaxUnwantedBytes = size_t{1} << 20;
constexpr int64_t kMaxTokenBytes = 16 << 10;

/// Returns the value of the first of these variables that has one.
std::string from_environment(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return {};
}

bool is_switched_on(std::initializer_list<const char*> names) {
  const std::string value = from_environment(names);
  return std::ranges::any_of(std::array{"1", "on", "yes", "true"},
                             [&](const char* word) { return strcasecmp(value.c_str(), word) == 0; });
}

std::optional<double> parse_seconds(std::string_view text) {
  double seconds = 0;
  const bool parsed = std::from_chars(text.data(), text.data() + text.size(), seconds).ec == std::errc();
  return parsed && seconds >= 0 ? std::optional(seconds) : std::nullopt;
}

/// Returns the token, if there is one, and the words for where it comes from.
std::pair<std::string, std::string> find_token() {
  if (is_switched_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return {};
  std::string token = from_environment({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  std::string source = from_environment({"HF_TOKEN"}).empty() ? "HUGGING_FACE_HUB_TOKEN" : "HF_TOKEN";
  if (const Path saved = hub_token_file(); token.empty() && present(saved)) {
    token = read_text(saved, kMaxTokenBytes);
    source = saved;
  }
  token.erase(token.find_last_not_of(" \t\r\n") + 1);
  token.erase(0, token.find_first_not_of(" \t\r\n"));
  require(std::ranges::all_of(token, [](char letter) { return letter > ' ' && letter <= '~'; }),
          "{} holds more than a token, which is one word of ASCII. Copy the token there again", source);
  return {token, source};
}

/// The Hub says when its limit is lifted as `RateLimit: "api";r=0;t=55`, and other servers in Retry-After.
std::optional<double> requested_wait(const HttpResponse& response) {
  if (const std::optional<double> seconds = parse_seconds(response.header("retry-after"))) return seconds;
  const std::string limit = response.header("ratelimit");
  const size_t reset = limit.rfind("t=");
  return response.status == 429 && reset != limit.npos ? parse_seconds(limit.substr(reset + 2)) : std::nullopt;
}

bool is_success(int status) { return status == 200 || status == 206; }

}  // namespace

bool is_offline() { return is_switched_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}); }

const DownloadModule& download_module() {
  static const DownloadModule& loaded = *[] {
    void* module = dlopen(module_path("libfsdp_download.so").c_str(), RTLD_NOW | RTLD_LOCAL);
    const void* functions = module != nullptr ? dlsym(module, "fsdp_download") : nullptr;
    if (functions == nullptr) fail("the downloader cannot be loaded ({}). Install fsdp whole, and libcurl", dlerror());
    return static_cast<const DownloadModule*>(functions);
  }();
  return loaded;
}

void sleep_polling(double seconds, const std::function<void()>& poll) {
  constexpr Seconds kSlice(0.1);
  for (const auto end = Clock::now() + Seconds(seconds); Clock::now() < end; poll()) {
    std::this_thread::sleep_for(std::min<Seconds>(kSlice, end - Clock::now()));
  }
}

Connection::Connection(std::string model, Logger log, std::function<void()> poll)
    : model_(std::move(model)), log_(std::move(log)), poll_(std::move(poll)) {
  endpoint_ = from_environment({"HF_ENDPOINT"});
  if (endpoint_.empty()) endpoint_ = "https://huggingface.co";
  endpoint_.erase(endpoint_.find_last_not_of('/') + 1);
  origin_ = download_module().origin_of(endpoint_);
  require(!origin_.empty(), "HF_ENDPOINT is not a URL that starts with https:// or http://. Correct it, or unset it");
  std::tie(token_, token_source_) = find_token();
  session_ = download_module().open_session(from_environment({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}),
                                            from_environment({"SSL_CERT_DIR"}));
}

std::string Connection::shown(std::string text) const {
  const auto alike = [](unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); };
  for (auto rest = text.begin(); !token_.empty();) {
    const auto found = std::ranges::search(rest, text.end(), token_.begin(), token_.end(), alike);
    if (found.empty()) break;
    rest = std::ranges::fill(found, '*');
  }
  return quote(text);
}

HttpResponse Connection::send_once(const std::string& url, const Request& request, bool with_token) {
  const char* variable = request.is_transfer ? "HF_HUB_DOWNLOAD_TIMEOUT" : "HF_HUB_ETAG_TIMEOUT";
  const double given = parse_seconds(from_environment({variable})).value_or(0);
  const Seconds timeout(given > 0 ? given : kDefaultTimeoutSeconds);
  Clock::time_point last_heard = Clock::now();
  size_t unwanted_bytes = 0;

  HttpRequest http{.url = url, .headers = {"Accept-Encoding: identity"}};
  if (with_token && !token_.empty()) http.headers.push_back("Authorization: Bearer " + token_);
  if (request.first_byte > 0) http.headers.push_back(fmt::format("Range: bytes={}-", request.first_byte));
  http.poll = [&] {
    poll_();
    if (Clock::now() - last_heard < timeout) return;
    throw Transient(fmt::format("nothing came for {:g} s ({})", timeout.count(), variable));
  };
  const auto receive = [&](const HttpResponse& response, std::string_view piece) {
    if (is_success(response.status)) {
      request.receive(response, piece);
    } else if (unwanted_bytes += piece.size(); unwanted_bytes > kMaxUnwantedBytes) {
      throw Transient(fmt::format("the answer {} has no end", response.status));
    }
    last_heard = Clock::now();  // A slow disk is no fault of the server's.
  };
  if (request.receive) http.receive = receive;
  return session_->send(http);
}

HttpResponse Connection::send(const Request& request) {
  std::string url = endpoint_ + request.path, server = origin_;
  bool left_hub = false;  // The token is for the endpoint's own scheme, host and port, and no other server leads back.
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    HttpResponse response = send_once(url, request, !left_hub);
    has_answered_ = has_answered_ || response.status != 0;
    if (response.failure == HttpResponse::Failure::kCertificate) {
      throw Unreachable(
          fmt::format("the certificate of {} cannot be verified ({}). If your network has an authority of its own, set "
                      "REQUESTS_CA_BUNDLE to its file",
                      shown(server), shown(response.reason)));
    }
    if (response.failure != HttpResponse::Failure::kNone) throw Transient(shown(response.reason));
    if (is_success(response.status)) return response;
    if (response.redirect.empty()) refuse(response, server);
    if (request.settles && request.settles(response)) return response;

    const std::string next = download_module().origin_of(response.redirect);
    require(next.starts_with("https:") || (next.starts_with("http:") && server.starts_with("http:")),
            "{} redirects to an address that is not HTTPS. Check HF_ENDPOINT and your proxy", shown(server));
    left_hub = left_hub || next != origin_;
    url = response.redirect;
    server = next;
  }
  fail("{} redirects more than {} times. Check HF_ENDPOINT and your proxy", origin_, kMaxRedirects);
}

void Connection::refuse(const HttpResponse& response, const std::string& server) const {
  const int status = response.status;
  const std::string code = response.header("x-error-code"), message = response.header("x-error-message");
  const std::string answer = fmt::format("{}{}", status, message.empty() ? "" : ", " + shown(message));
  // A file's address on another server expires, and the next attempt gets a new one.
  if (status == 408 || status == 429 || status >= 500 || (status == 403 && server != origin_ && code.empty())) {
    const char* advice = status == 429 && token_.empty() ? " (too many requests; HF_TOKEN raises the limit)" : "";
    throw Transient(fmt::format("{} answered {}{}", shown(server), answer, advice), requested_wait(response));
  }
  const std::string new_token = fmt::format("set HF_TOKEN to a token from {}/settings/tokens", origin_);
  const std::string access =
      token_.empty() ? new_token : fmt::format("check that the token in {} may read it", token_source_);
  require(code != "GatedRepo", "it is gated. Accept its terms at {}/{}, and then {}", origin_, model_, access);
  require(status != 401 || token_.empty() || code == "RepoNotFound", "{} rejects the token in {}. Remove it, or {}",
          origin_, token_source_, new_token);
  require(code != "RevisionNotFound", "{} no longer has the commit that is needed. Get the newest with: {}", origin_,
          download_command(model_));
  require(code != "EntryNotFound", "{} lists a file that it does not have ({}). Try again later", origin_, answer);
  require(status != 401 && status != 403 && status != 404,
          "{} has no such model, or keeps it private ({}). Check the spelling, and for a private model {}", origin_,
          status == 403 ? answer : std::to_string(status), access);
  fail("{} answered {}. Check HF_ENDPOINT and your proxy", shown(server), answer);
}

void Connection::retry(const std::function<void()>& attempt, const std::function<int64_t()>& progress) {
  int64_t furthest = progress ? progress() : 0;
  for (int failures = 1;; ++failures) {
    try {
      return attempt();
    } catch (const Transient& error) {
      if (progress && progress() > furthest) {
        furthest = progress();
        failures = 1;
      }
      if (failures >= (has_answered_ ? kMaxAttempts : kMaxAttemptsAtFirstContact)) {
        throw Unreachable(fmt::format(
            "{} failed {} times in a row: {}. Check the network and any HTTPS_PROXY, and try again: a download goes on "
            "where it stopped",
            origin_, failures, error.what()));
      }
      const double wait =
          std::min(error.wait_seconds.value_or(std::ldexp(kFirstBackoffSeconds, failures - 1)), kMaxWaitSeconds);
      if (has_answered_) log_.info(fmt::format("downloading {}: {}. Retrying in {:g} s", model_, error.what(), wait));
      sleep_polling(wait, poll_);
    }
  }
}

}  // namespace fsdp::hub
