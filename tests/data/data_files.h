#pragma once

#include "data/data.h"
#include "tests/support/expect.h"
#include "tests/support/log_book.h"
#include "tests/support/ranks.h"

namespace fsdp::test {

/// Opens data files for a model that reads bytes, through a cache of its own.
class DataFiles : public testing::Test {
 protected:
  DataFiles() { folder.write("model/config.json", R"({"model_type": "gpt2"})"); }

  /// Returns what the last rank gets: a line for each record or stream, in which a negative id is no target.
  std::string read_all(const std::vector<std::string>& paths, int ranks = 1) const {
    std::string ids;
    run_ranks(ranks, [&](const Rank& rank) {
      data::ModelTokenizer model(models::ModelSource::find(folder / "model"), 300, {});
      data::DataOptions own = options;
      own.cache.writes = rank.index() == 0;
      own.cache.log = log.logger(rank.index()).once();
      const data::Data opened = open_data(paths, model, rank.communicator.host(), own).data;
      if (rank.index() == ranks - 1) ids = std::visit([](const auto& each) { return ids_of(each); }, opened);
    });
    return ids;
  }

  std::string read(const Path& name, std::string_view contents, int ranks = 1) const {
    return read_all({folder.write(name, contents)}, ranks);
  }

  testing::AssertionResult refuses(const Path& name, std::string_view contents,
                                   const std::vector<std::string_view>& parts, int ranks = 1) const {
    return fails_with([&] { read(name, contents, ranks); }, parts);
  }

  std::vector<Path> cached() const { return {std::filesystem::directory_iterator(options.cache.folder), {}}; }
  bool logged(std::string_view part) const { return log.str().find(part) != std::string::npos; }

  ScratchFolder folder;
  mutable LogBook log;
  // The pieces are of a few bytes, so that all but the shortest files go through the cache.
  data::DataOptions options{.cache = {.folder = folder / "cache", .piece_bytes = 20}};

 private:
  static std::string ids_of(const data::Records& records) {
    std::string ids;
    for (int64_t i = 0; i < records.size(); ++i) {
      for (const auto token : records[i]) ids += std::to_string(token.is_target() ? token.id() : ~token.id()) + ' ';
      ids += '\n';
    }
    return ids;
  }

  static std::string ids_of(const data::Pairs& pairs) { return ids_of(pairs.answers); }

  static std::string ids_of(const data::TokenStream& stream) {
    std::vector<int32_t> tokens(stream.size());
    stream.read(0, tokens, 1 << 20);
    std::string ids;
    for (const int32_t token : tokens) ids += std::to_string(token) + ' ';
    return ids;
  }
};

}  // namespace fsdp::test
