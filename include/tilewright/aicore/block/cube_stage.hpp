#pragma once

#include "tilewright/aicore/block/placement.hpp"
#include "tilewright/aicore/block/tiling.hpp"
#include "tilewright/aicore/tile/write_out.hpp"

namespace tilewright::aicore::detail {

/// How a tile program's products use the cube core.
struct CubeTiling {
  Index rows = 128;  ///< A product is cut into blocks of sums of up to this size.
  Index columns = 256;
  std::optional<Index> depth{};  ///< Of one load. By default it is 512 bytes.
  bool hf32 = false;
  bool shuffle_k = false;
  bool across_blocks = true;  ///< As in Buffering. Without it, L1 holds only two loads.

  Index depth_for(DType dtype) const {
    return depth ? round_up(*depth, mx_block) : 512 / element_bytes(dtype);
  }

  /// Returns the bytes of L1 that two loads of a product take, if none of its operands is there.
  Index l1_bytes(const Dataflow& flow, const Node& product) const {
    const auto operands = flow.operands_of(product);
    const DType dtype = flow.value_of(operands[1]).dtype;
    const auto [m, n, k] = largest_load(flow, product);
    return 2 * (round_up(m, line_bytes) + round_up(n, line_bytes)) * round_up(k, line_bytes) *
           element_bytes(dtype) * (operands.size() > 3 ? 17 : 16) / 16;
  }

  /// On a device, a load must be whole tiles of L0, so its depth is a power of two.
  GemmShape largest_load(const Dataflow& flow, const Node& product) const {
    const auto operands = flow.operands_of(product);
    const DType dtype = flow.value_of(operands[1]).dtype;
    const Extents sums = operands[0].room();
    const Extents a = operands[1].room();
    const GemmShape own{
        std::min(sums.rows, rows), std::min(sums.columns, columns),
        std::min(depth_for(dtype),
                 (operands[1].is_transposed ? a.rows : a.columns) * values_in(dtype))};
    if (!flow.is_binned) return own;
    const Index least = is_byte(dtype) ? line_bytes : fractal_lines;
    return {round_up(own.m, least), round_up(own.n, least), room_for(own.k, least)};
  }
};

/// Records the products of one group. Each buffer is a Ring, so the pipes run as far ahead of each
/// other as the buffers allow, within a product and from one to the next.
class CubeStages {
  using Where = Placement::Where;

 public:
  /// Loads go to the bytes `l1_room` of `l1`.
  CubeStages(Core& core, Transcript* transcript, const Dataflow& flow, Placement& placement,
             const CubeTiling& tiling, const Tile& l1, Range l1_room, Index first_step)
      : core_(core),
        transcript_(transcript),
        flow_(flow),
        placement_(placement),
        tiling_(tiling),
        first_step_(first_step),
        l1_{l1, Ring(l1_room)},
        l0a_(buffer(Memory::l0a)),
        l0b_(buffer(Memory::l0b)),
        l0c_(buffer(Memory::l0c)) {}

  void record(const Node& product, Index stage) {
    const auto operands = flow_.operands_of(product);
    if (flow_.is_binned) describe(product);
    const Section choice =
        core_.section("kind", "The stage is one of these products", Form::choice);
    const Section own = core_.section("work", titles_.product);
    for (const Operand& operand : operands.subspan(1, 2)) {
      if (flow_.is_external(operand)) continue;
      if (const std::optional<Tile> from = placement_.keep_in_l1(operand.value, stage)) {
        const Section keep = core_.section("keep", titles_.keep, Form::fenced);
        Tile to = placement_.home(operand.value).tiles[0];
        to.name = &operand == &operands[1] ? "a_l1" : "b_l1";
        copy(core_, *from, to);
      }
    }
    skips_zeros_ = product.skips_zeros;
    const Range all_rows{0, operands[0].height()};
    const Range all_columns{0, operands[0].width()};
    for (Index row = 0; row < all_rows.size; row += tiling_.rows) {
      for (Index column = 0; column < all_columns.size; column += tiling_.columns) {
        const Range rows = all_rows.part(row, tiling_.rows);
        const Range columns = all_columns.part(column, tiling_.columns);
        const Section block = core_.section("block", titles_.block);
        if (product.follows < 0) {
          sums_ = take(l0c_, sum_type(dtype_of(operands[1])), Format::zN, {rows.size, columns.size},
                       {most_.m, most_.n}, "sums");
          l0c_.ring.release(sums_.address);
        }
        multiply_block(operands, rows, columns, product.follows >= 0);
        if (!product.holds) write_block(operands[0].slice(rows, columns), product.adds);
      }
    }
  }

