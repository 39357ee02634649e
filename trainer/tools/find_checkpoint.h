#pragma once

#include "io/file.h"

namespace fsdp::trainer {

/// `given` if it is a checkpoint, or else the newest in that run's folder or folder of checkpoints. A run that
/// has none may still have the state that it saved when it diverged.
Path find_checkpoint(const Path& given);

}  // namespace fsdp::trainer
