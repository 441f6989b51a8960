#include "tilewright/ops/kv_cache.hpp"

#include "../rows/heads.hpp"
#include "cache_range.hpp"
#include "tilewright/tile/quantized/byte_rows.hpp"

namespace tilewright::ops {
namespace {

using tilewright::detail::check_output;
using tilewright::detail::check_shaped;

/// The keys or the values of a cache.
struct Side {
  std::string_view name;
  std::string_view whole;
  std::string_view scales_name;
  const AnyOutput& stored;
  const std::optional<AnyOutput>& scales;

  f32 scale(const BatchIndex& token, Index head) const {
    return scales ? scales->first_at({token, {head, 1}, {0, 1}}) : 1;
  }

  ArrayLayout shape_of_tokens(Index count) const {
    return ArrayLayout(std::array{count, stored.rows(), stored.columns()});
  }

  Status check(bool chooses_scales) const {
    TILEWRIGHT_TRY(tilewright::detail::check_scaled(whole, {stored, scales}));
    TILEWRIGHT_TRY(tilewright::detail::check_rank(whole, stored.layout(), 4,
                                                  "[blocks, block_size, heads, size]"));
    if (stored.dtype() == DType::i8 && !scales)
      return invalid_value(whole, " is of 8-bit integers; it must be given a scale");
    if (!chooses_scales) return {};
    ArrayLayout rows = stored.layout();
    rows.set(0, 1, 0);
    if (!scales || scales->dtype() != DType::f32)
      return invalid_type(whole, " must have scales of f32, as it chooses them");
    TILEWRIGHT_TRY(check_shaped(scales_name, *scales, rows));
    return check_output(scales_name, *scales, {{whole, stored}});
  }

  template <class Target>
  void write(const BatchIndex& token, Index head, const f32* values, bool chooses_scale) const {
    const auto row = row_major(values, 1, stored.columns());
    if (chooses_scale) {
      const f32 largest = stored.dtype() == DType::i8        ? 127
                          : stored.dtype() == DType::f8_e4m3 ? f8_e4m3::largest
                                                             : f8_e5m2::largest;
      f32* const to = scales->at<f32>({token, {head, 1}, {0, 1}}).data();
      Target::enter([=]() TILEWRIGHT_INLINE {
        write_element(to, tile::detail::scale_for<typename Target::Vector>(row, largest));
      });
    }
    const f32 own = scale(token, head);
    const f32 inverse = std::copysign(tile::detail::inverse_of(std::abs(own)), own);
    tile::OutputRow(stored, token, head).write<Target>({0, row.columns()}, values, inverse);
  }

  void read(std::span<const Index> slots, const AnyOutput& out) const {
    alignas(cache_line_bytes) f32 values[detail::most_head_size];
    const Range all{0, stored.columns()};
    for (Index i = 0; i < std::ssize(slots); ++i) {
      const BatchIndex token = detail::token_at(stored, slots.data()[i]);
      tilewright::detail::poll_interrupt(stored.rows() * all.size * bytes_of<f32>);
      for (Index head = 0; head < stored.rows(); ++head) {
        tile::InputRow(stored, token, head).read<arch::Portable>(all, values, scale(token, head));
        tile::OutputRow(out, {i}, head).write<arch::Portable>(all, values);
      }
    }
  }
};

Side keys_of(const KVCache& cache) {
  return {"key", "key_cache", "key_cache's scales", cache.keys, cache.key_scales};
}
Side values_of(const KVCache& cache) {
  return {"value", "value_cache", "value_cache's scales", cache.values, cache.value_scales};
}

Status check_slots(std::span<const Index> slots, const KVCache& cache, bool skips_negative) {
  const Index count = cache.blocks() * cache.block_size();
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (slots[i] < count && (skips_negative || slots[i] >= 0)) continue;
    return invalid_value("slot_mapping[", i, "] is ", slots[i], "; it must be ",
                         skips_negative ? "" : "at least 0 and ", "less than ", count,
                         ", the cache's slots");
  }
  return {};
}

Status check_writable(const KVCache& cache) {
  TILEWRIGHT_TRY(check_output("key_cache", cache.keys, {}));
  return cache.is_latent() ? Status()
                           : check_output("value_cache", cache.values, {{"key_cache", cache.keys}});
}

/// Checks the slots and the values, and writes. The shapes must have been checked, and a graph that
/// is recording must be keeping the arguments.
Status write_tokens(const KVCache& cache, const AnyArray& key, const std::optional<AnyArray>& value,
                    std::span<const Index> slots, const std::optional<Rope>& rotation,
                    const Context& context) {
  const auto indices = [&] {
    return GraphArrays().read(slots, rotation ? rotation->positions : std::span<const Index>());
  };
  TILEWRIGHT_TRY(detail::check_indices(indices, [&cache, slots, &rotation] {
    TILEWRIGHT_TRY(check_slots(slots, cache, true));
    return rotation ? detail::check_positions(*rotation, slots) : Status();
  }));
  const auto arrays = [&] {
    GraphArrays all = indices().read(key, value).write(cache.keys, cache.values);
    if (rotation) all.read(rotation->table);
    return cache.chooses_scales ? all.write(cache.key_scales, cache.value_scales)
                                : all.read(cache.key_scales, cache.value_scales);
  };
  const Rope* const rope = rotation ? &*rotation : nullptr;
  const std::array<detail::CacheWrite, 2> sides{
      {{"key", key, rope, cache.keys, cache.key_scales, cache.chooses_scales},
       {"value", value ? *value : key, nullptr, cache.values, cache.value_scales,
        cache.chooses_scales}}};
  TILEWRIGHT_TRY(detail::check_range(std::span(detail::kept(sides)).first(value ? 2 : 1), slots,
                                     arrays, context));

  // Slots are hashed into classes. One thread writes each class of each head, so no two write the
  // same place, and even one token is shared.
  constexpr Index classes = 64;
  const Index bytes =
      std::ssize(slots) * (cache.keys.columns() + cache.values.columns()) * bytes_of<f32> / 16;
  return detail::run_rows(
      context, arrays, cache.heads() * classes, bytes,
      [&cache, &key, &value, slots, rope]<class Target>(Target, Range own) {
        for (Index token = 0; token < std::ssize(slots); ++token) {
          const Index slot = slots.data()[token];
          if (slot < 0) continue;
          const Index number = slot / tile::panel_width * 37 % classes;
          const Index first = ceil_div(own.begin - number, classes);
          const Range heads{first, ceil_div(own.end() - number, classes) - first};
          if (heads.size == 0) continue;
          const BatchIndex place = detail::token_at(cache.keys, slot);
          const auto store = [&](const Side& side, const AnyArray& from, const Rope* turn) {
            detail::for_each_head<Target>(
                from, token, heads, turn, [&](Index head, const f32* row) {
                  side.write<Target>(place, head, row, cache.chooses_scales);
                });
          };
          store(keys_of(cache), key, rope);
          if (value) store(values_of(cache), *value, nullptr);
        }
      });
}

/// Copies block `from` to block `to` bit for bit, within one array of [blocks, ...].
void copy_within(const AnyOutput& array, Index from, Index to) {
  const ArrayLayout& layout = array.layout();
  const Index size = element_bytes(array.dtype());
  auto* const source = static_cast<std::byte*>(array.data()) + from * layout.stride(3) * size;
  const Index distance = (to - from) * layout.stride(3) * size;
  const Index run = layout.stride(0) == 1 ? layout.extent(0) : 1;
  for (Index token = 0; token < layout.extent(2); ++token) {
    for (Index head = 0; head < layout.extent(1); ++head) {
      for (Index i = 0; i < layout.extent(0); i += run) {
        std::byte* const own =
            source + (token * layout.stride(2) + layout.matrix()(head, i)) * size;
        std::copy_n(own, run * size, own + distance);
      }
    }
  }
}

}  // namespace

