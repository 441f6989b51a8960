// The loaders of GPTQ, AWQ and compressed-tensors, which have several codes to a word.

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
using detail::Grouping;
using detail::grouping_of;
using detail::integer_at;
using detail::Kinds;
using tilewright::detail::read_unaligned;

Result<CodeType> integer_codes(Index bits) {
  if (bits == 4 || bits == 8) return bits == 4 ? CodeType::int4 : CodeType::int8;
  return invalid_value("bits is ", bits, "; it must be 4 or 8");
}

Status check_words(std::string_view name, const AnyArray& array, Index rows, Index columns) {
  TILEWRIGHT_TRY(check_exactly(name, array, DType::i32));
  return check_matrix(name, array, rows, columns, Kinds::any);
}

/// Checks that the scales are [n, groups] if `row_of_groups`, and otherwise [groups, n].
Status check_scales(std::string_view name, const AnyArray& scales, bool row_of_groups, Index n) {
  TILEWRIGHT_TRY(check_array(name, scales));
  if (scales.layout().rank() == 2 && (row_of_groups ? scales.rows() : scales.columns()) == n)
    return {};
  const std::string size = std::to_string(n);
  return invalid_value(name, " has shape ", scales.layout().shape_text(), "; it must be [",
                       row_of_groups ? size + ", groups]" : "groups, " + size + "]");
}

/// Adds `added` to a word, and returns its code number `position`, counted from the low bits.
u8 code_in(const AnyArray& words, Index row, Index column, Index position, Index bits,
           std::uint32_t added = 0) {
  const std::uint32_t word = read_unaligned<std::uint32_t>(address_in(words, row, column)) + added;
  return static_cast<u8>(word >> (position * bits) & ((1U << bits) - 1));
}

/// Unpacks `count` codes from a row of words.
void unpack_row(const AnyArray& words, Index row, Index bits, Index count, u8* codes) {
  const Matrix<const i32> matrix = words.at<i32>({{}, {row, 1}, {0, words.columns()}});
  for (Index k = 0, column = 0; k < count; ++column) {
    auto word = read_unaligned<std::uint32_t>(matrix.address(0, column));
    for (const Index end = std::min(k + 32 / bits, count); k < end; ++k, word >>= bits)
      codes[k] = static_cast<u8>(word & ((1U << bits) - 1));
  }
}

}  // namespace

Result<Weights> pack_gptq(const GptqTensors& tensors, const Context& context) {
  const Index bits = tensors.bits;
  const Result<CodeType> codes = integer_codes(bits);
  TILEWRIGHT_TRY(codes.status());
  if (tensors.checkpoint_format != "gptq" && tensors.checkpoint_format != "gptq_v2") {
    return invalid_value("checkpoint_format is '", tensors.checkpoint_format,
                         "'; it must be gptq or gptq_v2");
  }
  TILEWRIGHT_TRY(check_exactly("qweight", tensors.qweight, DType::i32));
  TILEWRIGHT_TRY(check_is_matrix("qweight", tensors.qweight, Kinds::any, "[K × bits / 32, N]"));
  const Index per_word = 32 / bits;
  const Index n = tensors.qweight.columns();
  const Index k = tensors.qweight.rows() * per_word;
  const Index groups = tensors.scales.rows();
  TILEWRIGHT_TRY(detail::check_weight_shape(n, k));
  TILEWRIGHT_TRY(check_scales("scales", tensors.scales, false, n));
  TILEWRIGHT_TRY(check_words("qzeros", tensors.qzeros, groups, ceil_div(n, per_word)));
  const Result<Grouping> grouping = grouping_of(n, k, groups, tensors.group_size, tensors.g_idx);
  TILEWRIGHT_TRY(grouping.status());

  const AnyArray words = tensors.qweight.transposed();
  const std::uint32_t ones = bits == 4 ? 0x11111111 : 0x01010101;
  const std::uint32_t lowered = tensors.checkpoint_format == "gptq" ? ones : 0;
  const auto zero_code = [&](Index row, Index group) {
    return code_in(tensors.qzeros, group, row / per_word, row % per_word, bits, lowered);
  };
  return Checkpoint{*codes, ActivationFormat::floating, n, *grouping, tensors.scales.transposed()}
      .pack([&](Index row, u8* to) { unpack_row(words, row, bits, k, to); }, zero_code, context);
}

