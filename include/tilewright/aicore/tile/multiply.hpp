#pragma once

#include "tilewright/aicore/tile/copy.hpp"
#include "tilewright/arch/portable/target.hpp"
#include "tilewright/tile/multiply.hpp"

// This file has the cube core's matrix multiply.

namespace tilewright::aicore {

/// Returns the type in which L0C accumulates products of `operand`.
constexpr DType sum_type(DType operand) { return operand == DType::i8 ? DType::i32 : DType::f32; }

struct MultiplyOptions {
  /// If this is true, the product is added to the current sums. Otherwise they start as the bias,
  /// or as 0.
  bool accumulate = false;

  std::optional<Tile> bias{};  ///< This is one row in the bias table.

  /// If this is true, f32 operands are rounded to HF32, which doubles the speed.
  bool hf32 = false;

  /// For the MX formats, tiles of u8 in L1 with the exponents of a's and b's blocks: [M, K / 32]
  /// and [N, K / 32]. An operand of u8 then has two values of FP4 in each byte, along K.
  const std::array<Tile, 2>* exponents = nullptr;

  /// If this is true, a zero of `a` hides its row of `b`, even if that holds NaN or ∞. It takes no
  /// time in the model, though a device's kernel would have to clear such values first.
  bool skips_zeros = false;
};

inline constexpr Index mx_block = 32;

/// Returns how many values along K an element of an operand holds.
constexpr Index values_in(DType operand) { return operand == DType::u8 ? 2 : 1; }

namespace detail {

constexpr bool is_small_float(DType dtype) {
  return dtype == DType::f8_e4m3 || dtype == DType::f8_e5m2;
}

/// Returns the value of a code of FP4 (e2m1).
constexpr f32 fp4_value(unsigned code) {
  return std::array{0.F, .5F, 1.F, 1.5F, 2.F, 3.F, 4.F, 6.F}[code & 7] * (code < 8 ? 1.F : -1.F);
}

/// Returns an MX operand's values in row-major order. Its depth is along its rows if it is `b`.
inline std::vector<f32> mx_values(const Tile& operand, const Tile& exponents, bool is_b) {
  const std::vector<f32> stored = read_tile<f32>(operand);
  const std::vector<i32> powers = read_tile<i32>(exponents);
  const Index packed = values_in(operand.dtype);
  const Index lines = is_b ? operand.columns() : operand.rows();
  const Index depth = packed * (is_b ? operand.rows() : operand.columns());
  const auto at = [&](Index line, Index k, Index size) {
    return is_b ? k * lines + line : line * size + k;
  };
  std::vector<f32> values(static_cast<std::size_t>(lines * depth));
  for (Index line = 0; line < lines; ++line) {
    for (Index k = 0; k < depth; ++k) {
      f32 value = nth(stored, at(line, k / packed, depth / packed));
      if (packed > 1) value = fp4_value(static_cast<unsigned>(value) >> k % 2 * 4 & 15);
      nth(values, at(line, k, depth)) =
          std::ldexp(value, nth(powers, line * exponents.columns() + k / mx_block) - 127);
    }
  }
  return values;
}

/// Rounds to 11 bits of fraction, with ties away from zero.
inline f32 round_to_hf32(f32 value) {
  if (!std::isfinite(value)) return value;
  return std::bit_cast<f32>((std::bit_cast<std::uint32_t>(value) + 0x800) & ~0xfffU);
}

inline void multiply_floats(const RowMajor<const f32>& a, const RowMajor<const f32>& b,
                            std::vector<f32>& sums, tile::Update update) {
  tile::Lookahead none;
  tile::multiply<arch::FloatAtom<arch::Portable>>(
      a, tile::as_panels(b), row_major(sums.data(), a.rows(), b.columns()), update, none);
}

/// Adds the terms of b's NaNs and infinities whose factor in `a` is not zero, and clears those
/// values in `b`.
inline void take_out_non_finite(const RowMajor<const f32>& a, std::vector<f32>& b, Index columns,
                                std::vector<f32>& sums) {
  for (Index i = 0; i < std::ssize(b); ++i) {
    if (std::isfinite(nth(b, i))) continue;
    const f32 value = std::exchange(nth(b, i), 0.0F);
    for (Index row = 0; row < a.rows(); ++row) {
      if (const f32 factor = a(row, i / columns); factor != 0)
        nth(sums, row * columns + i % columns) += factor * value;
    }
  }
}

template <class Sum>
std::vector<Sum> initial_sums(const Tile& sums, const MultiplyOptions& options) {
  if (options.accumulate) return read_tile<Sum>(sums);
  std::vector<Sum> values(static_cast<std::size_t>(sums.rows() * sums.columns()));
  if (!options.bias) return values;
  const std::vector<Sum> row = read_tile<Sum>(*options.bias);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = row[i % row.size()];
  return values;
}

constexpr i32 wrapping_sum(i32 x, i32 y) { return static_cast<i32>(Index{x} + y); }

/// Does a multiply's arithmetic on the host. Integers also use the f32 multiply, in chunks of K
/// that are short enough to be exact.
inline void compute_product(const Tile& a, const Tile& b, const Tile& sums,
                            const MultiplyOptions& options) {
  const auto* const mx = options.exponents;
  std::vector<f32> left = mx != nullptr ? mx_values(a, mx->front(), false) : read_tile<f32>(a);
  std::vector<f32> right = mx != nullptr ? mx_values(b, mx->back(), true) : read_tile<f32>(b);
  if (options.hf32) {
    for (f32& value : left) value = round_to_hf32(value);
    for (f32& value : right) value = round_to_hf32(value);
  }
  const RowMajor<const f32> x = row_major(left.data(), a.rows(), a.columns() * values_in(a.dtype));
  const RowMajor<const f32> y = row_major(right.data(), x.columns(), b.columns());
  if (sums.dtype == DType::f32) {
    std::vector<f32> values = initial_sums<f32>(sums, options);
    if (options.skips_zeros) take_out_non_finite(x, right, b.columns(), values);
    if (a.columns() > 0) multiply_floats(x, y, values, tile::Update::resume);
    return write_tile(values, sums);
  }
  constexpr Index exact_depth = 1024;  // This many products of bytes have an exact sum in f32.
  std::vector<i32> values = initial_sums<i32>(sums, options);
  std::vector<f32> part(values.size());
  for (Index k = 0; k < a.columns(); k += exact_depth) {
    const Range depth = Range{0, a.columns()}.part(k, exact_depth);
    multiply_floats(x.slice_columns(depth), y.slice_rows(depth), part, tile::Update::overwrite);
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = wrapping_sum(values[i], static_cast<i32>(part[i]));
  }
  write_tile(values, sums);
}

/// Checks a tile's memory, format and type, and that it begins at the corner of a fractal.
inline bool check_placement(Core& core, std::string_view name, const Tile& tile, Memory memory,
                            Format format, DType dtype) {
  if (tile.memory == memory && tile.format == format && tile.dtype == dtype) {
    if (tile.box_rows.begin % tile.layout.mode<0>().inner.extent == 0 &&
        tile.box_columns.begin % tile.layout.mode<1>().inner.extent == 0)
      return true;
    core.fail(name, " begins at row ", tile.box_rows.begin, " and column ", tile.box_columns.begin,
              "; it must begin where a fractal does");
    return false;
  }
  core.fail(name, " is ", name_of(tile.dtype), " as ", name_of(tile.format), " in ",
            name_of(tile.memory), "; on ", core.chip().name, " it must be ", name_of(dtype), " as ",
            name_of(format), " in ", name_of(memory));
  return false;
}

/// Fails the core unless `row` is in `memory` and has one value for each column of `sums`.
inline bool check_column_values(Core& core, std::string_view name, const Tile& row, Memory memory,
                                DType dtype, const Tile& sums) {
  return check_placement(core, name, row, memory, Format::row, dtype) &&
         check_same_shape(core, name, row, sums.slice({0, 1}, {0, sums.columns()}));
}

inline bool can_multiply(Core& core, const Tile& a, const Tile& b, const Tile& sums,
                         const MultiplyOptions& options) {
  const auto is_small = [&](const Tile& own) {
    return core.chip().has_small_floats &&
           (is_small_float(own.dtype) || (own.dtype == DType::u8 && options.exponents != nullptr));
  };
  const bool is_usual =
      (is_element(a.dtype) || a.dtype == DType::i8) && options.exponents == nullptr;
  if (!(is_usual || (is_small(a) && is_small(b))) || (options.hf32 && a.dtype != DType::f32)) {
    core.fail("the cube is given ", name_of(a.dtype), "; it takes f16, bf16, f32 and i8",
              core.chip().has_small_floats ? ", FP8 and MX" : "", ", and only f32 as HF32");
    return false;
  }
  const Index depth = a.columns() * values_in(a.dtype);
  for (Index i = 0; options.exponents != nullptr && i < 2; ++i) {
    const Tile& own = nth(*options.exponents, i);
    const Index lines = i == 0 ? a.rows() : b.columns();
    if (own.dtype == DType::u8 && own.rows() == lines && own.columns() * mx_block == depth)
      continue;
    core.fail("the cube's exponents must be u8, with one for each ", mx_block, " values along K");
    return false;
  }
  if (a.rows() != sums.rows() || depth != b.rows() * values_in(b.dtype) ||
      b.columns() != sums.columns()) {
    core.fail("the cube is given ", a.rows(), "x", a.columns(), " by ", b.rows(), "x", b.columns(),
              " into ", sums.rows(), "x", sums.columns(), "; the shapes must agree");
    return false;
  }
  return check_placement(core, "the cube's a", a, Memory::l0a, core.chip().l0a_format, a.dtype) &&
         check_placement(core, "the cube's b", b, Memory::l0b, Format::nZ,
                         is_usual ? a.dtype : b.dtype) &&
         check_placement(core, "the cube's result", sums, Memory::l0c, Format::zN,
                         sum_type(a.dtype)) &&
         (!options.bias || check_column_values(core, "the cube's bias", *options.bias, Memory::bias,
                                               sums.dtype, sums));
}

}  // namespace detail

/// Computes sums = a × b, from L0A and L0B into L0C. The cube multiplies one fractal of each
/// operand in a cycle, or in two cycles for f32.
inline void multiply(Core& core, const Tile& a, const Tile& b, const Tile& sums,
                     const MultiplyOptions& options = {}) {
  if (!detail::can_multiply(core, a, b, sums, options)) return;
  // FP4 runs at FP8's rate.
  const Index bytes = a.columns() * values_in(a.dtype) * element_bytes(a.dtype);
  const Index depth = round_up(bytes, line_bytes) / bytes_of<f16>;
  const double cycles = detail::real(round_up(a.rows(), fractal_lines) *
                                     round_up(b.columns(), fractal_lines) * depth) /
                        core.chip().f16_multiply_adds *
                        (a.dtype == DType::f32 && !options.hf32 ? 2 : 1);
  const Tile initial = options.accumulate ? sums : options.bias.value_or(Tile{});
  const auto mx = options.exponents != nullptr ? *options.exponents : std::array<Tile, 2>{};
  const detail::Modifiers modifiers{.hf32 = options.hf32};
  core.issue({"multiply",
              Pipe::cube,
              cycles,
              {&a, &b, &initial, &mx.front(), &mx.back()},
              {&sums},
              false,
              1,
              &modifiers},
             [a, b, sums, options, mx] {
               MultiplyOptions own = options;
               if (own.exponents != nullptr) own.exponents = &mx;
               if (!sums.empty()) detail::compute_product(a, b, sums, own);
             });
}

}  // namespace tilewright::aicore
