// A folder of images in either layout, as the ranks of a job open it. These calls are collective: they make sure that
// all ranks have the same images, and look for damaged ones, each rank in its own part.
#pragma once

#include "collectives/communicator.h"
#include "data/images/class_folders.h"
#include "runtime/log.h"

namespace fsdp::data {

/// Opens the training files of an IDX folder, the classes in train/, or else the folder's own classes.
ImageSet open_training_images(const Path& folder, Communicator& ranks, const Logger& log,
                              ImageTypes types = ImageTypes::kAll);

/// Opens the test files of an IDX folder, or the classes in a folder such as val/, if there are any.
std::optional<ImageSet> open_test_images(const Path& folder, Communicator& ranks, const Logger& log);

/// Opens the test images, or else the training images.
ImageSet open_evaluation_images(const Path& folder, Communicator& ranks, const Logger& log);

}  // namespace fsdp::data
