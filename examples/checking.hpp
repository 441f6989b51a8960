#pragma once

// What the examples of tile programs need to try themselves out.

#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "tilewright/core/array.hpp"
#include "tilewright/core/status.hpp"

/// A contiguous batch of matrices that owns its elements.
class Matrices {
 public:
  /// The elements are drawn evenly from `low` to `high`.
  Matrices(tw::Index batches, tw::Index rows, tw::Index columns, float low = 0, float high = 0)
      : shape_{batches, rows, columns}, values_(std::size_t(batches * rows * columns)) {
    static std::mt19937 generator;  // NOLINT(cert-*): every run gets the same numbers.
    std::uniform_real_distribution<float> uniform(0, 1);
    for (float& value : values_) value = low + (high - low) * uniform(generator);
  }

  float& operator()(tw::Index batch, tw::Index row, tw::Index column) {
    return values_[std::size_t((batch * shape_[1] + row) * shape_[2] + column)];
  }

  /// A batch of one is a plain matrix.
  tw::Array<float> array() {
    return {values_.data(), tw::ArrayLayout(std::span(shape_).subspan(shape_[0] == 1 ? 1 : 0))};
  }

 private:
  std::array<tw::Index, 3> shape_;
  std::vector<float> values_;
};

/// The command's argument number `position`, or `otherwise` if it has too few.
inline tw::Index size_argument(int count, char** words, int position, tw::Index otherwise) {
  return position < count ? std::max(std::strtol(words[position], nullptr, 10), 1L) : otherwise;
}

inline void exit_on_error(const tw::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "%s\n", status.message().c_str());
  std::exit(1);
}

/// The shortest time of the calls of `run` that fit in half a second.
inline double best_seconds(const auto& run) {
  using Clock = std::chrono::steady_clock;
  const auto end = Clock::now() + std::chrono::milliseconds(500);
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (auto start = Clock::now(); start < end; start = Clock::now()) {
    exit_on_error(run());
    best = std::min<decltype(best)>(best, Clock::now() - start);
  }
  return best.count();
}

/// Compares results with exact values. A NaN is wrong.
class Comparison {
 public:
  explicit Comparison(double tolerance) : tolerance_(tolerance) {}

  void add(double result, double exact) {
    right_ = right_ && std::abs(result - exact) <= tolerance_ * (1 + std::abs(exact));
  }

  /// Prints the outcome, and gives the program's exit code.
  int report(double operations, double seconds) const {
    std::printf("%s; the best call took %.3f ms, at %.0f GFLOP/s\n", right_ ? "Right" : "WRONG",
                seconds * 1e3, operations / seconds * 1e-9);
    return right_ ? 0 : 1;
  }

 private:
  double tolerance_;
  bool right_ = true;
};
