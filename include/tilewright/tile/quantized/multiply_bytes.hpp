#pragma once

#include "tilewright/core/function_ref.hpp"
#include "tilewright/tile/multiply.hpp"
#include "tilewright/tile/quantized/byte_dots.hpp"

// The multiply for many rows of bytes. One register tile's width of B is staged in L1, in the
// atom's form, and every row reuses it. The multiply is therefore independent of the format.

namespace tilewright::tile::detail {

/// One staged panel of B: its codes in the atom's form, and the terms of each run.
template <class Operands>
struct alignas(cache_line_bytes) BytePanel {
  using V = typename Operands::Target::Vector;

  /// The columns in a register tile.
  static constexpr Index tile_width = Operands::Target::byte_tile.vectors * V::lanes;

  /// The depth is chosen so that a register tile's panels leave room in an L1 of 32 KiB.
  static constexpr Index depth =
      Operands::parts == 1 ? 3 * longest_run : (16 << 10) / (tile_width * Operands::parts);

  /// The ColumnTerms of one run, for all the panel's columns. Within a super-block, the scale is an
  /// atom's factor, and both it and the offset are multiples of the super-block's.
  struct Run {
    f32 scale[panel_width];
    f32 offset[panel_width];
    f32 sum[panel_width];
  };

  f32 steps[depth / 4 * Operands::parts][panel_width];  ///< These hold packed codes, not floats.
  Run runs[depth / 16];
  Run superblocks[depth / formats::superblock_depth];

  TILEWRIGHT_INLINE void set_quad(Index number, Index column, const V& codes) {
    TILEWRIGHT_UNROLL
    for (Index part = 0; part < Operands::parts; ++part) {
      Operands::part(codes, part).store(&steps[number * Operands::parts + part][column]);
    }
  }
};

/// Fills a panel, except its runs' sums, from a depth range of whole units and up to 16 columns.
template <class Operands>
using StageBytes = FunctionRef<void(Range, Range, BytePanel<Operands>&)>;

/// Where a sweep reads its initial totals, and where it writes the final ones.
struct Passage {
  RowMajor<const f32> from;
  RowMajor<f32> to;
};

/// A register tile of Rows rows over one staged depth. If Run is 0, the ByteForm gives the run.
template <class Atom, Index Rows, Finish Kind, Index Run>
class ByteTile {
  using Panel = BytePanel<typename Atom::Operands>;
  using V = typename Panel::V;
  static constexpr arch::detail::ByteTileShape shape = Atom::Target::byte_tile;
  static constexpr Index vectors = shape.vectors;
  static constexpr Index code_bytes = Atom::Operands::parts;
  static constexpr bool in_superblocks = has_superblocks(Kind);

  /// The number of totals. A super-block's scaled sums follow them.
  static constexpr Index size = Rows * Panel::tile_width;

 public:
  /// Multiplies `rows` of a by the staged panels. `rows.size` must be a multiple of Rows.
  static void sweep(const ByteRows& a, Range rows, const Panel* panels, const Passage& sums,
                    Lookahead& ahead) {
    if (rows.size == 0) return;
    Atom::Target::enter([=, &ahead]() TILEWRIGHT_INLINE {
      const auto unit = start_unit(a.form().run);
      alignas(cache_line_bytes) f32 buffer[(in_superblocks ? 2 : 1) * size];
      if constexpr (in_superblocks) std::fill_n(buffer + size, size, 0.0F);
      for (Index row = rows.begin; row < rows.end(); row += Rows) {
        const auto totals = row_major(buffer, Rows, Panel::tile_width);
        copy_tile(sums.from.slice_rows({row, Rows}), totals);
        const RowMajor<f32> out = sums.to.slice_rows({row, Rows});
        for_each_vector([&](const auto& lanes) TILEWRIGHT_INLINE {
          __builtin_prefetch(out.address(lanes.row, lanes.column));
        });
        multiply(unit, a.slice({row, Rows}, {0, a.depth()}), panels, buffer, ahead);
        copy_tile(totals, {arch::detail::opaque(out.data()), out.layout()});
      }
    });
  }

