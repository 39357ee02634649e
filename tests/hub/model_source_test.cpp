#include <nlohmann/json.hpp>

#include "fsdp/models.h"
#include "io/json.h"
#include "io/safetensors.h"
#include "tests/support/jobs.h"
#include "tests/support/state.h"

namespace fsdp::models {
namespace {

using test::fails_with;

class HostModelFolder : public testing::Test {
 protected:
  const test::ScratchFolder& folder() const { return folder_; }

  void write_config(const Json& changes = Json::object()) const {
    Json json{{"model_type", "gpt2"}, {"n_layer", 2},     {"n_head", 2},        {"n_embd", 6},
              {"n_positions", 5},     {"vocab_size", 11}, {"n_inner", nullptr}, {"note", "kept"}};
    json.update(changes);
    folder_.write("config.json", json.dump());
  }

  /// Loads the folder on `ranks` ranks, and saves it in place if asked to.
  test::State load(int ranks, uint64_t seed, bool save = false) const {
    test::State state;
    test::run_ranks(ranks, [&](const test::Rank& rank) {
      const ModelSource source = ModelSource::find(folder_.path());
      Job job = test::open_engine_job(rank, {.seed = seed});
      nn::JobContext context(job);
      const auto model = make_language_model(source.config);
      if (!source.weights.empty()) load_weights(model, source);
      model->shard(context, {});
      test::State mine = test::weights_of(job);
      if (save) models::save(*model, job, folder_.path());
      if (rank.index() == 0) state = std::move(mine);
    });
    return state;
  }

  /// Copies the saved tensors whose names `rename` does not make empty into another file.
  void copy_weights(const std::string& name, const std::function<std::string(const std::string&)>& rename) const {
    const SafetensorsReader reader(folder_ / "model.safetensors");
    std::vector<TensorInfo> infos;
    for (const auto& [stored, tensor] : reader.tensors()) {
      if (!rename(stored).empty()) infos.push_back({rename(stored), tensor.dtype, tensor.shape});
    }
    SafetensorsWriter writer(folder_ / name, infos, {});
    for (const auto& [stored, tensor] : reader.tensors()) {
      std::vector<float> values(tensor.shape.numel());
      reader.read(stored, 0, Tensor::borrow(values));
      if (!rename(stored).empty()) writer.append(rename(stored), Tensor::borrow(values));
    }
    writer.commit();
  }

  testing::AssertionResult refused_with(const std::vector<std::string_view>& parts) const {
    return fails_with([&] { load(2, 0); }, parts);
  }

 private:
  test::ScratchFolder folder_;
};

TEST_F(HostModelFolder, AConfigAloneIsRandomAndWhatIsSavedLoadsAgain) {
  write_config({{"torch_dtype", "bfloat16"}});
  const test::State saved = load(3, 1, true);
  EXPECT_TRUE(test::states_identical(load(2, 2), saved));
  const Json config = Json::parse(ModelSource::find(folder().path()).config.json());
  EXPECT_EQ(config["note"], "kept");
  EXPECT_EQ(config["torch_dtype"], "float32");
  EXPECT_EQ(config["architectures"], Json::array({"GPT2LMHeadModel"}));
}

TEST_F(HostModelFolder, LoadsIndexedPartsWithoutThePrefix) {
  write_config();
  const test::State saved = load(1, 1, true);
  const auto part = [](bool blocks) {
    return [blocks](const std::string& name) {
      return name.starts_with("transformer.h.") == blocks ? name.substr(name.find('.') + 1) : "";
    };
  };
  copy_weights("one.safetensors", part(true));
  copy_weights("two.safetensors", part(false));
  std::filesystem::remove(folder() / "model.safetensors");
  EXPECT_TRUE(refused_with({".safetensors'", "save_pretrained"}));
  folder().write("model.safetensors.index.json", R"({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})");
  EXPECT_TRUE(test::states_identical(load(2, 2), saved));
  std::filesystem::remove(folder() / "two.safetensors");
  EXPECT_TRUE(refused_with({"two.safetensors", "No such file"}));
}

TEST_F(HostModelFolder, WeightsThatDoNotFitTheConfigAreNamed) {
  write_config();
  load(1, 1, true);
  write_config({{"n_layer", 3}});
  EXPECT_TRUE(refused_with({"no weights for 'transformer.h.2."}));
  write_config({{"n_layer", 1}});
  EXPECT_TRUE(refused_with({"'transformer.h.1.", "does not have"}));
  write_config({{"vocab_size", 1 << 24}, {"n_embd", 1 << 24}});  // Refused before any of that is allocated.
  EXPECT_TRUE(refused_with({"transformer.wte.weight", "[11, 6]"}));
  write_config({{"tie_word_embeddings", false}});
  EXPECT_TRUE(refused_with({"no weights for 'lm_head.weight'"}));
}

TEST_F(HostModelFolder, ValuesThatAreWrongOrUnsupportedAreNamed) {
  const Json wrong{{"model_type", "bert"},
                   {"n_layer", 0},
                   {"n_head", 4},
                   {"n_embd", "6"},
                   {"n_positions", 2.5},
                   {"vocab_size", uint64_t{1} << 63},
                   {"attn_pdrop", 1},
                   {"activation_function", "silu"},
                   {"tie_word_embeddings", "yes"},
                   {"scale_attn_weights", false},
                   {"add_cross_attention", true},
                   {"scale_attn_by_inverse_layer_idx", true}};
  for (const auto& item : wrong.items()) {
    write_config({{item.key(), item.value()}});
    EXPECT_TRUE(refused_with({"config.json", item.key(), "must be"}));
  }
}

TEST_F(HostModelFolder, WeightsThatCannotBeReadAreNotMistakenForNone) {
  write_config();
  folder().write("pytorch_model.bin", "");
  EXPECT_TRUE(refused_with({"pytorch_model.bin", "model.safetensors"}));
  folder().write("adapter_config.json", "{}");
  EXPECT_TRUE(refused_with({"has no adapter_model.safetensors", "save_pretrained"}));
  std::filesystem::remove(folder() / "adapter_config.json");
  std::filesystem::create_symlink(folder() / "lost blob", folder() / "model.safetensors");
  EXPECT_TRUE(refused_with({"model.safetensors", "No such file"}));
}

TEST_F(HostModelFolder, AWrongPathSaysWhatWouldBeRight) {
  EXPECT_TRUE(refused_with({"no config.json"}));
  folder().write("model/config.json", "{}");
  EXPECT_TRUE(refused_with({"a run's folder", "/model"}));
  EXPECT_TRUE(fails_with([] { ModelSource::find("gpt-nan"); }, {"'gpt-nan'", "gpt-nano, gpt-mini"}));
}

}  // namespace
}  // namespace fsdp::models
