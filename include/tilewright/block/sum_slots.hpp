#pragma once

#include "tilewright/block/inputs.hpp"
#include "tilewright/tile/lanes.hpp"

namespace tilewright::block::detail {

/// Room for the sums of several blocks, which outlast one pass of the main loop.
class SumSlots {
 public:
  SumSlots(std::byte* memory, GemmShape block, int products)
      : sums_(reinterpret_cast<f32*>(memory),
              Layout(mode(0, products * block.m * block.n), mode(products, block.m * block.n))),
        block_(block) {}

  static constexpr Index bytes(Index slots, GemmShape block, int products) {
    return slots * products * block.m * block.n * bytes_of<f32>;
  }

  Sums operator[](Index slot) const {
    const auto product = [&](Index number) {
      return row_major(sums_.address(slot, number), block_.m, block_.n);
    };
    return {product(0), product(sums_.columns() - 1)};
  }

  /// Adds up `part` of one product's sums over `slots`, in order. `out` may be the first slot.
  template <class Target>
  void add_up(Range slots, int product, const Piece& part, const RowMajor<f32>& out,
              bool integers) const {
    const RowMajor<f32> first = part.of((*this)[slots.begin][static_cast<std::size_t>(product)]);
    tile::generate<Target>(out, [=, count = slots.size,
                                 stride = sums_.row_stride()](const auto& lanes) TILEWRIGHT_INLINE {
      auto sum = lanes.read(first);
      for (Index slot = 1; slot < count; ++slot) {
        const auto more = lanes.read(RowMajor<f32>(first.data() + slot * stride, first.layout()));
        if constexpr (arch::WordVector<typename Target::Vector>) {
          sum = integers ? add_words(sum, more) : sum + more;
        } else {
          sum = sum + more;
        }
      }
      return sum;
    });
  }

 private:
  Matrix<f32> sums_;  // The first sum, by slot and product.
  GemmShape block_;
};

}  // namespace tilewright::block::detail
