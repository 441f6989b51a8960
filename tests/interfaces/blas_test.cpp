// It is built twice: linked to our library, and linked to another BLAS that ours is preloaded over.

#include "tilewright/blas.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <string>
#include <utility>
#include <vector>

namespace {

using Floats = std::vector<float>;
using Report = std::pair<std::string, int>;

constexpr float poison = std::numeric_limits<float>::quiet_NaN();

Report reported;

/// A matrix of small integers, whose products are exact, with NaN between its lines.
struct Stored {
  bool by_rows;
  int leading;
  Floats values;

  Stored(int rows, int columns, bool row_major)
      : by_rows(row_major),
        leading((row_major ? columns : rows) + 3),
        values(static_cast<std::size_t>(leading * (row_major ? rows : columns)), poison) {
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) at(i, j) = static_cast<float>((i * 5 + j * j) % 7 - 3);
    }
  }

  float& at(int i, int j) {
    return values[static_cast<std::size_t>(by_rows ? i * leading + j : j * leading + i)];
  }
};

bool same(const Floats& got, const Floats& wanted) {
  return std::equal(got.begin(), got.end(), wanted.begin(), wanted.end(),
                    [](float x, float y) { return x == y || (std::isnan(x) && std::isnan(y)); });
}

struct Call {
  char trans_a = 'N';
  char trans_b = 'N';
  int m = 2;
  int n = 3;
  int k = 4;
  float alpha = 1;
  float beta = 0;
  int lda = 4;
  int ldb = 4;
  int ldc = 4;

  void fortran(const float* a, const float* b, float* c) const {
    sgemm_(&trans_a, &trans_b, &m, &n, &k, &alpha, a, &lda, b, &ldb, &beta, c, &ldc);
  }

  void cblas(int layout, const float* a, const float* b, float* c) const {
    const auto code = [](char letter) {
      return static_cast<CBLAS_TRANSPOSE>(
          111 + std::string("NTCR?").find(static_cast<char>(std::toupper(letter))));
    };
    cblas_sgemm(static_cast<CBLAS_LAYOUT>(layout), code(trans_a), code(trans_b), m, n, k, alpha, a,
                lda, b, ldb, beta, c, ldc);
  }
};

constexpr int fortran = 0;

bool is_plain(char letter) { return std::toupper(letter) == 'N' || std::toupper(letter) == 'R'; }

void expect_right(int layout, Call call) {
  const bool by_rows = layout == CblasRowMajor;
  Stored a(call.m, call.k, by_rows == (is_plain(call.trans_a)));
  Stored b(call.k, call.n, by_rows == (is_plain(call.trans_b)));
  Stored c(call.m, call.n, by_rows);
  Stored wanted = c;
  for (int i = 0; i < call.m; ++i) {
    for (int j = 0; j < call.n; ++j) {
      wanted.at(i, j) *= call.beta;
      for (int k = 0; k < call.k; ++k) wanted.at(i, j) += call.alpha * a.at(i, k) * b.at(k, j);
      if (call.beta == 0) c.at(i, j) = poison;
    }
  }
  if (call.alpha == 0) a.values.assign(a.values.size(), poison);
  std::tie(call.lda, call.ldb, call.ldc) = std::tuple(a.leading, b.leading, c.leading);
  if (layout == fortran) {
    call.fortran(a.values.data(), b.values.data(), c.values.data());
  } else {
    call.cblas(layout, a.values.data(), b.values.data(), c.values.data());
  }
  EXPECT_TRUE(same(c.values, wanted.values))
      << "layout " << layout << ", " << call.trans_a << call.trans_b << ", " << call.m << "x"
      << call.n << "x" << call.k << ", alpha " << call.alpha << ", beta " << call.beta;
}

TEST(Blas, IsRightForEveryOrderTransposeAndFactor) {
  for (const int layout : {fortran, int{CblasRowMajor}, int{CblasColMajor}}) {
    for (const char* letters : {"NN", "nT", "tn", "Cc", "Rt", "cr"}) {
      for (const auto& [m, n, k] :
           {std::tuple{1, 1, 1}, {37, 1, 9}, {1, 21, 9}, {4, 5, 0}, {67, 83, 45}}) {
        for (const auto& [alpha, beta] :
             {std::pair{1.F, 0.F}, {-2, 0}, {1, 1}, {0.5F, -3}, {0, 0}, {0, 1}, {0, 2}})
          expect_right(layout, {letters[0], letters[1], m, n, k, alpha, beta});
      }
    }
  }
  expect_right(fortran, {'N', 'T', 300, 200, 600, 2, 1});
}

