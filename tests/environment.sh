# shellcheck shell=bash
# The scripts that test Towline inside another system source this file. The system's name is that of
# the script's folder. It goes into build/NAME-env, which is layered on .venv, as
# requirements-NAME.txt says.

tests=$(dirname "$(realpath "$0")")
system=$(basename "$tests")
root=$(realpath "$tests/../..")
environment=$root/build/$system-env
python=$environment/bin/python

site_of() { "$1" -c 'import site; print(site.getsitepackages()[0])'; }

pip_install() { "$python" -m pip install --quiet --no-compile --no-warn-conflicts "$@"; }

# Makes the environment, unless it was made from the same requirements. A line of theirs that ends in
# "# no-deps" is installed without its dependencies.
make_environment() {
  local requirements=$root/requirements-$system.txt
  cmp -s "$requirements" "$environment/installed.txt" && return
  echo "test-$system: installing $system into $environment" >&2
  "$root/.venv/bin/python" -m venv --clear --without-pip "$environment"
  echo "import site; site.addsitedir('$(site_of "$root/.venv/bin/python")')" \
    >"$(site_of "$python")/base.pth"
  pip_install --requirement <(grep -v '# no-deps$' "$requirements")
  pip_install --no-deps --requirement <(grep '# no-deps$' "$requirements")
  cp "$requirements" "$environment/installed.txt"
}

# Declares the entry points on standard input, since a checkout is not an installed package.
declare_entry_points() {
  local plugins
  plugins=$(site_of "$python")/towline_plugins-0.dist-info
  mkdir -p "$plugins"
  printf '%s\n' 'Metadata-Version: 2.1' 'Name: towline-plugins' 'Version: 0' >"$plugins/METADATA"
  cat >"$plugins/entry_points.txt"
}

# Becomes pytest, in a network namespace that has only loopback. These systems listen with no token.
exec_pytest() {
  export DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
  export TORCHDYNAMO_DISABLE=1 # Even an eager engine compiles a few functions, slowly.
  export PYTHONPATH=$tests:$root/tests/python/support
  unset PYTHONDONTWRITEBYTECODE # Each of many processes would compile the system anew.
  cd "$root" || exit
  exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh \
    "$python" -m pytest --override-ini "testpaths=tests/$system" "$@"
}
