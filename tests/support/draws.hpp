#pragma once

#include <optional>

#include "support/matrix.hpp"

namespace tilewright::test {

/// That many trials, scaled by TILEWRIGHT_TEST_EFFORT, which is 1 by default.
inline unsigned trials(unsigned usual) {
  const char* const effort = std::getenv("TILEWRIGHT_TEST_EFFORT");
  return effort != nullptr ? static_cast<unsigned>(std::ceil(usual * std::atof(effort))) : usual;
}

class Draws {
 public:
  explicit Draws(unsigned seed) : generator_(seed * 7919 + 1) {}

  /// The forms of the matrices that are read, and of those that are written, in place of any.
  std::optional<Form> input_form;
  std::optional<Form> output_form;

  /// Which call of `size` gives 0, counted from 0.
  std::optional<int> empty_size;

  template <class T, std::size_t Size>
  T among(const std::array<T, Size>& choices) {
    return choices[generator_() % Size];
  }

  bool one_in(Index count) { return up_to(count) == 1; }

  /// From 1.
  Index up_to(Index limit) { return 1 + static_cast<Index>(generator_()) % limit; }

  /// Likewise, for a size that may be empty. It is as often tiny as not.
  Index size(Index limit) {
    const Index drawn = up_to(one_in(3) ? std::min<Index>(limit, 5) : limit);
    return sizes_++ == empty_size ? 0 : drawn;
  }
  int sizes() const { return sizes_; }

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
    return formed(rows, columns, dtype, output_form);
  }

  TestMatrix random(Index rows, Index columns, DType dtype) {
    return formed(rows, columns, dtype, input_form).randomize(static_cast<unsigned>(generator_()));
  }

 private:
  TestMatrix formed(Index rows, Index columns, DType dtype, std::optional<Form> forced) {
    const Form form =
        generator_() % 2 == 0 ? among(std::array{Form::rows, Form::columns}) : among(all_forms);
    return {rows, columns, dtype, forced.value_or(form),
            among(std::array{Against::end, Against::start})};
  }

  std::minstd_rand generator_;
  int sizes_ = 0;
};

}  // namespace tilewright::test
