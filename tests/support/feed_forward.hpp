#pragma once

#include "support/reference.hpp"

namespace tilewright::test {

/// A random ReGLU network.
struct Network {
  TestMatrix gate;
  TestMatrix up;
  TestMatrix down;

  Network(DType dtype, Index size, Index inner, unsigned seed = 1)
      : gate(inner, size, dtype), up(inner, size, dtype), down(size, inner, dtype) {
    for (TestMatrix* layer : {&gate, &up, &down}) layer->randomize(seed++);
  }

  /// One token's result. `hidden_error` is how far the intermediate may be rounded.
  Row of(const TestMatrix& x, Index token, double hidden_error = 0) const {
    const Row input = row_of(x, token);
    return times(rounded(rectified(times(input, gate)) * times(input, up), hidden_error), down);
  }

  ::testing::AssertionResult gives(const TestMatrix& out, const TestMatrix& x,
                                   double hidden_error = 0) const {
    return matches_rows(out, [&](Index token) { return of(x, token, hidden_error); });
  }
};

}  // namespace tilewright::test
