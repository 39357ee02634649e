// Finds values of one type, also inside containers, tuples, optionals and structs that list their members. It is no
// part of the interface.
#pragma once

#include <optional>
#include <ranges>
#include <tuple>

namespace fsdp::containers {

/// Containers own their elements. A view's would be the caller's.
template <class T>
concept Container =
    std::ranges::range<T> && !std::ranges::enable_view<T> && !std::same_as<std::ranges::range_value_t<T>, T>;

/// Its members() returns a std::tie of them.
template <class T>
concept ListsMembers = requires(T& value) {
  std::tuple_size<decltype(value.members())>::value;
};

template <class T, class Leaf>
inline constexpr bool kHolds = std::same_as<T, Leaf>;
template <class T, class Leaf>
inline constexpr bool kHolds<std::optional<T>, Leaf> = kHolds<T, Leaf>;
template <class A, class B, class Leaf>
inline constexpr bool kHolds<std::pair<A, B>, Leaf> = kHolds<A, Leaf> || kHolds<B, Leaf>;
template <class... Ts, class Leaf>
inline constexpr bool kHolds<std::tuple<Ts...>, Leaf> = (kHolds<std::remove_reference_t<Ts>, Leaf> || ...);
template <ListsMembers T, class Leaf>
inline constexpr bool kHolds<T, Leaf> = kHolds<decltype(std::declval<T&>().members()), Leaf>;
template <Container T, class Leaf>
inline constexpr bool kHolds<T, Leaf> = kHolds<std::ranges::range_value_t<T>, Leaf>;

/// Shows `visitor` every leaf that is defined.
template <class Leaf, class T, class Visitor>
void visit_leaves([[maybe_unused]] T& value, [[maybe_unused]] const Visitor& visitor) {
  if constexpr (std::same_as<T, Leaf>) {
    if (value.defined()) visitor(value);
  } else if constexpr (!kHolds<T, Leaf>) {
    return;
  } else if constexpr (ListsMembers<T>) {
    auto members = value.members();
    visit_leaves<Leaf>(members, visitor);
  } else if constexpr (std::ranges::range<T>) {
    for (auto& each : value) visit_leaves<Leaf>(each, visitor);
  } else if constexpr (requires { value.has_value(); }) {
    if (value) visit_leaves<Leaf>(*value, visitor);
  } else {
    std::apply([&](auto&... each) { (visit_leaves<Leaf>(each, visitor), ...); }, value);
  }
}

/// How a call keeps an argument: a copy if it has leaves, since those may be replaced, and otherwise a reference.
template <class Argument, class Leaf>
using Held = std::conditional_t<kHolds<std::remove_cvref_t<Argument>, Leaf>, std::remove_cvref_t<Argument>, Argument&>;

}  // namespace fsdp::containers
