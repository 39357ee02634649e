#include "sharding/checkpoint/shared_folder.h"

#include <random>

#include "collectives/agreement.h"
#include "runtime/check.h"

namespace fsdp {

std::optional<int> first_rank_outside(const Path& folder, Communicator& host) {
  if (host.size() == 1) return std::nullopt;
  constexpr std::string_view kLabel = "a shared folder";
  // A name that no rank has looked for, since a network file system remembers that it found nothing.
  const Path probe = folder / broadcast_text(host, fmt::format(".probe-{:08x}", std::random_device()()), 0, kLabel);
  together(host, kLabel, [&] {
    if (host.rank() == 0) write_file(probe, "");
  });
  std::error_code unreadable;
  const bool seen = std::filesystem::exists(probe, unreadable);
  const auto outsider = first_complaint(host, seen ? std::nullopt : std::optional<std::string>(""), kLabel);
  if (host.rank() == 0) std::filesystem::remove(probe, unreadable);
  return outsider ? std::optional(outsider->rank) : std::nullopt;
}

}  // namespace fsdp
