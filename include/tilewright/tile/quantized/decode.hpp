#pragma once

#include "tilewright/tile/quantized/encoded.hpp"
#include "tilewright/tile/quantized/multiply_bytes.hpp"

// Decoding quantised weights into panels that many rows then share.

namespace tilewright::tile::detail {

/// Decodes one group of a unit, calling `function(first, rest, v, before_sum(...))` for vector v at
/// each depth first + rest. `rest` is below 8, and is a constant once the loop is unrolled.
template <class F, arch::Vector V, class Scaling, std::size_t Vectors, class Function>
TILEWRIGHT_INLINE inline void for_each_level(const Unit<F, V>& unit, Index group,
                                             const std::array<Scaling, Vectors>& scalings,
                                             const Function& function) {
  constexpr Index eights = Traits<F>::group / 8;
  const auto& codes = unit.codes_of(group);
#pragma GCC unroll 1
  for (Index eight = group * eights; eight < (group + 1) * eights; ++eight) {
    TILEWRIGHT_UNROLL
    for (Index rest = 0; rest < 8; ++rest) {
      Line<V> terms;
      unit.terms(codes, eight, rest, scalings, terms);
      TILEWRIGHT_UNROLL
      for (std::size_t v = 0; v < Vectors; ++v) function(8 * eight, rest, v, terms[v]);
    }
  }
}

template <class F, arch::Vector V>
TILEWRIGHT_INLINE inline auto scalings_of(const Unit<F, V>& unit, Index group) {
  std::array<decltype(unit.scaling(0, 0)), panel_width / V::lanes> scalings;
  TILEWRIGHT_UNROLL
  for (std::size_t v = 0; v < scalings.size(); ++v)
    scalings[v] = unit.scaling(group, static_cast<Index>(v) * V::lanes);
  return scalings;
}

/// Decodes the weights to their exact f32 values, writing whole panels.
template <formats::Format F, class Target>
void decode_floats(const Encoded& weights, const Panels<f32, 1>& panels) {
  using V = typename Target::Vector;
  Target::enter([weights, panels]() TILEWRIGHT_INLINE {
    const Encoded from = weights;
    for (Index panel = 0; panel < from.panels(); ++panel) {
      for (Index k = 0; k < from.rows(); k += Traits<F>::group) {
        const Index first = round_down(k, unit_depth);
        const Index group = (k - first) / Traits<F>::group;
        const Unit<F, V> unit(from, panel, first);
        const auto scalings = scalings_of(unit, group);
        f32* const to = panels.address(first, panel * panel_width);
        for_each_level(unit, group, scalings,
                       [&](Index eight, Index rest, std::size_t v, const V& level)
                           TILEWRIGHT_INLINE {
                             after_sum(scalings[v], unit.with_factor(level))
                                 .store(to + (eight + rest) * panel_width + v * V::lanes);
                           });
      }
    }
  });
}

/// Sets the terms of the runs of the unit at depth `k`, and of its super-block if that ends there.
template <class Atom, class F, arch::Vector V>
TILEWRIGHT_INLINE inline void decode_integer_terms(const Unit<F, V>& unit, Index k,
                                                   BytePanel<typename Atom::Operands>& panel) {
  constexpr Index run = Traits<F>::group;
  constexpr Index groups = formats::superblock_depth / run;
  TILEWRIGHT_UNROLL
  for (Index column = 0; column < panel_width; column += V::lanes) {
    TILEWRIGHT_UNROLL
    for (Index group = 0; group < unit_depth / run; ++group) {
      auto& terms = panel.runs[k / run + group];
      Atom::factor(unit.integer_scale(group, column)).store(terms.scale + column);
      if constexpr (Traits<F>::has_integer_offsets)
        unit.integer_offset(k / run % groups + group, column).store(terms.offset + column);
    }
    if (!unit.ends_block()) continue;
    const auto scaling = unit.block_scaling(column);
    auto& terms = panel.superblocks[k / formats::superblock_depth];
    scaling.scale.store(terms.scale + column);
    if constexpr (Traits<F>::has_integer_offsets) scaling.offset.store(terms.offset + column);
  }
}

/// Decodes one panel into an atom's byte operands, with the terms that `form` needs.
template <formats::Format F, class Atom, class Operands = typename Atom::Operands>
void decode_bytes(const Encoded& weights, const ByteForm& form, BytePanel<Operands>& panel) {
  using V = typename Operands::Target::Vector;
  Operands::Target::enter([weights, form, &panel]() TILEWRIGHT_INLINE {
    const Encoded from = weights;
    auto* terms = panel.runs;
    for (Index k = 0; k < from.rows(); k += unit_depth) {
      const Unit<F, V> unit(from, 0, k);
      TILEWRIGHT_UNROLL
      for (Index column = 0; column < panel_width; column += V::lanes) {
        V quads[unit_depth / 4];
        TILEWRIGHT_UNROLL
        for (Index i = 0; i < unit_depth / 4; ++i) quads[i] = unit.quad(i, column);
        TILEWRIGHT_UNROLL
        for (Index i = 0; i < unit_depth / 4; ++i) panel.set_quad(k / 4 + i, column, quads[i]);
      }
      if constexpr (Traits<F>::has_superblocks) {
        if (has_superblocks(form.finish)) {
          decode_integer_terms<Atom>(unit, k, panel);
          continue;
        }
      }
      if ((k & (form.run - 1)) != 0) continue;
      for (Index group = 0; group < unit_depth / Traits<F>::group; ++group, ++terms) {
        TILEWRIGHT_UNROLL
        for (Index column = 0; column < panel_width; column += V::lanes) {
          const auto scaling = unit.scaling(group, column);
          scaling.scale.store(terms->scale + column);
          weight_at<Traits<F>::byte_offset + Operands::centre>(scaling).store(terms->offset +
                                                                              column);
        }
      }
    }
  });
}

}  // namespace tilewright::tile::detail
