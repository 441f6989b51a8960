#include "support/matrix.hpp"
#include "support/targets.hpp"
#include "tilewright/block/repack.hpp"
#include "tilewright/tile/multiply_along_k.hpp"
#include "tilewright/tile/multiply_two_streams.hpp"
#include "tilewright/tile/pack.hpp"

namespace tilewright::test {
namespace {

TEST(Pack, PutsEachElementWhereTheLayoutSaysAndZeroesThePadding) {
  for_each_target([]<class Target>(Target) {
    for (const Form form : all_forms) {
      const TestMatrix source = TestMatrix(21, 37, DType::bf16, form).randomize(1);
      const Index bytes = tile::packed_bytes<bf16, 2>(21, 37);
      const GuardedMemory memory(bytes);
      std::memset(memory.data(), 0xff, static_cast<std::size_t>(bytes));
      const auto panels = tile::packed_panels<2>(memory.data<bf16>(), 21, 37);
      tile::pack<Target>(Matrix<const bf16>(source.matrix<bf16>()), panels);

      for (Index row = 0; row < 22; ++row) {
        for (Index column = 0; column < round_up(37, Target::Vector::lanes); ++column) {
          ASSERT_EQ(f32(panels(row, column)), row < 21 && column < 37 ? source(row, column) : 0);
        }
      }
    }
  });
}

/// Every height and width that has a register tile of its own, and the edges between them.
template <class Multiply>
void expect_every_tile_right(Form b_form, const Multiply& multiply) {
  for (Index m = 1; m <= 14; ++m) {
    for (const Index n : {1, 7, 16, 24, 32, 33, 63, 113}) {
      const TestMatrix a = TestMatrix(m, 19).randomize(1);
      const TestMatrix b = TestMatrix(19, n, DType::f32, b_form).randomize(2);
      const TestMatrix out(m, n, DType::f32, Form::padded_rows);
      for (const tile::Update update :
           {tile::Update::overwrite, tile::Update::accumulate, tile::Update::resume}) {
        tile::Lookahead ahead;
        ahead.add(tile::Lines::of(b.matrix()));
        multiply(as_row_major<const f32>(a.matrix()), Matrix<const f32>(b.matrix()),
                 as_row_major(out.matrix()), update, ahead);
      }
      ASSERT_TRUE(matches(out,
                          [&](Index row, Index column) {
                            const Expected once = product_at(a, b, row, column);
                            return Expected{3 * once.value, 3 * once.tolerance};
                          }))
          << m << "x" << n;
    }
  }
}

TEST(Multiply, APackedEdgeIsReadNoFartherThanItsPanel) {
  for_each_target([]<class Target>(Target) {
    using Plain = arch::Plain<Target>;
    expect_every_tile_right(Form::rows, [](auto a, auto b, auto out, auto update, auto& ahead) {
      const GuardedMemory memory(tile::packed_bytes<f32, 1>(b.rows(), b.columns()));
      const auto panels = tile::packed_panels<1>(memory.data<f32>(), b.rows(), b.columns());
      tile::pack<Plain>(b, panels);
      tile::multiply<arch::FloatAtom<Plain>>(a, tile::Panels<const f32, 1>(panels), out, update,
                                             ahead);
    });
  });
}

TEST(Multiply, TwoStreamsTakeThePairsOfWholePanels) {
  for_each_target([]<class Target>(Target) {
    using Atom = arch::FloatAtom<arch::Plain<Target>>;
    if constexpr (Target::Vector::lanes == tile::panel_width) {
      expect_every_tile_right(Form::rows, [](auto a, auto b, auto out, auto update, auto& ahead) {
        const GuardedMemory memory(tile::packed_bytes<f32, 1>(b.rows(), b.columns()));
        const auto room = tile::packed_panels<1>(memory.data<f32>(), b.rows(), b.columns());
        tile::pack<arch::Plain<Target>>(b, room);
        const tile::Panels<const f32, 1> panels(room);
        const Index done = tile::detail::multiply_in_two_streams<Atom>(a, panels, out, update);
        EXPECT_EQ(done, a.rows() <= 8 ? round_down(b.columns(), 32) : 0);
        const Range rest{done, b.columns() - done};
        tile::multiply<Atom>(a, panels.slice_columns(rest), out.slice_columns(rest), update, ahead);
      });
    }
  });
}

/// K is odd, so the last pair of bf16 has padding.
template <class Atom, class T>
void expect_two_streams_right() {
  using Operand = typename Atom::Operand;
  constexpr Index group = tile::packed_group<T>;
  for (const Index m : {1, 8}) {
    const TestMatrix a = TestMatrix(m, 19, dtype_of<Operand>).randomize(1);
    const TestMatrix b = TestMatrix(19, 96, dtype_of<T>).randomize(2);
    const TestMatrix out(m, 96);
    const GuardedMemory padded(m * 32 * bytes_of<Operand>);
    std::memset(padded.data(), 0, static_cast<std::size_t>(m * 32 * bytes_of<Operand>));
    const RowMajor<Operand> left = row_major(padded.data<Operand>(), m, 19, 32);
    tile::copy<arch::Portable>(a.matrix<Operand>(), left);
    const GuardedMemory memory(tile::packed_bytes<T, group>(19, 96));
    const auto panels = tile::packed_panels<group>(memory.data<T>(), 19, 96);
    tile::pack<arch::Portable>(Matrix<const T>(b.matrix<T>()), panels);
    tile::detail::multiply_in_two_streams<Atom>(left, tile::Panels<const T, group>(panels),
                                                as_row_major(out.matrix()),
                                                tile::Update::overwrite);
    EXPECT_TRUE(is_product(out, a, b)) << m;
  }
}

TEST(Multiply, TwoStreamsReadWeightsOf16Bits) {
  for_each_target([]<class Target>(Target) {
    using Narrow = typename Target::template AtomFor<bf16, bf16>;
    if constexpr (Target::Vector::lanes == tile::panel_width && !arch::HasMatrixUnit<Narrow>) {
      expect_two_streams_right<arch::FloatAtom<arch::Plain<Target>>, f16>();
      expect_two_streams_right<Narrow, bf16>();
    }
  });
}

TEST(SpreadRows, LieWhereTheirOneMatrixHasThem) {
  const GuardedMemory memory(Index{1} << 12);
  for (const Index rows : {1, 2}) {
    const auto batch = block::detail::spread_rows(ArrayLayout(std::array<Index, 3>{3, rows, 40}),
                                                  DType::bf16, memory.data<std::byte>());
    const auto flat = block::detail::spread_bf16_rows(3 * rows, 40, memory.data<std::byte>());
    EXPECT_EQ(flat.row_stride(), 96);
    EXPECT_EQ(batch.at<bf16>({{2}, {rows - 1, 1}, {0, 40}}).data(), flat.address(3 * rows - 1, 0));
  }
}

TEST(Multiply, AlongNOverwritesAndAccumulates) {
  for_each_target([]<class Target>(Target) {
    expect_every_tile_right(Form::rows, [](auto a, auto b, auto out, auto update, auto& ahead) {
      tile::multiply<arch::FloatAtom<arch::Plain<Target>>>(a, tile::as_panels(as_row_major(b)), out,
                                                           update, ahead);
    });
  });
}

TEST(Multiply, AlongNTakesRowsThatShareACacheSet) {
  for_each_target([]<class Target>(Target) {
    expect_every_tile_right(Form::rows, [](auto a, auto b, auto out, auto update, auto& ahead) {
      constexpr Index stride = 1024;
      const GuardedMemory memory(b.rows() * stride * bytes_of<f32>);
      const RowMajor<f32> apart = row_major(memory.data<f32>(), b.rows(), b.columns(), stride);
      tile::copy<Target>(b, apart);
      tile::multiply<arch::FloatAtom<arch::Plain<Target>>>(
          a, tile::as_panels(RowMajor<const f32>(apart)), out, update, ahead);
    });
  });
}

TEST(Multiply, AlongKOverwritesAndAccumulates) {
  for_each_target([]<class Target>(Target) {
    expect_every_tile_right(Form::columns, [](auto a, auto b, auto out, auto update, auto& ahead) {
      tile::multiply<arch::FloatAtom<arch::Plain<Target>>>(
          a, as_row_major(b.transposed()).transposed(), out, update, ahead);
    });
  });
}

TEST(Lines, EndAfterAsManyBurstsAsTheyCount) {
  const GuardedMemory memory(Index{1} << 20);
  for (Index rows = 1; rows < 12; ++rows) {
    for (const Index stride : {100, 1000, -1024, 0}) {
      tile::Lines lines =
          tile::Lines::of(Matrix<f32>(row_major(memory.data<f32>() + 20000, rows, 100, stride)));
      Index bursts = 1;
      while (lines.prefetch_burst() && bursts < 1000) ++bursts;
      const auto fresh =
          tile::Lines::of(Matrix<f32>(row_major(memory.data<f32>() + 20000, rows, 100, stride)));
      EXPECT_EQ(bursts, fresh.bursts());
      EXPECT_GE(bursts * 4 * cache_line_bytes, (stride == 0 ? 1 : rows) * 400);
    }
  }
}

}  // namespace
}  // namespace tilewright::test
