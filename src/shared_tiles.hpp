#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/tile/multiply_along_k.hpp"
#include "tilewright/tile/pack.hpp"

// The tile functions that several ready operators use. shared_tiles.cpp compiles them once for all,
// which saves only build time: one that is not listed is compiled where it is used.

#ifndef TILEWRIGHT_SHARED
#define TILEWRIGHT_SHARED extern template
#endif

// NOLINTBEGIN(bugprone-macro-parentheses)
#define TILEWRIGHT_SHARE_MULTIPLY(Atom, ...)                                                      \
  TILEWRIGHT_SHARED void multiply<Atom>(const RowMajor<const Atom::Operand>&, const __VA_ARGS__&, \
                                        const RowMajor<f32>&, Update, Lookahead&)

#define TILEWRIGHT_SHARE_TYPE(Target, T)                                                \
  TILEWRIGHT_SHARE_MULTIPLY(arch::FloatAtom<Target>, Panels<const T, packed_group<T>>); \
  TILEWRIGHT_SHARE_MULTIPLY(arch::FloatAtom<Target>, Panels<const T, 1, Index>);        \
  TILEWRIGHT_SHARE_MULTIPLY(arch::FloatAtom<Target>, ColumnMajor<const T>);             \
  TILEWRIGHT_SHARED void pack<Target>(const Matrix<const T>&, const Panels<f32, 1>&);   \
  TILEWRIGHT_SHARED void pack<Target>(const Matrix<const T>&, const Panels<f32, 1, Index>&)
// NOLINTEND(bugprone-macro-parentheses)

#define TILEWRIGHT_SHARE(Target)      \
  TILEWRIGHT_SHARE_TYPE(Target, f32); \
  TILEWRIGHT_SHARE_TYPE(Target, f16); \
  TILEWRIGHT_SHARE_TYPE(Target, bf16)

namespace tilewright::tile {

TILEWRIGHT_SHARE(arch::Portable);
#if defined(__x86_64__)
TILEWRIGHT_SHARE(arch::Avx2);
TILEWRIGHT_SHARE(arch::Avx512);
TILEWRIGHT_SHARE_MULTIPLY(arch::Avx512Bf16Atom, Panels<const bf16, 2>);
#elif defined(__aarch64__)
TILEWRIGHT_SHARE(arch::Neon);
#endif

}  // namespace tilewright::tile
