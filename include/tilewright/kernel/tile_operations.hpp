#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/core/overlap.hpp"
#include "tilewright/epilogue/functions.hpp"
#include "tilewright/kernel/prices.hpp"
#include "tilewright/kernel/worker_memory.hpp"
#include "tilewright/tile/multiply_tiles.hpp"
#include "tilewright/tile/reduce.hpp"
#include "tilewright/tile/select.hpp"
#include "tilewright/tile/softmax.hpp"
#include "tilewright/tile/solve.hpp"
#include "tilewright/tile/transpose.hpp"

namespace tilewright::kernel {

/// The operations of a Worker that compute on tiles alone. Wherever one takes a `value`, that is a
/// Tile or a tree of them. Its shape is that to which its leaves broadcast.
template <class TargetList>
class TileOperations : public WorkerMemory {
  using Softmax = tile::detail::SoftmaxRows;
  static constexpr f32 infinity = std::numeric_limits<f32>::infinity();

 public:
  using WorkerMemory::state;
  using WorkerMemory::tile;

  /// A new tile, with every element `initial`.
  Tile tile(Index rows, Index columns, f32 initial) {
    const Tile result = tile(rows, columns);
    assign(result, initial);
    return result;
  }

  /// Returns a state, which is filled with `initial` unless the item continues.
  Tile state(Index rows, Index columns, f32 initial) {
    const Tile result = state(rows, columns);
    if (!continues_) assign(result, initial);
    return result;
  }

  /// A new tile that holds `value`.
  template <epilogue::Tree Value>
  Tile evaluate(const Value& value) {
    const Shape shape = shape_of(value);
    const Tile result = tile(shape.rows, shape.columns);
    assign(result, value);
    return result;
  }

  /// Overwrites `to` with a value or a number that broadcasts to it. The value may read `to`
  /// itself, but no other tile that overlaps it.
  template <epilogue::Term Value>
  void assign(const Tile& to, const Value& value) {
    const auto tree = epilogue::as_tree(value);
    if (pass_ == detail::Pass::plan) check_assignment(to, tree);
    compute({to.height(), to.width()}, [&]<class Target>(Target) {
      tile::generate<Target>(elements(to), bound(tree, {to.height(), to.width()}));
    });
  }

  /// Reduces each row, and returns one column. `combine` is an associative and commutative function
  /// of two vectors, such as `tw::add`, and `identity` changes nothing under it.
  template <epilogue::Tree Value, class Combine>
  Tile row_reduce(const Value& value, const Combine& combine, f32 identity) {
    const Shape shape = shape_of(value);
    const Tile result = tile(shape.rows, 1);
    compute(shape, [&]<class Target>(Target) {
      tile::reduce_rows<Target>(elements(result), shape.columns, bound(value, shape), combine,
                                identity);
    });
    return result;
  }

  /// Reduces each column from the top down, and returns one row.
  template <epilogue::Tree Value, class Combine>
  Tile column_reduce(const Value& value, const Combine& combine, f32 identity) {
    return scan_into(tile(1, shape_of(value).columns, identity), value, combine, identity);
  }

  /// Returns a tile of the same shape, in which each element is combined with all those above it.
  template <epilogue::Tree Value, class Combine>
  Tile column_scan(const Value& value, const Combine& combine, f32 identity) {
    const Shape shape = shape_of(value);
    return scan_into(tile(shape.rows, shape.columns), value, combine, identity);
  }

  /// Returns a tile of the same shape, in which each element is combined with all to its left.
  template <epilogue::Tree Value, class Combine>
  Tile row_scan(const Value& value, const Combine& combine, f32 identity) {
    return transpose(column_scan(transpose(as_tile(value)), combine, identity));
  }

