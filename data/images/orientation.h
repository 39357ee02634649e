// A camera stores its pixels as the sensor lay, and says in EXIF how they are to be turned.
#pragma once

#include "data/images/image.h"

namespace fsdp::data {

/// Returns the orientation, from 1 to 8, in the contents of an EXIF block. It is 1 if the block does not give one.
int read_orientation(std::string_view exif);

/// Returns the image as a viewer shows it.
Image upright(const Image& stored, int orientation);

}  // namespace fsdp::data