 private:
  struct Buffer {
    Tile pool;
    Ring ring;
  };

  /// Sections of one title share their text in emitted code, so each has the product in it.
  struct Titles {
    const char* product;
    const char* keep;
    const char* block;
    const char* step;
    const char* load;
    const char* slice;
    const char* write;
  };

  void describe(const Node& product) {
    const auto operands = flow_.operands_of(product);
    if (operands.size() > 3 || dtype_of(operands[1]) == DType::u8)
      core_.fail("a product of MX weights cannot be emitted");
    most_ = tiling_.largest_load(flow_, product);
    // Sums that stay in L0C keep the type that they began with.
    if (product.follows >= 0)
      std::tie(most_.m, most_.n) =
          std::pair(sums_.layout.mode<0>().extent, sums_.layout.mode<1>().extent);
    const auto name = [&](const Operand& own) {
      return flow_.value_of(own).name + std::string(own.is_transposed ? " transposed" : "");
    };
    const std::string own = name(operands[1]) + " times " + name(operands[2]);
    const auto title = [&](const std::string& text) { return transcript_->keep(text + own); };
    titles_ = {title("Tiles of " + shape_text(most_) + " of "),
               title("Keep in L1 an operand that is used again, for "),
               title("Each block of "),
               title("Each step along K of "),
               title("Load L1 for "),
               title("Each slice that L0 holds of "),
               title("Write out the sums of ")};
  }

  Buffer buffer(Memory memory) const {
    return {whole_scratchpad(core_, memory), Ring({0, core_.chip().capacity(memory)})};
  }

  DType dtype_of(const Operand& operand) const { return flow_.value_of(operand).dtype; }

  /// Emitted code has room for the `most` rows and columns, and calls the tile `name`.
  Tile take(Buffer& from, DType dtype, Format format, Extents used, Extents most,
            const char* name) {
    const auto [rows, columns] = larger(used, most);
    const Index bytes = bytes_of_tile(format, dtype, rows, columns);
    const std::optional<Index> address = from.ring.take(bytes);
    if (!address) refuse_overflow(core_, from.pool.memory, "beside any others, one needs", bytes);
    Tile tile = core_.lease(from.pool, *address, dtype, format, rows, columns);
    tile.name = name;
    return tile.slice({0, used.rows}, {0, used.columns});
  }

  /// Returns an operand in L1. If it is not at home there, it is loaded, until `loaded_` is freed.
  Tile in_l1(const Operand& operand, Extents most = {}, const char* name = nullptr) {
    if (operand.is_transposed) std::swap(most.rows, most.columns);
    const bool is_external = flow_.is_external(operand);
    Tile tile;
    if (!is_external && placement_.home(operand.value).where == Where::l1) {
      tile = placement_.home(operand.value).at(operand.rows, operand.columns);
      tile.name = name;
    } else {
      placement_.for_each_piece(operand, [&](const Tile& piece, Range rows) {
        if (rows.begin == 0) {
          tile = take(l1_, piece.dtype, l1_format(piece.format),
                      {operand.rows.size, piece.columns()}, most, name);
          loaded_.push_back(tile.address);
        }
        const bool by_rows = rows.size <= most_rows_by_rows && piece.format == Format::row;
        (by_rows ? copy_by_rows : copy)(core_, piece, tile.slice(rows, {0, piece.columns()}));
      });
    }
    return operand.is_transposed ? tile.transposed() : tile;
  }

