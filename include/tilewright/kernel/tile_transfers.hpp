#pragma once

#include "tilewright/epilogue/program_evaluation.hpp"
#include "tilewright/epilogue/rows.hpp"
#include "tilewright/kernel/tile_operations.hpp"

namespace tilewright::kernel {

/// The operations of a Worker that move values between views and tiles. A view is of any number
/// type. Floats are rounded to nearest as they are stored, and integers also saturate.
template <class TargetList>
class TileTransfers : public TileOperations<TargetList> {
  using Base = TileOperations<TargetList>;
  using Access = tilewright::detail::TileAccess;
  using Phase = tilewright::detail::Phase;

 public:
  /// A new tile with the view's values.
  template <class T>
  Tile load(const View<T>& from) {
    const Tile result = this->tile(from.height(), from.width());
    load_into(result, from);
    return result;
  }

  /// Overwrites a tile with the values of a view of its shape, times a factor.
  template <class T>
  void load_into(const Tile& to, const View<T>& from, f32 factor = 1) {
    check_type(from.dtype());
    require_shape("the tile that is loaded", to, {from.height(), from.width()});
    const auto copy = [&]<class Target>(Target) {
      for_each_matrix(
          from, to,
          [factor]<class U>(const Matrix<U>& matrix, const RowMajor<f32>& own, Index ahead) {
            if constexpr (Element<std::remove_const_t<U>>) {
              if (is_by_columns(matrix))
                return tile::transpose<Target>(RowMajor<const U>(as_row_major(matrix.transposed())),
                                               own, factor);
            }
            tile::generate<Target>(own,
                                   [matrix, ahead, factor](const auto& lanes) TILEWRIGHT_INLINE {
                                     prefetch_ahead(matrix, lanes, ahead);
                                     return lanes.read(matrix) * factor;
                                   });
          });
    };
    compute({from.height(), from.width()}, copy, Phase::pack);
  }

  /// Has the next product of two tiles prefetch a view that will soon be loaded or stored.
  template <class T>
  void prefetch(const View<T>& view) {
    if (!this->is_running()) return;
    const auto matrix = Access::span(view).matrix();
    if (!matrix || matrix->layout().stride(0) != 1) return;
    const Index bytes = element_bytes(view.dtype());
    this->ahead_.add(tile::Lines::of(
        Matrix<const u8>(row_major(static_cast<const u8*>(matrix->data()), view.height(),
                                   view.width() * bytes, matrix->layout().stride(1) * bytes))));
  }

  /// A new tile with some rows of the view, which may repeat.
  template <class T>
  Tile gather(const View<T>& from, IndexList rows) {
    check_rows(rows, from.height());
    const Tile result = this->tile(rows.size, from.width());
    for (Index row = 0; row < rows.size; ++row)
      load_into(result.rows({row, 1}), from.rows({rows[row], 1}));
    return result;
  }

  /// Writes a value of the view's shape.
  template <class T, epilogue::Tree Value>
  void store(const View<T>& to, const Value& value) {
    const Tile from = this->as_tile(value);
    begin_store(to, from);
    compute({to.height(), to.width()}, [&]<class Target>(Target) {
      for_each_matrix(to, from,
                      []<class U>(const Matrix<U>& matrix, const RowMajor<f32>& own, Index ahead) {
                        if constexpr (Element<U>) {
                          if (is_by_columns(matrix))
                            return tile::transpose<Target>(RowMajor<const f32>(own),
                                                           as_row_major(matrix.transposed()));
                        }
                        tile::generate<Target>(
                            matrix, [matrix, own, ahead](const auto& lanes) TILEWRIGHT_INLINE {
                              prefetch_ahead(matrix, lanes, ahead);
                              return lanes.read(own);
                            });
                      });
    });
  }

  /// Fills the view with a number.
  template <class T>
  void store(const View<T>& to, f32 number) {
    store(to, this->tile(to.height(), to.width(), number));
  }

  /// Writes `sums` through a GEMM's epilogue, whose arrays broadcast to the view's whole array.
  template <class T, Epilogue E>
  void store(const View<T>& to, const Tile& sums, const E& epilogue) {
    begin_store(to, sums);
    const auto& span = Access::span(to);
    if (this->pass_ == detail::Pass::plan) {
      span.for_each_place([&](const Place& place, Index) { check_reach(epilogue, place, 1); });
    }
    compute({to.height(), to.width()}, [&]<class Target>(Target) {
      epilogue::detail::write_rows({elements(sums), elements(sums)}, span,
                                   [&](const epilogue::Tile& finished, const AnyOutput& out) {
                                     epilogue.template apply<Target>(finished, out);
                                   });
    });
  }

  /// Applies an epilogue to an intermediate, which is part of no array. The epilogue sees the two
  /// tiles at `place`, as `acc` and `acc2`. `to` is a Tile, perhaps one of those, or a `buffer`.
  template <class To, Epilogue E>
  void apply(const To& to, const Tile& first, const Tile& second, const Place& place,
             const E& epilogue) {
    const typename Base::Shape shape{place.rows.size, place.columns.size};
    require_shape("the first tile", first, shape);
    require_shape("the second tile", second, shape);
    require_shape("the destination", to, shape);
    if (this->pass_ == detail::Pass::plan) check_reach(epilogue, place, 2);
    const tile::detail::OutputSpan span = span_of(to);
    compute(shape, [&]<class Target>(Target) {
      if (shape.rows == 0 || shape.columns == 0) return;
      epilogue.template apply<Target>({{elements(first), elements(second)}, place},
                                      span.placed_at(place));
    });
  }

