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
#pragma GCC unroll 1
  for (Index eight = group * eights; eight < (group + 1) * eights; ++eight) {
    TILEWRIGHT_UNROLL
    for (Index rest = 0; rest < 8; ++rest) {
      Line<V> terms;
      unit.terms(eight, rest, scalings, terms);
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

/// Decodes one panel into an atom's byte operands, with each run's scale and offset.
template <formats::Format F, class Operands>
void decode_bytes(const Encoded& weights, Index run, BytePanel<Operands>& panel) {
  using V = typename Operands::Target::Vector;
  Operands::Target::enter([weights, run, &panel]() TILEWRIGHT_INLINE {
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
      if ((k & (run - 1)) != 0) continue;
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
