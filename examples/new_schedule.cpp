// A new schedule, checked and then run. docs/new_schedule.md walks through it.
//
//   g++ -std=c++20 -O2 -Iinclude examples/new_schedule.cpp -o new_schedule && ./new_schedule

#include <cstdio>
#include <vector>

#include "tilewright/schedule/verify.hpp"
#include "tilewright/tilewright.hpp"

using tw::schedule::Grid;

/// Each worker takes one unbroken run of blocks, and the same one in every call. So the part of B
/// that it read last time may still be in its own cache.
struct Runs {
  static constexpr std::string_view name = "runs";
  static constexpr tw::RuntimeSwizzle swizzle{1, tw::Bands::columns};

  static tw::schedule::Outline outline(const Grid& grid) {
    return {.shares = std::min(grid.workers, grid.blocks())};
  }

  static std::optional<tw::schedule::WorkItem> item(const Grid& grid, tw::Index share,
                                                    tw::Index position) {
    const tw::Range run = tw::even_part(grid.blocks(), outline(grid).shares, share);
    if (position >= run.size) return std::nullopt;
    return grid.block(run.begin + position);
  }
};

tw::Status try_it() {
  for (tw::Index workers = 1; workers <= 256; ++workers) {
    TILEWRIGHT_TRY(verify(Runs{}, Grid{.rows = 7, .columns = 9, .k_steps = 3, .workers = workers}));
  }

  constexpr tw::Index size = 500;
  const std::vector<float> ones(size * size, 1);
  std::vector<float> out(size * size);
  const auto a = tw::row_major(ones.data(), size, size);
  using Gemm = tw::Gemm<tw::f32, tw::f32, tw::f32>::with<Runs>;
  TILEWRIGHT_TRY(Gemm{}.run(a, a, tw::row_major(out.data(), size, size)));
  const bool right = std::count(out.begin(), out.end(), size) == size * size;
  return right ? tw::Status() : tw::invalid_value("the product is wrong");
}

int main() {
  const tw::Status status = try_it();
  std::puts(status.ok() ? "Right" : status.message().c_str());
  return status.ok() ? 0 : 1;
}