 private:
  static auto start_unit([[maybe_unused]] Index run) {
    if constexpr (requires { Atom::MatrixUnit::has_own_registers; }) {
      return typename Atom::MatrixUnit(run);
    } else {
      return nullptr;
    }
  }

  template <class Function>
  TILEWRIGHT_INLINE static void for_each_vector(const Function& function) {
    TILEWRIGHT_UNROLL
    for (Index i = 0; i < Rows * vectors; ++i)
      function(Lanes<V, Int<V::lanes>>{i / vectors, i % vectors * V::lanes, {}});
  }

  TILEWRIGHT_INLINE static void copy_tile(const RowMajor<const f32>& from,
                                          const RowMajor<f32>& to) {
    for_each_vector([&](const auto& lanes)
                        TILEWRIGHT_INLINE { lanes.write(lanes.read(from), to); });
  }

  /// Loads vector v of a tile's row, given that row's address in the first panel.
  TILEWRIGHT_INLINE static V vector_of(const void* line, Index v) {
    const Index column = v * V::lanes;
    return arch::load_bits<V>(static_cast<const std::byte*>(line) +
                              column / panel_width * bytes_of<Panel> +
                              column % panel_width * bytes_of<f32>);
  }

  static arch::detail::MatrixUnitOperands first_run(const ByteRows& a, const Panel* panels) {
    return {a.codes(0), a.row_bytes(), reinterpret_cast<const std::byte*>(panels->steps),
            bytes_of<Panel>, Run != 0 ? Run : a.form().run};
  }

  /// Returns a function that gives a row's terms, where `first` points to the first row's.
  static auto by_row(const RunTerms* first, Index row_bytes) {
    return [=](Index row) {
      return reinterpret_cast<const RunTerms*>(reinterpret_cast<const std::byte*>(first) +
                                               row * row_bytes);
    };
  }

  /// Adds a run's dot products to the totals, or to its super-block.
  TILEWRIGHT_INLINE static void finish(const V (&dots)[Rows][vectors], const auto& terms,
                                       const typename Panel::Run& run, f32* totals) {
    if constexpr (in_superblocks) {
      add_to_superblock<Atom, Rows, vectors>(
          [&](Index row, Index v) TILEWRIGHT_INLINE {
            // A matrix unit starts its sums from zero.
            constexpr bool lacks_start =
                arch::HasMatrixUnit<Atom> && Kind == Finish::centred_superblock;
            return lacks_start ? add_words(dots[row][v], V::splat(terms(row)->start()))
                               : dots[row][v];
          },
          [&](Index v) TILEWRIGHT_INLINE { return vector_of(run.scale, v); }, totals + size);
    } else {
      ColumnTerms<V> columns[vectors];
      TILEWRIGHT_UNROLL
      for (Index v = 0; v < vectors; ++v)
        columns[v] = {vector_of(run.scale, v), vector_of(run.offset, v), vector_of(run.sum, v)};
      TILEWRIGHT_UNROLL
      for (Index row = 0; row < Rows; ++row)
        finish_run<Kind>(dots[row], *terms(row), columns, totals + row * Panel::tile_width);
    }
  }

  /// Finishes a super-block, if one ends after this many `runs`.
  TILEWRIGHT_INLINE static void finish_any_superblock(const ByteRows& a, const Panel* panels,
                                                      std::size_t runs, f32* totals) {
    if constexpr (in_superblocks) {
      constexpr std::size_t groups = formats::superblock_depth / Run;
      if (runs % groups != 0) [[likely]]
        return;
      // Hiding these keeps the optimiser from preparing them in the loop over runs.
      totals = arch::detail::opaque(totals);
      const typename Panel::Run* const first = panels->runs + runs - groups;
      const typename Panel::Run& block = panels->superblocks[runs / groups - 1];
      finish_superblock<Atom, Kind, Run, Rows, vectors>(
          by_row(arch::detail::opaque(a.terms(0) + (runs - groups)), a.row_bytes()),
          [&](Index group, Index v) TILEWRIGHT_INLINE { return vector_of(first[group].offset, v); },
          [&](Index v) TILEWRIGHT_INLINE {
            return formats::ScaleAndOffset<V>{vector_of(block.scale, v),
                                              vector_of(block.offset, v)};
          },
          totals + size, totals);
    }
  }

