#pragma once

#include "tilewright/aicore/launch/tile_values.hpp"
#include "tilewright/kernel/online_softmax.hpp"

namespace tilewright::aicore::detail {

/// The operations of a chip's worker that the vector cores do. Each has the contract of the CPU's,
/// in kernel/tile_operations.hpp or kernel/tile_transfers.hpp.
class VectorOperations : public TileValues {
  using Access = tilewright::detail::TileAccess;
  static constexpr f32 infinity = std::numeric_limits<f32>::infinity();

 public:
  using TileValues::state, TileValues::tile;

  Handle tile(Index rows, Index columns, f32 initial) {
    return filled(tile(rows, columns), initial);
  }

  Handle state(Index rows, Index columns, f32 initial) {
    return continues_ ? state(rows, columns) : filled(state(rows, columns), initial);
  }

  template <epilogue::Tree Value>
  Handle evaluate(const Value& value) {
    const Shape shape = shape_of(value);
    return filled(tile(shape.rows, shape.columns), value);
  }

  template <epilogue::Term Value>
  void assign(const Handle& to, const Value& value) {
    const auto tree = epilogue::as_tree(value);
    check_assignment(to, tree);
    std::vector<Handle> leaves;
    const Formula formula = formula_of(tree, leaves);
    assign_formula(to, formula, leaves);
  }

  template <class Combine>
  Handle row_reduce(const epilogue::Tree auto& value, const Combine& combine, f32 identity) {
    return reduce_rows(as_tile(value), keep(row_reduction("reduce rows", combine, identity)),
                       identity);
  }

  template <class Combine>
  Handle column_reduce(const epilogue::Tree auto& value, const Combine& combine, f32 identity) {
    return reduce_columns("reduce columns", as_tile(value), combine, identity);
  }

  template <class Combine>
  Handle column_scan(const epilogue::Tree auto& value, const Combine& combine, f32 identity) {
    const Handle from = as_tile(value);
    return scan(tile(from.height(), from.width()), from,
                detail::column_scan("scan", combine, identity));
  }

  Handle row_scan(const epilogue::Tree auto& value, const auto& combine, f32 identity) {
    return transpose(column_scan(transpose(as_tile(value)), combine, identity));
  }

  Handle row_sum(const epilogue::Tree auto& value) {
    static const VectorOperation operation = row_reduction("row sum", tile::Sum{}, 0);
    return reduce_rows(as_tile(value), operation, 0);
  }

  Handle row_max(const epilogue::Tree auto& value) {
    static const VectorOperation operation = row_reduction("row max", maximum, -infinity);
    return reduce_rows(as_tile(value), operation, -infinity);
  }

  Handle row_cumsum(const epilogue::Tree auto& value) { return row_scan(value, add, 0); }
  Handle column_sum(const epilogue::Tree auto& value) {
    return reduce_columns("column sum", as_tile(value), add, 0);
  }
  Handle column_max(const epilogue::Tree auto& value) {
    return reduce_columns("column max", as_tile(value), maximum, -infinity);
  }
  Handle column_cumsum(const epilogue::Tree auto& value) { return column_scan(value, add, 0); }

  Handle transpose(const Handle& from) {
    static const VectorOperation operation{"transpose", {}, [](Values values, Index /*first*/) {
                                             tile::transpose<arch::Portable>(
                                                 RowMajor<const f32>(values[1]), values[0]);
                                           }};
    const Handle result = tile(from.width(), from.height());
    const Operand input = read(from).cut_along(Cut::columns);
    add_node(&operation, write(result), {input});
    return result;
  }

  /// It is timed as one multiply-add of a row for each element below the diagonal.
  void solve_lower(const Handle& lower, const Handle& b, Diagonal diagonal = Diagonal::stored) {
    Checker::solve_lower(lower, b, diagonal);
    const auto rows = static_cast<int>(b.height());
    const auto compute = [diagonal](Values values, Index /*first*/) {
      tile::solve_lower<arch::Portable>(values[1], values[0], diagonal);
    };
    const Operand matrix = read(lower).cut_along(Cut::none);
    add_node(&keep({"solve", {rows, rows}, compute}), write(b, true).cut_along(Cut::columns),
             {matrix});
  }

