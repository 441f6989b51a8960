#pragma once

#include "tilewright/arch/cache_control.hpp"
#include "tilewright/block/page_readers.hpp"
#include "tilewright/tile/row.hpp"

namespace tilewright::block::detail {

/// Multiplies by the rows that a PageReader has loaded, and handles what all readers share: the
/// rows' scales, and zeros in A that must mask a row of B.
template <class Target>
class PageProducts {
  using V = typename Target::Vector;

 public:
  /// Everything is borrowed.
  PageProducts(PageReader& reader, const PageScratch& scratch, const PagedRows& loaded)
      : reader_(reader), scratch_(scratch), loaded_(loaded) {}

  void load(const PagedRows& next) const {
    loaded_.values.is_scattered(loaded_.rows) ? reader_.load(collected(), {})
                                              : reader_.load(loaded_, next);
    if (!loaded_.has_scales()) return;
    with_element(loaded_.scales.dtype, [&]<class T>(T) {
      // Without this prefetch, the next copy would stall for a tenth of the time.
      next.scales.for_each_run<T>(next.rows, [](const Matrix<const T>& run, Index /*first*/) {
        for (Index row = 0; row < run.rows(); row += cache_line_bytes / bytes_of<T>)
          arch::prefetch_for_later(run.address(row, 0));
      });
      loaded_.scales.for_each_run<T>(loaded_.rows, [&](const Matrix<const T>& run, Index first) {
        // A run is a page's few scales, for which a tile's copy would take longer to set up.
        f32* const to = scratch_.scales.address(0, first);
        if (std::same_as<T, f32> && run.row_stride() == 1) {
          std::memcpy(to, run.data(), static_cast<std::size_t>(run.rows()) * sizeof(f32));
          return;
        }
        tile::copy<Target>(Matrix<const T>(run.transposed()), row_major(to, 1, run.rows()));
      });
    });
  }

  /// sums = a × (the part)ᵀ. Any further columns of `sums` may be overwritten.
  void multiply_transposed(const RowMajor<const f32>& a, Range part,
                           const RowMajor<f32>& sums) const {
    reader_.multiply(a, part, sums, tile::Update::overwrite);
    if (!loaded_.has_scales()) return;
    const RowMajor<f32> own = sums.slice_columns({0, part.size});
    tile::generate<Target>(own,
                           [own, scales = scales_of(part)](const auto& lanes)
                               TILEWRIGHT_INLINE { return lanes.read(own) * lanes.read(scales); });
  }

  /// sums = a × the part, or sums += that. With `skips_zeros`, a zero of `a` hides its row of the
  /// part, even if that is NaN.
  void multiply(RowMajor<const f32> a, Range part, const RowMajor<f32>& sums, bool adds,
                bool skips_zeros) const {
    if (loaded_.has_scales()) a = scaled(a, part);
    // An atom that takes pairs of rows reads one row too many if their number is odd.
    const bool repairs = skips_zeros || part.size % 2 != 0;
    // With `in_order`, the product is summed from zero and only then added to the sums.
    const bool apart = adds && (repairs || scratch_.in_order);
    const RowMajor<f32> product = apart ? scratch_.product.slice_rows({0, a.rows()}) : sums;
    reader_.multiply(a, part, product,
                     adds && !apart ? tile::Update::accumulate : tile::Update::overwrite);
    if (repairs && holds_nan(product)) repair(a, part, product, skips_zeros);
    if (!apart) return;
    tile::generate<Target>(sums, [sums, product](const auto& lanes) TILEWRIGHT_INLINE {
      return lanes.read(product) + lanes.read(sums);
    });
  }

 private:
  /// Copies the loaded rows into one page. A reader would spend longer on setting up each row's
  /// run.
  PagedRows collected() const {
    constexpr Index rows_ahead = 8;
    static constexpr Index only_page = 0;
    const PagedMatrix& from = loaded_.values;
    const Range rows = loaded_.rows;
    const auto row_at = [&, pages = from.layout.mode<0>().outer](Index number) {
      return tile::InputRow(static_cast<const std::byte*>(from.data) +
                                pages(rows.begin + number) * element_bytes(from.dtype),
                            from.dtype, from.layout.mode<1>());
    };
    const Index bytes = from.columns() * element_bytes(from.dtype);
    for (Index row = -rows_ahead; row < rows.size; ++row) {
      if (row + rows_ahead < rows.size) row_at(row + rows_ahead).prefetch();
      if (row >= 0)
        std::memcpy(scratch_.collected + row * bytes, row_at(row).address(0),
                    static_cast<std::size_t>(bytes));
    }
    const Layout layout(nest(mode(rows.size, from.columns()), Indexed{&only_page, 1, 1, 0}),
                        from.layout.mode<1>());
    return {{scratch_.collected, from.dtype, layout}, {}, {0, rows.size}};
  }

  /// Returns the part's scales as one row that broadcasts to every row.
  RowMajor<const f32> scales_of(Range part) const {
    return row_major(scratch_.scales.address(0, part.begin), 1, part.size, 0);
  }

  /// Returns `a` times the scales. A zero stays zero, even if its scale is not finite.
  RowMajor<const f32> scaled(const RowMajor<const f32>& a, Range part) const {
    const RowMajor<f32> copy = scratch_.scaled.slice({0, a.rows()}, {0, part.size});
    tile::generate<Target>(copy,
                           [a, scales = scales_of(part)](const auto& lanes) TILEWRIGHT_INLINE {
                             const V x = lanes.read(a);
                             return if_equal(x, V::splat(0), x, x * lanes.read(scales));
                           });
    return copy;
  }

  static bool holds_nan(const RowMajor<const f32>& matrix) {
    f32 total = 0;
    Target::enter([&total, matrix]() TILEWRIGHT_INLINE {
      V sum = V::splat(0);
      for (Index row = 0; row < matrix.rows(); ++row) {
        V own = V::splat(0);
        tile::for_each_in_row<V>(row, {0, matrix.columns()},
                                 [&](const auto& lanes)
                                     TILEWRIGHT_INLINE { own = own + lanes.read(matrix); });
        sum = sum + own;
      }
      total = sum_lanes(sum);
    });
    return std::isnan(total);
  }

  /// Recomputes each row that holds a NaN, leaving out the masked rows and any past the part.
  [[gnu::noinline]] void repair(const RowMajor<const f32>& a, Range part,
                                const RowMajor<f32>& product, bool skips_zeros) const {
    const PagedMatrix& values = loaded_.values;
    for (Index row = 0; row < a.rows(); ++row) {
      const RowMajor<f32> sums = product.slice_rows({row, 1});
      if (!holds_nan(sums) || holds_nan(a.slice_rows({row, 1}))) continue;
      std::fill_n(sums.data(), sums.columns(), 0.0F);
      for (Index i = 0; i < part.size; ++i) {
        if (skips_zeros && a(row, i) == 0) continue;
        const Index offset = values.layout(loaded_.rows.begin + part.begin + i, 0);
        const tile::InputRow stored(
            static_cast<const std::byte*>(values.data) + offset * element_bytes(values.dtype),
            values.dtype, values.layout.mode<1>());
        const auto floats = stored.floats<Target>({0, sums.columns()}, scratch_.gathered.data());
        Target::enter(
            [&]() TILEWRIGHT_INLINE { tile::detail::add_multiple<V>(sums, a(row, i), floats); });
      }
    }
  }

  PageReader& reader_;
  const PageScratch& scratch_;
  const PagedRows& loaded_;
};

}  // namespace tilewright::block::detail
