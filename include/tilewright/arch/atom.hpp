#pragma once

#include "tilewright/arch/vector.hpp"

namespace tilewright::arch {

/// A multiply instruction and the register tile that keeps it busy.
///
/// One step adds, to each f32 lane of a sum, `depth` products of consecutive `Operand`s along K.
template <class A>
concept Atom = Vector<typename A::Target::Vector> &&
    requires(const typename A::Operand* address, const typename A::Target::Vector& v) {
  Int<A::depth>{}, Int<A::rows>{}, Int<A::vectors>{};
  A::broadcast(address);
  A::step(v, v, v);
};

/// An atom with a matrix unit, `MatrixUnit`, beside the `Base` atom that it falls back on.
template <class A>
concept HasMatrixUnit = requires {
  typename A::MatrixUnit;
};

/// The f32 fused multiply-add, which every target has.
template <class OnTarget>
struct FloatAtom {
  using Target = OnTarget;
  using Operand = f32;
  using V = typename Target::Vector;

  static constexpr Index depth = 1;
  static constexpr Index rows = Target::tile_rows;
  static constexpr Index vectors = Target::tile_vectors;

  TILEWRIGHT_INLINE static V broadcast(const f32* address) {
    return V::splat(read_element(address));
  }

  TILEWRIGHT_INLINE static V step(const V& a, const V& b, const V& sum) {
    if constexpr (requires { sum.plus_product(a, b); }) {
      return sum.plus_product(a, b);
    } else {
      return multiply_add(a, b, sum);
    }
  }
};

namespace detail {

/// Returns `pointer`, hiding its value from the optimiser. An unrolled loop then uses this pointer
/// plus constant offsets; otherwise g++ keeps a register for each address, and spills.
template <class T>
inline T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

}  // namespace detail
}  // namespace tilewright::arch
