#pragma once

#include "tilewright/epilogue/tree.hpp"
#include "tilewright/tile/row_span.hpp"

// What a tile program computes on: tiles in its worker's scratch memory, and views of the caller's
// arrays. A slice of either is counted from its own corner, and must lie within it.

namespace tilewright {
namespace detail {

struct TileAccess;

[[noreturn, gnu::cold]] inline void refuse_slice(Range part, Index extent, std::string_view axis) {
  throw Refusal(invalid_value("a slice asks for ", part.size, " ", axis, " from number ",
                              part.begin, ", of ", extent, "; it must lie within them"));
}

inline Range within(Range part, Index extent, std::string_view axis) {
  if (part.begin < 0 || part.size < 0 || part.size > extent - part.begin) [[unlikely]]
    refuse_slice(part, extent, axis);
  return part;
}

}  // namespace detail

/// A matrix of f32 that a Worker has made. It is a handle, so copies and slices share its elements,
/// and only the worker reads or writes them. It lasts until the end of the step or the item in
/// which it was made.
///
/// It is a leaf of an element-wise tree, in which a single row or column broadcasts.
class Tile : public epilogue::Node<Tile> {
 public:
  Tile(const Tile&) = default;

  /// Assignment could make a handle outlive its step. Use `worker.assign(tile, value)`.
  Tile& operator=(const Tile&) = delete;

  Index height() const { return elements_.rows(); }
  Index width() const { return elements_.columns(); }

  Tile rows(Range part) const {
    return {elements_.slice_rows(detail::within(part, height(), "rows")), serial_};
  }

  Tile columns(Range part) const {
    return {elements_.slice_columns(detail::within(part, width(), "columns")), serial_};
  }

  template <class Visitor>
  void for_each_operand(const Visitor& visitor) const {
    visitor(*this);
  }

  auto bind(const epilogue::Tile& /*finished*/) const {
    const RowMajor<const f32> all =
        row_major(elements_.data(), height(), width(), height() == 1 ? 0 : elements_.row_stride());
    return [all]<class Lanes>(const Lanes& lanes) TILEWRIGHT_INLINE {
      return all.columns() == 1 ? Lanes::Vector::splat(all(lanes.row, 0)) : lanes.read(all);
    };
  }

 private:
  friend struct detail::TileAccess;

  Tile(const RowMajor<f32>& elements, Index serial) : elements_(elements), serial_(serial) {}

  RowMajor<f32> elements_;

  /// Identifies its allocation in the planning pass, to catch use after free. 0 is not checked.
  Index serial_;
};

/// Some rows and columns of one of the caller's arrays. The rows of a batch are numbered on from
/// one matrix to the next. T is as in Array: it may be const, and void if known only at run time.
template <class T>
class View {
  using Erased = std::conditional_t<std::is_const_v<T>, const void, void>;

 public:
  using Value = T;

  explicit View(const Array<T>& array) : span_(tile::detail::RowSpan<Erased>::whole(array)) {}

  Index height() const { return span_.rows.size; }
  Index width() const { return span_.columns.size; }
  DType dtype() const { return span_.array.dtype(); }

  View rows(Range part) const {
    return slice(detail::within(part, height(), "rows"), {0, width()});
  }
  View columns(Range part) const {
    return slice({0, height()}, detail::within(part, width(), "columns"));
  }

  /// The rows of one matrix of the batch, such as one head's.
  View matrix(Index number) const {
    detail::within({number, 1}, span_.array.layout().batch_count(), "matrices");
    return rows({number * span_.array.rows(), span_.array.rows()});
  }

 private:
  friend struct detail::TileAccess;

  View slice(Range own_rows, Range own_columns) const {
    View part = *this;
    part.span_.rows = span_.rows.part(own_rows.begin, own_rows.size);
    part.span_.columns = span_.columns.part(own_columns.begin, own_columns.size);
    return part;
  }

  tile::detail::RowSpan<Erased> span_;
};

/// Views all of a Tensor, an Array or a contiguous container, which must outlive the view. A vector
/// is one row.
template <class Source>
auto view(Source&& source) {
  return View(detail::as_array(source));
}

/// A Tile or a View with its rows and columns swapped, for `matmul`. Nothing is copied.
template <class Original>
struct Transposed {
  Original original;

  Index height() const { return original.width(); }
  Index width() const { return original.height(); }
};

inline Transposed<Tile> transposed(const Tile& tile) { return {tile}; }

template <class T>
Transposed<View<T>> transposed(const View<T>& view) {
  return {view};
}

/// A borrowed list of row or column indices, for a gather or a scatter.
struct IndexList {
  const Index* data;
  Index size;
  Index stride;

  IndexList(const Index* first, Index count, Index step = 1)
      : data(first), size(count), stride(step) {}

  template <std::convertible_to<std::span<const Index>> Container>
  IndexList(const Container& numbers) : IndexList(std::data(numbers), std::ssize(numbers)) {}

  Index operator[](Index position) const { return data[position * stride]; }

  IndexList part(Range own) const {
    detail::within(own, size, "indices");
    return {data + own.begin * stride, own.size, stride};
  }
};

namespace detail {

/// Gives the worker access to the internals of tiles and views, which a body must not use.
struct TileAccess {
  static Tile tile(const RowMajor<f32>& elements, Index serial = 0) { return {elements, serial}; }
  static Index serial(const Tile& tile) { return tile.serial_; }
  static const RowMajor<f32>& elements(const Tile& tile) { return tile.elements_; }

  template <class T>
  static const auto& span(const View<T>& view) {
    return view.span_;
  }

  /// The whole array of a view, in the type that the view has.
  template <class T>
  static Array<T> array(const View<T>& view) {
    if constexpr (std::is_void_v<T>) {
      return view.span_.array;
    } else {
      return view.span_.array.template as<std::remove_const_t<T>>();
    }
  }
};

}  // namespace detail
}  // namespace tilewright
