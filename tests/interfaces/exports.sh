#!/usr/bin/env bash
# Checks that the library $1 exports the functions that the header $2 declares, and nothing else.
set -euo pipefail
declared=$(grep -oP '^[a-z][a-z_* ]* \K\w+(?=\()' "$2" | sort)
exported=$(nm --dynamic --defined-only "$1" | awk '{ print $3 }' | sort)
[[ -n $declared ]]
diff <(echo "$declared") <(echo "$exported")
