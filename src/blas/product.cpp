#include "product.hpp"

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "tilewright/ops/matmul.hpp"

namespace tilewright::detail {
namespace {

/// Calls `function` with each row and column, in the order of the matrix's memory.
template <class Function>
void for_each_element(const Matrix<const f32>& matrix, const Function& function) {
  const bool by_rows = has_contiguous_rows(matrix);
  const Matrix<const f32> lines = by_rows ? matrix : matrix.transposed();
  for (Index i = 0; i < lines.rows(); ++i) {
    for (Index j = 0; j < lines.columns(); ++j) function(by_rows ? i : j, by_rows ? j : i);
  }
}

/// Returns `operand`, or a copy of it if it may overlap `c`. BLAS allows an overlap, but the ready
/// operator refuses one.
Matrix<const f32> apart_from(const Matrix<f32>& c, const Matrix<const f32>& operand,
                             std::vector<f32>& storage) {
  if (!may_overlap(c, operand)) return operand;
  storage.resize(static_cast<std::size_t>(operand.rows() * operand.columns()));
  const Matrix<f32> copy = row_major(storage.data(), operand.rows(), operand.columns());
  for_each_element(operand, [&](Index i, Index j) { copy(i, j) = operand(i, j); });
  return copy;
}

void warn_once(const char* reason) {
  static std::atomic_flag warned;
  if (!warned.test_and_set())
    std::fprintf(stderr, "tilewright: sgemm falls back on a slow loop, because %s\n", reason);
}

/// Returns false if the caller must use a plain loop. `a` and `b` then view any copies made.
bool try_ready_operator(f32 alpha, Matrix<const f32>& a, Matrix<const f32>& b, f32 beta,
                        const Matrix<f32>& c, std::array<std::vector<f32>, 2>& copies) {
  try {
    a = apart_from(c, a, copies[0]);
    b = apart_from(c, b, copies[1]);
    const Status status = ops::matmul(a, b, c, {.c = c, .alpha = alpha, .beta = beta});
    if (!status.ok()) warn_once(status.message().c_str());
    return status.ok();
  } catch (const std::exception& error) {
    warn_once(error.what());
    return false;
  }
}

}  // namespace

void blas_product(f32 alpha, const Matrix<const f32>& a, const Matrix<const f32>& b, f32 beta,
                  const Matrix<f32>& c) noexcept {
  const bool multiplies = alpha != 0 && a.columns() > 0;
  if (c.rows() == 0 || c.columns() == 0 || (!multiplies && beta == 1)) return;
  const auto kept = [&](Index i, Index j) { return beta == 0 ? 0 : beta * c(i, j); };
  if (!multiplies) return for_each_element(c, [&](Index i, Index j) { c(i, j) = kept(i, j); });

  std::array<std::vector<f32>, 2> copies;
  Matrix<const f32> left = a;
  Matrix<const f32> right = b;
  if (!try_ready_operator(alpha, left, right, beta, c, copies)) {
    if (may_overlap(c, left) || may_overlap(c, right)) {
      // BLAS has no way to return an error, and the loop would read what it has overwritten.
      std::fputs("tilewright: sgemm has no memory to copy an operand that overlaps C\n", stderr);
      std::abort();
    }
    for_each_element(c, [&](Index i, Index j) {
      f32 sum = 0;
      for (Index k = 0; k < left.columns(); ++k) sum += left(i, k) * right(k, j);
      c(i, j) = alpha * sum + kept(i, j);
    });
  }
}

}  // namespace tilewright::detail
