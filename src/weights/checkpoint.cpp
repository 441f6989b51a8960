#include "checkpoint.hpp"

namespace tilewright::ops::detail {

Status Checkpoint::check_finite() const {
  for (Index i = 0; i < scales.rows() * scales.columns(); ++i) {
    const Index row = i / scales.columns();
    const Index group = i % scales.columns();
    if (group == 0) tilewright::detail::poll_interrupt(scales.columns() * bytes_of<f32>);
    if (std::isfinite(scales.first_at({{}, {row, 1}, {group, 1}}))) continue;
    return invalid_value("the scale of row ", row * block_rows, " and group ", group,
                         " is NaN or infinite; it must be finite");
  }
  return {};
}

Result<Weights> Checkpoint::pack(FunctionRef<void(Index, u8*)> read_codes,
                                 std::optional<FunctionRef<Index(Index, Index)>> zero_code,
                                 const Context& context) const {
  const Index middle = codes == CodeType::int4 ? 8 : 128;
  TILEWRIGHT_TRY(check_finite());
  bool zero_points = false;
  for (Index row = 0; zero_code && row < n; ++row) {
    tilewright::detail::poll_interrupt(grouping.groups * bytes_of<f32>);
    for (Index group = 0; group < grouping.groups; ++group) {
      const Index code = (*zero_code)(row, group);
      if (code < 0 || code >= 2 * middle) {
        return invalid_value("the zero point of row ", row, " and group ", group,
                             " is out of range; it must be a value that a weight can have");
      }
      zero_points |= code != middle;
    }
  }

  const Index scale_bytes = element_bytes(scales.dtype());
  const auto read = [&](Index row, const GroupedRow& to) {
    read_codes(row, to.codes);
    for (Index group = 0; group < grouping.groups; ++group) {
      std::copy_n(address_in(scales, row / block_rows, group), scale_bytes,
                  to.scales + group * scale_bytes);
      if (zero_points) to.zero_points[group] = static_cast<u8>((*zero_code)(row, group));
    }
  };
  return pack_groups({codes, zero_points, scales.dtype(), activations}, n, grouping, read, context);
}

Result<Index> implied_group_size(Index k, Index groups) {
  if (groups == 1) return std::max<Index>(k, 1);
  if (groups >= 1 && groups <= k && k <= tilewright::detail::max_elements) {
    const Index even = ceil_div(k, groups);
    const auto power = static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(even)));
    const bool divides = k % groups == 0;
    const bool power_fits = ceil_div(k, power) == groups;
    if (divides && power_fits && even != power) {
      return invalid_value(groups, " groups of K = ", k, " could have ", even, " or ", power,
                           " columns; the group size must be given");
    }
    if (divides || power_fits) return divides ? even : power;
  }
  return invalid_value("the scales have ", groups, " groups; that must divide K = ", k,
                       ", or follow from a group size");
}

Result<Grouping> grouping_of(Index n, Index k, Index groups, Index size,
                             std::span<const Index> g_idx) {
  if (size < -1) return invalid_value("the group size is ", size, "; it must be positive, or -1");
  if (size == -1) size = std::max<Index>(k, 1);
  if (size != 0 && k > 0 && groups != ceil_div(k, std::min(size, k))) {
    return invalid_value("the scales have ", groups, " groups; they must have ",
                         ceil_div(k, std::min(size, k)), ", for K = ", k, " in groups of ", size);
  }
  if (!g_idx.empty()) {
    if (std::ssize(g_idx) != k)
      return invalid_value("g_idx has ", g_idx.size(), " elements; it must have K, ", k);
    if (!check_weight_shape(n, groups).ok())
      return invalid_value("the scales have ", groups, " groups; that is more than K can be");
    for (const Index& group : g_idx) {
      if (group >= 0 && group < groups) continue;
      return invalid_value("g_idx[", &group - g_idx.data(), "] is ", group,
                           "; it must be at least 0 and less than ", groups,
                           ", the scales' groups");
    }
    return Grouping{k, groups, 0, g_idx};
  }

  if (groups < 1 || groups > std::max<Index>(k, 1)) {
    return invalid_value("the scales have ", groups, " groups; there must be from 1 to K, ", k);
  }
  const Result<Index> known = size == 0 ? implied_group_size(k, groups) : size;
  TILEWRIGHT_TRY(known.status());
  return Grouping::even(k, *known);
}

Status check_exactly(std::string_view name, const AnyArray& array, DType dtype) {
  if (array.dtype() == dtype) return {};
  return invalid_type(name, " is ", name_of(array.dtype()), "; it must be ", name_of(dtype));
}

Status check_like_scales(std::string_view name, const AnyArray& zero_points,
                         const AnyArray& scales) {
  TILEWRIGHT_TRY(check_array(name, zero_points, Kinds::integers));
  const ArrayLayout layout = as_column(zero_points).layout();
  if (tilewright::detail::same_shape(layout, scales.layout()) ||
      tilewright::detail::same_shape(layout, ArrayLayout()))
    return {};
  return invalid_value(name, " has shape ", zero_points.layout().shape_text(),
                       "; it must be one number, or as the scales are, ",
                       scales.layout().shape_text());
}

}  // namespace tilewright::ops::detail
