#pragma once

#include "tilewright/block/activation_rows.hpp"
#include "tilewright/block/multiplier.hpp"
#include "tilewright/block/quantized_source.hpp"
#include "tilewright/tile/multiply_bf16.hpp"
#include "tilewright/tile/quantized/multiply_integers.hpp"

// The Multipliers of quantised and integer weights. They borrow everything.

namespace tilewright::block::detail {

/// Calls `function(piece, ahead)` for each piece of `b`. `ahead` prefetches the next piece.
template <class Function>
void for_each_staging(const tile::detail::Encoded& b, Index deepest, Index width,
                      const Function& function) {
  const Index steps = ceil_div(b.rows(), deepest);
  const auto piece_at = [&](Index number) {
    return Piece{Range{0, b.rows()}.part(number % steps * deepest, deepest),
                 Range{0, b.columns()}.part(number / steps * width, width)};
  };
  for (Index number = 0; !piece_at(number).empty(); ++number) {
    tile::Lookahead ahead;
    if (const Piece next = piece_at(number + 1); !next.empty()) ahead.add(next.of(b).lines());
    function(piece_at(number), ahead);
  }
}

/// Multiplies float activations by quantised weights, which are decoded to their exact values.
template <class Target>
class DecodingMultiplier final : public Multiplier {
  using Atom = arch::FloatAtom<Target>;

 public:
  DecodingMultiplier(const ActivationRows& a, const Products<QuantizedSource>& b,
                     const ScratchLayout& layout, const WorkerContext& worker_context)
      : a_(a),
        b_(b),
        kernels_(b[0].decoder->kernels(Target::isa)),
        streamed_rows_(b[0].decoder->most_streamed_rows(Target::isa, false)),
        layout_(layout),
        worker_context_(worker_context) {}

  void multiply(const Step& step, const Piece& strip, const RowMajor<f32>& sums,
                tile::Lookahead& /*ahead*/) override {
    const Region region = step.region.slice(strip);
    const RowMajor<const f32> a = a_strip(region.a_place());
    const tile::detail::Encoded b = b_[step.product].at(region.b_place());
    worker_context_.tracer.enter(Phase::multiply);
    const bool in_order = layout_.update() == tile::Update::resume && b.rows() > 0;
    const auto stream = in_order ? kernels_.stream_floats_in_order : kernels_.stream_floats;
    if (b.rows() == 0 || (a.rows() <= streamed_rows_ && stream != nullptr)) {
      for (Index row = 0; row < a.rows(); row += streamed_rows_) {
        const Range rows = Range{0, a.rows()}.part(row, streamed_rows_);
        stream(a.slice_rows(rows), b, sums.slice_rows(rows), step.update);
      }
    } else {
      multiply_staged(a, b, sums, step.update);
    }
  }

 private:
  /// Decodes a register tile's width of B into L1 at a time, and multiplies every row by it.
  void multiply_staged(const RowMajor<const f32>& a, const tile::detail::Encoded& b,
                       const RowMajor<f32>& sums, tile::Update update) const {
    constexpr Index width = round_up(tile::tile_width<Atom>, tile::panel_width);
    constexpr Index deepest = width > tile::panel_width ? 128 : 256;
    alignas(cache_line_bytes)
        f32 buffer[tile::packed_bytes<f32, 1>(deepest, width) / bytes_of<f32>];

    for_each_staging(b, deepest, width, [&](const Piece& piece, tile::Lookahead& ahead) {
      const auto panels = tile::packed_panels<1>(buffer, deepest, piece.columns.size)
                              .slice_rows({0, piece.rows.size});
      kernels_.decode_floats(piece.of(b), panels);
      tile::multiply<Atom>(a.slice_columns(piece.rows), tile::Panels<const f32, 1>(panels),
                           sums.slice_columns(piece.columns),
                           piece.rows.begin == 0 ? update : layout_.update(), ahead);
    });
  }

  /// Returns a strip of A as f32. The copy is reused until the strip changes.
  RowMajor<const f32> a_strip(const Place& place) {
    const auto copy =
        layout_.a_strip<f32>(worker_context_.scratch, place.rows.size, place.columns.size);
    if (std::exchange(copied_a_, place) == place) return copy;
    worker_context_.tracer.enter(Phase::pack);
    for (Index row = 0; row < copy.rows(); ++row)
      a_.read<Target>(place.batch, place.rows.begin + row, place.columns, copy.address(row, 0));
    return copy;
  }

  const ActivationRows& a_;
  const Products<QuantizedSource>& b_;
  tile::detail::FormatKernels kernels_;
  Index streamed_rows_;
  const ScratchLayout& layout_;
  WorkerContext worker_context_;
  Place copied_a_;
};

/// The Multiplier for fast maths on a matrix unit. The launch has rounded all of A to bf16. The
/// weights are decoded and rounded into L1, where all rows share them.
template <arch::HasMatrixUnit Atom>
class RoundingMultiplier final : public Multiplier {
  static constexpr Index width = Atom::MatrixUnit::most_columns;
  static constexpr Index deepest = 640;

 public:
  RoundingMultiplier(const ActivationRows& source, const RowMajor<const bf16>& a,
                     const Products<QuantizedSource>& b, Tracer tracer)
      : source_(source),
        a_(a),
        b_(b),
        kernels_(b[0].decoder->kernels(Atom::isa)),
        tracer_(tracer) {}