  /// This overload is for atoms whose dot products are computed in vector registers.
  TILEWRIGHT_INLINE static void multiply(std::nullptr_t, const ByteRows& a, const Panel* panels,
                                         f32* totals, Lookahead& ahead) {
    arch::detail::MatrixUnitOperands operands = first_run(a, panels);
    const Index run = operands.depth;
    std::size_t runs = 0;
    for (Index left = a.depth(); left > 0;) {
      ahead.pause();
      const Index until = std::max<Index>(left - ahead.interval(), 0);
      do {
        if constexpr (Run == 0) operands.depth = std::min(run, left);
        const auto terms = by_row(a.terms(0) + runs, operands.row_bytes);
        for_dots(operands, terms, [&](const auto& dots) TILEWRIGHT_INLINE {
          // Hiding the pointer stops the optimiser from keeping the totals in registers.
          if constexpr (arch::HasMatrixUnit<Atom> || !shape.holds_totals || in_superblocks)
            totals = arch::detail::opaque(totals);
          finish(dots, terms, panels->runs[runs], totals);
        });
        finish_any_superblock(a, panels, ++runs, totals);
        advance(operands, run);
      } while ((left -= run) > until);
    }
  }

  /// This overload is for a matrix unit with its own registers. Its latency is long, so the loop is
  /// pipelined: while run n is multiplied, run n - 1 is stored and run n - 2 is finished.
  template <class Unit>
  TILEWRIGHT_INLINE static void multiply(const Unit& unit, const ByteRows& a, const Panel* panels,
                                         f32* totals, Lookahead& ahead) {
    arch::detail::MatrixUnitOperands operands = first_run(a, panels);
    const Index run = operands.depth;
    const Index runs = ceil_div(a.depth(), run);
    V dots[2][Rows][vectors];
    for (Index number = 0, pause = 0; number < runs + 2; ++number) {
      if (number < runs) {
        for (; pause <= number * run; pause += ahead.interval()) ahead.pause();
        if constexpr (Run == 0) operands.depth = std::min(run, a.depth() - number * run);
        unit.begin(number, operands);
        advance(operands, run);
      }
      if (number >= 1 && number <= runs) unit.collect(number - 1, dots[(number - 1) % 2]);
      if (number < 2) continue;
      finish(dots[number % 2], by_row(a.terms(0) + (number - 2), operands.row_bytes),
             panels->runs[number - 2], arch::detail::opaque(totals));
      finish_any_superblock(a, panels, static_cast<std::size_t>(number - 1), totals);
    }
  }

  static void advance(arch::detail::MatrixUnitOperands& operands, Index depth) {
    operands.activations += depth * code_bytes;
    operands.quads = arch::detail::opaque(operands.quads + depth * code_bytes * panel_width);
  }