  /// The host knows the indices, as it does a launch's tiling.
  Handle gather_columns(const Handle& from, IndexList columns, Index first = 0) {
    const Handle result = adopt(Checker::gather_columns(from, columns, first));
    if (from.width() == 0) return filled(result, 0);
    std::vector<Index> chosen;
    for (Index row = 0; row < columns.size; ++row) chosen.push_back(columns[row] - first);
    const auto compute = [chosen](Values values, Index top) {
      for (Index row = 0; row < values[0].rows(); ++row) {
        const Index column = nth(chosen, top + row);
        values[0](row, 0) =
            column >= 0 && column < values[1].columns() ? values[1](row, column) : 0;
      }
    };
    return compute_rows(keep({"gather", {}, compute}), result, from);
  }

  template <class Labels>
  void keep_largest(const Handle& values, const Handle& labels, const Handle& candidates,
                    const Labels& candidate_labels) {
    Checker::keep_largest(values, labels, candidates, candidate_labels);
    static const VectorOperation operation{
        "keep largest", sorting, [](Values own, Index /*first*/) {
          for (Index row = 0; row < own[0].rows(); ++row) {
            largest(own, row).offer<arch::Portable>(
                own[2].slice_rows({row, 1}), [&](Index column) { return own[3](row, column); });
          }
        }};
    if (candidates.width() == 0) return;
    if constexpr (std::same_as<Labels, Handle>) {
      const std::array inputs{read(candidates), read(candidate_labels)};
      add_node(&operation, write(values, true), {write(labels, true), inputs[0], inputs[1]});
    } else {
      keep_largest(
          values, labels, candidates,
          filled(tile(candidates.height(), candidates.width()), column_index + candidate_labels));
    }
  }

  void sort_largest(const Handle& values, const Handle& labels) {
    Checker::sort_largest(values, labels);
    static const VectorOperation operation{"sort", sorting, [](Values own, Index /*first*/) {
                                             for (Index row = 0; row < own[0].rows(); ++row)
                                               largest(own, row).sort();
                                           }};
    add_node(&operation, write(values, true), {write(labels, true)});
  }

  // The steps of an OnlineSoftmax. The sums are rescaled last, so that the weights do not wait for
  // the product that is still being added to them.

  void softmax_clear(const Handle& state) {
    const auto heading = under_heading("Clear the softmax");
    assign(state, 0);
    assign(labelled_softmax(state).largest(), -infinity);
  }

  void softmax_update(const Handle& state, const Handle& scores) {
    require_shape("the tile of scores", scores, {state.height(), scores.width()});
    const OnlineSoftmax own = labelled_softmax(state);
    labelled("scores", scores);
    const auto heading = under_heading("Turn scores into weights");
    const Handle top = labelled("top", evaluate(maximum(own.largest(), row_max(scores))));
    const Handle shift = finite(top);
    const Handle factor = labelled("factor", evaluate(exp(own.largest() - shift)));
    assign(scores, exp(scores - shift));
    labelled("weights", scores);
    assign(own.total(), own.total() * factor + row_sum(scores));
    assign(own.largest(), top);
    const auto last = under_heading("Rescale the sums");
    assign(own.sums(), own.sums() * factor);
  }

  void softmax_merge(const Handle& state, const Handle& other) {
    require_shape("the other softmax", other, {state.height(), state.width()});
    const OnlineSoftmax own = labelled_softmax(state);
    const OnlineSoftmax theirs = labelled_softmax(other);
    const auto heading = under_heading("Merge two softmaxes");
    const Handle top = labelled("top", evaluate(maximum(own.largest(), theirs.largest())));
    const Handle shift = finite(top);
    const Handle first = evaluate(exp(own.largest() - shift));
    const Handle second = evaluate(exp(theirs.largest() - shift));
    assign(own.total(), own.total() * first + theirs.total() * second);
    assign(own.sums(), own.sums() * first + theirs.sums() * second);
    assign(own.largest(), top);
  }

