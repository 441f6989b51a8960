#include "loading.hpp"
#include "tilewright/weights/formats/grouped.hpp"

namespace tilewright::ops::detail {
namespace {

using formats::detail::GroupedFloats;
using formats::detail::GroupedIntegers;
using tile::detail::decoder_of;
using tilewright::detail::nth;

/// Estimates the depth that is multiplied, if each group is padded to a multiple of `granule`.
Index padded_depth(const Grouping& grouping, Index granule) {
  std::vector<Index> sizes(static_cast<std::size_t>(grouping.groups));
  for (Index column = 0; column < grouping.k; ++column) ++nth(sizes, grouping.of(column));
  Index depth = 0;
  for (const Index size : sizes) depth += round_up(size, granule);
  return round_up(depth, formats::unit_depth);
}

const tile::detail::Decoder& decoder_for(const GroupedForm& form, const Grouping& grouping) {
  if (form.codes == CodeType::e4m3) return decoder_of<GroupedFloats<f8_e4m3>>();
  if (form.codes == CodeType::e5m2) return decoder_of<GroupedFloats<f8_e5m2>>();
  if (form.codes == CodeType::int8)
    return form.zero_points ? decoder_of<GroupedIntegers<8, true>>()
                            : decoder_of<GroupedIntegers<8, false>>();
  if (padded_depth(grouping, 16) < padded_depth(grouping, 32))
    return form.zero_points ? decoder_of<GroupedIntegers<4, true, 16>>()
                            : decoder_of<GroupedIntegers<4, false, 16>>();
  return form.zero_points ? decoder_of<GroupedIntegers<4, true>>()
                          : decoder_of<GroupedIntegers<4, false>>();
}

}  // namespace

Result<Weights> pack_groups(const GroupedForm& form, Index n, const Grouping& grouping,
                            FunctionRef<void(Index, const GroupedRow&)> read,
                            const Context& context) {
  return tilewright::detail::catching_allocation([&]() -> Result<Weights> {
    std::vector<i32> group_of(static_cast<std::size_t>(grouping.k));
    for (Index column = 0; i32 & group : group_of) group = static_cast<i32>(grouping.of(column++));
    auto storage = tilewright::detail::GroupedPacker(decoder_for(form, grouping), n, group_of,
                                                     grouping.groups, form.scale_type)
                       .pack(context, read);
    TILEWRIGHT_TRY(storage.status());
    return Weights(QuantizedWeights(std::move(*storage), form.activations));
  });
}

}  // namespace tilewright::ops::detail
