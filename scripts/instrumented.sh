# What scripts/sanitize and scripts/fuzz share. They use the Python and the GoogleTest that scripts/test has installed.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-$PWD/.venv/bin/python}
[ -x "$(command -v "$python")" ] || { echo "$python is missing: run scripts/test first, or set PYTHON" >&2; exit 1; }
PATH=$(dirname "$(command -v "$python")"):$PATH
export UBSAN_OPTIONS=print_stacktrace=1

# build NAME OPTION... configures and builds build/NAME.
build() {
  local folder=build/$1
  shift
  [ ! -d build/googletest ] || set -- "$@" "-DHOCKET_GOOGLETEST_SOURCE=$PWD/build/googletest/src/gtest_vendor"
  cmake -S . -B "$folder" -G Ninja --no-warn-unused-cli "-DPython_EXECUTABLE=$(command -v "$python")" \
    -DCMAKE_BUILD_TYPE=None -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 "$@" >/dev/null
  cmake --build "$folder" --parallel "$(nproc)" --target "${target:-all}"
}