  void multiply_block(std::span<const Operand> operands, Range rows, Range columns,
                      bool continues) {
    const Operand& a = operands[1];
    const Operand& b = operands[2];
    const Range all{0, a.width() * values_in(dtype_of(a))};
    const Index step = tiling_.depth_for(dtype_of(a));
    const Index steps = ceil_div(all.size, step);
    for (Index turn = 0; turn < steps; ++turn) {
      const Range depth = all.part((turn + first_step_) % steps * step, step);
      const Section own = core_.section("step", titles_.step);
      const auto [left, right] = [&] {
        const Section load = core_.section("load", titles_.load, Form::fenced);
        return std::array{
            in_l1(a.slice(rows, stored(depth, values_in(dtype_of(a)))), {most_.m, most_.k}, "a_l1"),
            in_l1(b.slice(stored(depth, values_in(dtype_of(b))), columns), {most_.k, most_.n},
                  "b_l1")};
      }();
      std::optional<std::array<Tile, 2>> exponents;
      if (operands.size() > 3) {
        exponents = {in_l1(operands[3].slice(rows, stored(depth, mx_block))),
                     in_l1(operands[4].slice(columns, stored(depth, mx_block)))};
      }
      multiply_tiles(left, right, exponents, depth.size, continues || turn > 0);
      for (const Index address : loaded_) l1_.ring.release(address);
      // A block that begins in the last one's bytes must wait until that has left L1.
      if (turn + 1 == steps && !tiling_.across_blocks && !loaded_.empty())
        l1_.ring.rewind(loaded_.front());
      loaded_.clear();
    }
  }

  /// Converts a range along K to one of elements that each stand for `values`.
  static Range stored(Range depth, Index values) {
    return {depth.begin / values, depth.size / values};
  }

  /// Multiplies two tiles of L1, in steps of which L0A and L0B each hold two.
  void multiply_tiles(const Tile& a, const Tile& b,
                      const std::optional<std::array<Tile, 2>>& exponents, Index depth,
                      bool accumulates) {
    const auto deepest = [&](const Buffer& own, Index lines) {
      return own.ring.size() / 2 / round_up(lines, fractal_lines) / element_bytes(a.dtype);
    };
    const Index least = exponents ? 2 * mx_block : line_bytes / element_bytes(a.dtype);
    Index step = std::max(round_down(std::min(deepest(l0a_, std::max(a.rows(), most_.m)),
                                              deepest(l0b_, std::max(b.columns(), most_.n))),
                                     least),
                          least);
    if (flow_.is_binned) step = static_cast<Index>(std::bit_floor(static_cast<std::size_t>(step)));
    const Index most = std::min(step, most_.k);
    const auto move = [&](const Tile& from, Buffer& to, Format format, Extents room,
                          const char* name) {
      const Tile tile = take(to, from.dtype, format, {from.rows(), from.columns()}, room, name);
      to.ring.release(tile.address);
      copy(core_, from, tile);
      return tile;
    };
    for (Index k = 0; k < depth; k += step) {
      const Range own = Range{0, depth}.part(k, step);
      const Section slice = core_.section("slice", titles_.slice, Form::fenced);
      const Tile left = move(a.slice({0, a.rows()}, stored(own, values_in(a.dtype))), l0a_,
                             core_.chip().l0a_format, {most_.m, most}, "a_l0");
      const Tile right = move(b.slice(stored(own, values_in(b.dtype)), {0, b.columns()}), l0b_,
                              Format::nZ, {most, most_.n}, "b_l0");
      MultiplyOptions options{.accumulate = accumulates || k > 0,
                              .hf32 = tiling_.hf32 && a.dtype == DType::f32,
                              .skips_zeros = skips_zeros_};
      std::optional<std::array<Tile, 2>> blocks = exponents;
      if (blocks) {
        for (Tile& tile : *blocks) tile = tile.slice({0, tile.rows()}, stored(own, mx_block));
        options.exponents = &*blocks;
      }
      multiply(core_, left, right, sums_, options);
    }
  }

  void write_block(const Operand& to, bool adds) {
    const Section section = core_.section("write", titles_.write, Form::fenced);
    if (!flow_.is_external(to)) {
      if (const Placement::Home& home = placement_.home(to.value); home.where == Where::ub) {
        const auto half = [&](Index number) {
          return home.at(intersection(to.rows, home.rows_of(number)), to.columns, number);
        };
        return write_out(core_, sums_, {half(0), half(1)});
      }
    }
    placement_.for_each_piece(to, [&](const Tile& piece, Range rows) {
      write_out(core_, sums_.slice(rows, {0, piece.columns()}), piece, {.add = adds});
    });
  }

  Core& core_;
  Transcript* transcript_;
  const Dataflow& flow_;
  Placement& placement_;
  const CubeTiling& tiling_;
  Index first_step_;
  Buffer l1_;
  Buffer l0a_;
  Buffer l0b_;
  Buffer l0c_;
  std::vector<Index> loaded_;
  Tile sums_;

  // These are of the product in hand. The last two are only for emitted code.
  bool skips_zeros_ = false;
  GemmShape most_{0, 0, 0};
  Titles titles_{};
};

}  // namespace tilewright::aicore::detail
