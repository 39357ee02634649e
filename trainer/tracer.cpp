#include "trainer/tracer.h"

#include <nlohmann/json.hpp>

#include "collectives/agreement.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::trainer {
namespace {

constexpr std::array<const char*, kActivities + 1> kCategories{"products",      "kernels",  "optimizer", "data",
                                                               "communication", "transfer", "disk",      "mark"};

/// Names come from users' models, and need not be UTF-8.
std::string json_text(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

/// Perfetto takes these for the system's own ids, where 0 is special and no two processes share a thread.
int64_t process_of(int rank) { return 100 * (int64_t{rank} + 1); }
int64_t row_of(int rank, size_t row) { return process_of(rank) + static_cast<int64_t>(row); }

std::string metadata(const char* kind, int rank, size_t row, const std::string& arguments) {
  return fmt::format(R"(,{}{{"ph":"M","name":"{}","pid":{},"tid":{},"args":{{{}}}}})", '\n', kind, process_of(rank),
                     row_of(rank, row), arguments);
}

constexpr std::string_view kOpening = R"({"displayTimeUnit":"ms","traceEvents":[)";

void require_replaceable(const Path& file) {
  std::error_code unreadable;
  require(file.has_filename() && (!present(file) || std::filesystem::is_regular_file(file, unreadable)),
          "--trace {} is not a regular file. Give the name of one, such as trace.json", file.string());
  if (!present(file)) return;
  const Mapping contents = File(file, File::Mode::kRead).map();
  require(contents.text().empty() || contents.text().starts_with(kOpening),
          "--trace would replace {}, which is not a trace. Give another name", file.string());
}

}  // namespace

std::vector<std::string> Profile::describe() const {
  const auto part = [&](double seconds) {
    return fmt::format("{} ({:.0f}%)", format_seconds(seconds), 100 * seconds / std::max(mean.total_seconds, 1e-12));
  };
  std::string text =
      fmt::format("a step takes {}: compute {}, exposed communication {}, optimizer {}, data wait {}, ",
                  format_seconds(mean.total_seconds), part(mean.compute()), part(mean[Activity::kCommunication]),
                  part(mean[Activity::kOptimizer]), part(mean[Activity::kData]));
  if (mean.offload() > 0) text += fmt::format("exposed offload {}, ", part(mean.offload()));
  std::vector lines{text + "other " + part(mean.other())};
  if (communication_seconds > 0) {
    lines.push_back(fmt::format(
        "each rank sends {}. Without waiting for slower ranks that takes {}, of which {} is exposed and {:.0f}% hidden",
        format_bytes(std::llround(mean.sent_bytes)), format_seconds(communication_seconds),
        format_seconds(exposed_seconds), 100 * (1 - exposed_seconds / communication_seconds)));
  }
  if (busy_seconds.size() > 1) {
    const auto [fastest, slowest] = std::ranges::minmax_element(busy_seconds);
    lines.push_back(fmt::format("the slowest rank is {}, which is busy for {}, against {} for the fastest",
                                slowest - busy_seconds.begin(), format_seconds(*slowest), format_seconds(*fastest)));
  }
  return lines;
}

Tracer::Tracer(Timeline& timeline, Communicator& host, Path file)
    : timeline_(timeline), host_(host), file_(std::move(file)) {
  together(host, "start of the trace", [&] {
    if (host.rank() != 0 || file_.empty()) return;
    require_replaceable(file_);
    if (file_.has_parent_path()) make_folder(file_.parent_path());
    output_.emplace(partial(), File::Mode::kCreate);
  });
  // Hosts have different clocks. Ranks that have just met leave the next barrier within a message's time of each other.
  for (int round = 0; round < 3; ++round) host.barrier("the trace's clock");
  origin_ns_ = steady_nanoseconds();
  timeline.set_recording(true);
}

Tracer::~Tracer() {
  timeline_.set_recording(false);
  std::error_code ignored;
  if (output_) std::filesystem::remove(partial(), ignored);
}

void Tracer::after_step() {
  std::vector<TimedSpan> spans = timeline_.collect();
  const Breakdown step = break_down_step(spans);
  std::array negated{-step.communication_seconds, -step[Activity::kCommunication]};
  host_.all_reduce(Tensor::borrow(negated), Reduction::kMax, "the profile").wait();
  if (++steps_ == 2) sums_ = {};
  ++sums_.steps;
  sums_.mean.add(step);
  sums_.communication_seconds -= negated[0];
  sums_.exposed_seconds -= negated[1];
  spans_ += std::ssize(spans);
  constexpr int64_t kLeastSteps = 2;
  if (!file_.empty() && (steps_ <= kLeastSteps || spans_ <= kMaxSpans / host_.size()))
    kept_.push_back(std::move(spans));
}

Profile Tracer::finish() {
  timeline_.set_recording(false);
  if (!file_.empty() && steps_ > 0) write();
  const double share = 1 / std::max(1.0, static_cast<double>(sums_.steps));
  Profile profile{.steps = sums_.steps,
                  .communication_seconds = share * sums_.communication_seconds,
                  .exposed_seconds = share * sums_.exposed_seconds};
  std::vector<Breakdown> all(host_.size());
  all[host_.rank()].add(sums_.mean, share);
  constexpr int64_t kBytes = sizeof(Breakdown);
  const Tensor bytes = Tensor::borrow(all.data(), host_.size() * kBytes, DType::kUInt8);
  host_.all_gather(bytes, bytes.slice(host_.rank() * kBytes, kBytes), "the profile").wait();
  for (const Breakdown& each : all) {
    profile.mean.add(each, 1.0 / host_.size());
    profile.busy_seconds.push_back(each.compute() + each[Activity::kOptimizer] + each[Activity::kData]);
  }
  return profile;
}

/// One rank's part at a time, so that rank 0 never holds all of them.
void Tracer::write() {
  constexpr std::string_view kLabel = "the trace";
  std::array missing_steps{steps_ - std::ssize(kept_)};
  host_.all_reduce(Tensor::borrow(missing_steps), Reduction::kMax, kLabel).wait();
  kept_.resize(steps_ - missing_steps[0]);

  std::string text = events();
  if (output_) output_->append(std::string(kOpening).append(text, 1));
  for (int rank = 1; rank < host_.size(); ++rank) {
    std::array length{std::ssize(text)};
    if (host_.rank() == rank) {
      host_.send(Tensor::borrow(length), 0, kLabel).wait();
      host_.send(Tensor::borrow(text.data(), length[0], DType::kUInt8), 0, kLabel).wait();
    } else if (output_) {
      host_.receive(Tensor::borrow(length), rank, kLabel).wait();
      text.resize(length[0]);
      host_.receive(Tensor::borrow(text.data(), length[0], DType::kUInt8), rank, kLabel).wait();
      output_->append(text);
    }
  }
  if (!output_) return;
  output_->append("\n]}\n");
  commit(partial(), file_);
}

/// In Chrome's trace format, each after a comma. A rank is a process there, and a stream is a thread.
std::string Tracer::events() const {
  const int rank = host_.rank();
  std::string text = metadata("process_name", rank, 0, fmt::format(R"("name":"rank {}")", rank));
  std::vector<std::string_view> rows{"compute"};
  const auto microseconds = [](int64_t nanoseconds) { return 1e-3 * static_cast<double>(nanoseconds); };
  for (const std::vector<TimedSpan>& step : kept_) {
    for (const auto& [stream, name, work, begin_ns, end_ns] : step) {
      const size_t row = std::ranges::find(rows, stream) - rows.begin();
      if (row == rows.size()) rows.emplace_back(stream);
      text += fmt::format(R"(,{}{{"ph":"X","name":{},"cat":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f})", '\n',
                          json_text(name), kCategories.at(static_cast<size_t>(work.activity)), process_of(rank),
                          row_of(rank, row + 1), microseconds(begin_ns - origin_ns_), microseconds(end_ns - begin_ns));
      text += work.bytes == 0 ? "}" : fmt::format(R"(,"args":{{"bytes":{},"flops":{:.0f}}}}})", work.bytes, work.flops);
    }
  }
  for (size_t row = 0; row < rows.size(); ++row) {
    text += metadata("thread_name", rank, row + 1, fmt::format(R"("name":"{}")", rows[row]));
  }
  return text;
}

}  // namespace fsdp::trainer
