// A BLAS that computes nothing, so that tests pass only if ours is preloaded over it. Like a real
// one it refers to the handlers, which makes a program export its own.

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
void xerbla_();
void cblas_xerbla();
void sgemm_() {}
void cblas_sgemm() {}
void report_errors() {
  xerbla_();
  cblas_xerbla();
}
}
// NOLINTEND(readability-identifier-naming)
