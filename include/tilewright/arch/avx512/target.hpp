#pragma once

#include "tilewright/arch/atom.hpp"
#include "tilewright/arch/avx512/vector.hpp"
#include "tilewright/arch/isa.hpp"
#include "tilewright/arch/pair_atoms.hpp"

namespace tilewright::arch {

/// AVX-512 F, DQ, BW and VL: Skylake-SP, Zen 4 and later.
struct Avx512 {
  using Vector = Avx512Vector;

  template <class A, class B>
  using AtomFor = FloatAtom<Avx512>;

  template <int Largest>
  using ByteAtomFor = detail::PairAtomFor<Avx512, Largest>;

  static constexpr Isa isa = Isa::avx512;
  static constexpr Index tile_rows = 6;  ///< Eight are no faster on Ice Lake or Zen 4.
  static constexpr Index tile_vectors = 4;
  static constexpr Index tile_steps = 4;
  static constexpr detail::ByteTileShape byte_tile{6, 2, true};

  static bool available() {
    return TILEWRIGHT_CPU_HAS("avx512f") && TILEWRIGHT_CPU_HAS("avx512dq") &&
           TILEWRIGHT_CPU_HAS("avx512bw") && TILEWRIGHT_CPU_HAS("avx512vl");
  }

  template <class Function>
  [[gnu::flatten, gnu::noinline]] TILEWRIGHT_AVX512 static void enter(Function function) {
    function();
  }
};

namespace detail {

struct Avx512Dot {
  using V = Avx512Vector;

  TILEWRIGHT_AVX512_VNNI static V add_product(const V& sum, const V& weights,
                                              const V& activations) {
    return _mm512_dpbusd_epi32(sum.words(), weights.words(), activations.words());
  }
};

}  // namespace detail

/// AVX-512 with the dot product of bytes: Cascade Lake, Zen 4 and later.
struct Avx512Vnni : Avx512 {
  template <int Largest>
  using ByteAtomFor = detail::DotAtom<Avx512Vnni, detail::PlainBytes<Avx512>, detail::Avx512Dot>;

  static constexpr Isa isa = Isa::avx512_vnni;

  static bool available() { return Avx512::available() && TILEWRIGHT_CPU_HAS("avx512vnni"); }

  template <class Function>
  [[gnu::flatten, gnu::noinline]] TILEWRIGHT_AVX512_VNNI static void enter(Function function) {
    function();
  }
};

struct Avx512Bf16Atom;

/// AVX-512 VNNI with the bf16 dot product: Cooper Lake, Zen 4 and later.
struct Avx512Bf16 : Avx512Vnni {
  template <class A, class B>
  using AtomFor = std::conditional_t<std::same_as<A, bf16> && std::same_as<B, bf16>, Avx512Bf16Atom,
                                     FloatAtom<Avx512>>;

  static constexpr Isa isa = Isa::avx512_bf16;

  static bool available() { return Avx512Vnni::available() && TILEWRIGHT_CPU_HAS("avx512bf16"); }

  /// Rounds one row to bf16, or two rows and interleaves them. Subnormals become zero.
  TILEWRIGHT_AVX512_BF16 static void store_rounded(const std::array<Vector, 1>& row, bf16* out) {
    const __m256bh rounded = _mm512_cvtneps_pbh(row[0].raw);
    std::memcpy(static_cast<void*>(out), &rounded, sizeof rounded);
  }
  TILEWRIGHT_AVX512_BF16 static void store_rounded(const std::array<Vector, 2>& rows, bf16* out) {
    static constexpr std::int16_t interleaved[]{0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                                21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                                11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const auto apart = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(rows[1].raw, rows[0].raw));
    Vector(_mm512_permutexvar_epi16(load_bits<Vector>(interleaved).words(), apart))
        .store(reinterpret_cast<f32*>(out));
  }

  template <class Function>
  [[gnu::flatten, gnu::noinline]] TILEWRIGHT_AVX512_BF16 static void enter(Function function) {
    function();
  }
};

/// Adds two exact bf16 products to each f32 lane. The instruction treats subnormal operands and
/// sums as zero.
struct Avx512Bf16Atom {
  using Target = Avx512Bf16;
  using Operand = bf16;
  using V = Avx512Vector;

  static constexpr Index depth = 2;
  static constexpr Index rows = Target::tile_rows;
  static constexpr Index vectors = Target::tile_vectors;

  TILEWRIGHT_AVX512_BF16 static V broadcast(const bf16* pair) {
    return V::splat(read_element(reinterpret_cast<const f32*>(pair)));
  }

  TILEWRIGHT_AVX512_BF16 static V step(const V& a, const V& b, const V& sum) {
    return _mm512_dpbf16_ps(sum.raw, reinterpret_cast<__m512bh>(a.raw),
                            reinterpret_cast<__m512bh>(b.raw));
  }
};

}  // namespace tilewright::arch
