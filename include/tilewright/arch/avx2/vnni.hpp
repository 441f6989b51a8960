#pragma once

#include "tilewright/arch/avx2/target.hpp"
#include "tilewright/arch/x86.hpp"

namespace tilewright::arch {
namespace detail {

struct AvxDot {
  using V = Avx2Vector;

  TILEWRIGHT_AVX_VNNI static V add_product(const V& sum, const V& weights, const V& activations) {
    return _mm256_dpbusd_avx_epi32(sum.words(), weights.words(), activations.words());
  }
};

}  // namespace detail

/// AVX2 with the dot product of bytes: Alder Lake, Zen 5 and later.
struct AvxVnni : Avx2 {
  template <int Largest>
  using ByteAtomFor = detail::DotAtom<AvxVnni, detail::PlainBytes<Avx2>, detail::AvxDot>;

  static constexpr Isa isa = Isa::avx_vnni;

  static bool available() { return Avx2::available() && detail::cpu_has_avx_vnni(); }

  template <class Function>
  [[gnu::flatten, gnu::noinline]] TILEWRIGHT_AVX_VNNI static void enter(Function function) {
    function();
  }
};

}  // namespace tilewright::arch
