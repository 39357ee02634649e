#include "deferred.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/CPUAllocator.h>

#include "dispatch.h"

namespace fsdp::libtorch::detail {
namespace {

/// Smaller tensors get their memory at once.
constexpr int64_t kMinDeferredNumel = int64_t{1} << 16;
constexpr int64_t kBlockNumel = int64_t{1} << 18;

/// What the storage of a deferred tensor has in place of memory.
struct Deferred {
  Recipe recipe;
  c10::ScalarType type;  // The recipe ends in it.
};

void delete_deferred(void* deferred) { delete static_cast<Deferred*>(deferred); }

Deferred* deferred_of(const Tensor& tensor) { return owner_of<Deferred>(tensor, kDeferringKey, delete_deferred); }

/// Likewise, unless the tensor is only a part of its storage.
Deferred* whole_deferred(const Tensor& tensor) {
  Deferred* deferred = deferred_of(tensor);
  const bool whole = deferred != nullptr && tensor.is_contiguous() && tensor.numel() == deferred->recipe.numel &&
                     tensor.scalar_type() == deferred->type;
  return whole ? deferred : nullptr;
}

Tensor make_deferred(c10::IntArrayRef shape, Deferred deferred) {
  static const std::string complaint =
      "this tensor was made inside without_memory, so it has no address yet. Make it outside, or fill the sharded "
      "model with import_weights or inside summon_full_params";
  Tensor tensor = without_data(shape, deferred.type, c10::kCPU, c10::DispatchKeySet(kDeferringKey));
  tensor.storage().set_data_ptr_noswap(
      c10::DataPtr(nullptr, new Deferred(std::move(deferred)), delete_deferred, c10::kCPU));
  guard(*tensor.storage().unsafeGetStorageImpl(), &complaint);
  return tensor;
}

/// Returns the index of the operation's generator, if it takes one.
std::optional<int> generator_index(const c10::OperatorHandle& op) {
  return op.schema().argumentIndexWithName("generator");
}

Tensor run_step(const Recipe::Step& step, const Tensor& block, const at::Generator& generator) {
  torch::jit::Stack stack = step.arguments;
  stack.front() = block;
  if (const std::optional<int> index = generator_index(step.op)) stack[*index] = generator;
  step.op.callBoxed(stack);
  return stack.back().toTensor();
}

/// Returns a deferred tensor in place of a large empty one.
std::optional<Tensor> defer_empty(const Operation& operation) {
  if (operation.name() != "empty" || operation.op.schema().overload_name() != "memory_format") return std::nullopt;
  const std::span<c10::IValue> arguments = operation.arguments();
  const std::vector<int64_t> shape = arguments[0].toIntVector();
  const int64_t numel = c10::multiply_integers(shape);
  const c10::ScalarType type =
      arguments[1].toOptional<c10::ScalarType>().value_or(c10::get_default_dtype_as_scalartype());
  const bool plain = arguments[2].toOptional<c10::Layout>().value_or(c10::kStrided) == c10::kStrided &&
                     arguments[3].toOptional<c10::Device>().value_or(c10::kCPU).is_cpu() &&
                     !arguments[4].toOptional<bool>().value_or(false) && arguments[5].isNone();
  if (!plain || numel < kMinDeferredNumel || !c10::isFloatingType(type)) return std::nullopt;
  return make_deferred(shape, {{type, numel}, type});
}

/// Returns the result of an operation that fills a deferred tensor, or that treats each of its elements by itself.
std::optional<Tensor> defer_step(const Operation& operation) {
  const std::span<c10::IValue> arguments = operation.arguments();
  if (arguments.empty() || !arguments[0].isTensor() || operation.op.schema().returns().size() != 1) return std::nullopt;
  Tensor self = arguments[0].toTensor();
  Deferred* deferred = whole_deferred(self);
  const bool fills = operation.is_any_of({"uniform_", "normal_", "fill_", "zero_"});
  const bool pointwise =
      operation.is_any_of({"clone", "_to_copy"}) ||
      (operation.op.hasTag(at::Tag::pointwise) && !operation.op.hasTag(at::Tag::nondeterministic_seeded));
  bool simple = deferred != nullptr && (fills || pointwise);
  operation.for_each_tensor([&](const Tensor& tensor, size_t index) {
    const bool recorded = tensor.defined() && tensor.requires_grad() && torch::autograd::GradMode::is_enabled();
    const bool number =
        tensor.defined() && tensor.dim() == 0 && deferred_of(tensor) == nullptr && !operation.writes_argument(index);
    simple = simple && !recorded && (index == 0 || number);
  });
  if (!simple) return std::nullopt;

  const c10::impl::ExcludeDispatchKeyGuard for_real(kDeferringKey);
  Recipe::Step step{operation.op, {arguments.begin(), arguments.end()}};
  step.arguments.front() = c10::IValue();
  for (c10::IValue& argument : step.arguments) {
    if (argument.isTensor()) argument = argument.toTensor().detach().clone();
  }
  // A trial on one element shows the result's dtype and device. The real operation can report a failure better.
  Tensor trial;
  try {
    trial = run_step(step, at::zeros({1}, self.options()), at::detail::createCPUGenerator());
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  if (!trial.is_cpu() || !trial.is_floating_point() || trial.layout() != c10::kStrided) return std::nullopt;

  Deferred next{fills ? Recipe{deferred->type, self.numel()} : deferred->recipe, trial.scalar_type()};
  if (const std::optional<int> index = generator_index(operation.op)) {
    next.recipe.seed =
        at::randint(int64_t{1} << 52, {}, arguments[*index].toOptional<at::Generator>(), at::kLong).item<int64_t>();
  }
  next.recipe.steps.push_back(std::move(step));
  if (!operation.writes_argument(0)) return make_deferred(self.sizes(), std::move(next));
  *deferred = std::move(next);
  return self;
}

void defer(const Operation& operation) {
  std::optional<Tensor> result = defer_empty(operation);
  if (!result) result = defer_step(operation);
  if (result) {
    torch::jit::drop(operation.stack, operation.arguments().size());
    operation.stack.emplace_back(*std::move(result));
    return;
  }
  // These factories make an empty tensor and fill it, and both of those operations come back here.
  if (operation.makes_views() || operation.is_any_of({"full", "ones", "rand", "randn", "zeros"})) {
    return operation.go_on_after(kDeferringKey);
  }
  if (!operation.ignores_values()) {
    operation.for_each_tensor([](const Tensor& tensor, size_t /*index*/) { materialize(tensor); });
  }
  const c10::impl::ExcludeDispatchKeyGuard for_real(kDeferringKey);
  operation.go_on_after(kDeferringKey);
}

}  // namespace

void Recipe::fill(int64_t first, const Tensor& values) const {
  const c10::impl::ExcludeDispatchKeyGuard for_real(kDeferringKey);
  const int64_t end = first + values.numel();
  for (int64_t start = first - first % kBlockNumel; start < end; start += kBlockNumel) {
    constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
    const at::Generator generator = at::detail::createCPUGenerator(seed + kOddMultiplier * (start / kBlockNumel));
    Tensor block = at::zeros({std::min(kBlockNumel, numel - start)}, first_type);
    for (const Step& step : steps) block = run_step(step, block, generator);
    const int64_t from = std::max(first, start), to = std::min(end, start + kBlockNumel);
    values.slice(0, from - first, to - first).copy_(block.slice(0, from - start, to - start));
  }
}

const Recipe* recipe_of(const Tensor& tensor) {
  const Deferred* deferred = whole_deferred(tensor);
  return deferred != nullptr ? &deferred->recipe : nullptr;
}

void materialize(const Tensor& tensor) {
  const Deferred* deferred = deferred_of(tensor);
  if (deferred == nullptr) return;
  const c10::impl::ExcludeDispatchKeyGuard for_real(kDeferringKey);
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  c10::DataPtr memory = c10::GetCPUAllocator()->allocate(storage.nbytes());
  deferred->recipe.fill(0, at::from_blob(memory.get(), {deferred->recipe.numel}, at::TensorOptions(deferred->type)));
  guard(storage, nullptr);
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_allocator(c10::GetCPUAllocator());
  storage.set_resizable(true);
}

c10::DispatchKey deferring_key() {
  // The fallback is never taken back, since a model may be a global that outlives it.
  [[maybe_unused]] static const torch::Library& registered =
      (new torch::Library(kernels_for("_", kDeferringKey)))->fallback(boxed<defer>());
  return kDeferringKey;
}

}  // namespace fsdp::libtorch::detail
