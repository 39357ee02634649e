// The LibTorch adapter, which is installed as source. Compile this one file: it includes the others, since LibTorch's
// headers take longer to compile than all of them.
#include "batch_norm.cpp"
#include "buffers.cpp"
#include "call.cpp"
#include "deferred.cpp"
#include "model.cpp"
#include "operators.cpp"
#include "optimizer.cpp"
#include "optimizer_state.cpp"
#include "parameter.cpp"
#include "shard.cpp"
#include "summon.cpp"
