// Runs a torch::optim optimizer on the ranges that the job shows it. The job owns the state: for each range, the
// optimizer gets one parameter and a state that is made anew from the job's arrays and count of steps.
#include <charconv>

#include "model.h"
#include "optimizer_state.h"

namespace fsdp::libtorch::detail {
namespace {

using ParamState = std::unique_ptr<torch::optim::OptimizerParamState>;

constexpr int64_t kStandInNumel = 2;  // It tells a state's arrays from its counters, which have one element.

/// Returns a name such as "RMSprop".
std::string class_name(const std::type_info& type) {
  std::string name = c10::demangle(type.name());
  name = name.substr(0, name.find('<'));
  return name.substr(name.rfind(':') + 1);
}

/// Returns a field's value after some steps. One that has changed between the first two counts them.
c10::IValue after_steps(const c10::IValue& first, const c10::IValue& second, int64_t steps) {
  if (first.isInt()) return first.toInt() + (steps - 1) * (second.toInt() - first.toInt());
  if (first.isTensor()) return first.toTensor() + (steps - 1) * (second.toTensor() - first.toTensor());
  return first;
}

}  // namespace

class ShardedUpdate final : public JobHooks, public std::enable_shared_from_this<ShardedUpdate> {
 public:
  ShardedUpdate(torch::optim::Optimizer& optimizer, std::string name, std::span<const std::byte> members,
                std::function<void()> step)
      : optimizer_(&optimizer), name_(std::move(name)), members_(members), step_(std::move(step)) {
    if (!optimizer.state().empty()) initial_ = std::move(optimizer.state().begin()->second);
    mark_state();
  }

  void leave_optimizer() { optimizer_ = nullptr; }
  Job& job() const { return model_->job(); }

  /// Gives the job the optimizer's groups that it lacks. The first call must find a parameter.
  void add_new_groups() {
    for (size_t index = 0; index < optimizer().param_groups().size(); ++index) {
      const std::vector<Tensor>& tensors = optimizer().param_groups()[index].params();
      if (index == groups_.size()) add_group(ids_of(tensors), tensors.size());
      if (tensors.size() == groups_[index].size) continue;
      throw Error("the parameters of a group of " + name_ + " have changed. Give it them all when you make it");
    }
  }

  /// `norm` may be null.
  void step(float max_norm, float* norm) {
    add_new_groups();
    std::vector<int32_t> ids(groups_.size());
    std::ranges::transform(groups_, ids.begin(), &Group::id);
    job().check(fsdp_step_groups(job().handle(), ids.data(), static_cast<int32_t>(ids.size()), max_norm, 1, norm));
  }

  std::shared_ptr<unsigned> save_count(unsigned& count) {
    std::shared_ptr<unsigned> tracked(&count, [](unsigned* /*the_schedulers_own*/) {});
    counts_.emplace_back(tracked);
    read_note(count_key(counts_.size() - 1), count);  // A scheduler may be made after the load.
    return tracked;
  }

  /// The job hears of the rates that schedulers have set, so that it can check that all ranks have the same.
  void before_step() override {
    if (optimizer_ != nullptr && optimizer_->state().count(this) == 0) {
      mark_state();
      throw Error("the state of " + name_ +
                  " is the job's, so state().clear() cannot reset it. To start afresh, export the weights and import "
                  "them in a new job");
    }
    for (Group& group : groups_) {
      if (optimizer_ == nullptr || options(group).get_lr() == group.lr) continue;
      group.lr = options(group).get_lr();
      job().set_lr(group.lr, group.id);
    }
  }

  void on_save(Notes& notes) override {
    const auto write = [&](const std::string& key, auto number) {
      std::array<char, 32> text{};
      notes[key] = std::string(text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr);
    };
    for (const Group& group : groups_) write(lr_key(group), optimizer_ != nullptr ? options(group).get_lr() : group.lr);
    for (const Group& group : groups_) {
      if (optimizer_ != nullptr) notes[options_key(group)] = write_options(options(group));
    }
    for (size_t i = 0; i < counts_.size(); ++i) {
      if (const std::shared_ptr<unsigned> count = counts_[i].lock()) write(count_key(i), *count);
    }
  }

