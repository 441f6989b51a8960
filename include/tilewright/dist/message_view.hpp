#pragma once

#include "tilewright/tile/quantized/byte_rows.hpp"
#include "tilewright/tile/row_span.hpp"

namespace tilewright::dist::detail {

using tile::detail::copy_rows;
using tile::detail::for_each_piece;
using tile::detail::InputSpan;
using tile::detail::OutputSpan;
using tile::detail::row_piece;

/// The format of rows in a message. The rows follow one another without gaps.
struct WireFormat {
  /// This many elements of a scaled row share a scale.
  static constexpr Index group = 64;

  DType dtype;
  bool scaled = false;  ///< A scaled row holds i8 codes, followed by their scales in f32.

  Index row_bytes(Index width) const {
    return scaled ? code_bytes(width) + ceil_div(width, group) * bytes_of<f32>
                  : width * element_bytes(dtype);
  }

  static Index code_bytes(Index width) { return round_up(width, bytes_of<f32>); }
};

/// A view of some rows and columns of a message. If the message is scaled, the view's first column
/// must be a multiple of `WireFormat::group`.
struct MessageView {
  std::byte* first_row;
  WireFormat wire;
  Index width;  ///< This counts the columns of the whole message.
  Index rows;
  Range columns{0, width};

  MessageView slice(Range own_rows, Range own_columns) const {
    return {first_row + own_rows.begin * wire.row_bytes(width), wire, width, own_rows.size,
            columns.part(own_columns.begin, own_columns.size)};
  }

  /// Returns the stored elements, which are the codes if the message is scaled.
  OutputSpan values() const {
    const Index pitch = wire.row_bytes(width) / element_bytes(wire.dtype);
    return {
        {first_row, wire.dtype, ArrayLayout(std::array{rows, width}, std::array{pitch, Index{1}})},
        {0, rows},
        columns};
  }

  // `fill` and `copy_to` convert to and from the wire format. Their spans must have the view's
  // shape.

  template <class Target>
  void fill(const InputSpan& from) const {
    if (!wire.scaled) return copy_rows<Target>(from, values());
    for_each_scaled_piece([&](Index row, Range piece, i8* codes, f32* scales, f32* buffer) {
      quantize<Target>(from.row(row).floats<Target>(piece, buffer), codes, scales);
    });
  }

  template <class Target>
  void copy_to(const OutputSpan& to) const {
    if (!wire.scaled) return copy_rows<Target>(values(), to);
    for_each_scaled_piece([&](Index row, Range piece, i8* codes, f32* scales, f32* buffer) {
      tile::generate<Target>(
          row_major(buffer, 1, piece.size),
          [codes = row_major(codes, 1, piece.size), scales](const auto& lanes) TILEWRIGHT_INLINE {
            return lanes.read(codes) * scales[lanes.column / WireFormat::group];
          });
      to.row(row).write<Target>(piece, buffer);
    });
  }

  /// Returns the values as f32. An f32 message is read in place, and any other is converted into
  /// `buffer`, which must have room for the view.
  template <class Target>
  RowMajor<const f32> floats(f32* buffer) const {
    if (wire.dtype == DType::f32)
      return row_major(reinterpret_cast<const f32*>(first_row) + columns.begin, rows, columns.size,
                       width);
    copy_to<Target>(OutputSpan::whole(row_major(buffer, rows, columns.size)));
    return row_major(buffer, rows, columns.size);
  }

 private:
  template <class Function>
  void for_each_scaled_piece(const Function& function) const {
    alignas(cache_line_bytes) f32 buffer[row_piece];
    for (Index row = 0; row < rows; ++row) {
      std::byte* const own = first_row + row * wire.row_bytes(width);
      for_each_piece(columns.size, [&](Range piece) {
        const Index column = columns.begin + piece.begin;
        function(row, piece, reinterpret_cast<i8*>(own) + column,
                 reinterpret_cast<f32*>(own + WireFormat::code_bytes(width)) +
                     column / WireFormat::group,
                 buffer);
      });
    }
  }

  /// Quantises one row symmetrically, with a scale for each group of columns.
  template <class Target>
  static void quantize(const RowMajor<const f32>& values, i8* codes, f32* scales) {
    using V = typename Target::Vector;
    Target::enter([=]() TILEWRIGHT_INLINE {
      for (Index first = 0; first < values.columns(); first += WireFormat::group) {
        const Range own = Range{0, values.columns()}.part(first, WireFormat::group);
        const f32 inverse =
            tile::detail::inverse_of(scales[first / WireFormat::group] = tile::detail::scale_for<V>(
                                         values.slice_columns(own), 127));
        tile::for_each_in_row<V>(0, own, [&](const auto& lanes) TILEWRIGHT_INLINE {
          lanes.write(lanes.read(values) * inverse, row_major(codes, 1, values.columns()));
        });
      }
    });
  }
};

/// At most this many elements are added up at once, so that the sums stay in L1.
inline constexpr Index sum_piece = 2048;

/// Adds the messages `term(0)` to `term(count - 1)` in that order, in f32. They must have the same
/// shape, with at most `sum_piece` elements, and `total` must have room for the sum.
template <class Target, class Terms>
RowMajor<const f32> add_messages(int count, const Terms& term, f32* total) {
  alignas(cache_line_bytes) f32 buffer[sum_piece];
  RowMajor<const f32> sum = term(0).template floats<Target>(total);
  const RowMajor<f32> out = row_major(total, sum.rows(), sum.columns());
  for (int number = 1; number < count; ++number, sum = out) {
    const RowMajor<const f32> next = term(number).template floats<Target>(buffer);
    // Contiguous rows are added as one long row, because narrow rows would leave vector lanes
    // empty.
    const bool is_flat = sum.row_stride() == out.columns() && next.row_stride() == out.columns();
    const auto shaped = [&](const auto& matrix) {
      return is_flat ? row_major(matrix.data(), 1, out.rows() * out.columns()) : matrix;
    };
    tile::generate<Target>(shaped(out),
                           [left = shaped(sum), right = shaped(next)](const auto& lanes)
                               TILEWRIGHT_INLINE { return lanes.read(left) + lanes.read(right); });
  }
  return sum;
}

}  // namespace tilewright::dist::detail
