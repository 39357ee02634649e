#include "trainer/tools/find_checkpoint.h"

#include "runtime/check.h"
#include "trainer/run_folder.h"

namespace fsdp::trainer {

Path find_checkpoint(const Path& given) {
  namespace fs = std::filesystem;
  std::error_code unreadable;
  require(fs::is_directory(given, unreadable),
          "{} is not a folder. Give a checkpoint, such as run/checkpoints/step-100", given.string());
  if (fs::exists(given / kManifestFile, unreadable) || fs::exists(given / part_name(0), unreadable)) return given;
  for (const CheckpointSeries& series :
       {CheckpointSeries(given), RunFolder::checkpoints(given), RunFolder::diverged(given)}) {
    const std::vector<int64_t> steps = series.steps();
    if (steps.empty()) continue;
    series.check_name(steps.back(), Manifest::read(series.committed(steps.back())));
    return series.committed(steps.back());
  }
  fail("{} is not a checkpoint, as it has no {}, and it holds none. fsdp train saves them with --save-every",
       given.string(), kManifestFile);
}

}  // namespace fsdp::trainer