Status KVCache::check() const {
  TILEWRIGHT_TRY(keys_of(*this).check(chooses_scales));
  TILEWRIGHT_TRY(values_of(*this).check(chooses_scales));
  if (values.dtype() != keys.dtype())
    return invalid_type("value_cache is ", name_of(values.dtype()), "; it must be ",
                        name_of(keys.dtype()), " as key_cache is");
  if (tilewright::detail::same_shape(keys.layout().without_axis(0),
                                     values.layout().without_axis(0)))
    return {};
  return invalid_value("key_cache has shape ", keys.layout().shape_text(),
                       " and value_cache has shape ", values.layout().shape_text(),
                       "; only their last sizes may differ");
}

Status KVCache::write(const AnyArray& key, const std::optional<AnyArray>& value,
                      std::span<const Index> slots, const std::optional<Rope>& rotation,
                      const Context& context) const {
  TILEWRIGHT_TRY(check());
  TILEWRIGHT_TRY(check_writable(*this));
  if (value.has_value() == is_latent()) {
    return invalid_value(
        value ? "value is given; a latent cache takes none, as its values are a view of its keys"
              : "value is not given; only a latent cache does without");
  }
  const Index count = std::ssize(slots);
  TILEWRIGHT_TRY(check_shaped("key", key, keys_of(*this).shape_of_tokens(count)));
  if (value) TILEWRIGHT_TRY(check_shaped("value", *value, values_of(*this).shape_of_tokens(count)));
  for (const AnyOutput* own : {&keys, &values})
    TILEWRIGHT_TRY(check_output("the cache", *own, {{"key", key}, {"value", value}}));
  if (rotation) TILEWRIGHT_TRY(detail::check_rope(*rotation, key));
  return write_tokens(detail::kept(*this), detail::kept(key), detail::kept(value), slots,
                      detail::kept(rotation), context);
}

Status KVCache::read(std::span<const Index> slots, const AnyOutput& key,
                     const AnyOutput& value) const {
  TILEWRIGHT_TRY(tilewright::detail::check_not_recording());
  TILEWRIGHT_TRY(check());
  TILEWRIGHT_TRY(check_slots(slots, *this, false));
  const auto sides = {std::pair(keys_of(*this), &key), std::pair(values_of(*this), &value)};
  for (const auto& [side, out] : sides) {
    TILEWRIGHT_TRY(check_shaped(side.name, *out, side.shape_of_tokens(std::ssize(slots))));
    TILEWRIGHT_TRY(check_output(side.name, *out, {{"key_cache", keys}, {"value_cache", values}}));
  }
  TILEWRIGHT_TRY(check_output("value", value, {{"key", key}}));
  for (const auto& [side, out] : sides) side.read(slots, *out);
  return {};
}

Status KVCache::copy_block(Index from, Index to) const {
  TILEWRIGHT_TRY(tilewright::detail::check_not_recording());
  TILEWRIGHT_TRY(check());
  TILEWRIGHT_TRY(check_writable(*this));
  if (std::min(from, to) < 0 || std::max(from, to) >= blocks()) {
    return invalid_value("block ", from, " is to be copied to block ", to,
                         "; both must be at least 0 and less than ", blocks(),
                         ", the cache's blocks");
  }
  if (from == to) return {};
  for (const Side& side : {keys_of(*this), values_of(*this)}) {
    copy_within(side.stored, from, to);
    if (side.scales && side.scales->layout().stride(3) != 0) copy_within(*side.scales, from, to);
  }
  return {};
}

}  // namespace tilewright::ops