  void on_load(const Notes& notes) override {
    loaded_ = notes;
    for (const Group& group : groups_) {
      if (optimizer_ == nullptr) continue;
      if (notes.contains(options_key(group))) read_options(options(group), notes.at(options_key(group)));
      if (double lr = 0; read_note(lr_key(group), lr)) options(group).set_lr(lr);
    }
    for (size_t i = 0; i < counts_.size(); ++i) {
      if (const std::shared_ptr<unsigned> count = counts_[i].lock()) read_note(count_key(i), *count);
    }
  }

 private:
  struct Group {
    ShardedUpdate* owner;
    size_t index, size;
    double lr;  // The job has this rate.
    int32_t id = 0;
    std::vector<std::string> arrays{};  // These fields have the parameter's shape.
    StateFields first{}, second{};      // The other fields have these values after one step, and after two.
    ParamState example{};               // It is null if the optimizer keeps no state.
  };

  torch::optim::Optimizer& optimizer() const {
    if (optimizer_ == nullptr)
      throw Error("the job took a step after its " + name_ + " was destroyed. Keep that alive");
    return *optimizer_;
  }

  torch::optim::OptimizerOptions& options(const Group& group) const {
    return optimizer().param_groups()[group.index].options();
  }

  /// Leaves one entry in the optimizer's state(), by which a clear() is noticed.
  void mark_state() const {
    optimizer().state().clear();
    optimizer().state().emplace(const_cast<ShardedUpdate*>(this),
                                std::make_unique<torch::optim::OptimizerParamState>());
  }

  static std::string options_key(const Group& group) { return "libtorch/options/" + std::to_string(group.id); }
  static std::string lr_key(const Group& group) { return "libtorch/lr/" + std::to_string(group.id); }
  std::string count_key(size_t scheduler) const {
    return c10::str("libtorch/scheduler/", groups_.front().id, "/", scheduler);
  }

  template <class Number>
  bool read_note(const std::string& key, Number& number) const {
    const auto found = loaded_.find(key);
    return found != loaded_.end() &&
           std::from_chars(found->second.data(), found->second.data() + found->second.size(), number).ec == std::errc();
  }

  /// A tied parameter is listed once, however many handles it has.
  std::vector<int32_t> ids_of(const std::vector<Tensor>& tensors) {
    std::vector<int32_t> ids;
    for (const Tensor& tensor : tensors) {
      if (!tensor.defined()) continue;
      const Parameter* parameter = Parameter::of(tensor);
      if (parameter == nullptr) {
        throw Error(name_ +
                    " was given a tensor that is not sharded. Make the optimizer after fully_shard, and register "
                    "all that it trains in the model");
      }
      if (!model_) model_ = parameter->unit().model().shared_from_this();
      if (&parameter->unit().model().job() != &job()) {
        throw Error(name_ + " was given parameters of two jobs. Make an optimizer for each");
      }
      if (std::ranges::count(ids, parameter->id()) == 0) ids.push_back(parameter->id());
    }
    if (!model_) throw Error(name_ + " was given no parameters in its first group");
    return ids;
  }

  void add_group(const std::vector<int32_t>& ids, size_t size) {
    const size_t index = groups_.size();
    Group& group = groups_.emplace_back(Group{this, index, size, optimizer().param_groups()[index].options().get_lr()});
    try {
      study(group);
      std::vector<const char*> names(group.arrays.size());
      std::ranges::transform(group.arrays, names.begin(), &std::string::c_str);
      const fsdp_optimizer spec{sizeof spec, name_.c_str(), names.data(), static_cast<int32_t>(names.size()),
                                group.lr,    update_range,  &group};
      const int32_t none = 0;  // A null list would stand for all parameters.
      job().check(fsdp_add_optimizer(job().handle(), ids.empty() ? &none : ids.data(), static_cast<int32_t>(ids.size()),
                                     &spec, &group.id));
    } catch (...) {
      groups_.pop_back();
      throw;
    }
    if (index > 0) return;
    job().keep(shared_from_this());
    job().attach(weak_from_this());
  }

