#pragma once

#include <sys/auxv.h>

#include "tilewright/arch/neon/target.hpp"

// The targets past the AArch64 baseline. Their instructions are assembly, as not every compiler
// declares the intrinsics without a -march flag.

#if defined(__clang__)
#define TILEWRIGHT_NEON_DOT __attribute__((target("dotprod")))
#define TILEWRIGHT_NEON_I8MM __attribute__((target("dotprod,i8mm")))
#define TILEWRIGHT_NEON_BF16 __attribute__((target("dotprod,i8mm,bf16")))
#else
// The assembler needs Armv8.2 for these extensions, but a user's newer -march must not be lowered.
#if defined(__ARM_FEATURE_DOTPROD) || defined(__ARM_FEATURE_SVE) || \
    defined(__ARM_FEATURE_FP16_SCALAR_ARITHMETIC)
#define TILEWRIGHT_NEON_AND(more) __attribute__((target(more)))
#else
#define TILEWRIGHT_NEON_AND(more) __attribute__((target("arch=armv8.2-a" more)))
#endif
#define TILEWRIGHT_NEON_DOT TILEWRIGHT_NEON_AND("+dotprod")
#define TILEWRIGHT_NEON_I8MM TILEWRIGHT_NEON_AND("+dotprod+i8mm")
#define TILEWRIGHT_NEON_BF16 TILEWRIGHT_NEON_AND("+dotprod+i8mm+bf16")
#endif

namespace tilewright::arch {

struct NeonI8mm;
struct NeonBf16;

namespace detail {

// Older C libraries do not name these bits.
inline constexpr unsigned hwcap2_i8mm = 1U << 13;
inline constexpr unsigned hwcap2_bf16 = 1U << 14;

struct NeonSignedDot {
  using V = NeonVector;

  TILEWRIGHT_NEON_DOT static V add_product(V sum, const V& weights, const V& activations) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(weights.raw), "w"(activations.raw));
    return sum;
  }
};

struct NeonMixedDot {
  using V = NeonVector;

  TILEWRIGHT_NEON_I8MM static V add_product(V sum, const V& weights, const V& activations) {
    asm("usdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(weights.raw), "w"(activations.raw));
    return sum;
  }
};

struct NeonMatrixAtom : DotAtom<NeonI8mm, PlainBytes<Neon>, NeonMixedDot> {
  using Base = DotAtom<NeonI8mm, PlainBytes<Neon>, NeonMixedDot>;

  /// One instruction multiplies two columns by two rows, eight deep.
  struct MatrixUnit {
    static constexpr Index rows = 4;
    static constexpr Index vectors = Neon::byte_tile.vectors;

    static constexpr Index shortest_run = 16;

    TILEWRIGHT_NEON_I8MM static void multiply(const MatrixUnitOperands& operands,
                                              V (&sums)[rows][vectors]) {
      int32x4_t squares[rows / 2][2 * vectors] = {};
      for (Index k = 0; k < operands.depth; k += 8) {
        int8x16_t two_rows[rows / 2];
        TILEWRIGHT_UNROLL
        for (Index i = 0; i < rows / 2; ++i) {
          const auto* first =
              reinterpret_cast<const i8*>(operands.activations + 2 * i * operands.row_bytes + k);
          two_rows[i] = vcombine_s8(vld1_s8(first), vld1_s8(first + operands.row_bytes));
        }
        TILEWRIGHT_UNROLL
        for (Index v = 0; v < vectors; ++v) {
          const std::byte* quad = operands.quads + (k + v) * 16;
          const int32x4x2_t columns = vzipq_s32(load_bits<V>(quad).integers(),
                                                load_bits<V>(quad + cache_line_bytes).integers());
          TILEWRIGHT_UNROLL
          for (Index i = 0; i < rows; ++i) {
            asm("usmmla %0.4s, %1.16b, %2.16b"
                : "+w"(squares[i / 2][2 * v + i % 2])
                : "w"(columns.val[i % 2]), "w"(two_rows[i / 2]));
          }
        }
      }
      TILEWRIGHT_UNROLL
      for (Index i = 0; i < rows * vectors; ++i) {
        const int32x4_t* const pair = &squares[i / vectors / 2][i % vectors * 2];
        sums[i / vectors][i % vectors] = V::of(vuzpq_s32(pair[0], pair[1]).val[i / vectors % 2]);
      }
    }
  };
};

/// Adds two exact bf16 products to each lane. It rounds to odd, and treats subnormals as zero.
struct NeonBf16Atom {
  using Target = NeonBf16;
  using Operand = bf16;
  using V = NeonVector;

  static constexpr Index depth = 2;
  static constexpr Index rows = Neon::tile_rows;
  static constexpr Index vectors = Neon::tile_vectors;

  static V broadcast(const bf16* pair) {
    return V::splat(read_element(reinterpret_cast<const f32*>(pair)));
  }

  TILEWRIGHT_NEON_BF16 static V step(const V& a, const V& b, V sum) {
    asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum.raw) : "w"(a.raw), "w"(b.raw));
    return sum;
  }
};

}  // namespace detail

/// NEON with the dot product of bytes: Neoverse N1, Cortex-A76 and later.
struct NeonDot : Neon {
  template <int Largest>
  using ByteAtomFor =
      detail::DotAtom<NeonDot, detail::SignedBytes<Neon, Largest>, detail::NeonSignedDot>;

  static constexpr Isa isa = Isa::neon_dot;

  static bool available() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }

  template <class Function>
  [[gnu::flatten, gnu::noinline]] TILEWRIGHT_NEON_DOT static void enter(Function function) {
    function();
  }
};

/// NeonDot with the matrix product of bytes: Neoverse V1 and N2, and later.
struct NeonI8mm : NeonDot {
  template <int Largest>
  using ByteAtomFor = detail::NeonMatrixAtom;

  static constexpr Isa isa = Isa::neon_i8mm;

  static bool available() {
    return NeonDot::available() && (getauxval(AT_HWCAP2) & detail::hwcap2_i8mm) != 0;
  }

  template <class Function>
  [[gnu::flatten, gnu::noinline]] TILEWRIGHT_NEON_I8MM static void enter(Function function) {
    function();
  }
};

/// NeonI8mm with the bf16 dot product.
struct NeonBf16 : NeonI8mm {
  template <class A, class B>
  using AtomFor = std::conditional_t<std::same_as<A, bf16> && std::same_as<B, bf16>,
                                     detail::NeonBf16Atom, FloatAtom<Neon>>;

  static constexpr Isa isa = Isa::neon_bf16;

  static bool available() {
    return NeonI8mm::available() && (getauxval(AT_HWCAP2) & detail::hwcap2_bf16) != 0;
  }

  template <class Function>
  [[gnu::flatten, gnu::noinline]] TILEWRIGHT_NEON_BF16 static void enter(Function function) {
    function();
  }
};

}  // namespace tilewright::arch