Result<Weights> pack_awq(const AwqTensors& tensors, const Context& context) {
  TILEWRIGHT_TRY(check_exactly("qweight", tensors.qweight, DType::i32));
  TILEWRIGHT_TRY(check_is_matrix("qweight", tensors.qweight, Kinds::any, "[K, N / 8]"));
  const Index n = tensors.qweight.columns() * 8;
  const Index k = tensors.qweight.rows();
  const Index groups = tensors.scales.rows();
  TILEWRIGHT_TRY(detail::check_weight_shape(n, k));
  TILEWRIGHT_TRY(check_scales("scales", tensors.scales, false, n));
  TILEWRIGHT_TRY(check_words("qzeros", tensors.qzeros, groups, n / 8));
  const Result<Grouping> grouping = grouping_of(n, k, groups, tensors.group_size);
  TILEWRIGHT_TRY(grouping.status());

  // A word holds the codes of eight rows: first the even ones, and then the odd.
  const auto code = [](const AnyArray& words, Index line, Index row) {
    return code_in(words, line, row / 8, row % 8 / 2 + row % 2 * 4, 4);
  };
  const auto read = [&](Index row, u8* to) {
    for (Index column = 0; column < k; ++column) to[column] = code(tensors.qweight, column, row);
  };
  const auto zero_code = [&](Index row, Index group) { return code(tensors.qzeros, group, row); };
  return Checkpoint{CodeType::int4, ActivationFormat::floating, n, *grouping,
                    tensors.scales.transposed()}
      .pack(read, zero_code, context);
}

Result<Weights> pack_compressed_tensors(const CompressedTensors& tensors, const Context& context) {
  const auto& [weight, given_scale, n, k, zero_point, g_idx, given_bits, group_size] = tensors;
  const bool packed = weight.dtype() != DType::i8;
  TILEWRIGHT_TRY(detail::check_weight_shape(n, k));
  if (packed && weight.dtype() != DType::i32) {
    return invalid_type("weight is ", name_of(weight.dtype()), "; it must be i32 or i8");
  }
  const Index likely_bits = packed && weight.columns() <= ceil_div(k, 8) ? 4 : 8;
  const Index bits = given_bits != 0 ? given_bits : likely_bits;
  const Result<CodeType> codes = integer_codes(bits);
  TILEWRIGHT_TRY(codes.status());
  const Index per_word = 32 / bits;
  TILEWRIGHT_TRY(packed ? check_words("weight", weight, n, ceil_div(k, per_word))
                        : check_matrix("weight", weight, n, k, Kinds::bytes));

  const AnyArray scale = as_column(given_scale);
  const bool single = tilewright::detail::same_shape(scale.layout(), ArrayLayout());
  TILEWRIGHT_TRY(single ? check_array("weight_scale", scale)
                        : check_scales("weight_scale", scale, true, n));
  const bool packed_zeros = zero_point && zero_point->dtype() == DType::i32;
  if (packed_zeros) {
    TILEWRIGHT_TRY(
        check_words("weight_zero_point", *zero_point, ceil_div(n, per_word), scale.columns()));
  } else if (zero_point) {
    TILEWRIGHT_TRY(check_like_scales("weight_zero_point", *zero_point, scale));
  }
  // A checkpoint without act-order may still have a g_idx, filled with -1.
  const bool ordered =
      std::any_of(g_idx.begin(), g_idx.end(), [](Index group) { return group != -1; });
  const Result<Grouping> grouping =
      grouping_of(n, k, scale.columns(), group_size, ordered ? g_idx : std::span<const Index>());
  TILEWRIGHT_TRY(grouping.status());

  const int middle = 1 << (bits - 1);
  for (Index i = 0; !packed && bits == 4 && i < n * k; ++i) {
    if (const Index value = integer_at(weight, i / k, i % k); value < -middle || value >= middle) {
      return invalid_value("weight[", i / k, ", ", i % k, "] is ", value,
                           "; with 4 bits it must be from -8 to 7");
    }
  }
  const auto read = [&](Index row, u8* to) {
    packed ? unpack_row(tensors.weight, row, bits, tensors.k, to)
           : copy_row(tensors.weight, row, middle, to);
  };
  const AnyArray zeros = as_column(zero_point.value_or(AnyArray()));
  const auto zero_code = [&](Index row, Index group) -> Index {
    if (packed_zeros) return code_in(zeros, row / per_word, group, row % per_word, bits);
    return middle + (tensors.zero_point ? integer_at(zeros, row, group) : 0);
  };
  return Checkpoint{*codes, ActivationFormat::floating, n, *grouping, scale}.pack(read, zero_code,
                                                                                  context);
}

}  // namespace tilewright::ops
