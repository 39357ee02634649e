#pragma once

#include <span>
#include <string_view>

#include "io/file.h"

namespace fsdp::trainer {

struct Scalar {
  std::string tag;
  double value;
};

/// Numbers for TensorBoard to plot, with one event for each step.
class EventFile {
 public:
  /// Starts a new file in `folder`, and cuts those of earlier jobs back to their first `kept_steps` steps. None is
  /// removed, since a TensorBoard that is reading one would then never move on to the next.
  EventFile(const Path& folder, int64_t kept_steps);

  /// Only cuts them back.
  static void drop_after(const Path& folder, int64_t last_step);

  /// Steps count from 1, and none is left out.
  void record(int64_t step, std::span<const Scalar> scalars) const;
  void sync() const { file_.sync(); }

 private:
  File file_;
};

}  // namespace fsdp::trainer
