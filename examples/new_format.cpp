// Runs the weight format of nf4.hpp in a ready operator. docs/new_format.md walks through it.

#include <cstdio>
#include <vector>

#include "nf4.hpp"
#include "tilewright/ops/matmul.hpp"

int main() {
  constexpr tw::Index n = 100, k = 256;
  const std::vector<float> w(n * k, -0.5F), x(k, 2);
  std::vector<float> y(n);
  const auto packed = to_nf4(tw::row_major(w.data(), n, k));
  const tw::Status status =
      packed.ok() ? tw::ops::linear(tw::row_major(x.data(), 1, k), tw::ops::Weights(*packed),
                                    tw::row_major(y.data(), 1, n))
                  : packed.status();
  std::printf("%s y[0] = %g\n", status.message().c_str(), y[0]);
  return status.ok() ? 0 : 1;
}
