// libcurl brings about thirty libraries with it, which would slow the start of every program, and most never download.
// So only libfsdp_download.so links it and OpenSSL's hashes, and that module is loaded for the first request.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace fsdp::hub {

struct HttpResponse {
  enum class Failure : uint8_t { kNone, kCertificate, kBroken };

  /// Returns the value of a header, whose name is given in lower case, or an empty string.
  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found != headers.end() ? found->second : "";
  }

  int status = 0;
  std::map<std::string, std::string> headers;
  std::string redirect;  // The absolute URL that the response points to, if any.
  Failure failure = Failure::kNone;
  std::string reason;  // libcurl's words for the failure.
};

/// The two functions may throw, which ends the request.
struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;
  /// It gets each piece of the body, with the status and the headers. Without it, the request is a HEAD.
  std::function<void(const HttpResponse&, std::string_view piece)> receive;
  /// It is called at least once a second, whether or not anything arrives.
  std::function<void()> poll;
};

/// Sends requests one at a time, through the environment's proxy, and keeps its connections. It follows no redirect.
class HttpSession {
 public:
  virtual ~HttpSession() = default;
  virtual HttpResponse send(const HttpRequest& request) = 0;
};

/// What the module exports, as fsdp_download.
struct DownloadModule {
  /// An empty path stands for the system's certificate authorities.
  std::unique_ptr<HttpSession> (*open_session)(const std::string& ca_file, const std::string& ca_folder);
  /// Returns "scheme://host", with the port unless it is the scheme's own. It is empty unless the URL is HTTP or HTTPS.
  std::string (*origin_of)(const std::string& url);
  /// Returns the "SHA1" or the "SHA256", in hexadecimal, of the pieces that `next` gives before an empty one.
  std::string (*digest)(const char* algorithm, const std::function<std::string_view()>& next);
};

}  // namespace fsdp::hub
