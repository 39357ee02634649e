// The library's own types. The installed headers name them, but never define them, and whatever takes or returns one is
// no part of the interface. The exception is nn::Context, which a JobContext converts to.
#pragma once

namespace fsdp {

class Communicator;
class JobState;
class Tensor;

namespace nn {
class Context;
class Node;
}  // namespace nn

}  // namespace fsdp
