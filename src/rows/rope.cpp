#include "tilewright/ops/rope.hpp"

#include "heads.hpp"

namespace tilewright::ops {

using tilewright::detail::check_array;
using tilewright::detail::check_output;

Status detail::check_rope(const Rope& rope, const AnyArray& x) {
  constexpr Index most = tile::detail::Rotation<arch::Portable>::most_size;
  TILEWRIGHT_TRY(check_array("table", rope.table));
  const Index size = rope.table.columns();
  if (rope.table.layout().rank() != 2 || size % 2 != 0 || size > most) {
    return invalid_value("table has shape ", rope.table.layout().shape_text(),
                         "; it must be [positions, rotary size], with an even size of at most ",
                         most);
  }
  if (rope.offset < 0 || rope.offset > x.columns() - size) {
    return invalid_value("the table rotates ", size, " elements from offset ", rope.offset,
                         "; they must lie within a head's ", x.columns());
  }
  if (std::ssize(rope.positions) != x.layout().batch_count()) {
    return invalid_value("positions has ", rope.positions.size(),
                         " elements; it must have one for each of the ", x.layout().batch_count(),
                         " tokens of ", x.layout().shape_text());
  }
  return {};
}

Status detail::check_positions(const Rope& rope, std::span<const Index> slots) {
  for (std::size_t i = 0; i < rope.positions.size(); ++i) {
    if (i < slots.size() && slots[i] < 0) continue;
    if (rope.positions[i] >= 0 && rope.positions[i] < rope.table.rows()) continue;
    return invalid_value("positions[", i, "] is ", rope.positions[i],
                         "; it must be at least 0 and less than ", rope.table.rows(),
                         ", the table's rows");
  }
  return {};
}

Status rope_table(std::span<const double> frequencies, const AnyOutput& table, double scale) {
  const Index pairs = std::ssize(frequencies);
  TILEWRIGHT_TRY(tilewright::detail::check_matrix("table", table, table.rows(), 2 * pairs));
  TILEWRIGHT_TRY(check_output("table", table, {}));
  if (!std::isfinite(scale) ||
      !std::ranges::all_of(frequencies, [](double x) { return std::isfinite(x); }))
    return invalid_value("a frequency or the scale is NaN or infinite; they must be finite");
  if (pairs == 0) return {};
  table.visit({{}, {0, table.rows()}, {0, table.columns()}}, [&](const auto& out) {
    for (Index position = 0; position < out.rows(); ++position) {
      tilewright::detail::poll_interrupt(out.columns() * bytes_of<f32>);
      for (Index pair = 0; pair < pairs; ++pair) {
        const double angle = static_cast<double>(position) * frequencies.data()[pair];
        write_element(out.address(position, pair), static_cast<f32>(scale * std::cos(angle)));
        write_element(out.address(position, pairs + pair),
                      static_cast<f32>(scale * std::sin(angle)));
      }
    }
  });
  return {};
}

Status rope(const AnyArray& x, const Rope& rotation, const AnyOutput& out, const Context& context) {
  TILEWRIGHT_TRY(detail::check_rows("x", x, 2, "[..., heads, size]"));
  TILEWRIGHT_TRY(tilewright::detail::check_head_size("x", x));
  TILEWRIGHT_TRY(detail::check_rope(rotation, x));
  TILEWRIGHT_TRY(tilewright::detail::check_shaped("out", out, x.layout()));
  TILEWRIGHT_TRY(check_output("out", out, {{"x", x, true}, {"table", rotation.table}}));
  TILEWRIGHT_TRY(detail::check_indices([&] { return GraphArrays().read(rotation.positions); },
                                       [rotation] { return detail::check_positions(rotation); }));
  if (x.layout().empty()) return {};
  const auto arrays = [&] {
    return GraphArrays().read(x, rotation.positions, rotation.table).write(out);
  };
  const Index bytes = 2 * x.rows() * x.columns() * bytes_of<f32>;
  return detail::run_rows(
      context, arrays, x.layout().batch_count(), bytes, [=]<class Target>(Target, Range tokens) {
        for (Index token = tokens.begin; token < tokens.end(); ++token) {
          const BatchIndex batch = out.layout().batch_index(token);
          detail::for_each_head<Target>(
              x, token, {0, x.rows()}, &rotation, [&](Index head, const f32* values) {
                tile::OutputRow(out, batch, head).write<Target>({0, x.columns()}, values);
              });
        }
      });
}

}  // namespace tilewright::ops