  // A row or column with a NaN gives NaN.
  Tile row_sum(const epilogue::Tree auto& value) { return row_reduce(value, tile::Sum{}, 0); }
  Tile row_max(const epilogue::Tree auto& value) { return row_reduce(value, maximum, -infinity); }
  Tile row_cumsum(const epilogue::Tree auto& value) { return row_scan(value, add, 0); }
  Tile column_sum(const epilogue::Tree auto& value) { return column_reduce(value, add, 0); }
  Tile column_max(const epilogue::Tree auto& value) {
    return column_reduce(value, maximum, -infinity);
  }
  Tile column_cumsum(const epilogue::Tree auto& value) { return column_scan(value, add, 0); }

  /// A transposed copy.
  Tile transpose(const Tile& from) {
    require_live(from);
    const Tile result = tile(from.width(), from.height());
    compute({from.height(), from.width()}, [&]<class Target>(Target) {
      tile::transpose<Target>(RowMajor<const f32>(elements(from)), elements(result));
    });
    return result;
  }

  /// Replaces `b` by the x for which lower × x = b. Nothing above the diagonal is read.
  void solve_lower(const Tile& lower, const Tile& b, Diagonal diagonal = Diagonal::stored) {
    require_shape("solve_lower's matrix", lower, {b.height(), b.height()});
    require_live(b);
    require(!overlap(lower, b), "solve_lower's matrix overlaps b");
    tally_.operations += real(b.height()) * real(b.height()) * real(b.width());
    compute({b.height() * b.height() / 8, b.width()}, [&]<class Target>(Target) {
      tile::solve_lower<Target>(elements(lower), elements(b), diagonal);
    });
  }

  /// Returns one column, with element `columns[row] - first` of each row, or 0 if out of range.
  Tile gather_columns(const Tile& from, IndexList columns, Index first = 0) {
    require_live(from);
    require(columns.size == from.height(), "gather_columns is given ", columns.size,
            " indices; it needs one for each of the ", from.height(), " rows");
    const Tile result = tile(from.height(), 1);
    for (Index row = 0; is_running() && row < from.height(); ++row) {
      const bool is_there = columns[row] >= first && columns[row] - first < from.width();
      elements(result)(row, 0) = is_there ? elements(from)(row, columns[row] - first) : 0;
    }
    return result;
  }

  /// Updates each row of `values` to the largest among itself and that row of `candidates`,
  /// unsorted, and keeps their labels in `labels`. Start with values of -∞ and labels of +∞. NaN
  /// ranks above every number, and of equal values the lower label is kept.
  ///
  /// `candidate_labels` is a Tile of the candidates' shape; or an Index, from which the columns are
  /// numbered. Labels are f32, and so exact up to 2^24.
  template <class Labels>
  void keep_largest(const Tile& values, const Tile& labels, const Tile& candidates,
                    const Labels& candidate_labels) {
    const Shape shape{values.height(), candidates.width()};
    require_live(values);
    require_shape("the tile of labels", labels, {values.height(), values.width()});
    require_shape("the tile of candidates", candidates, shape);
    if constexpr (std::same_as<Labels, Tile>)
      require_shape("the tile of the candidates' labels", candidate_labels, shape);
    compute(shape, [&]<class Target>(Target) {
      for (Index row = 0; row < values.height(); ++row) {
        const auto label = [&](Index column) {
          if constexpr (std::same_as<Labels, Tile>) {
            return elements(candidate_labels)(row, column);
          } else {
            return static_cast<f32>(candidate_labels + column);
          }
        };
        largest(values, labels, row)
            .template offer<Target>(elements(candidates).slice_rows({row, 1}), label);
      }
    });
  }

  /// Sorts what `keep_largest` has kept into descending order. No more candidates may follow.
  void sort_largest(const Tile& values, const Tile& labels) {
    require_live(values);
    require_shape("the tile of labels", labels, {values.height(), values.width()});
    for (Index row = 0; is_running() && row < values.height(); ++row)
      largest(values, labels, row).sort();
  }

  // The steps of an OnlineSoftmax, which describes them and their state.

