// The loaders of formats whose scales are a tensor of their own.

#include "loading.hpp"

namespace tilewright::ops {
namespace {

using detail::address_in;
using detail::check_array;
using detail::check_is_matrix;
using detail::check_matrix;
using detail::CodeType;
using detail::GroupedRow;
using detail::Grouping;
using detail::Kinds;
using tilewright::detail::read_unaligned;

/// What all of them are.
struct Checkpoint {
  CodeType codes;
  ActivationFormat activations;
  Index n;
  Grouping grouping;
  AnyArray scales;  ///< It broadcasts to [blocks of rows, groups].
  Index block_rows = 1;

  Status check_finite() const {
    for (Index i = 0; i < scales.rows() * scales.columns(); ++i) {
      const Index row = i / scales.columns();
      const Index group = i % scales.columns();
      if (std::isfinite(scales.first_at({{}, {row, 1}, {group, 1}}))) continue;
      return invalid_value("the scale of row ", row * block_rows, " and group ", group,
                           " is NaN or infinite; it must be finite");
    }
    return {};
  }

  /// `zero_code(row, group)` is an integer format's zero point, as a code.
  Result<Weights> pack(FunctionRef<void(Index, u8*)> read_codes,
                       std::optional<FunctionRef<Index(Index, Index)>> zero_code,
                       const Context& context) const {
    const Index middle = codes == CodeType::int4 ? 8 : 128;
    TILEWRIGHT_TRY(check_finite());
    bool zero_points = false;
    for (Index row = 0; zero_code && row < n; ++row) {
      for (Index group = 0; group < grouping.groups; ++group) {
        const Index code = (*zero_code)(row, group);
        if (code < 0 || code >= 2 * middle) {
          return invalid_value("the zero point of row ", row, " and group ", group,
                               " is out of range; it must be a value that a weight can have");
        }
        zero_points |= code != middle;
      }
    }

    const Index scale_bytes = element_bytes(scales.dtype());
    const auto read = [&](Index row, const GroupedRow& to) {
      read_codes(row, to.codes);
      for (Index group = 0; group < grouping.groups; ++group) {
        std::copy_n(address_in(scales, row / block_rows, group), scale_bytes,
                    to.scales + group * scale_bytes);
        if (zero_points) to.zero_points[group] = static_cast<u8>((*zero_code)(row, group));
      }
    };
    return detail::pack_groups({codes, zero_points, scales.dtype(), activations}, n, grouping, read,
                               context);
  }
};

Result<CodeType> integer_codes(Index bits) {
  if (bits == 4 || bits == 8) return bits == 4 ? CodeType::int4 : CodeType::int8;
  return invalid_value("bits is ", bits, "; it must be 4 or 8");
}

Status check_exactly(std::string_view name, const AnyArray& array, DType dtype) {
  if (array.dtype() == dtype) return {};
  return invalid_type(name, " is ", name_of(array.dtype()), "; it must be ", name_of(dtype));
}

Status check_words(std::string_view name, const AnyArray& array, Index rows, Index columns) {
  TILEWRIGHT_TRY(check_exactly(name, array, DType::i32));
  return check_matrix(name, array, rows, columns, Kinds::any);
}

/// Checkpoints say -1 for a whole row.
Result<Grouping> grouping_of(Index k, Index groups, Index size, std::span<const Index> g_idx = {}) {
  if (size < -1) return invalid_value("the group size is ", size, "; it must be positive, or -1");
  if (size == -1) size = std::max<Index>(k, 1);
  if (size != 0 && k > 0 && groups != ceil_div(k, std::min(size, k))) {
    return invalid_value("the scales have ", groups, " groups; they must have ",
                         ceil_div(k, std::min(size, k)), ", for K = ", k, " in groups of ", size);
  }
  if (!g_idx.empty()) {
    if (std::ssize(g_idx) != k)
      return invalid_value("g_idx has ", g_idx.size(), " elements; it must have K, ", k);
    Grouping grouping{{}, groups};
    for (const Index group : g_idx) {
      if (group < 0 || group >= groups) {
        return invalid_value("g_idx[", grouping.group_of.size(), "] is ", group,
                             "; it must be at least 0 and less than ", groups,
                             ", the scales' groups");
      }
      grouping.group_of.push_back(static_cast<i32>(group));
    }
    return grouping;
  }

  if (groups < 1 || groups > std::max<Index>(k, 1)) {
    return invalid_value("the scales have ", groups, " groups; there must be from 1 to K, ", k);
  }
  const Result<Index> known = size == 0 ? detail::implied_group_size(k, groups) : size;
  TILEWRIGHT_TRY(known.status());
  return Grouping::even(k, *known);
}

/// They are [n, groups] if each row is a `row_of_groups`, and otherwise the transpose.
Status check_scales(std::string_view name, const AnyArray& scales, bool row_of_groups, Index n) {
  TILEWRIGHT_TRY(check_array(name, scales));
  if (scales.layout().rank() == 2 && (row_of_groups ? scales.rows() : scales.columns()) == n)
    return {};
  const std::string size = std::to_string(n);
  return invalid_value(name, " has shape ", scales.layout().shape_text(), "; it must be [",
                       row_of_groups ? size + ", groups]" : "groups, " + size + "]");
}

/// Code number `position` of a word plus `added`, counted from its low bits.
u8 code_in(const AnyArray& words, Index row, Index column, Index position, Index bits,
           std::uint32_t added = 0) {
  const std::uint32_t word = read_unaligned<std::uint32_t>(address_in(words, row, column)) + added;
  return static_cast<u8>(word >> (position * bits) & ((1U << bits) - 1));
}

/// `count` codes that are packed along a row of words.
void unpack_row(const AnyArray& words, Index row, Index bits, Index count, u8* codes) {
  const Matrix<const i32> matrix = words.at<i32>({{}, {row, 1}, {0, words.columns()}});
  for (Index k = 0, column = 0; k < count; ++column) {
    auto word = read_unaligned<std::uint32_t>(matrix.address(0, column));
    for (const Index end = std::min(k + 32 / bits, count); k < end; ++k, word >>= bits)
      codes[k] = static_cast<u8>(word & ((1U << bits) - 1));
  }
}

void copy_row(const AnyArray& bytes, Index row, int added, u8* codes) {
  const Matrix<const u8> matrix = bytes.at<u8>({{}, {row, 1}, {0, bytes.columns()}});
  for (Index k = 0; k < matrix.columns(); ++k) codes[k] = static_cast<u8>(matrix(0, k) + added);
}

Index integer_at(const AnyArray& array, Index row, Index column) {
  return static_cast<Index>(array.first_at({{}, {row, 1}, {column, 1}}));
}

/// A vector has one for each row.
AnyArray as_column(const AnyArray& array) {
  return array.layout().rank() == 1 ? array.with_layout(array.layout().with_axis(0)) : array;
}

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
  Result<Grouping> grouping = grouping_of(k, scales.columns(), columns);
  if (!grouping.ok())
    return refuse("come with its block, (1, columns): ", grouping.status().message());
  return Checkpoint{codes, activations, n, std::move(*grouping), scales, rows};
}

Status check_like_scales(std::string_view name, const AnyArray& zero_points,
                         const AnyArray& scales) {
  TILEWRIGHT_TRY(check_array(name, zero_points, Kinds::integers));
  const ArrayLayout layout = as_column(zero_points).layout();
  if (tilewright::detail::same_shape(layout, scales.layout()) ||
      tilewright::detail::same_shape(layout, ArrayLayout()))
    return {};
  return invalid_value(name, " has shape ", zero_points.layout().shape_text(),
                       "; it must be one number, or as the scales are, ",
                       scales.layout().shape_text());
}

}  // namespace

