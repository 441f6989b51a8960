#pragma once

#include "support/matrix.hpp"

namespace tilewright::test {

/// A row-major matrix of random bytes, against a guard page. Copies share their elements.
class ByteMatrix {
 public:
  ByteMatrix(Index rows, Index columns, DType dtype, unsigned seed)
      : memory_(rows * columns, seed % 2 == 0 ? Against::end : Against::start),
        array_(memory_.data(), dtype, ArrayLayout(std::array{rows, columns})) {
    std::minstd_rand generator(seed + 1);
    for (u8& byte : bytes()) byte = static_cast<u8>(generator() >> 8);
  }

  std::span<u8> bytes() const {
    return {memory_.data<u8>(), static_cast<std::size_t>(array_.rows() * array_.columns())};
  }
  const AnyArray& array() const { return array_; }

  Index operator()(Index row, Index column) const {
    const Index byte = memory_.data<u8>()[row * array_.columns() + column];
    return array_.dtype() == DType::i8 && byte >= 128 ? byte - 256 : byte;
  }

 private:
  GuardedMemory memory_;
  AnyArray array_;
};

}  // namespace tilewright::test
