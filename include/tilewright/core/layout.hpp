#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>
#include <utility>

#include "tilewright/core/index.hpp"

// A layout maps coordinates to an offset. Each mode maps one coordinate, and the results are added.
// Extents and strides are Index or Int<N>; an Int costs nothing at run time.

namespace tilewright {

namespace detail {
template <class T>
using AsIndex = std::conditional_t<std::is_integral_v<T>, Index, T>;
}

/// An evenly strided axis. The stride may be negative, or zero to broadcast.
template <IndexLike Extent = Index, IndexLike Stride = Index>
struct Mode {
  Extent extent;
  Stride stride;

  constexpr Index operator()(Index coordinate) const { return coordinate * stride; }

  template <IndexLike NewExtent>
  constexpr Mode<NewExtent, Stride> resized(NewExtent size) const {
    return {size, stride};
  }

  /// Converts compile-time extents and strides to run-time ones.
  template <std::constructible_from<Extent> E, std::constructible_from<Stride> S>
  constexpr operator Mode<E, S>() const {
    return {extent, stride};
  }
};

/// An axis whose coordinates are looked up in a table, as the pages of a KV cache are. It cannot be
/// sliced by moving a pointer, as the other modes can.
struct Indexed {
  const Index* table;
  Index table_stride;
  Index extent;
  Index stride;

  constexpr Index operator()(Index coordinate) const {
    return table[coordinate * table_stride] * stride;
  }
};

/// An axis cut into groups, for tiled and packed formats: `inner` walks a group, and `outer` goes
/// from group to group. Either may itself be nested. The last group may be partial.
template <class Inner, class Outer, IndexLike Extent = Index>
struct Nested {
  Inner inner;
  Outer outer;
  Extent extent;

  constexpr Index operator()(Index coordinate) const {
    const auto position = static_cast<std::uint64_t>(coordinate);  // Unsigned divides by shifting.
    const auto group = static_cast<std::uint64_t>(Index{inner.extent});
    return inner(static_cast<Index>(position % group)) +
           outer(static_cast<Index>(position / group));
  }

  template <IndexLike NewExtent>
  constexpr auto resized(NewExtent size) const {
    const auto groups = outer.resized(ceil_div(size, inner.extent));
    return Nested<Inner, std::remove_const_t<decltype(groups)>, NewExtent>{inner, groups, size};
  }
};

template <class Extent, class Stride>
constexpr Mode<detail::AsIndex<Extent>, detail::AsIndex<Stride>> mode(Extent extent,
                                                                      Stride stride) {
  return {static_cast<detail::AsIndex<Extent>>(extent),
          static_cast<detail::AsIndex<Stride>>(stride)};
}

template <class Inner, class Outer>
constexpr auto nest(Inner inner, Outer outer) {
  if constexpr (requires { Int<decltype(inner.extent)::value* decltype(outer.extent)::value>{}; }) {
    using Extent = Int<decltype(inner.extent)::value* decltype(outer.extent)::value>;
    return Nested<Inner, Outer, Extent>{inner, outer, {}};
  } else {
    return Nested<Inner, Outer>{inner, outer, inner.extent * outer.extent};
  }
}

template <class... Modes>
class Layout {
 public:
  static constexpr std::size_t rank = sizeof...(Modes);

  constexpr Layout() = default;
  constexpr explicit Layout(Modes... modes) : modes_(modes...) {}

  // A constraint on the template parameters would say the same, but it can crash clang 14.
  template <class... Others>
  constexpr Layout(const Layout<Others...>& other) requires(sizeof...(Others) == sizeof...(Modes) &&
                                                            (std::is_convertible_v<Others, Modes> &&
                                                             ...))
      : Layout(other.apply([](const Others&... modes) { return Layout(Modes(modes)...); })) {}

  template <std::size_t Axis>
  constexpr const auto& mode() const {
    return std::get<Axis>(modes_);
  }

  /// Calls `function` with every mode as its arguments.
  template <class Function>
  constexpr auto apply(const Function& function) const {
    return std::apply(function, modes_);
  }

  constexpr Index operator()(std::conditional_t<true, Index, Modes>... coordinates) const {
    return offset(std::index_sequence_for<Modes...>{}, coordinates...);
  }

 private:
  template <std::size_t... Axes>
  constexpr Index offset(std::index_sequence<Axes...> /*axes*/, auto... coordinates) const {
    return (mode<Axes>()(coordinates) + ...);
  }

  std::tuple<Modes...> modes_;
};

}  // namespace tilewright
