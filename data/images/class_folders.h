#pragma once

#include "data/images/image_set.h"
#include "runtime/log.h"

namespace fsdp::data {

/// Which files in a class's folder count as its images.
enum class ImageTypes : uint8_t { kAll, kJpegAndPng };

/// Opens a folder with a subfolder of image files for each class, in the order of torchvision's ImageFolder. It opens
/// no image, and warns of what it leaves out.
ImageSet open_class_folders(const Path& folder, const Logger& log, ImageTypes types = ImageTypes::kAll);

}  // namespace fsdp::data
