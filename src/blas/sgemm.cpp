// BLAS's two interfaces: their arguments, and how they report a wrong one. tilewright/blas.h is not
// included, as its enumerations could not hold the wrong values that must be reported.

#include <cstdio>
#include <optional>
#include <string_view>

#include "product.hpp"

// These are the error handlers of the program, or of another BLAS. They are null if there is none.
extern "C" {
// NOLINTNEXTLINE(readability-identifier-naming)
[[gnu::weak]] void xerbla_(const char* routine, const int* position, std::size_t routine_length);
[[gnu::weak]] void cblas_xerbla(int position, const char* routine, const char* format, ...);

// While this flag is set, Netlib's handlers read a position as one in the transposed product.
// NOLINTNEXTLINE(readability-identifier-naming)
[[gnu::weak]] extern int RowMajorStrg;
}

namespace {

constexpr int row_major = 101;
constexpr int column_major = 102;

/// Returns whether the letter means a transpose, or nothing if it is invalid. Conjugating real
/// numbers changes nothing, so C is T, and OpenBLAS's R, which only conjugates, is N.
std::optional<bool> parse_transpose(char letter) {
  if (letter == 'N' || letter == 'n' || letter == 'R' || letter == 'r') return false;
  if (letter == 'T' || letter == 't' || letter == 'C' || letter == 'c') return true;
  return std::nullopt;
}

std::optional<bool> parse_transpose(int code) {
  return code >= 111 && code <= 114 ? parse_transpose("NTCR"[code - 111]) : std::nullopt;
}

/// A matrix as it is multiplied, and so after any transpose.
template <class T>
struct Operand {
  T* data;
  int rows;
  int columns;
  int leading;
  bool by_rows;

  /// Checks the leading dimension. As in OpenBLAS, it may be 0 for empty lines; Netlib asks for 1.
  bool fits() const { return leading >= (by_rows ? columns : rows); }

  tw::Matrix<T> matrix() const {
    using Matrix = tw::Matrix<T>;
    return by_rows ? Matrix(tw::row_major(data, rows, columns, leading))
                   : Matrix(tw::row_major(data, columns, rows, leading).transposed());
  }
};

/// Multiplies and returns 0, or returns the position of the first wrong argument of sgemm_.
int gemm(bool by_rows, std::optional<bool> trans_a, std::optional<bool> trans_b, int m, int n,
         int k, float alpha, const float* a, int lda, const float* b, int ldb, float beta, float* c,
         int ldc) {
  if (!trans_a) return 1;
  if (!trans_b) return 2;
  if (m < 0) return 3;
  if (n < 0) return 4;
  if (k < 0) return 5;
  const Operand<const float> left{a, m, k, lda, by_rows != *trans_a};
  const Operand<const float> right{b, k, n, ldb, by_rows != *trans_b};
  const Operand<float> result{c, m, n, ldc, by_rows};
  if (!left.fits()) return 8;
  if (!right.fits()) return 10;
  if (!result.fits()) return 13;
  tw::detail::blas_product(alpha, left.matrix(), right.matrix(), beta, result.matrix());
  return 0;
}

void report(std::string_view routine, int position) {
  if (xerbla_ != nullptr) return xerbla_(routine.data(), &position, routine.size());
  std::fprintf(stderr, " ** On entry to %s parameter number %2d had an illegal value\n",
               routine.data(), position);
}

}  // namespace

// Fortran also passes the lengths of the two strings, last. Callers in C often do not.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" void sgemm_(const char* trans_a, const char* trans_b, const int* m, const int* n,
                       const int* k, const float* alpha, const float* a, const int* lda,
                       const float* b, const int* ldb, const float* beta, float* c,
                       const int* ldc) {
  const int wrong = gemm(false, parse_transpose(*trans_a), parse_transpose(*trans_b), *m, *n, *k,
                         *alpha, a, *lda, b, *ldb, *beta, c, *ldc);
  if (wrong != 0) report("SGEMM ", wrong);
}

extern "C" void cblas_sgemm(int layout, int trans_a, int trans_b, int m, int n, int k, float alpha,
                            const float* a, int lda, const float* b, int ldb, float beta, float* c,
                            int ldc) {
  int position = 1;
  if (layout == row_major || layout == column_major) {
    const int wrong = gemm(layout == row_major, parse_transpose(trans_a), parse_transpose(trans_b),
                           m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
    if (wrong == 0) return;
    position += wrong;
  }
  if (&RowMajorStrg != nullptr) RowMajorStrg = 0;
  if (cblas_xerbla != nullptr) return cblas_xerbla(position, "cblas_sgemm", "");
  report("cblas_sgemm", position);
}
