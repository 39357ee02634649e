#include <fmt/core.h>

#include <algorithm>

#include "runtime/format.h"
#include "trainer/commands/text_model.h"

namespace fsdp::trainer {
namespace {

void add_number(std::string& list, int32_t number) { list += fmt::format("{}{}", list.empty() ? "" : ", ", number); }

void print_tokens(const MpiJob& job, const data::TokenStream& stream) {
  constexpr int64_t kPiece = 1 << 16;
  for (int64_t done = 0; done < stream.size(); done += kPiece) {
    std::vector<int32_t> tokens(std::min(kPiece, stream.size() - done));
    stream.read(done, tokens, data::kMaxVocabulary);
    std::string ids;
    for (const int32_t token : tokens) add_number(ids, token);
    print(job, (done == 0 ? R"({"input_ids": [)" : ", ") + ids);
  }
  print(job, "]}\n");
}

void print_tokens(const MpiJob& job, const data::Records& records) {
  for (int64_t record = 0; record < records.size(); ++record) {
    std::string ids, labels;
    for (const data::MarkedToken token : records[record]) {
      add_number(ids, token.id());
      add_number(labels, token.is_target() ? token.id() : kIgnoreTarget);
    }
    print(job, fmt::format(R"({{"input_ids": [{}], "labels": [{}]}}{})", ids, labels, '\n'));
  }
}

std::string describe(const data::TokenStream& stream) { return fmt::format("{} tokens\n", stream.size()); }

std::string describe(const data::Records& records) {
  int64_t tokens = 0, targets = 0, longest = 0;
  for (int64_t record = 0; record < records.size(); ++record) {
    tokens += std::ssize(records[record]);
    targets += std::ranges::count_if(records[record], &data::MarkedToken::is_target);
    longest = std::max(longest, std::ssize(records[record]));
  }
  return fmt::format("{} tokens, of which {} are targets, in {} of up to {}\n", tokens, targets,
                     counted(records.size(), "record"), longest);
}

}  // namespace

void run(const TokenizeOptions& options, MpiJob& job) {
  JobOptions here = options.job;
  if (here.device == DeviceChoice::kAuto) here.device = DeviceChoice::kCpu;
  const Rank rank(job, here);
  TextModel declared(models::ModelSource::find(options.model), rank.log());
  const data::Data data = declared.open_data(options.data, options.format, rank).data;
  if (rank.host().rank() != 0) return;
  std::visit([&](const auto& each) { options.json ? print_tokens(job, each) : print(job, describe(each)); }, data);
}

}  // namespace fsdp::trainer
