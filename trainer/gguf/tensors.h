#pragma once

#include "fsdp/models/decoder.h"
#include "trainer/gguf/plan.h"

namespace fsdp::gguf {

/// How llama.cpp's graph for an architecture differs from a Decoder, in ways that the weights can make up for.
struct GraphHabits {
  bool rotates_neighbours = false;  // Its RoPE pairs neighbouring elements, where transformers pairs a head's halves.
  float query_factor = 1;           // The queries need this, since it scales attention otherwise.
  bool has_ffn_norm = true;         // Otherwise the MLP's norm is called post_attention_norm.
};

std::vector<Conversion> decoder_tensors(const models::Decoder& model, const GraphHabits& habits);
std::vector<Conversion> gpt2_tensors(const models::Gpt2& model);

}  // namespace fsdp::gguf
