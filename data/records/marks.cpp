#include "data/records/marks.h"

#include <nlohmann/json.hpp>

#include "data/records/cell.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {

std::optional<bool> take_trained(Fields& fields) {
  std::optional<bool> trained;
  for (const char* key : {"weight", "loss_weight", "sample_weight", "train", "training", "trainable", "loss",
                          "loss_scale", "step_loss_mask", "masked"}) {
    if (!fields.has(key)) continue;
    const OrderedJson& value = fields.take(key);
    if (is_blank(value)) continue;
    const double weight = number_of(value).value_or(-1);
    if (weight != 0 && weight != 1) {
      fields.refuse({key}, fmt::format("which is {}, but all targets weigh the same. Make it 0, 1, false or true",
                                       quote(text_of(value).value_or(value.dump()))));
    }
    trained = trained.value_or(true) && (weight == 1) != (std::string_view(key) == "masked");
  }
  return trained;
}

void refuse_masks(const Fields& fields) {
  fields.refuse({"loss_mask", "completion_mask", "assistant_masks", "train_detail", "mask"},
                "and masks within a text are not supported. Make the part to learn a completion");
}

void refuse_beside_answer(const Fields& fields) {
  if (fields.has("label") && number_of(fields["label"]).value_or(1) <= 0) {
    fields.refuse({"label"}, "which marks a bad example that would be learnt like a good one. Remove such records");
  }
  fields.refuse({"image", "images", "image_url", "pixel_values", "audio", "audios", "video", "videos"},
                "which a language model cannot see. Remove such records");
}

}  // namespace fsdp::data
