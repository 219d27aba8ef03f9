#!/usr/bin/env bash
# steps.sh STEP
#
# The parts of `./dev gpu-check` that time nothing. check.py runs each in the checkout's root.
set -euo pipefail

build=$PWD/build/gpu
deps=$build/deps
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
longest='/(Endurance|Scale)\.'

unpack() {
  local archive=$GPU_CHECK_DEPS/$1.tar.xz
  [[ ! $deps/$1.unpacked -nt $archive ]] || return 0
  mkdir -p "$deps"
  # Python decompresses this, since the machine may lack xz.
  "$PYTHON" -c 'import lzma, shutil, sys; shutil.copyfileobj(lzma.open(sys.argv[1]), sys.stdout.buffer)' \
    "$archive" | tar --extract --no-same-owner --directory "$deps"
  touch "$deps/$1.unpacked"
}

compile() { cmake --build "$build" --parallel "$jobs" --target "$@"; }

# run_ctest SUITES MEMORY_IN_A_REHEARSAL [OPTION...]
run_ctest() {
  local memory=$2
  if [[ $GPU_CHECK_DEVICE == cuda ]]; then memory=cuda; fi
  compile core_test
  ctest --test-dir "$build" --no-tests=error --output-on-failure --parallel $((jobs / 2 + 1)) \
    --tests-regex "$1.*[_/]$memory\$" "${@:3}"
}

# run_pytest WHICH [OPTION...]
run_pytest() {
  local which=$1
  # On a GPU, there is no time for the tests' twins on the CPU.
  if [[ $GPU_CHECK_DEVICE == cuda ]]; then which="$which and (cuda or not cpu)"; fi
  # Other plug-ins on the machine would be imported by every worker.
  export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$build/python:$deps/site
  "$PYTHON" -m pytest -p pytest_timeout -p xdist.plugin -p no:cacheprovider \
    --verbose --tb=short --full -k "$which" "${@:2}" tests/python/test_gpu*.py
}

case $1 in
build)
  unpack deps
  cmake -S . -B "$build" -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH="$deps/usr" \
    -DCMAKE_CXX_FLAGS_RELEASE=-O2 -DCMAKE_UNITY_BUILD=ON -DOPENSSL_USE_STATIC_LIBS=ON \
    -DTOWLINE_CUDA=ON -DTOWLINE_PYTHON=ON -DPython_EXECUTABLE="$PYTHON"
  # Every measurement waits for this part, so the C++ tests are compiled by the parts that run them.
  compile _core towline
  # The checkout's Python files join the two that the build has made, and replace any earlier copy.
  find "$build/python/towline" -mindepth 1 -maxdepth 1 ! -name '_for_torch_*' ! -name _build.py \
    -exec rm -r {} +
  (cd python && find towline -name '*.py' ! -path towline/_build.py \
    -exec cp --parents --target-directory "$build/python" {} +)
  ;;
card)
  "$PYTHON" -m gpu.machine card
  ;;
peers)
  unpack site
  "$PYTHON" -m gpu.machine peers
  ;;
python-tests)
  OMP_NUM_THREADS=2 run_pytest "not _alone" --dist worksteal --numprocesses $((jobs / 2))
  ;;
python-tests-alone)
  run_pytest _alone
  ;;
cpp-tests)
  run_ctest "" standin --exclude-regex "$longest"
  ;;
cpp-tests-longest)
  # These suites do not run on the stand-in driver.
  run_ctest "$longest" simulated
  ;;
esac
