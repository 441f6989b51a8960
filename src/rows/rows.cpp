#include "tilewright/ops/rows.hpp"

#include "row_work.hpp"
#include "tilewright/epilogue/checks.hpp"
#include "tilewright/epilogue/program_evaluation.hpp"

namespace tilewright::ops {
namespace {

/// Copies a row for each id, which numbers a row of `to` if `scatters`, and otherwise of `from`.
Status copy_rows(const AnyArray& from, std::span<const Index> ids, const AnyOutput& to,
                 bool scatters, const Context& context) {
  using tilewright::detail::check_matrix;
  const Index count = std::ssize(ids);
  TILEWRIGHT_TRY(check_matrix("from", from, scatters ? count : from.rows(), from.columns()));
  TILEWRIGHT_TRY(check_matrix("to", to, scatters ? to.rows() : count, from.columns()));
  TILEWRIGHT_TRY(tilewright::detail::check_output("to", to, {{"from", from}}));
  TILEWRIGHT_TRY(detail::check_indices([&] { return GraphArrays().read(ids); },
                                       [ids, rows = scatters ? to.rows() : from.rows()] {
                                         return detail::check_row_numbers("ids", ids, rows);
                                       }));
  if (count == 0 || from.columns() == 0) return {};
  const auto arrays = [&] { return GraphArrays().read(from, ids).write(to); };
  return detail::run_rows(
      context, arrays, count, 2 * from.columns() * bytes_of<f32>,
      [=]<class Target>(Target, Range rows) {
        for (Index row = rows.begin; row < rows.end(); ++row) {
          const Index id = ids.data()[row];
          tile::detail::copy_row<Target>({from, scatters ? row : id}, {to, scatters ? id : row});
        }
      });
}

}  // namespace

Status evaluate(const epilogue::Program& program, const AnyOutput& out, const Context& context) {
  TILEWRIGHT_TRY(tilewright::detail::check_array("out", out));
  TILEWRIGHT_TRY(tilewright::detail::check_output("out", out, {}));
  TILEWRIGHT_TRY(tilewright::detail::check_epilogue(program, out, out.layout(), {}));
  if (program.products() > 0)
    return invalid_value("the program is empty or has an accumulator; evaluate has no product");
  if (out.layout().empty()) return {};

  // Long rows are cut, so that threads can share even one.
  constexpr Index widest = 8192;
  const Index cuts = ceil_div(out.columns(), widest);
  const auto arrays = [&] { return GraphArrays().use_operands_of(program).write(out); };
  const Index bytes =
      (std::ssize(program.operands()) + 1) * std::min(out.columns(), widest) * bytes_of<f32>;
  return detail::run_rows(
      context, arrays, detail::rows_of(out) * cuts, bytes,
      [&own = detail::kept(program), out, cuts]<class Target>(Target, Range items) {
        while (items.size > 0) {
          const Index strip = items.begin / out.rows();
          const Place place{out.layout().batch_index(strip / cuts),
                            Range{0, out.rows()}.part(items.begin % out.rows(), items.size),
                            Range{0, out.columns()}.part(strip % cuts * widest, widest)};
          own.template apply<Target>({{}, place}, out);
          items = items.part(place.rows.size, items.size);
        }
      });
}

Status gather_rows(const AnyArray& from, std::span<const Index> ids, const AnyOutput& to,
                   const Context& context) {
  return copy_rows(from, ids, to, false, context);
}

Status scatter_rows(const AnyArray& from, std::span<const Index> ids, const AnyOutput& to,
                    const Context& context) {
  return copy_rows(from, ids, to, true, context);
}

Status for_each_range(const RowWork& work, const std::function<void(Range)>& function,
                      const Context& context) {
  if (work.count < 0 || work.item_bytes < 0 || !function)
    return invalid_value("the work needs a function, and a count and bytes of at least 0");
  if (work.count == 0) return {};
  return detail::run_rows(
      context, [&] { return work.arrays; }, work.count, work.item_bytes,
      [function](auto /*target*/, Range items) { function(items); });
}

}  // namespace tilewright::ops
