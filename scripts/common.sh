# shellcheck shell=bash
# What the scripts share. Sourcing it turns on strict mode and moves to the root of the checkout.
set -euo pipefail
CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."

# Outside the checkout, so that every clone shares it.
cache=${XDG_CACHE_HOME:-${HOME:-$PWD/build}/.cache}/fsdp

# What building and launching take, as `need` reads it. mpirun wants an ssh client even for ranks on this machine.
# shellcheck disable=SC2034
toolchain=(g++:g++ cmake:cmake ninja-build:ninja 'ccache:ccache?' openmpi-bin:mpirun libopenmpi-dev:mpicc
  openssh-client:ssh libcli11-dev libdlpack-dev libdnnl-dev libfmt-dev libhwy-dev libpcre2-dev libspdlog-dev
  libstb-dev libtomlplusplus-dev libutf8proc-dev libxxhash-dev nlohmann-json3-dev zlib1g-dev)

# What the test preset takes besides.
# shellcheck disable=SC2034
test_packages=(libgtest-dev libbenchmark-dev 'iproute2?')

# The scripts launch only this project's own programs, on this machine, with more ranks than it may have cores.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_mpi_yield_when_idle=1
# They need no network, and Open MPI complains about interfaces that it cannot pair.
export OMPI_MCA_btl=${OMPI_MCA_btl:-self,vader}

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

has_cuda_toolkit() { has nvcc || [[ -x ${CUDA_HOME:-/usr/local/cuda}/bin/nvcc ]]; }

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^$/s/^# \?//p' "scripts/${0##*/}"; }

# Prints what runs a command as root. Fails if nothing does, or if a password is needed and nobody can type it.
find_root_command() {
  if ((EUID == 0)); then
    echo env
  elif has sudo && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; then
    echo sudo
  else
    return 1
  fi
}

# need PACKAGE[:COMMAND]... installs the Debian packages that are missing. COMMAND on the PATH stands in for its
# package. A package that ends in ? is a convenience, which a user who cannot become root goes without.
need() {
  local entry package missing=() essential=0 as_root
  for entry; do
    package=${entry%%[:?]*}
    if [[ $entry == *:* ]] && has "$(tr -d '?' <<<"${entry#*:}")"; then continue; fi
    if [[ $(dpkg-query -W -f '${db:Status-Status} ' "$package" 2>/dev/null) =~ (^| )installed ]]; then continue; fi
    missing+=("$package")
    [[ $entry == *\? ]] || essential=1
  done
  ((${#missing[@]})) || return 0
  if ! has apt-get; then
    say "This is not Debian or Ubuntu. If the next step fails, install the equivalents of: ${missing[*]}"
    return
  fi
  if ! as_root=$(find_root_command); then
    ((essential)) || return 0
    die "some packages are missing, and installing them needs root. Ask an administrator to run this, then try again:

    sudo apt-get update && sudo apt-get install -y --no-install-recommends ${missing[*]}
"
  fi

  say "Installing ${missing[*]}"
  # A machine that has just booted is often still updating itself.
  local apt=("$as_root" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  "${apt[@]}" update >&2 || say "Some package lists could not be updated. Trying with the others"
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null ||
    die "apt could not install ${missing[*]}. They are in Debian 12 and Ubuntu 24.04 (with universe), and later ones"
}

# Prints how many compilers fit in the cores and the memory, within a container's limits if there are any.
count_jobs() {
  local bytes_per_job=$((1536 << 20)) jobs bytes quota period limit file
  if [[ -n ${CMAKE_BUILD_PARALLEL_LEVEL:-} ]]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  jobs=$(env -u OMP_NUM_THREADS nproc)
  if read -r quota period 2>/dev/null </sys/fs/cgroup/cpu.max && [[ $quota != max ]] && ((quota < jobs * period)); then
    jobs=$(((quota + period - 1) / period))
  fi
  bytes=$(($(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo) << 10))
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    if read -r limit 2>/dev/null <"$file" && [[ $limit != max ]] && ((limit < bytes)); then bytes=$limit; fi
  done
  if ((bytes / bytes_per_job < jobs)); then jobs=$((bytes / bytes_per_job)); fi
  echo $((jobs > 0 ? jobs : 1))
}

# configure PRESET [CMAKE_OPTION...]. FSDP_WERROR in the environment sets the option of that name.
configure() {
  cmake --preset "$@" --log-level=WARNING --no-warn-unused-cli ${FSDP_WERROR:+"-DFSDP_WERROR=$FSDP_WERROR"} >/dev/null
}

# build PRESET [CMAKE_OPTION...]
build() {
  local jobs
  jobs=$(count_jobs)
  say "Building in build/$1, $jobs at a time"
  configure "$@"
  cmake --build --preset "$1" --parallel "$jobs"
}

# run_ctest TEST_PRESET
run_ctest() { ctest --preset "$1" --parallel "$(count_jobs)" --progress; }

make_venv() {
  local folder=$1
  shift
  python3 -c 'import ensurepip' 2>/dev/null || need python3-venv
  python3 -m venv "$folder"
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

make_conda() {
  local folder=$1
  shift
  micromamba create --quiet --yes --prefix "$folder" --channel conda-forge "$@"
}

# Points CMake at the headers of cudnn-frontend, for fused attention, unless the environment does. They come in a wheel.
use_cudnn_frontend() {
  if [[ -n ${CUDNN_FRONTEND_ROOT:-} ]] || ! has_cuda_toolkit; then return; fi
  use_python make_venv --no-deps nvidia-cudnn-frontend==1.35.1
  CUDNN_FRONTEND_ROOT=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
  export CUDNN_FRONTEND_ROOT
}

# use_python make_venv|make_conda PACKAGE... sets $python to the interpreter of a cached environment with them.
use_python() {
  local folder lock
  folder=$cache/python-$(sha256sum <<<"$*" | cut -c1-12)
  mkdir -p "$cache"
  exec {lock}>"$folder.lock"
  flock "$lock"
  if [[ ! -e $folder/.complete || ! -x $folder/bin/python ]]; then
    say "Installing ${*:2} in $folder"
    rm -rf "$folder"
    "$1" "$folder" "${@:2}"
    touch "$folder/.complete"
  fi
  exec {lock}>&-
  # shellcheck disable=SC2034  # It is for the caller.
  python=$folder/bin/python
}
