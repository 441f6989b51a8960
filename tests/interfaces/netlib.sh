#!/usr/bin/env bash
# Runs Netlib's own tests of the level 3 routines, from the folder $1, with the library $2 preloaded.
set -euo pipefail
tests=$1 library=$2
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

# Runs the program $1 on the input $2, and checks that it called our function $3. They need Netlib's
# own BLAS, which lies beside them, whichever the system has chosen.
run() {
  LD_DEBUG=bindings LD_LIBRARY_PATH=$tests LD_PRELOAD=$library "$tests/$1" <"$tests/$2" 2>bindings
  grep -F "to $library [0]: normal symbol \`$3'" bindings
}

run xblat3s sblat3.in sgemm_
cat sblat3.out
grep -q 'SGEMM  PASSED THE TESTS OF ERROR-EXITS' sblat3.out
grep -q 'SGEMM  PASSED THE COMPUTATIONAL TESTS' sblat3.out

run xscblat3 sin3 cblas_sgemm | tee cblas.out
for part in 'TESTS OF ERROR-EXITS' COLUMN-MAJOR ROW-MAJOR; do
  grep -q "cblas_sgemm  PASSED THE $part" cblas.out
done