  Handle softmax_means(const Handle& state) {
    const OnlineSoftmax own(state);
    const Handle inverse = [&] {
      const auto heading = under_heading("Invert the totals");
      return labelled("inverse", evaluate(where(own.total(), 1 / own.total(), 0)));
    }();
    return labelled("means", evaluate(own.sums() * inverse));
  }

  void call(const auto& /*routine*/, const auto&... /*operands*/) {
    require(false, "worker.call runs CPU code, which a chip cannot; use the other operations");
  }

  template <class T>
  Handle load(const View<T>& from) {
    const Handle result = tile(from.height(), from.width());
    load_into(result, from);
    return result;
  }

  template <class T>
  void load_into(const Handle& to, const View<T>& from, f32 factor = 1) {
    require_shape("the tile that is loaded", to, {from.height(), from.width()});
    const Operand source = operand_of(from, false);
    add_copy(write(to), source);
    if (factor != 1) assign(to, to * factor);
  }

  /// The pipes run ahead without being told.
  void prefetch(const auto& /*view*/) {}

  template <class T>
  Handle gather(const View<T>& from, IndexList rows) {
    check_rows(rows, from.height());
    const Handle result = tile(rows.size, from.width());
    add_copy(write(result), external(from, runs_of(rows), false));
    return result;
  }

  template <class T, epilogue::Tree Value>
  void store(const View<T>& to, const Value& value) {
    static_assert(!std::is_const_v<T>, "store needs a view of an array that is not const.");
    const Handle from = as_tile(value);
    require_shape("the stored tile", from, {to.height(), to.width()});
    const Operand source = read(from);
    add_copy(operand_of(to, true), source);
  }

  template <class T>
  void store(const View<T>& to, f32 value) {
    add_copy(operand_of(to, true), number(value));
  }

  template <class T, Epilogue E>
  void store(const View<T>& to, const Handle& sums, const E& epilogue) {
    begin_store(to, sums);
    Access::span(to).for_each_place(
        [&](const Place& place, Index) { check_reach(epilogue, place, 1); });
    std::vector<Handle> none;
    store_through(to, sums, sums, formula_of(epilogue, none));
  }

  template <class To, Epilogue E>
  void apply(const To& to, const Handle& first, const Handle& second, const Place& place,
             const E& epilogue) {
    Checker::apply(to, first, second, place, epilogue);
    if (to.height() == 0 || to.width() == 0) return;
    std::vector<Handle> none;
    const Operand result =
        apply_formula(formula_of(epilogue, none), std::array{read(first), read(second)}, place);
    if constexpr (std::same_as<To, Handle>) {
      add_copy(write(to), result);
    } else {
      add_copy(operand_of(to, true), result);
    }
  }

  template <class T, epilogue::Tree Value>
  void scatter(const View<T>& to, IndexList rows, const Value& value) {
    check_rows(rows, to.height());
    store_runs(to, runs_of(rows), as_tile(value));
  }

  void scatter_add(const View<f32>& to, IndexList rows, const Handle& from, const Handle& factors) {
    Checker::scatter_add(to, rows, from, factors);
    const Operand terms = read(evaluate(from * factors));
    add_node(nullptr, external(to, runs_of(rows), true), {terms}, true);
  }

  // Only a chip's worker has the rest.

  /// Writes a tile to runs of a view's rows.
  template <class T>
  void store_runs(const View<T>& to, std::vector<Range> runs, const Handle& from) {
    const Operand target = external(to, std::move(runs), true);
    require_shape("the scattered tile", from, {target.rows.size, to.width()});
    add_copy(target, read(from));
  }

