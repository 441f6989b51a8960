#!/usr/bin/env bash
# Runs Netlib's own test of the level 3 routines, $1, with the library $2 preloaded.
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

LD_DEBUG=bindings LD_PRELOAD=$2 "$1" <"$(dirname "$1")/sblat3.in" 2>bindings
grep "to $2 .*symbol \`sgemm_'" bindings
cat sblat3.out
grep -q 'SGEMM  PASSED THE TESTS OF ERROR-EXITS' sblat3.out
grep -q 'SGEMM  PASSED THE COMPUTATIONAL TESTS' sblat3.out
