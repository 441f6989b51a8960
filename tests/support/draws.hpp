#pragma once

#include "support/matrix.hpp"

namespace tilewright::test {

class Draws {
 public:
  explicit Draws(unsigned seed) : generator_(seed * 7919 + 1) {}

  template <class T, std::size_t Size>
  T among(const std::array<T, Size>& choices) {
    return choices[generator_() % Size];
  }

  /// From 1.
  Index up_to(Index limit) { return 1 + static_cast<Index>(generator_()) % limit; }

  /// Small, with one or two sizes long enough to cross the blocks' edges.
  GemmShape shape() {
    const auto limits = among(std::array<GemmShape, 8>{{{9, 9, 9},
                                                        {30, 80, 40},
                                                        {14, 300, 70},
                                                        {140, 40, 30},
                                                        {1100, 20, 6},
                                                        {4, 2200, 20},
                                                        {8, 20, 2300},
                                                        {70, 130, 20}}});
    return {up_to(limits.m), up_to(limits.n), up_to(limits.k)};
  }

  TestMatrix matrix(Index rows, Index columns, DType dtype) {
    const Form form =
        generator_() % 2 == 0 ? among(std::array{Form::rows, Form::columns}) : among(all_forms);
    return {rows, columns, dtype, form, among(std::array{Against::end, Against::start})};
  }

  TestMatrix random(Index rows, Index columns, DType dtype) {
    return matrix(rows, columns, dtype).randomize(static_cast<unsigned>(generator_()));
  }

 private:
  std::minstd_rand generator_;
};

}  // namespace tilewright::test
