#pragma once

#include "data/images/image_set.h"
#include "runtime/log.h"

namespace fsdp::data {

/// A folder with a subfolder of JPEG or PNG files for each class, in the order of torchvision's ImageFolder. It opens
/// no image, and warns of what it leaves out.
ImageSet open_class_folders(const Path& folder, const Logger& log);

}  // namespace fsdp::data