  void softmax_clear(const Tile& state) {
    call([](auto /*target*/, const RowMajor<f32>& own) { Softmax{own}.clear(); }, state);
  }

  void softmax_update(const Tile& state, const Tile& scores) {
    require_shape("the tile of scores", scores, {state.height(), scores.width()});
    call([]<class Target>(Target, const RowMajor<f32>& given,
                          const RowMajor<f32>& own) { Softmax{own}.update<Target>(given); },
         scores, state);
  }

  void softmax_merge(const Tile& state, const Tile& other) {
    require_shape("the other softmax", other, {state.height(), state.width()});
    call([]<class Target>(Target, const RowMajor<f32>& own,
                          const RowMajor<f32>& theirs) { Softmax{own}.merge<Target>({theirs}); },
         state, other);
  }

  Tile softmax_means(const Tile& state) {
    const Tile means = tile(state.height(), state.width() - 2);
    call([]<class Target>(Target, const RowMajor<f32>& out,
                          const RowMajor<f32>& own) { Softmax{own}.write_means<Target>(out); },
         means, state);
    return means;
  }

  /// Calls a tile-level routine of your own, as `routine(target, elements...)`, with a
  /// RowMajor<f32> for each tile, and a Matrix for each View. It is called only when the launch
  /// runs, and is priced as one pass over the first.
  void call(const auto& routine, const Tile& first, const auto&... more) {
    (check_operand(first), ..., check_operand(more));
    compute({first.height(), first.width()},
            [&](auto target) { routine(target, elements(first), elements(more)...); });
  }

 protected:
  struct Shape {
    Index rows;
    Index columns;
  };

  TileOperations(detail::Pass pass, Isa isa) : WorkerMemory(pass), isa_(isa) {
    TargetList::dispatch(isa, [&]<class Target>(Target) { lanes_ = Target::Vector::lanes; });
  }
  ~TileOperations() = default;

  static constexpr double real(Index value) { return tilewright::detail::real(value); }

  static const RowMajor<f32>& elements(const Tile& tile) {
    return tilewright::detail::TileAccess::elements(tile);
  }

  /// Requires a view within one matrix.
  template <class T>
  static Matrix<T> elements(const View<T>& view) {
    static_assert(!std::is_void_v<T>, "A routine takes only views whose type is known.");
    return tilewright::detail::TileAccess::span(view).matrix()->template at<std::remove_const_t<T>>(
        {{}, {0, view.height()}, {0, view.width()}});
  }

  /// Adds the cost of a pass over `shape`, and calls `function(target)` if the launch is running.
  template <class Function>
  void compute(Shape shape, const Function& function, std::optional<Phase> phase = std::nullopt) {
    tally_.cycles += tilewright::detail::pass_cycles(shape.rows, shape.columns);
    if (!is_running()) return;
    tracer_.enter(phase.value_or(phase_));
    tilewright::detail::on_target<TargetList>(isa_, function);
    tilewright::detail::poll_interrupt(shape.rows * shape.columns);
  }

  template <epilogue::Tree Value>
  Tile as_tile(const Value& value) {
    if constexpr (std::same_as<Value, Tile>) {
      return value;
    } else {
      return evaluate(value);
    }
  }

  template <class Given>
  void require_shape(std::string_view name, const Given& given, Shape shape) const {
    if constexpr (std::same_as<Given, Tile>) require_live(given);
    require(given.height() == shape.rows && given.width() == shape.columns, name, " is ",
            given.height(), "x", given.width(), "; it must be ", shape.rows, "x", shape.columns);
  }

  static bool overlap(const Tile& first, const Tile& second) {
    const auto end = [](const Tile& own) { return elements(own).address(own.height(), 0); };
    if (end(first) <= elements(second).data() || end(second) <= elements(first).data())
      return false;
    return tilewright::detail::may_overlap(elements(first), elements(second));
  }