TEST(Blas, QuickReturnsTouchNoMemory) {
  reported = {};
  for (const Call& call :
       {Call{.m = 0}, Call{.n = 0}, Call{.k = 0, .beta = 1}, Call{.alpha = 0, .beta = 1}}) {
    call.fortran(nullptr, nullptr, nullptr);
    call.cblas(CblasRowMajor, nullptr, nullptr, nullptr);
  }
  EXPECT_EQ(reported, Report());
}

TEST(Blas, EmptyLinesMayLieNoDistanceApart) {
  reported = {};
  Floats c(6, 1);
  Call{.k = 0, .beta = 2, .ldb = 0, .ldc = 2}.fortran(nullptr, nullptr, c.data());
  Call{.k = 0, .beta = 2, .lda = 0, .ldc = 3}.cblas(CblasRowMajor, nullptr, nullptr, c.data());
  Call{.m = 0, .lda = 0, .ldc = 0}.fortran(nullptr, nullptr, nullptr);
  EXPECT_EQ(reported, Report());
  EXPECT_EQ(c, Floats(6, 4));
}

TEST(Blas, TakesBlocksOfOneMatrixAsLapackDoes) {
  Stored all(40, 40, false);
  Stored wanted = all;
  for (int i = 8; i < 40; ++i) {
    for (int j = 8; j < 40; ++j) {
      for (int k = 0; k < 8; ++k) wanted.at(i, j) -= all.at(i, k) * all.at(k, j);
    }
  }
  const int leading = all.leading;
  Call{'N', 'N', 32, 32, 8, -1, 1, leading, leading, leading}.fortran(&all.at(8, 0), &all.at(0, 8),
                                                                      &all.at(8, 8));
  EXPECT_TRUE(same(all.values, wanted.values));
}

TEST(Blas, TakesAnOperandThatIsAlsoTheResult) {
  Floats x{1, 2, 3, 4};
  Call{'N', 'N', 2, 2, 2, 1, 0, 2, 2, 2}.fortran(x.data(), x.data(), x.data());
  EXPECT_EQ(x, (Floats{7, 10, 15, 22}));
}

TEST(Blas, ReportsTheFirstWrongArgumentAndWritesNothing) {
  const Floats ones(16, 1);
  Floats c = ones;
  const std::pair<Call, int> cases[]{{{.trans_a = '?', .m = -1}, 1},
                                     {{.trans_b = '?'}, 2},
                                     {{.m = -1, .n = -1}, 3},
                                     {{.n = -1}, 4},
                                     {{.k = -1}, 5},
                                     {{.lda = 1}, 8},
                                     {{.m = 0, .k = 0, .lda = -1}, 8},
                                     {{.ldb = 2}, 10},
                                     {{.ldc = 1}, 13}};
  for (const auto& [call, position] : cases) {
    call.fortran(ones.data(), ones.data(), c.data());
    EXPECT_EQ(std::exchange(reported, {}), Report("SGEMM ", position));
    for (const int layout : {CblasRowMajor, CblasColMajor}) {
      call.cblas(layout, ones.data(), ones.data(), c.data());
      EXPECT_EQ(std::exchange(reported, {}), Report("cblas_sgemm", position + 1));
    }
  }
  Call{}.cblas(103, ones.data(), ones.data(), c.data());
  EXPECT_EQ(std::exchange(reported, {}), Report("cblas_sgemm", 1));

  // Enough for a's 2 rows, and not for its 4 columns.
  Call{.trans_a = 'T', .lda = 2}.fortran(ones.data(), ones.data(), c.data());
  EXPECT_EQ(std::exchange(reported, {}), Report("SGEMM ", 8));
  Call{.lda = 2}.cblas(CblasRowMajor, ones.data(), ones.data(), c.data());
  EXPECT_EQ(std::exchange(reported, {}), Report("cblas_sgemm", 9));
  EXPECT_EQ(c, ones);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" void xerbla_(const char* routine, const int* position, std::size_t length) {
  reported = {std::string(routine, length), *position};
}

extern "C" void cblas_xerbla(int position, const char* routine, const char* /*format*/, ...) {
  reported = {routine, position};
}
