#include "io/hub_cache.h"

#include <cstdlib>
#include <map>

#include "fsdp/models.h"
#include "tests/support/expect.h"

namespace fsdp::models {
namespace {

namespace fs = std::filesystem;

/// Has a home of its own, with a cache in the default place.
class HostHubCache : public testing::Test {
 protected:
  HostHubCache() {
    for (const char* name : {"HOME", "XDG_CACHE_HOME", "HF_HOME", "HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE"}) {
      const char* value = std::getenv(name);
      before_[name] = value != nullptr ? std::optional<std::string>(value) : std::nullopt;
      unsetenv(name);
    }
    setenv("HOME", home().c_str(), 1);
  }

  ~HostHubCache() override {
    for (const auto& [name, value] : before_) value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }

  const Path& home() const { return home_.path(); }
  Path repository() const { return home() / ".cache/huggingface/hub/models--some-one--tiny_1.5"; }
  Path snapshot() const { return repository() / "snapshots/c0ffee"; }
  void point_main_at(std::string_view commit) const { home_.write(repository() / "refs/main", commit); }

  /// As huggingface_hub leaves a file.
  void download(const std::string& name, std::string_view contents = "") const {
    point_main_at("c0ffee");
    home_.write(repository() / "blobs" / name, contents);
    make_folder(snapshot());
    fs::create_symlink("../../blobs/" + name, snapshot() / name);
  }

  static ModelSource find() { return ModelSource::find("some-one/tiny_1.5"); }
  static testing::AssertionResult asks_to_download(std::string_view cause) {
    return test::fails_with([] { find(); }, {cause, "fsdp download some-one/tiny_1.5"});
  }

 private:
  test::ScratchFolder home_;
  std::map<std::string, std::optional<std::string>> before_;
};

TEST_F(HostHubCache, EachVariableOverridesThoseBeforeIt) {
  setenv("HF_HOME", "", 1);
  EXPECT_EQ(hub_cache_folder(), home() / ".cache/huggingface/hub");
  setenv("XDG_CACHE_HOME", "/xdg", 1);
  EXPECT_EQ(hub_cache_folder(), "/xdg/huggingface/hub");
  setenv("HF_HOME", "~/hf", 1);
  EXPECT_EQ(hub_cache_folder(), home() / "hf/hub");
  setenv("HUGGINGFACE_HUB_CACHE", "/older", 1);
  EXPECT_EQ(hub_cache_folder(), "/older");
  setenv("HF_HUB_CACHE", "/newer", 1);
  EXPECT_EQ(hub_cache_folder(), "/newer");
}

TEST_F(HostHubCache, FindsTheSnapshotThatMainNames) {
  download("config.json", R"({"model_type": "llama"})");
  download("model.safetensors");
  make_folder(repository() / "snapshots/0ther");
  point_main_at(
      "\xEF\xBB\xBF"
      "c0ffee\r\n");
  const ModelSource source = find();
  EXPECT_EQ(source.folder, snapshot());
  EXPECT_EQ(source.weights, std::vector{snapshot() / "model.safetensors"});
  EXPECT_EQ(source.config.text("model_type", ""), "llama");
}

TEST_F(HostHubCache, OfflineEveryStageOfAnIncompleteDownloadGivesTheCommand) {
  EXPECT_TRUE(asks_to_download(".cache/huggingface/hub"));
  point_main_at("");
  EXPECT_TRUE(asks_to_download("lacks it"));
  point_main_at("c0ffee");
  EXPECT_TRUE(asks_to_download("config.json is missing"));
  download("config.json", "{}");
  EXPECT_TRUE(asks_to_download("model.safetensors is missing"));
  download("model.safetensors.index.json", R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})");
  download("1.safetensors");
  EXPECT_TRUE(asks_to_download("2.safetensors is missing"));
  download("2.safetensors");
  EXPECT_EQ(find().weights.size(), 2);
  fs::remove(repository() / "blobs/1.safetensors");
  EXPECT_TRUE(asks_to_download("1.safetensors is missing"));
}

TEST_F(HostHubCache, ASnapshotWhoseWeightsAreNotNeededIsStillPretrained) {
  download("config.json", R"({"model_type": "llama"})");
  const ModelSource source = ModelSource::find("some-one/tiny_1.5", {.needs = Needs::kConfig});
  EXPECT_TRUE(source.weights.empty());
  EXPECT_TRUE(source.is_pretrained());
}

TEST_F(HostHubCache, ASnapshotThatIsGivenAsAFolderKnowsItsName) {
  download("config.json", "{}");
  EXPECT_EQ(ModelSource::find(snapshot() / "").hub_name, "some-one/tiny_1.5");
  EXPECT_EQ(name_of_snapshot(repository()), "");
}

TEST_F(HostHubCache, APathIsNotTakenForAName) {
  for (const char* name : {"gpt2", "Qwen/Qwen2.5-0.5B"}) EXPECT_TRUE(is_hub_name(name)) << name;
  for (const char* path : {"", "/a", "a/", "./a", "../a", "a/b/c", "~/a", "a b/c", "a/b;c"}) {
    EXPECT_FALSE(is_hub_name(path)) << path;
  }
}

}  // namespace
}  // namespace fsdp::models