  /// Runs the optimizer's own step with `weights` as its only parameter.
  void step_one(const Group& group, const Tensor& weights, const Tensor& gradients, ParamState& state) const {
    Tensor parameter = weights.detach().requires_grad_();
    parameter.mutable_grad() = gradients;
    void* const key = parameter.unsafeGetTensorImpl();
    std::vector<std::vector<Tensor>> lists(optimizer().param_groups().size());
    lists[group.index] = {parameter};
    const auto trade = [&] {
      for (size_t i = 0; i < lists.size(); ++i) optimizer().param_groups()[i].params().swap(lists[i]);
    };
    if (state) optimizer().state()[key] = std::move(state);
    trade();
    try {
      step_();
    } catch (...) {
      trade();
      mark_state();
      throw;
    }
    trade();
    state = std::move(optimizer().state()[key]);
    mark_state();
    if (!share_storage(parameter, weights)) weights.copy_(parameter.detach());
  }

  /// Returns the state that the optimizer's constructor would have made for `weights`.
  ParamState first_state(const Tensor& weights) const {
    if (!initial_) return nullptr;
    StateFields fields = read_fields(*initial_);
    for (auto& [name, value] : fields) {
      if (value.isTensor() && value.toTensor().numel() == kStandInNumel)
        value = at::full_like(weights, value.toTensor()[0].item());
    }
    ParamState state = initial_->clone();
    write_fields(*state, fields);
    return state;
  }

  /// Takes a parameter's step of that number, on one range of it.
  void update(const Group& group, const Tensor& weights, const Tensor& gradients, const std::vector<Tensor>& arrays,
              int64_t step) const {
    ParamState state = step == 1 ? first_state(weights) : nullptr;
    if (step > 1 && group.example) {
      StateFields fields;
      for (const auto& [name, first] : group.first) fields[name] = after_steps(first, group.second.at(name), step - 1);
      for (size_t i = 0; i < arrays.size(); ++i) fields[group.arrays[i]] = arrays[i];
      state = group.example->clone();
      write_fields(*state, fields);
    }
    step_one(group, weights, gradients, state);
    for (const auto& [name, value] : state ? read_fields(*state) : StateFields()) {
      const auto array = std::ranges::find(group.arrays, name);
      if (array != group.arrays.end()) {
        arrays[array - group.arrays.begin()].copy_(value.toTensor());
      } else if (!group.first.contains(name)) {
        throw Error(name_ + " has begun to keep '" + name +
                    "', for which the job has no place. Turn on options such as "
                    "momentum when you make it");
      }
    }
  }

  static int32_t update_range(void* data, const fsdp_range* range) {
    Group& group = *static_cast<Group*>(data);
    if (range->lr != group.lr) group.owner->options(group).set_lr(group.lr = range->lr);  // Job::set_lr has changed it.
    std::vector<Tensor> arrays;
    for (const DLTensor& array : std::span(range->state, group.arrays.size())) arrays.push_back(borrow(array));
    const torch::NoGradGuard no_grad;
    group.owner->update(group, borrow(range->weights), borrow(range->gradients), arrays, range->step);
    return 0;
  }

  /// Trains a made-up parameter as LibTorch would, to learn what the state is. Then it trains that in two ranges, as
  /// the job will. Returns whether the results agree.
  bool learn_state(Group& group, c10::IntArrayRef shape) const {
    constexpr int64_t kCut = 5, kSteps = 3;
    const Tensor positions =
        at::arange(c10::multiply_integers(shape), at::TensorOptions(c10::kFloat).device(model_->device()));
    const auto made_up = [&](int64_t step) { return (positions * (step + 0.7) + 1).sin() * (step + 1); };
    const Tensor whole = made_up(0).view(shape), cut = made_up(0);
    group.arrays.clear();
    group.example = first_state(whole);
    for (int64_t step = 1; step <= kSteps; ++step) {
      step_one(group, whole, made_up(step).view_as(whole), group.example);
      if (!group.example || step > 2) continue;
      for (const auto& [name, value] : read_fields(*group.example)) {
        if (!value.isTensor() || value.toTensor().sizes() != whole.sizes()) {
          (step == 1 ? group.first : group.second)[name] = value.deepcopy();
        } else if (step == 1) {
          group.arrays.push_back(name);
        }
      }
    }
    const Tensor state = at::zeros({std::ssize(group.arrays), cut.numel()}, cut.options());
    for (int64_t step = 1; step <= kSteps; ++step) {
      for (const auto& [from, to] : {std::pair(int64_t{0}, kCut), std::pair(kCut, cut.numel())}) {
        update(group, cut.slice(0, from, to), made_up(step).slice(0, from, to), state.slice(1, from, to).unbind(),
               step);
      }
    }
    return cut.allclose(whole.view(-1), 1e-5, 1e-5);
  }