  /// Writes each row of a value to the row of the view that `rows` names.
  template <class T, epilogue::Tree Value>
  void scatter(const View<T>& to, IndexList rows, const Value& value) {
    const Tile from = this->as_tile(value);
    check_rows(rows, to.height());
    require_shape("the scattered tile", from, {rows.size, to.width()});
    for (Index row = 0; row < rows.size; ++row) store(to.rows({rows[row], 1}), from.rows({row, 1}));
  }

  /// Adds each row of a tile, times that row of the column `factors`, to the row that `rows` names.
  /// Rows may repeat. The view's rows must be contiguous.
  void scatter_add(const View<f32>& to, IndexList rows, const Tile& from, const Tile& factors) {
    check_rows(rows, to.height());
    require_shape("the scattered tile", from, {rows.size, to.width()});
    require_shape("the tile of factors", factors, {rows.size, 1});
    require(to.width() <= 1 || Access::span(to).array.layout().stride(0) == 1,
            "scatter_add needs a view whose rows are contiguous");
    compute({rows.size, to.width()}, [&]<class Target>(Target) {
      for (Index row = 0; row < rows.size; ++row) {
        auto* const first = reinterpret_cast<f32*>(Access::span(to).row(rows[row]).address(0));
        Target::enter([&]() TILEWRIGHT_INLINE {
          tile::detail::add_multiple<typename Target::Vector>(row_major(first, 1, to.width()),
                                                              elements(factors)(row, 0),
                                                              elements(from).slice_rows({row, 1}));
        });
      }
    });
  }

 protected:
  using Base::compute, Base::elements, Base::require, Base::require_shape, Base::real;

  using Base::Base;
  ~TileTransfers() = default;

  static void check_rows(IndexList rows, Index height) {
    for (Index i = 0; i < rows.size; ++i) {
      require(rows[i] >= 0 && rows[i] < height, "row ", rows[i],
              " is asked for; it must be among the view's ", height);
    }
  }

  static void check_type(DType dtype) {
    require(is_element(dtype) || is_byte(dtype) || dtype == DType::i32, "a view is of ",
            name_of(dtype), "; it must be of f32, f16, bf16, i8, u8 or i32");
  }

  template <class T>
  void begin_store(const View<T>& to, const Tile& from) {
    static_assert(!std::is_const_v<T>, "store needs a view of an array that is not const.");
    check_type(to.dtype());
    require_shape("the stored tile", from, {to.height(), to.width()});
    this->tally_.bytes += real(to.height() * to.width() * element_bytes(to.dtype()));
  }

  /// Checks that the epilogue's arrays have elements at `place`.
  template <class E>
  static void check_reach(const E& epilogue, const Place& place, int products) {
    require(epilogue.status());
    require(epilogue.products() <= products, "the epilogue reads acc2, but has only one tile");
    epilogue.for_each_operand([&](const epilogue::Operand& operand) {
      require(!operand.reduction || operand.totals != nullptr,
              "an epilogue that reduces needs the launch to be within tw::with_reductions");
      const ArrayLayout& layout = operand.array.layout();
      for (int axis = 0; axis < std::min(layout.rank(), max_rank); ++axis) {
        const Range own = axis == 0   ? place.columns
                          : axis == 1 ? place.rows
                                      : Range{tilewright::detail::nth(place.batch, axis - 2), 1};
        if (layout.extent(axis) == 1 || (own.begin >= 0 && own.end() <= layout.extent(axis)))
          continue;
        require(false, operand.name, " has shape ", layout.shape_text(),
                "; it must broadcast to the array that the tile belongs to");
      }
    });
  }

 private:
  static tile::detail::OutputSpan span_of(const Tile& own) {
    return tile::detail::OutputSpan::whole(elements(own));
  }

  static const tile::detail::OutputSpan& span_of(const View<void>& own) {
    require(Access::span(own).matrix().has_value(), "the destination must be a tile or a buffer");
    return Access::span(own);
  }

  /// Calls `function(the view's part of a matrix, those rows of the tile, ahead)` for each matrix.
  /// `ahead` is a prefetch distance in bytes, as rows may lie too far apart for the hardware to
  /// prefetch them.
  template <class T, class Function>
  static void for_each_matrix(const View<T>& view, const Tile& tile, const Function& function) {
    constexpr Index rows_ahead = 4;
    const auto& span = Access::span(view);
    const ArrayLayout& layout = span.array.layout();
    const Index ahead =
        layout.extent(1) > 2 * rows_ahead
            ? rows_ahead * layout.stride(1)
            : ceil_div(rows_ahead, std::max<Index>(layout.extent(1), 1)) * layout.stride(2);
    const Array<T> array = Access::array(view);
    span.for_each_place([&](const Place& place, Index done) {
      array.visit_numbers(place, [&](const auto& matrix) {
        function(matrix, elements(tile).slice_rows({done, place.rows.size}),
                 ahead * element_bytes(view.dtype()));
      });
    });
  }

  /// Whether transposing in registers is faster than gathering each row.
  static bool is_by_columns(const auto& matrix) {
    return matrix.row_stride() == 1 && matrix.columns() > 1 && matrix.column_stride() != 1;
  }

  TILEWRIGHT_INLINE static void prefetch_ahead(const auto& matrix, const auto& lanes, Index ahead) {
    tile::detail::prefetch_beyond<tile::detail::CacheLevel::l1>(
        matrix.address(lanes.row, lanes.column), ahead);
  }
};

}  // namespace tilewright::kernel
