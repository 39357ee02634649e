// Requests to the Hub, as the environment sets them up: the endpoint, the token, redirects, timeouts and retries.
#pragma once

#include <optional>

#include "fsdp/core/error.h"
#include "hub/download/module.h"
#include "runtime/log.h"

namespace fsdp::hub {

/// The Hub gave no usable answer, however often it was asked. A refusal is a plain Error.
class Unreachable : public Error {
 public:
  using Error::Error;
};

/// One attempt failed, and another may succeed. Connection::retry catches this.
class Transient : public Error {
 public:
  explicit Transient(const std::string& reason, std::optional<double> wait = {}) : Error(reason), wait_seconds(wait) {}

  std::optional<double> wait_seconds;  // What the server asked for.
};

/// Whether HF_HUB_OFFLINE forbids all requests.
bool is_offline();

/// Loads the module at the first call.
const DownloadModule& download_module();

/// Calls `poll` now and then while it sleeps.
void sleep_polling(double seconds, const std::function<void()>& poll);

class Connection {
 public:
  struct Request {
    std::string path;  // It starts with a slash.
    bool is_transfer = false;
    int64_t first_byte = 0;
    /// It gets the body of a successful response. Without it, the request is a HEAD.
    std::function<void(const HttpResponse&, std::string_view piece)> receive;
    /// It sees each response that redirects, and returns true to take that as the answer.
    std::function<bool(const HttpResponse&)> settles;
  };

  /// Errors are about `model`. `poll` is called at least once a second, and may throw to end the work.
  Connection(std::string model, Logger log, std::function<void()> poll);

  /// Makes one attempt, through any redirects. It throws Transient, or an Error that explains a refusal.
  HttpResponse send(const Request& request);

  /// Calls `attempt` until it throws no Transient, and backs off in between. Only failures in a row count: an attempt
  /// after which `progress` has grown starts the count again.
  void retry(const std::function<void()>& attempt, const std::function<int64_t()>& progress = {});

  /// The endpoint without any password or path, for messages.
  const std::string& origin() const { return origin_; }
  /// Makes a server's text fit for a message. A server may echo the token.
  std::string shown(std::string text) const;

 private:
  HttpResponse send_once(const std::string& url, const Request& request, bool with_token);
  [[noreturn]] void refuse(const HttpResponse& response, const std::string& server) const;

  std::string model_;
  Logger log_;
  std::function<void()> poll_;
  std::string endpoint_, origin_;
  std::string token_, token_source_;
  std::unique_ptr<HttpSession> session_;
  bool has_answered_ = false;
};

}  // namespace fsdp::hub