  /// Sets `sums` to a × b, or adds that if `adds`. a's columns must be as many as b's rows.
  void multiply_tiles(const Tile& sums, const Tile& a, const Tile& b, bool adds) {
    require_shape("the tile of sums", sums, {a.height(), b.width()});
    if (pass_ == detail::Pass::plan) {
      (require_live(a), require_live(b));
      require(!overlap(sums, a), "the tile of sums overlaps a");
      require(!overlap(sums, b), "the tile of sums overlaps b");
    }
    if (b.height() == 0) return adds ? void() : assign(sums, 0);
    compute(
        {},
        [&]<class Target>(Target) {
          tile::multiply_tiles<Target>(elements(a), elements(b), elements(sums), adds, ahead_);
        },
        Phase::multiply);
    count_products(a.height() * b.height() * b.width());
  }

  /// Adds multiply-adds that have just been done, or asked about, to the costs and the trace.
  void count_products(Index products) {
    tally_.cycles += tilewright::detail::multiply_cycles(real(products), lanes_);
    tally_.operations += 2 * real(products);
    tracer_.count(2 * products);
    tilewright::detail::poll_interrupt(products);
  }

  template <class Value>
  Shape shape_of(const Value& value) const {
    require(value.products() == 0, "a tile program has no tw::acc; use the tile from `matmul`");
    Shape shape{1, 1};
    value.for_each_operand([&]<class Leaf>(const Leaf& leaf) {
      static_assert(std::same_as<Leaf, Tile>,
                    "A tile program's trees read only tiles; use worker.load and worker.store.");
      require_live(leaf);
      const Shape before = shape;
      if (shape.rows == 1) shape.rows = leaf.height();
      if (shape.columns == 1) shape.columns = leaf.width();
      require((leaf.height() == shape.rows || leaf.height() == 1) &&
                  (leaf.width() == shape.columns || leaf.width() == 1),
              "tiles of ", before.rows, "x", before.columns, " and ", leaf.height(), "x",
              leaf.width(), " are in one expression; each size must be the same, or 1");
    });
    return shape;
  }

  template <class Value>
  void check_assignment(const Tile& to, const Value& value) const {
    require_live(to);
    const auto [rows, columns] = shape_of(value);
    require((rows == to.height() || rows == 1) && (columns == to.width() || columns == 1),
            "a value of ", rows, "x", columns, " is assigned to a tile of ", to.height(), "x",
            to.width(), "; each size must be the same, or 1");
    value.for_each_operand([&](const Tile& leaf) {
      const bool is_same = elements(leaf).data() == elements(to).data() &&
                           leaf.height() == to.height() && leaf.width() == to.width();
      require(is_same || !overlap(leaf, to),
              "a value reads other elements of the tile that it is assigned to; evaluate it first");
    });
  }

  Isa isa_;
  Index lanes_ = 1;
  tile::Lookahead ahead_;  ///< What the next product of tiles is to prefetch.

 private:
  void check_operand(const Tile& own) const { require_live(own); }

  template <class T>
  static void check_operand(const View<T>& view) {
    require(tilewright::detail::TileAccess::span(view).matrix().has_value(),
            "the rows of a routine's view are not evenly spaced in memory; load it first");
  }

  template <class Value>
  static auto bound(const Value& value, Shape shape) {
    return value.bind({{}, {{}, {0, shape.rows}, {0, shape.columns}}});
  }

  template <class Value, class Combine>
  Tile scan_into(const Tile& result, const Value& value, const Combine& combine, f32 identity) {
    const Shape shape = shape_of(value);
    compute(shape, [&]<class Target>(Target) {
      tile::scan_columns<Target>(elements(result), shape.rows, bound(value, shape), combine,
                                 identity);
    });
    return result;
  }

  static tile::Largest largest(const Tile& values, const Tile& labels, Index row) {
    return {elements(values).address(row, 0), elements(labels).address(row, 0), values.width()};
  }
};

}  // namespace tilewright::kernel
