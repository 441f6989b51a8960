#pragma once

#include "tilewright/epilogue/program.hpp"
#include "tilewright/epilogue/totals.hpp"
#include "tilewright/tile/lanes.hpp"

// How a Program runs. Only code that hands one to a Gemm needs this; building one does not.

namespace tilewright::epilogue {

/// One pass over one piece of a tile. Every step is one vector loop. Its value is a view of data
/// that is already there where possible, and otherwise has a slot of the scratch memory.
/// Fusing steps into one loop would gain at most 2% of a product's time.
template <class Target>
class Program::Evaluation {
 public:
  Evaluation(const Program& program, const Tile& piece, f32* scratch)
      : program_(program), piece_(piece), scratch_(scratch) {}

  void run(const AnyOutput& output) {
    const std::size_t last = program_.size_ - 1;
    for (std::size_t i = 0; i < last; ++i) values_[i].view = evaluate(program_.steps_[i]);

    // A final function call writes straight to an f32 output.
    const Step& step = program_.steps_[last];
    if (step.kind == Kind::call && output.dtype() == DType::f32) {
      const Matrix<f32> out = output.at<f32>(piece_.place);
      if (has_contiguous_rows(out)) return call(step, as_row_major(out));
    }
    write(evaluate(step), output, piece_.place);
  }

  static void write(const RowMajor<const f32>& value, const AnyOutput& output, const Place& place) {
    output.visit_numbers(place, [&](const auto& out) { tile::copy<Target>(value, out); });
  }

 private:
  using View = RowMajor<const f32>;

  Index rows() const { return piece_.place.rows.size; }
  Index columns() const { return piece_.place.columns.size; }

  View evaluate(const Step& step) {
    if (step.kind == Kind::accumulator) return piece_.sums[step.number];
    if (step.kind == Kind::copy) return input(step, 0);
    if (step.kind == Kind::scalar)
      return load(Matrix<const f32>(&step.scalar, Layout(mode(rows(), 0), mode(columns(), 0))));
    if (step.kind == Kind::call) {
      const RowMajor<f32> out = slot(rows());
      call(step, out);
      return out;
    }
    const Operand& operand = program_.operands()[step.number];
    const AnyArray& array = operand.array;
    if (operand.reduction) {
      operand.totals->add<Target>(input(step, 0), piece_.place);
      return input(step, 0);
    }
    if (step.kind == Kind::store) {
      write(input(step, 0), {const_cast<void*>(array.data()), array.dtype(), array.layout()},
            piece_.place);
      return input(step, 0);
    }
    View value;
    array.visit_numbers(piece_.place, [&](const auto& matrix) { value = load(matrix); });
    return value;
  }

  template <class T>
  View load(const Matrix<const T>& matrix) {
    if constexpr (std::same_as<T, f32>) {
      if (has_contiguous_rows(matrix)) return as_row_major(matrix);
    }
    const bool rows_repeat = matrix.row_stride() == 0;
    const RowMajor<f32> out = slot(rows_repeat ? 1 : rows());
    tile::generate<Target>(out, tile::reader(matrix));
    return row_major<const f32>(out.data(), rows(), columns(), rows_repeat ? 0 : out.row_stride());
  }

  RowMajor<f32> slot(Index height) {
    const RowMajor<f32> out = row_major(scratch_, height, columns(), round_up(columns(), 16));
    scratch_ = out.address(height, 0);
    return out;
  }

  const View& input(const Step& step, std::size_t position) const {
    return values_[static_cast<std::size_t>(step.inputs[position])].view;
  }

  void call(const Step& step, const RowMajor<f32>& out) const {
    static constexpr auto table =
        std::apply([]<class... Functions>(
                       const Functions&...) { return std::array{&Evaluation::map<Functions>...}; },
                   detail::functions);
    (this->*table[step.number])(step, out);
  }

  template <class F>
  void map(const Step& step, const RowMajor<f32>& out) const {
    [&]<std::size_t... Positions>(std::index_sequence<Positions...>) {
      tile::generate<Target>(out, [inputs = std::array{input(step, Positions)...}](
                                      const auto& lanes) TILEWRIGHT_INLINE {
        return decltype(F::compute){}(lanes.read(inputs[Positions])...);
      });
    }
    (std::make_index_sequence<F::arity>{});
  }

  /// Left uninitialised until its step has run.
  union Slot {
    Slot() {}  // NOLINT(*-use-equals-default)
    View view;
  };

  const Program& program_;
  const Tile& piece_;
  f32* scratch_;
  std::array<Slot, max_steps> values_;
};

template <class Target>
void Program::apply(const Tile& tile, const AnyOutput& output) const {
  if (size_ == 0) return Evaluation<Target>::write(tile.sums[0], output, tile.place);

  constexpr Index scratch_floats = 8192;
  alignas(cache_line_bytes) f32 scratch[scratch_floats];
  const Index slot_floats = round_down(scratch_floats / static_cast<Index>(size_), 16);
  const Range all_rows{0, tile.place.rows.size};
  const Range all_columns{0, tile.place.columns.size};
  Index width = std::min(round_up(all_columns.size, 16), slot_floats);
  for (const Operand& operand : operands()) {
    if (operand.reduction) width = std::min(width, operand.totals->best_width());
  }
  const Index height = slot_floats / width;

  for (Index row = 0; row < all_rows.size; row += height) {
    for (Index column = 0; column < all_columns.size; column += width) {
      const Tile piece = tile.slice(all_rows.part(row, height), all_columns.part(column, width));
      Evaluation<Target>(*this, piece, scratch).run(output);
    }
  }
}

}  // namespace tilewright::epilogue