  /// Calls `use` with a run's dot products, or within a super-block with each of its bursts' sums.
  TILEWRIGHT_INLINE static void for_dots(arch::detail::MatrixUnitOperands operands,
                                         const auto& terms, const auto& use) {
    const auto activations = [&](Index row) {
      return operands.activations + row * operands.row_bytes;
    };
    const auto weights = [&](Index step, Index v) TILEWRIGHT_INLINE {
      return vector_of(operands.quads + step * cache_line_bytes, v);
    };
    [[maybe_unused]] V dots[Rows][vectors];
    if constexpr (arch::HasMatrixUnit<Atom>) {
      Atom::MatrixUnit::multiply(operands, dots);
    } else if constexpr (in_superblocks) {
      return multiply_in_superblock<Atom, Kind, Run, Rows, vectors>(activations, terms, weights,
                                                                    use);
    } else if constexpr (Run != 0) {
      multiply_run<Atom, Run, true>(dots, activations, weights);
    } else {
      constexpr Index turn = 16;
      TILEWRIGHT_UNROLL
      for (Index i = 0; i < Rows * vectors; ++i) dots[i / vectors][i % vectors] = V::splat(0);
      do {
        multiply_run<Atom, turn, false>(dots, activations, weights);
        advance(operands, turn);
      } while ((operands.depth -= turn) > 0);
    }
    use(dots);
  }
};

/// The atom without its matrix unit.
template <class Atom>
struct VectorAtomOf {
  using Type = Atom;
};

template <arch::HasMatrixUnit Atom>
struct VectorAtomOf<Atom> {
  using Type = typename Atom::Base;
};

template <class Atom>
using VectorAtom = typename VectorAtomOf<Atom>::Type;

/// Computes each run's sum of weights, which is needed only to apply the activations' offsets.
template <class Atom>
void sum_columns(BytePanel<typename Atom::Operands>& panel, Index depth, Index run) {
  using V = typename Atom::Target::Vector;
  constexpr Index turn = formats::unit_depth;
  Atom::Target::enter([=, &panel]() TILEWRIGHT_INLINE {
    std::array<typename Atom::Operands::Activation, turn> ones;
    ones.fill(1);
    for (Index first = 0; first < depth; first += run) {
      auto& terms = panel.runs[first / run];
      const Index end = std::min(first + run, depth);
      for (Index column = 0; column < panel_width; column += V::lanes) {
        V dots[1][1] = {{V::splat(0)}};
        for (Index k = first; k < end; k += turn) {
          multiply_run<Atom, turn, false>(
              dots, [&](Index /*row*/) { return ones.data(); },
              [&](Index step, Index /*vector*/) TILEWRIGHT_INLINE {
                return V::load(&panel.steps[k / 4 * Atom::Operands::parts + step][column]);
              });
        }
        multiply_add(words_to_floats(dots[0][0]), V::load(terms.scale + column),
                     V::load(terms.offset + column) * (end - first))
            .store(terms.sum + column);
      }
    }
  });
}

template <class Atom, Index Run>
concept MatrixUnitFor = (Run == 0 ? longest_run : Run) >= Atom::MatrixUnit::shortest_run;

/// Multiplies all the rows of a by one register tile's width of staged panels.
template <class Atom, Finish Kind, Index Run>
void sweep_bytes(const ByteRows& a, const BytePanel<typename Atom::Operands>* panels,
                 const Passage& sums, Lookahead& ahead) {
  constexpr Index tall = Atom::Target::byte_tile.rows;
  constexpr Index middle = 4;
  Range rows{0, a.rows()};
  const auto cover = [&]<class Own, Index Rows>(Index spared = 0) {
    const Index count = round_down(rows.size - spared, Rows);
    ByteTile<Own, Rows, Kind, Run>::sweep(a, rows.part(0, count), panels, sums, ahead);
    rows = rows.part(count, rows.size);
  };
  if constexpr (MatrixUnitFor<Atom, Run>) {
    if (a.form().run >= Atom::MatrixUnit::shortest_run)
      cover.template operator()<Atom, Atom::MatrixUnit::rows>();
  }
  if constexpr (tall > middle) {
    // Single rows are slow, so reserve two `middle` tiles if that leaves fewer single rows.
    const bool gives_way =
        rows.size >= 2 * middle && (rows.size - 2 * middle) % tall < rows.size % tall % middle;
    cover.template operator()<VectorAtom<Atom>, tall>(gives_way ? 2 * middle : 0);
  }
  cover.template operator()<VectorAtom<Atom>, middle>();
  cover.template operator()<VectorAtom<Atom>, 1>();
}

/// The most rows that share one staged copy of B. Twice as many are no faster.
inline constexpr Index most_byte_rows = 144;

/// Multiplies up to `most_byte_rows` rows by up to a tile's width, over the whole depth. Partial
/// totals stay in a local buffer, because the rows of `sums` may all map to the same cache sets.
template <class Atom, Finish Kind, Index Run>
void multiply_byte_columns(const ByteRows& a, StageBytes<typename Atom::Operands> stage,
                           Range columns, const RowMajor<f32>& sums, Update update,
                           Lookahead& ahead) {
  using Panel = BytePanel<typename Atom::Operands>;
  constexpr Index width = Panel::tile_width;
  static constexpr f32 zeros[width] = {};
  alignas(cache_line_bytes) f32 buffer[most_byte_rows * width];
  const RowMajor<f32> kept = row_major(buffer, a.rows(), width);
  const RowMajor<f32> last = columns.size == width ? sums : kept;
  const auto copy_columns = [&](const RowMajor<f32>& from, const RowMajor<f32>& to) {
    if (columns.size == width) return;
    for (Index row = 0; row < a.rows(); ++row)
      std::memcpy(to.address(row, 0), from.address(row, 0),
                  static_cast<std::size_t>(columns.size) * sizeof(f32));
  };

  RowMajor<const f32> from = row_major(zeros, a.rows(), width, 0);
  if (update != Update::overwrite) {
    if (columns.size < width) std::fill_n(buffer, a.rows() * width, 0.0F);
    copy_columns(sums, kept);
    from = last;
  }
  Panel panels[width / panel_width];
  for (Index k = 0; k < std::max<Index>(a.depth(), 1); k += Panel::depth, from = kept) {
    const Range depth = Range{0, a.depth()}.part(k, Panel::depth);
    for (Index i = 0; Panel & panel : panels) {
      // A panel past the last column repeats the first panel, and its results are discarded.
      const Range own = columns.part(panel_width * i++, panel_width);
      stage(depth, own.size > 0 ? own : columns.part(0, panel_width), panel);
      if constexpr (Kind >= Finish::general)
        sum_columns<VectorAtom<Atom>>(panel, depth.size, a.form().run);
    }
    sweep_bytes<Atom, Kind, Run>(a.slice({0, a.rows()}, depth), panels,
                                 {from, depth.end() < a.depth() ? kept : last}, ahead);
  }
  copy_columns(kept, sums);
}

/// sums = a × b, or sums += a × b, where `stage` supplies b. Each sum adds its runs in order.
template <class Atom, Finish Kind, Index Run>
void multiply_bytes(const ByteRows& a, StageBytes<typename Atom::Operands> stage,
                    const RowMajor<f32>& sums, Update update, Lookahead& ahead) {
  using Panel = BytePanel<typename Atom::Operands>;
  constexpr Index width = Panel::tile_width;
  const Index pieces = std::max<Index>(ceil_div(a.depth(), Panel::depth), 1);
  Index tall = Atom::Target::byte_tile.rows;
  if constexpr (MatrixUnitFor<Atom, Run>) tall = Atom::MatrixUnit::rows;
  const Index tiles = ceil_div(a.rows(), tall) * ceil_div(sums.columns(), width);
  ahead.spread_over(pieces * tiles, ceil_div(a.depth(), pieces), a.form().run);
  for (Index row = 0; row < a.rows(); row += most_byte_rows) {
    const Range rows = Range{0, a.rows()}.part(row, most_byte_rows);
    for (Index first = 0; first < sums.columns(); first += width) {
      const Range columns = Range{0, sums.columns()}.part(first, width);
      multiply_byte_columns<Atom, Kind, Run>(a.slice(rows, {0, a.depth()}), stage, columns,
                                             sums.slice(rows, columns), update, ahead);
    }
  }
}

}  // namespace tilewright::tile::detail
