// The loaders of int8, FP8 and MX: a matrix of bytes, with a scale for each block of it.

#include "checkpoint.hpp"

namespace tilewright::ops {
namespace {

using detail::address_in;
using detail::as_column;
using detail::check_array;
using detail::check_exactly;
using detail::check_is_matrix;
using detail::check_like_scales;
using detail::check_matrix;
using detail::Checkpoint;
using detail::CodeType;
using detail::copy_row;
using detail::GroupedRow;
using detail::Grouping;
using detail::grouping_of;
using detail::integer_at;
using detail::Kinds;

Result<Checkpoint> with_block_scales(CodeType codes, ActivationFormat activations,
                                     const AnyArray& weight, const BlockScales& given) {
  constexpr Index usual = 128;
  const Index n = weight.rows();
  const Index k = weight.columns();
  TILEWRIGHT_TRY(detail::check_weight_shape(n, k));
  TILEWRIGHT_TRY(check_array("scales", given.scales));
  const AnyArray scales = as_column(given.scales);
  const auto refuse = [&](const auto&... needed) {
    return invalid_value("scales has shape ", given.scales.layout().shape_text(),
                         "; for a weight of ", weight.layout().shape_text(), " it must ",
                         needed...);
  };

  Index rows = given.block_rows;
  Index columns = given.block_columns;
  if (rows == 0 && columns == 0) {
    const bool single = scales.rows() == 1 && scales.columns() == 1;
    const bool squares =
        scales.rows() == ceil_div(n, usual) && scales.columns() == ceil_div(k, usual);
    if (scales.layout().rank() > 2 || !(single || squares || scales.rows() == n)) {
      return refuse("be one number, [", n, "], [", n, ", groups] or [", ceil_div(n, usual), ", ",
                    ceil_div(k, usual), "], unless the block is given");
    }
    rows = scales.rows() == n || single ? 1 : usual;
    columns = rows == usual ? usual : 0;
  } else if (std::min(rows, columns) < 1 ||
             std::max(rows, columns) > tilewright::detail::max_elements) {
    return invalid_value("the block is ", rows, "x", columns, "; its sizes must be from 1 to 2^52");
  } else if (scales.layout().rank() > 2 || scales.rows() != ceil_div(n, rows) ||
             scales.columns() != ceil_div(k, columns)) {
    return refuse("be [", ceil_div(n, rows), ", ", ceil_div(k, columns), "]");
  }
  const Result<Grouping> grouping = grouping_of(n, k, scales.columns(), columns);
  if (!grouping.ok())
    return refuse("come with its block, (1, columns): ", grouping.status().message());
  return Checkpoint{codes, activations, n, *grouping, scales, rows};
}

}  // namespace

Result<Weights> pack_int8(const AnyArray& weight, const BlockScales& scales,
                          const Context& context) {
  TILEWRIGHT_TRY(check_is_matrix("weight", weight, Kinds::bytes, "[N, K]"));
  const Result<Checkpoint> source =
      with_block_scales(CodeType::int8, ActivationFormat::int8, weight, scales);
  TILEWRIGHT_TRY(source.status());
  if (scales.zero_points)
    TILEWRIGHT_TRY(check_like_scales("zero_points", *scales.zero_points, source->scales));

  const int added = weight.dtype() == DType::i8 ? 128 : 0;
  const AnyArray zero_points = as_column(scales.zero_points.value_or(AnyArray()));
  const auto zero_code = [&](Index row, Index group) {
    return added +
           (scales.zero_points ? integer_at(zero_points, row / source->block_rows, group) : 0);
  };
  return source->pack([&](Index row, u8* codes) { copy_row(weight, row, added, codes); }, zero_code,
                      context);
}

Result<Weights> pack_fp8(const AnyArray& weight, const BlockScales& scales,
                         const Context& context) {
  TILEWRIGHT_TRY(check_is_matrix("weight", weight, Kinds::small_floats, "[N, K]"));
  if (scales.zero_points) return invalid_value("zero_points is given; 8-bit floats have none");
  const CodeType codes = weight.dtype() == DType::f8_e4m3 ? CodeType::e4m3 : CodeType::e5m2;
  const Result<Checkpoint> source =
      with_block_scales(codes, ActivationFormat::floating, weight, scales);
  TILEWRIGHT_TRY(source.status());
  return source->pack([&](Index row, u8* to) { copy_row(weight, row, 0, to); }, std::nullopt,
                      context);
}

Result<Weights> pack_mx(const AnyArray& elements, const AnyArray& exponents,
                        const Context& context) {
  constexpr Index block = 32;
  const bool nibbles = elements.dtype() == DType::u8;
  if (!nibbles && !admits(Kinds::small_floats, elements.dtype())) {
    return invalid_type("elements is ", name_of(elements.dtype()),
                        "; it must be u8, f8_e4m3 or f8_e5m2");
  }
  TILEWRIGHT_TRY(check_is_matrix("elements", elements, Kinds::any, "a matrix"));
  const Index n = elements.rows();
  const Index k = elements.columns() * (nibbles ? 2 : 1);
  TILEWRIGHT_TRY(detail::check_weight_shape(n, k));
  TILEWRIGHT_TRY(tilewright::detail::check_whole_blocks(k, nibbles ? "mxfp4" : "mxfp8", block));
  TILEWRIGHT_TRY(check_exactly("exponents", exponents, DType::u8));
  TILEWRIGHT_TRY(check_matrix("exponents", exponents, n, k / block, Kinds::any));
  const auto byte_at = [](const AnyArray& array, Index row, Index column) {
    return static_cast<u8>(*address_in(array, row, column));
  };
  for (Index i = 0; i < n * (k / block); ++i) {
    if (byte_at(exponents, i / (k / block), i % (k / block)) != 255) continue;
    return invalid_value("exponents[", i / (k / block), ", ", i % (k / block),
                         "] is 255, which stands for NaN; it must be less");
  }

  if (nibbles) {
    const auto reorder = [&](Index row, Index first, u8* buffer) {
      const auto code = [&](Index i) {
        return byte_at(elements, row, (first + i) / 2) >> (i % 2 * 4) & 15;
      };
      buffer[0] = byte_at(exponents, row, first / block);
      for (Index i = 0; i < block / 2; ++i)
        buffer[1 + i] = static_cast<u8>(code(i) | code(i + block / 2) << 4);
      return buffer;
    };
    return detail::pack_gguf_blocks("mxfp4", n, k, reorder, context);
  }
  const auto read = [&](Index row, const GroupedRow& to) {
    copy_row(elements, row, 0, to.codes);
    for (Index group = 0; group < k / block; ++group) {
      write_element(reinterpret_cast<bf16*>(to.scales) + group,
                    std::ldexp(1.0F, byte_at(exponents, row, group) - 127));
    }
  };
  const CodeType codes = elements.dtype() == DType::f8_e4m3 ? CodeType::e4m3 : CodeType::e5m2;
  return detail::pack_groups({codes, false, DType::bf16, ActivationFormat::floating}, n,
                             Grouping::even(k, block), read, context);
}

}  // namespace tilewright::ops
