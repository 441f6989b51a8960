#pragma once

#include "tilewright/epilogue/tree.hpp"
#include "tilewright/tile/vector_math.hpp"

// The element-wise functions. Each one computes when given vectors, as in a user's lambda, and
// builds a node when given trees. A Program knows it by name.

namespace tilewright {
namespace epilogue {

template <class T>
concept VectorTerm = arch::Vector<T> || std::is_arithmetic_v<T>;

template <int Arity, class Compute>
struct Function {
  static constexpr int arity = Arity;

  std::string_view name;
  Compute compute;

  template <Term... Terms>
  requires(sizeof...(Terms) == Arity && (Tree<Terms> || ...)) auto operator()(
      const Terms&... terms) const {
    return tilewright::detail::map_node(compute, as_tree(terms)...);
  }

  /// Computes on vectors. Any plain numbers among the terms are broadcast.
  template <VectorTerm... Terms>
  requires(sizeof...(Terms) == Arity && (arch::Vector<Terms> || ...)) TILEWRIGHT_INLINE auto
  operator()(const Terms&... terms) const {
    using V = decltype((terms + ... + 0.0F));
    return compute(as_vector<V>(terms)...);
  }

 private:
  template <class V, class T>
  TILEWRIGHT_INLINE static V as_vector(const T& term) {
    if constexpr (arch::Vector<T>) {
      return term;
    } else {
      return V::splat(static_cast<f32>(term));
    }
  }
};

}  // namespace epilogue

// NOLINTBEGIN(bugprone-macro-parentheses)
// A named type, unlike a lambda's, is the same in every translation unit.
#define TILEWRIGHT_FUNCTION(name, arity, parameters, value)                 \
  namespace detail {                                                        \
  struct compute_##name {                                                   \
    template <arch::Vector V>                                               \
    TILEWRIGHT_INLINE V operator() parameters const {                       \
      return value;                                                         \
    }                                                                       \
  };                                                                        \
  }                                                                         \
  inline constexpr epilogue::Function<arity, detail::compute_##name> name { \
#name, {}                                                               \
  }
#define TILEWRIGHT_UNARY(name, value) TILEWRIGHT_FUNCTION(name, 1, (const V& x), value)
#define TILEWRIGHT_BINARY(name, value) TILEWRIGHT_FUNCTION(name, 2, (const V& x, const V& y), value)
#define TILEWRIGHT_OPERATOR(name, op)                                                         \
  TILEWRIGHT_BINARY(name, x op y);                                                            \
  template <epilogue::Term X, epilogue::Term Y>                                               \
  requires(epilogue::Tree<X> || epilogue::Tree<Y>) auto operator op(const X& x, const Y& y) { \
    return name(x, y);                                                                        \
  }                                                                                           \
  namespace epilogue {                                                                        \
  using tilewright::operator op;                                                              \
  }                                                                                           \
  static_assert(true)
// NOLINTEND(bugprone-macro-parentheses)

TILEWRIGHT_OPERATOR(add, +);
TILEWRIGHT_OPERATOR(subtract, -);
TILEWRIGHT_OPERATOR(multiply, *);
TILEWRIGHT_OPERATOR(divide, /);
TILEWRIGHT_OPERATOR(less, <);
TILEWRIGHT_OPERATOR(less_equal, <=);
TILEWRIGHT_OPERATOR(greater, >);
TILEWRIGHT_OPERATOR(greater_equal, >=);

TILEWRIGHT_BINARY(maximum, tile::maximum(x, y));
TILEWRIGHT_BINARY(minimum, tile::minimum(x, y));
TILEWRIGHT_FUNCTION(where, 3, (const V& condition, const V& x, const V& y),
                    if_equal(condition, V::splat(0), y, x));

TILEWRIGHT_UNARY(negative, -x);
TILEWRIGHT_UNARY(abs, tile::abs(x));
TILEWRIGHT_UNARY(sqrt, square_root(x));
TILEWRIGHT_UNARY(exp, tile::exp(x));
TILEWRIGHT_UNARY(log, tile::log(x));
TILEWRIGHT_UNARY(log1p, tile::log1p(x));
TILEWRIGHT_UNARY(tanh, tile::tanh(x));
TILEWRIGHT_UNARY(erf, tile::erf(x));
TILEWRIGHT_UNARY(sigmoid, tile::sigmoid(x));
TILEWRIGHT_UNARY(relu, tile::relu(x));
TILEWRIGHT_UNARY(silu, tile::silu(x));
TILEWRIGHT_UNARY(gelu, tile::gelu(x));
TILEWRIGHT_UNARY(gelu_tanh, tile::gelu_tanh(x));
TILEWRIGHT_UNARY(round_to_integer, tile::round_to_integer(x));
TILEWRIGHT_UNARY(round_to_f16, tile::round_to<f16>(x));
TILEWRIGHT_UNARY(round_to_bf16, tile::round_to<bf16>(x));

#undef TILEWRIGHT_OPERATOR
#undef TILEWRIGHT_BINARY
#undef TILEWRIGHT_UNARY
#undef TILEWRIGHT_FUNCTION

/// Rounds to T's precision. The value stays f32, as every value in an epilogue does.
template <Element T>
TILEWRIGHT_INLINE inline auto cast(const auto& x) {
  if constexpr (std::same_as<T, f16>) {
    return round_to_f16(x);
  } else if constexpr (std::same_as<T, bf16>) {
    return round_to_bf16(x);
  } else {
    return x;
  }
}

namespace epilogue {

template <Tree X>
auto operator-(const X& x) {
  return negative(x);
}

namespace detail {

/// Every function above.
inline constexpr std::tuple functions{add,          subtract,      multiply,
                                      divide,       less,          less_equal,
                                      greater,      greater_equal, maximum,
                                      minimum,      where,         negative,
                                      abs,          sqrt,          exp,
                                      log,          log1p,         tanh,
                                      erf,          sigmoid,       relu,
                                      silu,         gelu,          gelu_tanh,
                                      round_to_f16, round_to_bf16, round_to_integer};

}  // namespace detail
}  // namespace epilogue
}  // namespace tilewright
