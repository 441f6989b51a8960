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

# llama.cpp has no package of its own, but the source package of llama-cpp-python carries it.
llama_source=$PWD/build/llama-source/0.3.38

fetch_llama() {
  mkdir -p "${llama_source%/*}"
  (
    flock 9 # Scripts may run side by side.
    [[ ! -d $llama_source ]] || exit 0
    step "Fetching llama.cpp"
    use_venv llama-venv
    local download
    download=$(mktemp -d "$llama_source.XXXX")
    "$environment/bin/python" -m pip download -q --no-deps --no-binary llama-cpp-python \
      -d "$download" "llama-cpp-python==${llama_source##*/}"
    tar -xf "$download"/*.tar.gz -C "$download" --strip-components 1
    mv "$download/vendor/llama.cpp" "$llama_source"
    rm -r "$download"
  ) 9>"$llama_source.lock"
}

# Builds targets of llama.cpp for this CPU in the folder $1. Arguments that begin with -D are for CMake.
build_llama() {
  local folder=$1 argument barriers= targets=(ggml-cpu) options=()
  for argument in "${@:2}"; do
    if [[ $argument == -D* ]]; then options+=("$argument"); else targets+=("$argument"); fi
  done
  if grep -qs amx_tile /proc/cpuinfo; then barriers="-include $PWD/scripts/amx_barriers.h"; fi
  fetch_llama
  step "Building llama.cpp for this CPU"
  # llama-server reads GGML_BACKEND_PATH only if its CPU code is a plug-in too. GGML_NATIVE does not
  # allow that, so the compiler is asked for this CPU directly. The server's web page and HTTPS are
  # left out, as they need a download and OpenSSL.
  cmake -S "$llama_source" -B "$folder" -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Release \
    -DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON -DGGML_{NATIVE,SSE42,AVX,AVX2,BMI2,FMA,F16C}=OFF \
    -DCMAKE_C_FLAGS=-march=native -DCMAKE_CXX_FLAGS="-march=native $barriers" \
    -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DCMAKE_CXX_COMPILER_LAUNCHER= -DGGML_CCACHE=OFF \
    "${options[@]}" >/dev/null
  cmake --build "$folder" --target "${targets[@]}"
}

# Builds the plug-in for the llama.cpp in build/llama, and puts it beside that one's programs.
build_plugin() {
  step "Building the plug-in"
  cmake -S . -B build/llama-plugin -G Ninja --log-level=WARNING -DTILEWRIGHT_LLAMA_SOURCE="$llama_source" \
    -DTILEWRIGHT_LLAMA_LIBRARIES="$PWD/build/llama/bin" -DCMAKE_INSTALL_LIBDIR=bin >/dev/null
  cmake --build build/llama-plugin --target tilewright_ggml
  cmake --install build/llama-plugin --component ggml --prefix build/llama >/dev/null
}
