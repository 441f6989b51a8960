# What the scripts share: each sources this, and asks for what it needs. All that is not a system
# package goes into build/.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export CMAKE_BUILD_PARALLEL_LEVEL="${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"

step() { printf '\n== %s (at %d s)\n' "$*" "$SECONDS" >&2; }

# Installs the Debian or Ubuntu packages that are missing, or prints the line that would.
need_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu; assuming that it has the like of: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  if ((EUID != 0)); then
    if ! sudo -n true 2>/dev/null; then
      echo "Some packages are missing. Run this, and then try again:" >&2
      echo "  sudo apt-get update && sudo apt-get install ${missing[*]}" >&2
      exit 1
    fi
    as_root=(sudo)
  fi
  step "Installing ${missing[*]}"
  mkdir -p build
  local in_turn=(flock build/packages.lock "${as_root[@]}") # Scripts may run side by side.
  "${in_turn[@]}" apt-get update -qq
  "${in_turn[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# What builds the library and the Python package, and the other packages that are named.
need_build_tools() {
  local compiler=g++
  if [[ -z ${CXX:-} ]] && grep -qs 'VERSION_CODENAME=jammy' /etc/os-release; then
    compiler=g++-12 # Its default is too old.
    export CXX=$compiler
  fi
  need_packages "$compiler" cmake ninja-build python3-dev python3-venv "$@"
}

# Every build has the same library, which is then compiled only once.
use_ccache() {
  command -v ccache >/dev/null || return 0
  export CMAKE_CXX_COMPILER_LAUNCHER=$PWD/scripts/compile_as_checkout
  export CCACHE_DIR=$PWD/build/ccache CXX=${CXX:-c++}
}

# Each of the next two sets $environment to a folder that has bin/python.

use_venv() {
  environment=$PWD/build/${1:-venv}
  [[ -x $environment/bin/pip ]] || python3 -m venv "$environment"
}

has_torch() { "$environment/bin/python" -c 'import torch' 2>/dev/null; }

# With PyTorch and the other conda-forge packages that are named, if micromamba is there to fetch
# them. PyTorch from PyPI brings gigabytes of GPU libraries, so only CI gets it unasked.
use_environment_with_torch() {
  if command -v micromamba >/dev/null; then
    environment=$PWD/build/conda
    local action=install
    [[ -x $environment/bin/python ]] || action=create
    step "Fetching PyTorch $*"
    micromamba "$action" -q -y -p "$environment" --override-channels -c conda-forge \
      python=3.11 pip numpy pytorch-cpu "$@"
  else
    use_venv
    [[ -z ${CI:-} ]] || "$environment/bin/python" -m pip install -q torch
    has_torch ||
      echo "Going on without PyTorch. To include it: build/venv/bin/pip install torch" >&2
  fi
}

# Installs into $environment what builds the package, and the other packages that are named.
need_python_build_tools() {
  "$environment/bin/python" -m pip install -q --upgrade 'pip>=23.1' 'scikit-build-core>=0.11' 'nanobind>=2.4'
  "$environment/bin/python" -m pip install -q 'numpy>=2' "$@"
}

# Builds and installs the package into $environment. The arguments are for pip.
install_package() {
  step "Building the Python package (a few minutes, the first time)"
  need_python_build_tools
  "$environment/bin/python" -m pip install -q --no-build-isolation -C build-dir="$environment-wheel" "$@"
}
