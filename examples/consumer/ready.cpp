// A ready operator, from the compiled library.

#include <array>
#include <cstdio>

#include "tilewright/ops/matmul.hpp"

int main() {
  const std::array<float, 4> a{1, 2, 3, 4};
  std::array<float, 4> out{};
  const auto matrix = tw::array(a.data(), {2, 2});
  const tw::Status status =
      tw::ops::matmul(matrix, matrix, tw::array(out.data(), {2, 2}), {.alpha = 2});
  std::puts(status.ok() ? "Multiplied" : status.message().c_str());
  return out == std::array<float, 4>{14, 20, 30, 44} ? 0 : 1;
}
