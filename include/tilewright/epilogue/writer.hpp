#pragma once

#include "tilewright/epilogue/epilogue.hpp"
#include "tilewright/tile/lookahead.hpp"
#include "tilewright/tile/pack.hpp"

namespace tilewright::epilogue::detail {

/// Where in the output a group's first row is.
struct Origin {
  Index group = 0;
  Index row = 0;

  /// Converts a place within the group to a place in the output.
  Place moved(Place place) const {
    place.batch[0] += group;
    place.rows.begin += row;
    return place;
  }
};

/// Writes a block's finished tiles to the output, through an epilogue.
template <Epilogue E, class D>
class Writer {
 public:
  /// If `transposed`, tiles and places are those of the output's transpose, and of one product.
  Writer(const E& epilogue, const Array<D>& output, bool transposed, Origin origin,
         bool integer_sums)
      : epilogue_(epilogue),
        output_(output),
        transposed_(transposed),
        integer_sums_(integer_sums),
        origin_(origin) {}

  /// Whether the sums' bits are i32.
  bool integer_sums() const { return integer_sums_; }

  /// Converts a place in the main loop's coordinates to the output's.
  Place in_output(const Place& place) const {
    return origin_.moved(transposed_ ? place.transposed() : place);
  }

  /// Whether the sums are the result as they stand, so that they can be kept in the output.
  bool holds_sums() const {
    return !transposed_ && sums_are_result() &&
           (output_.layout().stride(0) == 1 || output_.columns() == 1);
  }

  /// Whether sums that are kept in the output start from what is there.
  bool adds_in_place() const {
    if constexpr (requires { epilogue_.adds_in_place; }) return epilogue_.adds_in_place;
    return false;
  }

  /// Returns the output at `place`, to accumulate sums in. Requires `holds_sums()`.
  RowMajor<f32> sums_at(const Place& place) const {
    return as_row_major(AnyOutput(output_).at<f32>(in_output(place)));
  }

  /// Queues prefetches of what `write` will touch at `place`.
  void prefetch(Place place, tile::Lookahead& ahead) const {
    place = in_output(place);
    const auto queue = [&](const auto& matrix) { ahead.add(tile::Lines::of(matrix)); };
    epilogue_.for_each_operand([&](const Operand& operand) {
      if (operand.array.rows() > 1 && !operand.reduction) operand.array.visit_numbers(place, queue);
    });
    output_.visit_numbers(place, queue);
  }

  /// Applies the epilogue and writes the result. It may overwrite the sums.
  template <class Target>
  void write(const std::array<RowMajor<f32>, max_products>& sums, const Place& place) const {
    const Tile finished{{sums[0], sums[1]}, place};
    if (transposed_) return write_transposed<Target>(finished);
    if (integer_sums_ && !requires { E::takes_integer_sums; }) {
      if (sums_are_result())
        return tile::copy<Target>(finished.sums[0], AnyOutput(output_).at<f32>(in_output(place)));
      to_floats<Target>(sums[0]);
      if (sums[1].data() != sums[0].data()) to_floats<Target>(sums[1]);
    }
    epilogue_.template apply<Target>({finished.sums, in_output(place)}, output_);
  }

 private:
  bool sums_are_result() const {
    return epilogue_.is_identity() && output_.dtype() == (integer_sums_ ? DType::i32 : DType::f32);
  }

  template <class Target>
  static void to_floats(const RowMajor<f32>& sums) {
    tile::copy<Target>(
        RowMajor<const i32>(reinterpret_cast<const i32*>(sums.data()), sums.layout()), sums);
  }

  template <class Target>
  [[gnu::noinline]] void write_transposed(const Tile& finished) const {
    constexpr Index side = 3 * tile::panel_width;
    alignas(cache_line_bytes) std::array<f32, side * side> buffer;
    const Range rows{0, finished.place.rows.size};
    const Range columns{0, finished.place.columns.size};
    for (Index row = 0; row < rows.size; row += side) {
      for (Index column = 0; column < columns.size; column += side) {
        const Tile square = finished.slice(rows.part(row, side), columns.part(column, side));
        const Matrix<const f32> sums = square.sums[0].transposed();
        const RowMajor<f32> turned = row_major(buffer.data(), sums.rows(), sums.columns(), side);
        tile::pack<Target>(sums, tile::as_panels(turned));
        epilogue_.template apply<Target>({{turned, turned}, in_output(square.place)}, output_);
      }
    }
  }

  const E& epilogue_;
  const Array<D>& output_;
  bool transposed_;
  bool integer_sums_;
  Origin origin_;
};

}  // namespace tilewright::epilogue::detail
