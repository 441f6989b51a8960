/* A program that is written for any BLAS. Another's cblas.h would do as well. */

#include "tilewright/blas.h"

int main(void) {
  const float a[] = {1, 2, 3, 4};
  float c[4];
  cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, 2, 2, 2, 1, a, 2, a, 2, 0, c, 2);

  /* An lda of 1 is too small. With no handler to call, it says so and leaves c as it is. */
  cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, 2, 2, 2, 0, a, 1, a, 2, 0, c, 2);
  return c[0] == 7 && c[1] == 10 && c[2] == 15 && c[3] == 22 ? 0 : 1;
}
