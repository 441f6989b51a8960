#pragma once

#include "tilewright/core/function_ref.hpp"
#include "tilewright/tile/multiply.hpp"
#include "tilewright/tile/quantized/byte_dots.hpp"

// The multiply of many rows of bytes. A register tile's width of B is staged in L1, in the form
// that the atom takes, and every row passes it; so the multiply knows nothing of formats.

namespace tilewright::tile::detail {

template <class Operands>
struct alignas(cache_line_bytes) BytePanel {
  using V = typename Operands::Target::Vector;

  /// Of a register tile.
  static constexpr Index tile_vectors =
      std::max(Operands::Target::tile_vectors, panel_width / V::lanes);
  static constexpr Index tile_width = tile_vectors * V::lanes;

  static constexpr Index depth = tile_width > panel_width ? longest_run : 2 * longest_run;

  /// ColumnTerms.
  struct Run {
    f32 scale[panel_width];
    f32 offset[panel_width];
    f32 sum[panel_width];
  };

  f32 steps[depth / 4 * Operands::parts][panel_width];  ///< Bits.
  Run runs[depth / 16];

  TILEWRIGHT_INLINE void set_quad(Index number, Index column, const V& codes) {
    TILEWRIGHT_UNROLL
    for (Index part = 0; part < Operands::parts; ++part) {
      Operands::part(codes, part).store(&steps[number * Operands::parts + part][column]);
    }
  }
};

/// Fills one panel from a depth of whole units and up to 16 columns: all but its runs' sums.
template <class Operands>
using StageBytes = FunctionRef<void(Range, Range, BytePanel<Operands>&)>;

/// Rows × a tile's width of totals, over one staged depth. Run is 0 if it is the form's.
template <class Atom, Index Rows, Finish Kind, Index Run>
class ByteTile {
  using Panel = BytePanel<typename Atom::Operands>;
  using V = typename Panel::V;
  static constexpr Index vectors = Panel::tile_vectors;
  static constexpr Index code_bytes = Atom::Operands::parts;
  static constexpr bool bulk = requires { typename Atom::Bulk; };

 public:
  /// Covers as many of a's `rows` as it can, and returns the rest.
  static Range sweep(const ByteRows& a, Range rows, const Panel* panels, const RowMajor<f32>& sums,
                     bool resumes, Lookahead& ahead) {
    const Index covered = round_down(rows.size, Rows);
    if (covered == 0) return rows;
    Atom::Target::enter([=, &ahead]() TILEWRIGHT_INLINE {
      const auto unit = start_unit(a.form().run);
      for (Index row = rows.begin; row < rows.begin + covered; row += Rows) {
        alignas(cache_line_bytes) f32 buffer[Rows * Panel::tile_width];
        const auto totals = row_major(buffer, Rows, Panel::tile_width);
        const RowMajor<f32> out = sums.slice_rows({row, Rows});
        for_each_vector([&](const auto& lanes)
                            TILEWRIGHT_INLINE { lanes.write(V::splat(0), totals); });
        if (resumes)
          for_each_vector([&](const auto& lanes)
                              TILEWRIGHT_INLINE { lanes.write(lanes.read(out), totals); });
        for (Index next = Rows; next < 2 * Rows; ++next) __builtin_prefetch(out.address(next, 0));
        multiply(unit, a.slice({row, Rows}, {0, a.depth()}), panels, buffer, ahead);
        for_each_vector([&](const auto& lanes)
                            TILEWRIGHT_INLINE { lanes.write(lanes.read(totals), out); });
      }
    });
    return rows.part(covered, rows.size);
  }

