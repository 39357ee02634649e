// A family is a model_type of transformers whose models are all Decoders. It is one short file in models/families,
// which says how the family's config differs from Llama's. docs/extending.md shows one.
#pragma once

#include <functional>
#include <span>

#include "fsdp/models/decoder.h"

namespace fsdp::models {

struct Family {
  /// A model_type whose config has one of this family's as its text_config.
  struct Multimodal {
    std::string_view model_type, architecture;
    std::string_view prefix, head_name;  // These are DecoderOptions', as the published checkpoints have them.
  };

  /// Returns `multimodal` if the config is of that type, and otherwise null.
  const Multimodal* wrapper_of(const Config& config) const;
  /// Returns the part of a config that describes the decoder, with the defaults.
  Config text_config(const Config& config) const;

  std::string_view model_type;
  std::string_view architecture;  // This is the class that an export names.
  /// A JSON object with the values that transformers gives to absent keys, where they are not Llama's.
  std::string_view defaults = "{}";
  /// Reads a config that has been given those defaults.
  std::function<DecoderOptions(const Config&)> read{};
  std::optional<Multimodal> multimodal{};
};

/// A file in models/families defines a function of this type, whose name is the file's followed by "_family".
using DescribeFamily = Family();

/// Returns the library's families.
std::span<const Family> families();
/// Returns the one that has the config's model_type, or null.
const Family* find_family(const Config& config);

/// Reads a config of this family, multimodal or not, and refuses a setting that a Decoder could only approximate.
DecoderOptions read_decoder_options(const Config& config, const Family& family);
/// Declares the model, with random weights and a config.json among its files. `dropout` overrides the config's.
nn::Handle<Decoder> make_decoder(const Config& config, const Family& family, std::optional<float> dropout = {});

// The rest is for a family's `read`.

/// Reads the sizes and the other keys that all families share. `by_layer` gets an entry for each layer.
DecoderOptions read_common_options(const Config& config, const RopeOptions& rope);
inline DecoderOptions read_common_options(const Config& config) {
  return read_common_options(config, read_rope_options(config));
}

/// Reads an activation's name, whose default is silu.
Gate read_gate(const Config& config, const char* key);

/// Reads layer_types, each of which is full attention or `other`. Without that key, the layers for whose index `usual`
/// holds are of the other type. If any layer then slides, this reads sliding_window too.
void read_layer_types(const Config& config, DecoderOptions& options, LayerType other,
                      const std::function<bool(int64_t layer)>& usual);

/// Makes all layers slide, unless sliding_window is null or layer_types says otherwise.
void read_sliding_window(const Config& config, DecoderOptions& options);
/// Reads use_sliding_window, with which the layers from max_window_layers on slide.
void read_qwen_windows(const Config& config, DecoderOptions& options);

}  // namespace fsdp::models
