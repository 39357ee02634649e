// Models are trees of modules, written much as in LibTorch:
//
//     struct Block : nn::Module {
//       nn::Handle<nn::Linear> up = add_module<nn::Linear>("up", 128, 512);
//       nn::Handle<nn::Linear> down = add_module<nn::Linear>("down", 512, 128);
//       nn::Variable forward(const nn::Variable& x) const { return x + down(nn::gelu(up(x))); }
//     };
//
// Building one allocates nothing. Parameters get their memory, in shards, from fully_shard.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fsdp/nn/call.h"
#include "fsdp/nn/shard.h"

namespace fsdp::nn {

class Module;
struct ModuleAccess;
struct ModuleBinding;

/// A handle to a module's weights. Copies are the same parameter. It converts to a Variable once it is sharded.
class Parameter {
 public:
  /// Undefined, like a bias that is left out.
  Parameter() = default;

  bool defined() const { return state_ != nullptr; }
  bool operator==(const Parameter&) const = default;

  /// Its path from the root, through the module that declared it.
  std::string name() const;
  /// That name, and then those of its ties.
  std::vector<std::string> names() const;
  const Shape& shape() const;
  Init init() const;
  bool trainable() const;
  bool sharded() const;

  /// These stop and resume its training. Once it is sharded, call them between steps, alike on all ranks.
  /// Pretrained weights that are frozen before they are sharded stay in their files' half type until they change.
  void freeze() const { set_trainable(false); }
  void unfreeze() const { set_trainable(true); }
  /// Forgets its gradient, so that clipping leaves it out and the next step leaves it alone. Collective.
  void drop_gradient() const;

  operator const Variable&() const;  // NOLINT(google-explicit-constructor)

 private:
  friend class Module;
  friend struct ModuleAccess;
  struct State;
  State& state() const;
  void set_trainable(bool trainable) const;

  std::shared_ptr<State> state_;
};

/// A handle to state that is saved but not trained. It converts to a Variable once its module is sharded.
class Buffer {
 public:
  /// Its path from the root.
  std::string name() const;
  const Shape& shape() const;
  /// The dtype that it was declared with.
  DType dtype() const;

  operator const Variable&() const;  // NOLINT(google-explicit-constructor)

 private:
  friend class Module;
  friend struct ModuleAccess;
  struct State;
  explicit Buffer(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// Owns a module, and calls it. Write module(x), not module->forward(x), which would not gather its parameters.
/// Forward takes variables, and containers of them, by value or by const reference.
template <class M>
class Handle {
 public:
  Handle() = default;
  explicit Handle(std::shared_ptr<M> module) : module_(std::move(module)) {}
  template <std::derived_from<M> Derived>
  Handle(const Handle<Derived>& other) : module_(other.shared()) {}  // NOLINT(google-explicit-constructor)

  template <class... Args>
  auto operator()(Args&&... args) const;

  explicit operator bool() const { return module_ != nullptr; }
  M* operator->() const { return module_.get(); }
  M& operator*() const { return *module_; }
  operator Module&() const { return *module_; }  // NOLINT(google-explicit-constructor)
  const std::shared_ptr<M>& shared() const { return module_; }

 private:
  std::shared_ptr<M> module_;
};

template <class M, class... Args>
Handle<M> make(Args&&... args) {
  return Handle<M>(std::make_shared<M>(std::forward<Args>(args)...));
}

class Module {
 public:
  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module();

  /// The names from the root down to here, joined by dots. Empty for the root.
  std::string path() const;
  /// The path, or "root".
  std::string name() const { return is_root() ? "root" : path(); }
  const Module* parent() const { return parent_; }
  bool is_root() const { return parent_ == nullptr; }

  const std::vector<std::shared_ptr<Module>>& children() const { return children_; }

  /// These look here and below, but do not enter children for which `enter` is false. Each is listed once.
  using Filter = std::function<bool(const Module&)>;
  std::vector<const Module*> modules(const Filter& enter = {}) const;
  std::vector<Parameter> parameters(const Filter& enter = {}) const;
  std::vector<Buffer> buffers(const Filter& enter = {}) const;

  /// Switches dropout on or off, here and below. It starts on.
  void train(bool on = true);
  void eval() { train(false); }
  bool training() const { return training_; }

  /// Whether fully_shard has made a unit of this very module.
  bool sharded() const { return binding_ != nullptr; }

  /// What auto_wrap may do with a module.
  enum class Wrapping : uint8_t {
    kAny,
    kNotItself,  // It only holds other modules, and is never called.
    kWhole,      // It uses its children's parameters without calling them.
    kAlone,      // It is a unit whatever the policy says, as weights that are never used should be.
  };
  virtual Wrapping wrapping() const { return Wrapping::kAny; }
  /// Returns the like parts that a model repeats, which a trainer makes units of. By default they are its outermost
  /// modules with a number for a name, such as "layers.0".
  virtual std::vector<Module*> find_blocks() const;
  /// Lets a module differ from the defaults of wrap and auto_wrap, as one that must stay in fp32 would.
  virtual void adjust(ShardOptions& /*options*/) const {}

 protected:
  Parameter add_parameter(std::string name, const Shape& shape, Init init);
  /// Ties: gives another module's parameter a name here too.
  Parameter add_parameter(std::string name, const Parameter& tied);
  /// `values` has none for zeros, one for all elements, or one for each. The dtype is fp32, which stands for the unit's
  /// Precision::buffers, or int32 or int64.
  Buffer add_buffer(std::string name, const Shape& shape, std::vector<double> values = {},
                    DType dtype = DType::kFloat32);

  template <class M, class... Args>
  Handle<M> add_module(const std::string& name, Args&&... args) {
    return adopt(name, make<M>(std::forward<Args>(args)...));
  }

  /// Takes a module that exists, from its parent if it has one. If it is sharded already, it stays so, and its
  /// parameters get their new names when a module around it is sharded.
  template <class M>
  Handle<M> adopt(std::string name, Handle<M> child) {
    add_child(std::move(name), child.shared());
    return child;
  }

  /// Adds "name.0", "name.1" and so on, all from the same arguments.
  template <class M, class... Args>
  std::vector<Handle<M>> add_modules(const std::string& name, int64_t count, const Args&... args) {
    std::vector<Handle<M>> modules;
    modules.reserve(count);
    for (int64_t i = 0; i < count; ++i) modules.push_back(add_module<M>(name + "." + std::to_string(i), args...));
    return modules;
  }

 private:
  template <class M>
  friend class Handle;
  friend struct ModuleAccess;

  void add_child(std::string name, std::shared_ptr<Module> child);
  void run(Call& call, size_t wrappers) const;

  Module* parent_ = nullptr;
  std::string name_;
  std::vector<std::shared_ptr<Module>> children_;
  std::vector<Parameter> parameters_;
  std::vector<Buffer> buffers_;
  bool training_ = true;
  std::shared_ptr<const ModuleBinding> binding_;
  std::vector<std::unique_ptr<CallWrapper>> wrappers_;
};

template <class M>
template <class... Args>
auto Handle<M>::operator()(Args&&... args) const {
  using Typed = detail::TypedCall<M, detail::Held<Args>...>;
  const Module& base = *module_;
  if (base.wrappers_.empty()) return static_cast<typename Typed::Result>(module_->forward(args...));
  Typed call(module_, std::tuple<detail::Held<Args>...>(args...));
  base.run(call, base.wrappers_.size());
  return call.take_result();
}

}  // namespace fsdp::nn