 private:
  static auto start_unit([[maybe_unused]] Index run) {
    if constexpr (bulk) {
      return typename Atom::Bulk(run);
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

  /// Of a line of the first panel.
  TILEWRIGHT_INLINE static V vector_of(const void* line, Index v) {
    const Index column = v * V::lanes;
    return arch::load_bits<V>(static_cast<const std::byte*>(line) +
                              column / panel_width * bytes_of<Panel> +
                              column % panel_width * bytes_of<f32>);
  }

  /// The totals stay in memory, which leaves the registers to the dot products.
  TILEWRIGHT_INLINE static void multiply(const auto& unit, const ByteRows& a, const Panel* panels,
                                         f32* totals, Lookahead& ahead) {
    const Index run = Run != 0 ? Run : a.form().run;
    arch::detail::BulkOperands operands{a.codes(0), a.row_bytes(),
                                        reinterpret_cast<const std::byte*>(panels->steps),
                                        bytes_of<Panel>, run};
    const auto* terms = reinterpret_cast<const std::byte*>(a.terms(0));
    const typename Panel::Run* column_terms = panels->runs;
    for (Index left = a.depth(); left > 0;) {
      ahead.pause();
      const Index until = std::max<Index>(left - ahead.interval(), 0);
      do {
        if constexpr (Run == 0) operands.depth = std::min(run, left);
        V dots[Rows][vectors];
        multiply_operands(unit, operands, dots);
        ColumnTerms<V> columns[vectors];
        TILEWRIGHT_UNROLL
        for (Index v = 0; v < vectors; ++v) {
          columns[v] = {vector_of(column_terms->scale, v), vector_of(column_terms->offset, v),
                        vector_of(column_terms->sum, v)};
        }
        totals = arch::detail::opaque(totals);
        TILEWRIGHT_UNROLL
        for (Index row = 0; row < Rows; ++row) {
          finish_run<Kind>(dots[row],
                           *reinterpret_cast<const RunTerms*>(terms + row * operands.row_bytes),
                           columns, totals + row * Panel::tile_width);
        }
        advance(operands, run);
        terms += bytes_of<RunTerms>;
        ++column_terms;
      } while ((left -= run) > until);
    }
  }

  static void advance(arch::detail::BulkOperands& operands, Index depth) {
    operands.activations += depth * code_bytes;
    operands.quads = arch::detail::opaque(operands.quads + depth * code_bytes * panel_width);
  }

  TILEWRIGHT_INLINE static void multiply_operands([[maybe_unused]] const auto& unit,
                                                  arch::detail::BulkOperands operands,
                                                  V (&dots)[Rows][vectors]) {
    const auto weights = [&](Index step, Index v) TILEWRIGHT_INLINE {
      return vector_of(operands.quads + step * cache_line_bytes, v);
    };
    if constexpr (bulk) {
      unit.multiply(operands, dots);
    } else if constexpr (Run != 0) {
      multiply_run<Atom, Run, true>(dots, operands.activations, operands.row_bytes, weights);
    } else {
      constexpr Index turn = 16;
      TILEWRIGHT_UNROLL
      for (Index i = 0; i < Rows * vectors; ++i) dots[i / vectors][i % vectors] = V::splat(0);
      do {
        multiply_run<Atom, turn, false>(dots, operands.activations, operands.row_bytes, weights);
        advance(operands, turn);
      } while ((operands.depth -= turn) > 0);
    }
  }
};

/// The atom without its matrix unit.
template <class Atom>
struct VectorAtomOf {
  using Type = Atom;
};

template <class Atom>
requires requires { typename Atom::Base; }
struct VectorAtomOf<Atom> {
  using Type = typename Atom::Base;
};

template <class Atom>
using VectorAtom = typename VectorAtomOf<Atom>::Type;

/// Sets the sums of a panel's runs, which only the activations' offsets multiply.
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
              dots, reinterpret_cast<const std::byte*>(ones.data()), 0,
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

inline constexpr Index byte_tile_rows = 4;

/// All of a's rows, by a whole tile's width.
template <class Atom, Finish Kind, Index Run>
void sweep_bytes(const ByteRows& a, const BytePanel<typename Atom::Operands>* panels,
                 const RowMajor<f32>& sums, bool resumes, Lookahead& ahead) {
  Range rows{0, a.rows()};
  if constexpr (requires { typename Atom::Bulk; }) {
    rows =
        ByteTile<Atom, Atom::Bulk::rows, Kind, Run>::sweep(a, rows, panels, sums, resumes, ahead);
  }
  rows = ByteTile<VectorAtom<Atom>, byte_tile_rows, Kind, Run>::sweep(a, rows, panels, sums,
                                                                      resumes, ahead);
  ByteTile<VectorAtom<Atom>, 1, Kind, Run>::sweep(a, rows, panels, sums, resumes, ahead);
}

/// Lets `sweep(rows, sums)` write a whole tile's width where there are fewer columns.
template <Index Width>
void sweep_narrow(const RowMajor<f32>& sums, bool resumes,
                  FunctionRef<void(Range, const RowMajor<f32>&)> sweep) {
  constexpr Index height = 16;
  const auto row_bytes = static_cast<std::size_t>(sums.columns()) * sizeof(f32);
  alignas(cache_line_bytes) f32 buffer[height][Width] = {};
  for (Index first = 0; first < sums.rows(); first += height) {
    const Range rows = Range{0, sums.rows()}.part(first, height);
    for (Index i = 0; resumes && i < rows.size; ++i)
      std::memcpy(buffer[i], sums.address(first + i, 0), row_bytes);
    sweep(rows, row_major(buffer[0], rows.size, Width));
    for (Index i = 0; i < rows.size; ++i)
      std::memcpy(sums.address(first + i, 0), buffer[i], row_bytes);
  }
}

/// sums = a × b, or sums += a × b, where `stage` gives b. Each sum is one chain of runs.
template <class Atom, Finish Kind, Index Run>
void multiply_bytes(const ByteRows& a, StageBytes<typename Atom::Operands> stage,
                    const RowMajor<f32>& sums, Update update, Lookahead& ahead) {
  using Panel = BytePanel<typename Atom::Operands>;
  constexpr Index width = Panel::tile_width;
  const Range all_rows{0, a.rows()};
  const Index pieces = std::max<Index>(ceil_div(a.depth(), Panel::depth), 1);
  ahead.spread_over(pieces * ceil_div(sums.columns(), width) *
                        (a.rows() / byte_tile_rows + a.rows() % byte_tile_rows),
                    ceil_div(a.depth(), pieces), a.form().run);

  Panel panels[width / panel_width];
  for (Index piece = 0; piece < pieces; ++piece) {
    const Range depth = Range{0, a.depth()}.part(piece * Panel::depth, Panel::depth);
    const bool resumes = piece > 0 || update != Update::overwrite;
    for (Index first = 0; first < sums.columns(); first += width) {
      const Range columns = Range{0, sums.columns()}.part(first, width);
      for (Index i = 0; Panel & panel : panels) {
        // Past the last column, any numbers will do.
        const Range own = columns.part(panel_width * i++, panel_width);
        stage(depth, own.size > 0 ? own : columns.part(0, panel_width), panel);
        if constexpr (Kind >= Finish::general)
          sum_columns<VectorAtom<Atom>>(panel, depth.size, a.form().run);
      }
      const auto sweep = [&](Range rows, const RowMajor<f32>& out) {
        sweep_bytes<Atom, Kind, Run>(a.slice(rows, depth), panels, out, resumes, ahead);
      };
      const RowMajor<f32> out = sums.slice_columns(columns);
      columns.size == width ? sweep(all_rows, out) : sweep_narrow<width>(out, resumes, sweep);
    }
  }
}

}  // namespace tilewright::tile::detail