  void study(Group& group) const {
    const torch::NoGradGuard no_grad;
    options(group).set_lr(0.125);  // A schedule may start from a rate of 0, at which all updates agree.
    std::optional<std::string> reason;
    try {
      const std::vector before(members_.begin(), members_.end());
      if (!learn_state(group, {2, 3, 2, 2}) || !learn_state(group, {4, 6})) {
        reason = "it gives another result on ranges of a parameter than on the whole";
      }
      if (!std::ranges::equal(before, members_)) reason = "its step changes a member of its own";
    } catch (const c10::Error& error) {
      reason = error.what_without_backtrace();
    }
    options(group).set_lr(group.lr);
    if (!reason) return;
    throw Error(name_ + " cannot train shards: " + *reason +
                ". An optimizer must treat each element by itself, and keep all its state in state(), with a "
                "serialize(). For one that needs whole matrices, give job.add_optimizer a rule with update_matrix()");
  }

  torch::optim::Optimizer* optimizer_;
  std::string name_;
  std::span<const std::byte> members_;  // These are the bytes that the optimizer's class adds to its base.
  std::function<void()> step_;

  ParamState initial_;  // The constructor has made it for a stand-in, as Adagrad's does.
  std::shared_ptr<Model> model_;
  std::deque<Group> groups_;
  std::vector<std::weak_ptr<unsigned>> counts_;
  Notes loaded_;
};

std::vector<Tensor> UpdatesShards::stand_ins() { return {at::zeros({kStandInNumel}).requires_grad_()}; }

UpdatesShards::Groups UpdatesShards::stand_ins(Groups groups) {
  for (torch::optim::OptimizerParamGroup& group : groups) group.params() = stand_ins();
  return groups;
}

UpdatesShards::UpdatesShards(torch::optim::Optimizer& optimizer, const std::type_info& base,
                             std::span<const std::byte> bytes, const Groups& groups, std::function<void()> step)
    : update_(std::make_shared<ShardedUpdate>(optimizer, class_name(base), bytes.subspan(sizeof optimizer),
                                              std::move(step))) {
  if (groups.empty()) throw Error(class_name(base) + " was given no groups of parameters");
  for (size_t i = 0; i < groups.size(); ++i) optimizer.param_groups().at(i).params() = groups[i].params();
  try {
    add_new_groups();
  } catch (...) {
    update_->leave_optimizer();
    throw;
  }
}

UpdatesShards::~UpdatesShards() { update_->leave_optimizer(); }

void UpdatesShards::add_new_groups() { update_->add_new_groups(); }

Tensor UpdatesShards::step_shards(const torch::optim::Optimizer::LossClosure& closure) {
  Tensor loss;
  if (closure) {
    const torch::AutoGradMode recording(true);
    loss = closure();
  }
  update_->step(0, nullptr);
  return loss;
}

float UpdatesShards::clip_and_step(float max_norm) {
  float norm = 0;
  update_->step(max_norm, &norm);
  return norm;
}

void UpdatesShards::refuse_archive() {
  throw Error("a sharded optimizer's state is the job's. Save it with job.save, and load it with job.load");
}

std::shared_ptr<unsigned> save_count(torch::optim::Optimizer& optimizer, unsigned& count) {
  const auto* sharded = dynamic_cast<UpdatesShards*>(&optimizer);
  if (sharded == nullptr) throw Error("a Scheduler needs an fsdp::libtorch::Optimizer, whose job saves it");
  return sharded->update_->save_count(count);
}

}  // namespace fsdp::libtorch::detail