Result<Index> detail::implied_group_size(Index k, Index groups) {
  if (groups == 1) return std::max<Index>(k, 1);
  if (groups >= 1 && groups <= k && k <= tilewright::detail::max_elements) {
    const Index even = ceil_div(k, groups);
    const auto power = static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(even)));
    const bool divides = k % groups == 0;
    const bool power_fits = ceil_div(k, power) == groups;
    if (divides && power_fits && even != power) {
      return invalid_value(groups, " groups of K = ", k, " could have ", even, " or ", power,
                           " columns; the group size must be given");
    }
    if (divides || power_fits) return divides ? even : power;
  }
  return invalid_value("the scales have ", groups, " groups; that must divide K = ", k,
                       ", or follow from a group size");
}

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
  Result<Grouping> grouping = grouping_of(k, groups, tensors.group_size, tensors.g_idx);
  TILEWRIGHT_TRY(grouping.status());

  const AnyArray words = tensors.qweight.transposed();
  const std::uint32_t ones = bits == 4 ? 0x11111111 : 0x01010101;
  const std::uint32_t lowered = tensors.checkpoint_format == "gptq" ? ones : 0;
  const auto zero_code = [&](Index row, Index group) {
    return code_in(tensors.qzeros, group, row / per_word, row % per_word, bits, lowered);
  };
  return Checkpoint{*codes, ActivationFormat::floating, n, std::move(*grouping),
                    tensors.scales.transposed()}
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
  Result<Grouping> grouping = grouping_of(k, groups, tensors.group_size);
  TILEWRIGHT_TRY(grouping.status());

  // A word has the even rows of its eight first.
  const auto code = [](const AnyArray& words, Index line, Index row) {
    return code_in(words, line, row / 8, row % 8 / 2 + row % 2 * 4, 4);
  };
  const auto read = [&](Index row, u8* to) {
    for (Index column = 0; column < k; ++column) to[column] = code(tensors.qweight, column, row);
  };
  const auto zero_code = [&](Index row, Index group) { return code(tensors.qzeros, group, row); };
  return Checkpoint{CodeType::int4, ActivationFormat::floating, n, std::move(*grouping),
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
  // Without an order, a checkpoint may still have a g_idx of -1.
  const bool ordered =
      std::any_of(g_idx.begin(), g_idx.end(), [](Index group) { return group != -1; });
  Result<Grouping> grouping =
      grouping_of(k, scale.columns(), group_size, ordered ? g_idx : std::span<const Index>());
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
  return Checkpoint{*codes, ActivationFormat::floating, n, std::move(*grouping), scale}.pack(
      read, zero_code, context);
}

}  // namespace tilewright::ops
