#include "hub/download/module.h"

#include <curl/curl.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <exception>
#include <stdexcept>

namespace fsdp::hub {
namespace {

constexpr long kConnectSeconds = 10;
constexpr long kBufferBytes = 512 << 10;
constexpr size_t kMaxHeaderBytes = size_t{1} << 20;

template <class T, auto Free>
using Owned = std::unique_ptr<T, std::integral_constant<decltype(Free), Free>>;

std::string in_lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

HttpResponse::Failure classify(CURLcode code) {
  using enum HttpResponse::Failure;
  if (code == CURLE_OK) return kNone;
  return code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE ? kCertificate : kBroken;
}

/// One request, as libcurl's callbacks see it. No exception may pass through libcurl, so it waits in `thrown`.
struct Exchange {
  template <class Action>
  bool attempt(const Action& action) noexcept {
    try {
      action();
    } catch (...) {
      thrown = std::current_exception();
    }
    return !thrown;
  }

  void add_header(std::string_view line) {
    const size_t colon = line.find(':');
    if (line.starts_with("HTTP/")) {
      response.headers.clear();  // Any so far were those of an interim response.
    } else if (const size_t start = line.find_first_not_of(" \t\r\n", colon + 1);
               colon != line.npos && start != line.npos) {
      response.headers[in_lower_case(std::string(line.substr(0, colon)))] =
          line.substr(start, line.find_last_not_of(" \t\r\n") + 1 - start);
    }
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    response.status = static_cast<int>(status);
  }

  static size_t on_header(char* data, size_t /*one*/, size_t bytes, void* user) {
    auto& self = *static_cast<Exchange*>(user);
    self.header_bytes += bytes;
    return self.header_bytes <= kMaxHeaderBytes && self.attempt([&] { self.add_header({data, bytes}); }) ? bytes : 0;
  }

  static size_t on_body(char* data, size_t /*one*/, size_t bytes, void* user) {
    auto& self = *static_cast<Exchange*>(user);
    return self.attempt([&] { self.request.receive(self.response, {data, bytes}); }) ? bytes : 0;
  }

  static int on_progress(void* user, curl_off_t /*total*/, curl_off_t /*now*/, curl_off_t /*total_sent*/,
                         curl_off_t /*sent*/) {
    auto& self = *static_cast<Exchange*>(user);
    return self.thrown || !self.attempt(self.request.poll) ? 1 : 0;
  }

  CURL* curl;
  const HttpRequest& request;
  HttpResponse response;
  size_t header_bytes = 0;
  std::exception_ptr thrown;
};

class CurlSession final : public HttpSession {
 public:
  CurlSession(const std::string& ca_file, const std::string& ca_folder) {
    if (!curl_) throw std::runtime_error("libcurl cannot start");
    if (!ca_file.empty()) set(CURLOPT_CAINFO, ca_file.c_str());
    if (!ca_folder.empty()) set(CURLOPT_CAPATH, ca_folder.c_str());
    set(CURLOPT_NOSIGNAL, 1L);  // The program's signals are its own.
    set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
    set(CURLOPT_BUFFERSIZE, kBufferBytes);
    set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});  // One transfer at a time gains nothing from HTTP/2.
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    set(CURLOPT_USERAGENT, "fsdp.cpp");
    set(CURLOPT_ERRORBUFFER, error_.data());
    set(CURLOPT_HEADERFUNCTION, &Exchange::on_header);
    set(CURLOPT_WRITEFUNCTION, &Exchange::on_body);
    set(CURLOPT_XFERINFOFUNCTION, &Exchange::on_progress);
  }

  HttpResponse send(const HttpRequest& request) override {
    Owned<curl_slist, curl_slist_free_all> headers;
    for (const std::string& line : request.headers) headers.reset(curl_slist_append(headers.release(), line.c_str()));
    Exchange exchange{.curl = curl_.get(), .request = request};
    set(CURLOPT_URL, request.url.c_str());
    set(request.receive ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    set(CURLOPT_HTTPHEADER, headers.get());
    for (const CURLoption data : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA}) set(data, &exchange);
    set(CURLOPT_NOPROGRESS, 0L);
    const CURLcode code = curl_easy_perform(curl_.get());
    set(CURLOPT_NOPROGRESS, 1L);  // Closing a connection later must not call into this exchange.
    if (exchange.thrown) std::rethrow_exception(exchange.thrown);

    HttpResponse& response = exchange.response;
    response.failure = classify(code);
    if (code != CURLE_OK) response.reason = error_[0] != '\0' ? error_.data() : curl_easy_strerror(code);
    const char* redirect = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &redirect);
    if (redirect != nullptr) response.redirect = redirect;
    return response;
  }

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(curl_.get(), option, value);
  }

  std::array<char, CURL_ERROR_SIZE> error_{};
  Owned<CURL, curl_easy_cleanup> curl_{curl_easy_init()};
};

std::unique_ptr<HttpSession> open_session(const std::string& ca_file, const std::string& ca_folder) {
  [[maybe_unused]] static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  return std::make_unique<CurlSession>(ca_file, ca_folder);
}

std::string origin_of(const std::string& url) {
  const Owned<CURLU, curl_url_cleanup> parsed(curl_url());
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return {};
  const auto part = [&](CURLUPart which, unsigned flags) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, flags);
    const Owned<char, curl_free> owner(text);
    return in_lower_case(text != nullptr ? text : "");
  };
  const std::string scheme = part(CURLUPART_SCHEME, 0), port = part(CURLUPART_PORT, CURLU_NO_DEFAULT_PORT);
  if (scheme != "http" && scheme != "https") return {};
  return scheme + "://" + part(CURLUPART_HOST, 0) + (port.empty() ? "" : ":" + port);
}

std::string digest(const char* algorithm, const std::function<std::string_view()>& next) {
  const Owned<EVP_MD_CTX, EVP_MD_CTX_free> state(EVP_MD_CTX_new());
  if (!state || EVP_DigestInit_ex(state.get(), EVP_get_digestbyname(algorithm), nullptr) != 1) {
    throw std::runtime_error(std::string("OpenSSL cannot compute ") + algorithm);
  }
  for (std::string_view piece = next(); !piece.empty(); piece = next()) {
    EVP_DigestUpdate(state.get(), piece.data(), piece.size());
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
  unsigned size = 0;
  EVP_DigestFinal_ex(state.get(), bytes.data(), &size);
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (unsigned i = 0; i < size; ++i) text += {kDigits[bytes[i] >> 4], kDigits[bytes[i] & 15]};
  return text;
}

}  // namespace

extern "C" constinit const DownloadModule fsdp_download{open_session, origin_of, digest};

}  // namespace fsdp::hub