  void multiply(const Step& step, const Piece& strip, const RowMajor<f32>& sums,
                tile::Lookahead& /*ahead*/) override {
    const Region region = step.region.slice(strip);
    const Range rows = region.place.rows;
    const auto a =
        a_.slice({source_.first_row(region.a_place().batch) + rows.begin, rows.size}, region.depth);
    const tile::detail::Encoded b = b_[step.product].at(region.b_place());
    const Index depth =
        round_up(ceil_div(b.rows(), ceil_div(b.rows(), deepest)), formats::unit_depth);
    alignas(cache_line_bytes)
        bf16 buffer[tile::packed_bytes<bf16, 2>(deepest, width) / bytes_of<bf16>];
    tracer_.enter(Phase::multiply);
    for_each_staging(b, depth, width, [&](const Piece& piece, tile::Lookahead& ahead) {
      const auto panels = tile::packed_panels<2>(buffer, deepest, piece.columns.size)
                              .slice_rows({0, piece.rows.size});
      stage(piece.of(b), panels);
      tile::detail::multiply_bf16<Atom>(
          a.slice_columns(piece.rows), tile::Panels<const bf16, 2>(panels),
          sums.slice_columns(piece.columns),
          piece.rows.begin == 0 ? step.update : tile::Update::accumulate,
          tile::detail::Bf16Unit::matrix, ahead);
    });
  }

 private:
  void stage(const tile::detail::Encoded& b, const tile::Panels<bf16, 2>& panels) const {
    constexpr Index turn = 128;
    alignas(cache_line_bytes) f32 exact[turn * tile::panel_width];
    for (Index column = 0; column < b.columns(); column += tile::panel_width) {
      for (Index k = 0; k < b.rows(); k += turn) {
        const Piece piece{Range{0, b.rows()}.part(k, turn),
                          Range{0, b.columns()}.part(column, tile::panel_width)};
        kernels_.decode_floats(piece.of(b),
                               tile::packed_panels<1>(exact, piece.rows.size, piece.columns.size));
        tile::pack<typename Atom::Target>(
            Matrix<const f32>(row_major(exact, piece.rows.size, tile::panel_width)),
            piece.of(panels));
      }
    }
  }

  const ActivationRows& source_;
  RowMajor<const bf16> a_;
  const Products<QuantizedSource>& b_;
  tile::detail::FormatKernels kernels_;
  Tracer tracer_;
};

/// All of A, as bytes that the launch has prepared for every block and product to share.
struct PreparedRows {
  const ActivationRows& source;
  tile::detail::ByteRows bytes;

  tile::detail::ByteRows at(const Place& place) const {
    return bytes.slice({source.first_row(place.batch) + place.rows.begin, place.rows.size},
                       place.columns);
  }
};

/// Multiplies PreparedRows by quantised weights.
class ByteMultiplier final : public Multiplier {
 public:
  ByteMultiplier(const PreparedRows& a, const Products<QuantizedSource>& b, Isa isa, Tracer tracer)
      : a_(a), b_(b), kernels_(b[0].decoder->kernels(isa)), tracer_(tracer) {}

  void multiply(const Step& step, const Piece& strip, const RowMajor<f32>& sums,
                tile::Lookahead& ahead) override {
    const Region region = step.region.slice(strip);
    tracer_.enter(Phase::multiply);
    kernels_.multiply_bytes(a_.at(region.a_place()), b_[step.product].at(region.b_place()), sums,
                            step.update, ahead);
  }

  void prefetch(const Step& next, Range portion, tile::Lookahead& ahead) const override {
    const tile::detail::Encoded b = b_[next.product].at(next.region.b_place());
    const Piece coming = piece_of(b, portion);
    if (!coming.empty()) ahead.add(coming.of(b).lines());
  }

 private:
  const PreparedRows& a_;
  const Products<QuantizedSource>& b_;
  tile::detail::FormatKernels kernels_;
  Tracer tracer_;
};

/// Multiplies PreparedRows by plain matrices of i8 or u8, into i32 sums.
template <class Atom>
class IntegerMultiplier final : public Multiplier {
 public:
  IntegerMultiplier(const PreparedRows& a, const Products<AnyArray>& b, Tracer tracer)
      : a_(a), b_(b), tracer_(tracer) {}

  void multiply(const Step& step, const Piece& strip, const RowMajor<f32>& sums,
                tile::Lookahead& ahead) override {
    const Region region = step.region.slice(strip);
    tracer_.enter(Phase::multiply);
    tile::detail::multiply_integers<Atom>(a_.at(region.a_place()), b_tile(region, step.product),
                                          b_[0].dtype() == DType::i8, sums, step.update, ahead);
  }

  void prefetch(const Step& next, Range portion, tile::Lookahead& ahead) const override {
    const Matrix<const u8> b = b_tile(next.region, next.product);
    const Piece coming = piece_of(b, portion);
    if (!coming.empty()) ahead.add(tile::Lines::of(coming.of(b)));
  }

 private:
  /// Returns the tile of B, without the padding along K.
  Matrix<const u8> b_tile(Region region, int product) const {
    region.depth = Range{0, b_[product].rows()}.part(region.depth.begin, region.depth.size);
    return b_[product].template at<u8>(region.b_place());
  }

  const PreparedRows& a_;
  const Products<AnyArray>& b_;
  Tracer tracer_;
};

}  // namespace tilewright::block::detail