  /// Writes two products through a formula, which sees them `matrices` further along the batch.
  template <class T>
  void store_through(const View<T>& to, const Handle& first, const Handle& second,
                     const Formula& formula, Index matrices = 0) {
    if (formula.is_identity()) return store(to, first);
    if (to.width() == 0) return;
    Access::span(to).for_each_place([&](Place place, Index done) {
      const Range rows{done, place.rows.size};
      place.batch[0] += matrices;
      const Operand result = apply_formula(
          formula, std::array{read(first.rows(rows)), read(second.rows(rows))}, place);
      add_copy(operand_of(to.rows(rows), true), result);
    });
  }

  /// Copies from one view to another of its shape, through UB.
  void move(const View<const void>& from, const View<void>& to) {
    const Operand source = operand_of(from, false);
    add_copy(operand_of(to, true), source);
  }

  /// A column of numbers that the host knows.
  Handle constants(std::vector<f32> numbers) {
    const Handle result = tile(std::ssize(numbers), 1);
    if (arrays_.are_emitted() && !numbers.empty()) {
      add_copy(write(result), in_global_memory(numbers, true));
      return result;
    }
    const auto compute = [numbers = std::move(numbers)](Values values, Index first) {
      std::copy_n(numbers.begin() + first, values[0].rows(), values[0].data());
    };
    add_node(&keep({"constants", {}, compute}), write(result), {});
    return result;
  }

  /// Overwrites `result` by an operation that takes each row by itself, and returns it.
  Handle compute_rows(const VectorOperation& operation, const Handle& result,
                      const std::same_as<Handle> auto&... inputs) {
    const std::initializer_list<Operand> operands{read(inputs)...};
    add_node(&operation, write(result), operands);
    return result;
  }

 protected:
  using TileValues::TileValues;

  template <epilogue::Tree Value>
  Handle as_tile(const Value& value) {
    if constexpr (std::same_as<Value, Handle>) {
      return value;
    } else {
      return evaluate(value);
    }
  }

 private:
  /// A sort of blocks of 32, and merges of those.
  static constexpr VectorCost sorting{8, 32};

  static tile::Largest largest(Values own, Index row) {
    return {own[0].address(row, 0), own[1].address(row, 0), own[0].columns()};
  }

  Handle filled(const Handle& to, const auto& value) {
    assign(to, value);
    return to;
  }

  /// A row that has seen no score has a maximum of -∞, which must not be subtracted.
  Handle finite(const Handle& top) {
    return labelled("shift", evaluate(maximum(top, std::numeric_limits<f32>::lowest())));
  }

  OnlineSoftmax labelled_softmax(const Handle& state) {
    const OnlineSoftmax own(state);
    labelled("sums", own.sums());
    labelled("largest", own.largest());
    labelled("total", own.total());
    return own;
  }

  void assign_formula(const Handle& to, const Formula& formula, std::span<const Handle> leaves) {
    if (to.height() == 0 || to.width() == 0) return;
    std::vector<Operand> inputs;
    for (const Handle& leaf : leaves) inputs.push_back(read(leaf));
    apply_formula(formula, inputs, {{}, {0, to.height()}, {0, to.width()}}, &to);
  }

  Handle reduce_rows(const Handle& from, const VectorOperation& operation, f32 identity) {
    if (from.width() == 0) return tile(from.height(), 1, identity);
    return compute_rows(operation, tile(from.height(), 1), from);
  }

  Handle reduce_columns(const char* name, const Handle& from, const auto& combine, f32 identity) {
    if (from.height() == 0) return tile(1, from.width(), identity);
    return scan(tile(1, from.width()), from, detail::column_scan(name, combine, identity));
  }

  Handle scan(const Handle& result, const Handle& from, VectorOperation operation) {
    const Operand input = read(from).cut_along(Cut::columns);
    add_node(&keep(std::move(operation)), write(result).cut_along(Cut::columns), {input});
    return result;
  }
};

}  // namespace tilewright::aicore::detail
