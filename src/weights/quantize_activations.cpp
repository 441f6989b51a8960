#include "../rows/row_work.hpp"
#include "loading.hpp"

namespace tilewright::ops {
namespace {

template <class Target, class T>
void quantize_row(const Matrix<const T>& row, f32 largest_code, Index group_size,
                  const Matrix<i8>& values, const Matrix<f32>& scales) {
  using V = typename Target::Vector;
  Target::enter([=]() TILEWRIGHT_INLINE {
    for (Index group = 0; group < scales.columns(); ++group) {
      const Range columns = Range{0, row.columns()}.part(group * group_size, group_size);
      const f32 scale = tile::detail::scale_for<V>(row.slice_columns(columns), largest_code);
      write_element(scales.address(0, group), scale);
      tile::for_each_in_row<V>(0, columns, [&](const auto& lanes) TILEWRIGHT_INLINE {
        lanes.write(lanes.read(row) * tile::detail::inverse_of(scale), values);
      });
    }
  });
}

}  // namespace

Result<ArrayLayout> activation_scales_shape(const ArrayLayout& x, Index group_size) {
  if (x.rank() < 1 || !x.well_formed())
    return invalid_value("x has ", x.rank(), " dimensions; it must have from 1 to ", max_rank);
  if (group_size < -1 || group_size > tilewright::detail::max_elements)
    return invalid_value("group_size is ", group_size, "; it must be from 1 to 2^52");
  const Index groups = group_size > 0 ? std::max<Index>(ceil_div(x.extent(0), group_size), 1) : 1;
  return tilewright::detail::contiguous_layout(
      x.rank(), [&](int axis) { return axis == 0 ? groups : x.extent(axis); });
}

Status quantize_activations(const AnyArray& x, ActivationFormat format, Index group_size,
                            const Array<i8>& values, const Array<f32>& scales,
                            const Context& context) {
  if (format != ActivationFormat::int8 && format != ActivationFormat::int4)
    return invalid_value("the format of quantised activations must be int8 or int4");
  TILEWRIGHT_TRY(detail::check_array("x", x));
  const Result<ArrayLayout> shape = activation_scales_shape(x.layout(), group_size);
  TILEWRIGHT_TRY(shape.status());
  using tilewright::detail::check_output;
  using tilewright::detail::check_shaped;
  TILEWRIGHT_TRY(check_shaped("values", values, x.layout(), detail::Kinds::bytes));
  TILEWRIGHT_TRY(check_shaped("scales", scales, *shape));
  TILEWRIGHT_TRY(check_output("values", values, {{"x", x}, {"scales", scales}}));
  TILEWRIGHT_TRY(check_output("scales", scales, {{"x", x}}));

  const auto arrays = [&] {
    return GraphArrays().read(x).write(AnyArray(values), AnyArray(scales));
  };
  return detail::run_rows(
      context, arrays, detail::rows_of(x), x.columns() * bytes_of<f32>,
      [=]<class Target>(Target, Range own) {
        for (Index number = own.begin; number < own.end(); ++number) {
          const Place place{
              x.layout().batch_index(number / x.rows()), {number % x.rows(), 1}, {0, x.columns()}};
          x.visit(place, [&](const auto& row) {
            quantize_row<Target>(row, block::detail::largest_code(format),
                                 group_size > 0 ? group_size : x.columns(), values.at(place),
                                 scales.at({place.batch, place.rows, {0, scales.columns()}}));
          });
        }
      });
}

}  // namespace tilewright::ops
