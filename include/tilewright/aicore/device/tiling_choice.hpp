#pragma once

#include "tilewright/aicore/block/policies.hpp"
#include "tilewright/aicore/kernel/product.hpp"
#include "tilewright/aicore/launch/grouped_products.hpp"
#include "tilewright/schedule/one_of.hpp"

namespace tilewright::aicore::detail {

using schedule::detail::AnySchedule;

inline Status check_buffering(const Buffering& buffering) {
  constexpr Index most = Flag::ids / 2;  // A's and B's stages share two pipes' flags.
  for (const auto& [name, stages] : {std::pair{"L1", buffering.l1_stages},
                                     {"L0A", buffering.l0a_stages},
                                     {"L0B", buffering.l0b_stages},
                                     {"L0C", buffering.l0c_stages}}) {
    if (stages < 1 || stages > most)
      return invalid_value(name, " has ", stages, " stages; it must have from 1 to ", most);
  }
  if (buffering.preload_stages >= 0 && buffering.preload_stages < buffering.l1_stages) return {};
  return invalid_value("there are ", buffering.preload_stages,
                       " preload stages; there must be from 0 to ", buffering.l1_stages - 1,
                       ", fewer than L1's stages");
}

/// Returns the usual L1 tile for the type, reduced until its stages fit. `depth` is the depth of a
/// resident A, or 0 if L1 holds A one step at a time. A tile that `may_be_tall` is twice as high,
/// if L0C has room.
inline GemmShape usual_l1_tile(const Chip& chip, DType dtype, const Buffering& buffering,
                               Index depth, bool may_be_tall) {
  const Index size = element_bytes(dtype);
  const bool keeps_one_step = buffering.resident_a && depth == 0;
  Tiling tiling{dtype,
                buffering,
                keeps_one_step ? GemmShape{256, 128, 1024 / size} : GemmShape{128, 256, 512 / size},
                {},
                0};
  GemmShape& tile = tiling.l1;
  const Index room = chip.capacity(Memory::l1);
  const Index most_sums = chip.capacity(Memory::l0c) / buffering.l0c_stages / bytes_of<f32>;
  if (may_be_tall && !buffering.resident_a && 2 * tile.m * tile.n <= most_sums)
    tile = {2 * tile.m, tile.n, tile.k / 2};
  while (tile.n > 32 && tile.m * tile.n > most_sums) tile.n /= 2;
  while (tile.m > fractal_lines && tile.m * depth * size > room * 7 / 8) tile.m /= 2;
  for (; tile.k > line_bytes; tile.k /= 2) {
    tiling.a_depth = depth > 0 ? depth : tile.k;
    if (tiling.l1_bytes() <= room) break;
  }
  return tile;
}

/// Returns an L0 tile that is as high and wide as the L1 tile if possible, and as deep as fits.
inline GemmShape usual_l0_tile(const Chip& chip, DType dtype, const Buffering& buffering,
                               GemmShape l1) {
  const Index size = element_bytes(dtype);
  const Index a_room = chip.capacity(Memory::l0a) / buffering.l0a_stages / size;
  const Index b_room = chip.capacity(Memory::l0b) / buffering.l0b_stages / size;
  const Index shallowest = std::max(fractal_lines, line_bytes / size);
  const Index m = std::min(l1.m, round_down(a_room / shallowest, fractal_lines));
  const Index n = std::min(l1.n, round_down(b_room / shallowest, fractal_lines));
  Index k = shallowest;
  while (k < l1.k && 2 * k * m <= a_room && 2 * k * n <= b_room) k *= 2;
  return {m, n, std::min(k, l1.k)};
}

/// Builds and checks the Tiling for a policy, a schedule and the caller's options.
struct TilingChoice {
  const Chip& chip;
  const Options& options;
  std::span<const Product> products;
  bool batch_invariant;

