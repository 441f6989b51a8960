#pragma once

#include "tilewright/tile/compressed_codes.hpp"
#include "tilewright/weights/formats/gguf.hpp"

// GGUF's ternary formats, whose weights are -1, 0 or 1 times their super-block's scale.

namespace tilewright::formats::detail {

template <class StoredCodes>
struct Ternary {
  static constexpr int zero = 1;

  PerColumn<f16> scale;
  StoredCodes codes;

  static constexpr std::tuple fields{&Ternary::scale};

  template <class V>
  TILEWRIGHT_INLINE Scale<V> block_scaling(Index column) const {
    return {load<V>(scale, column)};
  }

  template <class V>
  TILEWRIGHT_INLINE V group_scale(Index /*group*/, Index /*column*/) const {
    return arch::from_bits<V>(1);
  }
};

/// Each of `Count` bytes is a fraction in base 3. `codes` gets every byte's first digit, then every
/// byte's second, and so on.
template <std::size_t Count>
void split_digits(const u8* bytes, int digits, u8* codes) {
  auto fractions = read_unaligned<std::array<u8, Count>>(bytes);
  for (int digit = 0; digit < digits; ++digit, codes += Count) {
    for (std::size_t i = 0; i < Count; ++i) {
      codes[i] = static_cast<u8>(fractions[i] * 3 >> 8);
      fractions[i] = static_cast<u8>(fractions[i] * 3);
    }
  }
}

/// The inverse of `split_digits`. Each fraction is rounded up, so that no digit comes out too low.
template <Index Count>
void join_digits(const u8* codes, int digits, u8* bytes) {
  for (Index i = 0; i < Count; ++i) {
    int number = 0;
    for (int digit = 0; digit < 5; ++digit)
      number = 3 * number + (digit < digits ? codes[digit * Count + i] : 0);
    bytes[i] = static_cast<u8>((number * 256 + 242) / 243);
  }
}

// NOLINTBEGIN(readability-identifier-naming): they are GGUF's names.

struct TQ1_0 : Ternary<TernaryCodes> {
  static constexpr std::string_view name = "tq1_0";
  static constexpr Index source_bytes = 54;

  void read(Index column, const u8* bytes) {
    u8 values[256];
    split_digits<32>(bytes, 5, values);
    split_digits<16>(bytes + 32, 5, values + 160);
    split_digits<4>(bytes + 48, 4, values + 240);
    codes.set(column, values);
    at(scale, column) = read_unaligned<f16>(bytes + 52);
  }

  void write(Index column, u8* bytes) const {
    const auto values = codes_of(codes, column);
    join_digits<32>(values.data(), 5, bytes);
    join_digits<16>(values.data() + 160, 5, bytes + 32);
    join_digits<4>(values.data() + 240, 4, bytes + 48);
    write_unaligned(bytes + 52, at(scale, column));
  }
};

struct TQ2_0 : Ternary<Codes<2, 256>> {
  static constexpr std::string_view name = "tq2_0";
  static constexpr Index source_bytes = 66;

  void read(Index column, const u8* bytes) {
    u8 values[256];
    split_two_bit_codes(bytes, values);
    codes.set(column, values);
    at(scale, column) = read_unaligned<f16>(bytes + 64);
  }

  void write(Index column, u8* bytes) const {
    join_two_bit_codes(codes_of(codes, column).data(), bytes);
    write_unaligned(bytes + 64, at(scale, column));
  }
};

// NOLINTEND(readability-identifier-naming)

}  // namespace tilewright::formats::detail
