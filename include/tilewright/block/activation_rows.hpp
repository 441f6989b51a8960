#pragma once

#include <numeric>
#include <optional>
#include <span>

#include "tilewright/arch/targets.hpp"
#include "tilewright/core/array.hpp"
#include "tilewright/tile/pack.hpp"
#include "tilewright/tile/quantized/byte_rows.hpp"

namespace tilewright::block::detail {

/// The scales and zero points of quantised activations. The arrays have a column for each group.
struct RowScales {
  AnyArray scales;
  std::optional<AnyArray> zero_points;
  Index group_size;
};

/// Reads an A of any type that a product converts: in the weights' order along K, and padded to
/// their depth.
class ActivationRows {
 public:
  /// Everything is borrowed. `order` gives the column for each depth, or -1; if it is empty, they
  /// are the same.
  ActivationRows(const AnyArray& values, const std::optional<RowScales>& scales,
                 std::span<const i32> order)
      : values_(values), scales_(scales), order_(order) {}

  bool has_offsets() const {
    return values_.dtype() == DType::u8 || (scales_ && scales_->zero_points);
  }

  /// The longest run along K with one scale. Below `unit_depth`, the values cannot stay bytes.
  Index run() const {
    if (!is_byte(values_.dtype())) return formats::unit_depth;
    if (!scales_ || scales_->group_size >= values_.columns()) return tile::detail::longest_run;
    return order_.empty() ? std::gcd(scales_->group_size, tile::detail::longest_run) : 1;
  }

  /// Rows are numbered consecutively through all the matrices of the batch.
  Index all_rows() const { return values_.layout().batch_count() * values_.rows(); }
  Index first_row(const BatchIndex& batch) const {
    return values_.layout().batch_number(batch) * values_.rows();
  }

  /// Writes part of one row to `out` as floats, dequantised if it has scales.
  template <class Target>
  void read(const BatchIndex& batch, Index row, Range depth, f32* out) const {
    read_stored<Target>(batch, row, depth, 0, out);
    for (Index i = 0; scales_ && i < depth.size; ++i) {
      const Index column = column_at(depth.begin + i);
      if (column < 0) continue;
      const auto [scale, zero_point] = scaling_at(batch, row, column);
      out[i] = (out[i] - zero_point) * scale;
    }
  }

  /// Writes `rows` to `out` as bytes. Floats are quantised to codes of up to `largest_code`.
  template <class Target>
  void encode(Range rows, f32 largest_code, const tile::detail::ByteRows& out) const {
    const f32 shift = values_.dtype() == DType::u8 ? 128 : 0;
    for_each_piece(rows, out.depth(),
                   [&](Index number, const BatchIndex& batch, Index row, Range depth, f32* values) {
                     const tile::detail::ByteRows part = out.slice({number, 1}, depth);
                     read_stored<Target>(batch, row, depth, shift, values);
                     if (is_byte(values_.dtype())) {
                       for (Index i = 0; i * out.form().run < depth.size; ++i) {
                         const auto [scale, zero_point] =
                             scaling_at(batch, row, depth.begin + i * out.form().run);
                         part.terms(0)[i] = {scale, 0, (shift - zero_point) * scale};
                       }
                     } else {
                       tile::detail::quantize_row<Target>(values, largest_code, part);
                     }
                     tile::detail::store_codes<Target>(values, shift, part);
                   });
  }

  /// Rounds `rows` to bf16 for Target's bf16 atom. `out`'s stride must pad its rows to whole
  /// vectors.
  template <class Target>
  void round(Range rows, const RowMajor<bf16>& out) const {
    for_each_piece(rows, out.columns(),
                   [&](Index number, const BatchIndex& batch, Index row, Range depth, f32* values) {
                     read<arch::Plain<Target>>(batch, row, depth, values);
                     tile::pack<Target>(Matrix<const f32>(row_major(values, 1, depth.size)),
                                        tile::as_panels(out.slice({number, 1}, depth)));
                   });
  }

 private:
  /// Calls `function(number, batch, row, depth, buffer)` for pieces of `rows` that fit a buffer.
  template <class Function>
  void for_each_piece(Range rows, Index depth, const Function& function) const {
    constexpr Index piece = 4 * tile::detail::longest_run;
    alignas(cache_line_bytes) f32 buffer[piece];
    for (Index number = rows.begin; number < rows.end(); ++number) {
      const BatchIndex batch = values_.layout().batch_index(number / values_.rows());
      for (Index k = 0; k < depth; k += piece)
        function(number, batch, number % values_.rows(), Range{0, depth}.part(k, piece), buffer);
    }
  }

  Index column_at(Index k) const {
    if (order_.empty()) return k < values_.columns() ? k : -1;
    return order_.data()[k];
  }

  /// Returns the scale and zero point. Padding columns take those of the last column.
  std::pair<f32, f32> scaling_at(const BatchIndex& batch, Index row, Index column) const {
    if (!scales_) return {1, 0};
    const Place place{
        batch, {row, 1}, {std::min(column, values_.columns() - 1) / scales_->group_size, 1}};
    return {scales_->scales.first_at(place),
            scales_->zero_points ? scales_->zero_points->first_at(place) : 0};
  }

  template <class Target>
  void read_stored(const BatchIndex& batch, Index row, Range depth, f32 padding, f32* out) const {
    values_.visit_numbers({batch, {row, 1}, {0, values_.columns()}}, [&](const auto& values) {
      if (order_.empty()) {
        const Range present = Range{0, values.columns()}.part(depth.begin, depth.size);
        tile::copy<Target>(values.slice_columns(present), row_major(out, 1, present.size));
        std::fill(out + present.size, out + depth.size, padding);
        return;
      }
      for (const i32 column : order_.subspan(static_cast<std::size_t>(depth.begin),
                                             static_cast<std::size_t>(depth.size))) {
        *out++ = column < 0 ? padding : read_element(values.address(0, column));
      }
    });
  }

  const AnyArray& values_;
  const std::optional<RowScales>& scales_;
  std::span<const i32> order_;
};

}  // namespace tilewright::block::detail