  /// Applies the caller's overrides and the schedule's needs to the policy's buffering.
  Buffering buffering_for(const Policy& policy, const AnySchedule& schedule,
                          std::optional<Index> stages) const {
    Buffering buffering = policy.buffering;
    if (stages && *stages != buffering.l1_stages) {
      buffering.l1_stages = *stages;
      buffering.preload_stages = *stages - 1;
    }
    buffering.l0a_stages = options.l0a_stages.value_or(buffering.l0a_stages);
    buffering.l0b_stages = options.l0b_stages.value_or(buffering.l0b_stages);
    buffering.l0c_stages = options.l0c_stages.value_or(buffering.l0c_stages);
    buffering.preload_stages = options.preload_stages.value_or(buffering.preload_stages);
    buffering.unit_flag = options.unit_flag.value_or(buffering.unit_flag);
    buffering.shuffle_k = options.shuffle_k.value_or(buffering.shuffle_k);
    buffering.padding = options.padding.value_or(buffering.padding);
    buffering.across_blocks = options.across_blocks.value_or(buffering.across_blocks);
    if (schedule.keeps_a()) buffering.resident_a = buffering.across_blocks = true;
    if (products.front().fused) buffering.resident_a = false;
    return buffering;
  }

  Result<Tiling> tiling_for(const Policy& policy, const AnySchedule& schedule,
                            std::optional<GemmShape> given, std::optional<Index> stages) const {
    if (products.size() > 1 && products.front().fused)
      return invalid_value("on a chip, grouped products take neither quantised weights nor pairs");
    const DType dtype = products.front().a.dtype();
    const Buffering buffering = buffering_for(policy, schedule, stages);
    TILEWRIGHT_TRY(check_buffering(buffering));
    if (options.hf32 && dtype != DType::f32)
      return invalid_value("hf32 is on, and the operands are ", name_of(dtype),
                           "; they must be f32");
    if (batch_invariant && (schedule.splits_k() || schedule.keeps_a() || buffering.shuffle_k)) {
      return invalid_value(buffering.shuffle_k ? "ShuffleK" : schedule.name(),
                           " changes the order of a sum, which batch-invariant mode forbids");
    }

    Index depth = 0;  // This stays 0 unless A is resident for all of K.
    for (const Product& product : products) {
      if (buffering.resident_a && !schedule.keeps_a())
        depth = std::max({depth, product.a.columns(), Index{1}});
    }
    if (depth > 0 && options.transcript != nullptr && !options.resident_depth)
      return invalid_value("to emit ResidentA, give the largest K as resident_depth");
    if (depth > 0 && options.resident_depth) {
      if (depth > *options.resident_depth)
        return invalid_value("K is ", depth, ", and L1 keeps A to a depth of only ",
                             *options.resident_depth);
      depth = *options.resident_depth;
    }
    // Sums that go on to the vector cores need room in UB.
    const bool may_be_tall = std::ranges::all_of(products, [](const Product& product) {
      return product.a.rows() > 128 && (!product.fused || product.fused->x.is_mx());
    });
    const GemmShape l1 = given.value_or(usual_l1_tile(chip, dtype, buffering, depth, may_be_tall));
    TILEWRIGHT_TRY(check_tile("the L1 tile", l1, dtype));
    const GemmShape l0 = options.l0_tile.value_or(usual_l0_tile(chip, dtype, buffering, l1));
    TILEWRIGHT_TRY(check_tile("the L0 tile", l0, dtype));
    if (l0.m > l1.m || l0.n > l1.n || l0.k > l1.k)
      return invalid_value("the L0 tile is ", shape_text(l0), "; it must fit in the L1 tile, ",
                           shape_text(l1));
    TILEWRIGHT_TRY(check_size(l1, l0));
    return Tiling{dtype, buffering, l1, l0, depth > 0 ? depth : l1.k, options.hf32};
  }

  /// Refuses a product with too many instructions at once. The recorder would take a long time to
  /// reach its limit.
  Status check_size(GemmShape l1, GemmShape l0) const {
    constexpr double least_instructions_a_multiply = 6;
    constexpr double most_blocks = 1 << 18;  // Even a sample lists them all.
    double multiplies = 0;
    double blocks = 0;
    for (const Product& product : products) {
      const auto [m, n, k] = product.work.shape;
      multiplies += real(product.work.batches) * real(ceil_div(m, l0.m)) * real(ceil_div(n, l0.n)) *
                    real(std::max<Index>(ceil_div(k, l0.k), 1));
      blocks += real(product.work.batches) * real(ceil_div(m, l1.m)) * real(ceil_div(n, l1.n));
    }
    if (options.samples() && blocks <= most_blocks) return {};
    if (multiplies * least_instructions_a_multiply <= real(most_instructions)) return {};
    return too_many_instructions();
  }
};

}  // namespace tilewright::aicore::detail
