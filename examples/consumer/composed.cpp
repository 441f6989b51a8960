// A composition, which needs only the headers.

#include <array>
#include <cstdio>

#include "tilewright/device/gemm.hpp"
#include "tilewright/epilogue/functions.hpp"

int main() {
  const std::array<float, 4> a{1, 2, 3, 4};
  std::array<float, 4> out{};
  const auto matrix = tw::row_major(a.data(), 2, 2);
  const tw::Status status = tw::Gemm<float, float, float>{}.run(
      matrix, matrix, tw::row_major(out.data(), 2, 2), tw::relu(tw::acc - 10));
  std::puts(status.ok() ? "Composed" : status.message().c_str());
  return out == std::array<float, 4>{0, 0, 5, 12} ? 0 : 1;
}
