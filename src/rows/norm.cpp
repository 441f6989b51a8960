#include "tilewright/ops/norm.hpp"

#include "row_work.hpp"

namespace tilewright::ops {
namespace {

using tilewright::detail::check_output;
using tilewright::detail::check_shaped;

Status check_residual(const Residual& residual, const AnyArray& x, const Norm& norm,
                      const AnyArray& out) {
  TILEWRIGHT_TRY(check_shaped("residual", residual.values, x.layout()));
  TILEWRIGHT_TRY(check_shaped("residual_out", residual.sum, x.layout()));
  TILEWRIGHT_TRY(check_output("out", out, {{"residual", residual.values, true}}));
  return check_output("residual_out", residual.sum,
                      {{"x", x, true},
                       {"residual", residual.values, true},
                       {"out", out},
                       {"the norm's weight", norm.weight},
                       {"the norm's bias", norm.bias}});
}

template <class Target>
void add_rows(const tile::InputRow& x, const tile::InputRow& y, const tile::OutputRow& sum) {
  alignas(cache_line_bytes) f32 buffers[2][tile::detail::row_piece];
  tile::detail::for_each_piece(x.size(), [&](Range piece) {
    tile::generate<Target>(row_major(buffers[0], 1, piece.size),
                           [left = x.floats<Target>(piece, buffers[0]),
                            right = y.floats<Target>(piece, buffers[1])](const auto& lanes)
                               TILEWRIGHT_INLINE { return lanes.read(left) + lanes.read(right); });
    sum.write<Target>(piece, buffers[0]);
  });
}

}  // namespace

Status normalize(const AnyArray& x, const Norm& norm, const AnyOutput& out,
                 const std::optional<Residual>& residual, const Context& context) {
  TILEWRIGHT_TRY(detail::check_rows("x", x, 1, "[..., size]"));
  TILEWRIGHT_TRY(check_shaped("out", out, x.layout()));
  TILEWRIGHT_TRY(check_output("out", out, {{"x", x, true}}));
  TILEWRIGHT_TRY(norm.check(x, out));
  if (residual) TILEWRIGHT_TRY(check_residual(*residual, x, norm, out));
  if (x.layout().empty()) return {};

  const AnyArray input = residual ? AnyArray(residual->sum) : x;
  const auto arrays = [&] {
    GraphArrays all;
    if (residual) all.read(residual->values).write(residual->sum);
    return all.read(x, norm.weight, norm.bias).write(out);
  };
  return detail::run_rows(
      context, arrays, detail::rows_of(x), 2 * x.columns() * bytes_of<f32>,
      [=]<class Target>(Target, Range rows) {
        for (Index row = rows.begin; row < rows.end(); ++row) {
          if (residual) add_rows<Target>({x, row}, {residual->values, row}, {residual->sum, row});
          norm.apply<Target>({input, row}, {out, row});
        }
      });
}

}  // namespace tilewright::ops
