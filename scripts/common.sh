# shellcheck shell=bash
# What the scripts share. Sourcing it turns on strict mode and moves to the root of the checkout.
set -euo pipefail
CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."

# Outside the checkout, so that every clone shares it.
cache=${XDG_CACHE_HOME:-${HOME:-$PWD/build}/.cache}/fsdp

# What building and launching take, as `need` reads it. mpirun wants an ssh client even for ranks on this machine.
# shellcheck disable=SC2034
toolchain=(g++:g++ cmake:cmake ninja-build:ninja 'ccache:ccache?' openmpi-bin:mpirun libopenmpi-dev:mpicc
  openssh-client:ssh libarchive-dev libcli11-dev libcsv-dev libdlpack-dev libdnnl-dev libexif-dev libfmt-dev libhwy-dev
  libicu-dev libpcre2-dev libspdlog-dev libstb-dev libtomlplusplus-dev libutf8proc-dev libwebp-dev libxxhash-dev
  nlohmann-json3-dev zlib1g-dev libcurl4-openssl-dev:curl-config libssl-dev 'ca-certificates?')

# What the test preset takes besides.
# shellcheck disable=SC2034
test_packages=(libgtest-dev libbenchmark-dev 'iproute2?')

# The scripts launch only this project's own programs, on this machine, with more ranks than it may have cores.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_mpi_yield_when_idle=1
# They need no network. Open MPI would complain about interfaces that it cannot pair, and probe for fast ones at length.
export OMPI_MCA_btl=${OMPI_MCA_btl:-self,vader} OMPI_MCA_pml=${OMPI_MCA_pml:-ob1}

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

# Prints the path of nvcc, or fails if there is no CUDA toolkit.
find_nvcc() {
  local nvcc
  for nvcc in ${CUDAToolkit_ROOT:+"$CUDAToolkit_ROOT/bin/nvcc"} nvcc "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"; do
    if command -v "$nvcc"; then return; fi
  done
  return 1
}

has_cuda_toolkit() { find_nvcc >/dev/null; }

# Prints how many NVIDIA GPUs there are, of those that CUDA_VISIBLE_DEVICES leaves.
count_gpus() {
  local gpus visible
  gpus=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU') || true
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    visible=$(tr , '\n' <<<"${CUDA_VISIBLE_DEVICES%%,-*}" | grep -c '^[^-]') || true
    if ((visible < gpus)); then gpus=$visible; fi
  fi
  echo "$gpus"
}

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
    die "apt could not install ${missing[*]}. They are in Debian 12 and 13. On Ubuntu, enable universe"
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

# run_ctest TEST_PRESET. Many tests wait for a launcher or a timeout, so twice as many run as there are cores.
run_ctest() { ctest --preset "$1" --parallel $((2 * $(count_jobs))) --progress; }

# make_venv_of FOLDER PYTHON PACKAGE...
make_venv_of() {
  "$2" -m venv "$1"
  "$1/bin/python" -m pip install --quiet --disable-pip-version-check "${@:3}"
}

make_venv() {
  python3 -c 'import ensurepip' 2>/dev/null || need python3-venv
  make_venv_of "$1" python3 "${@:2}"
}

# The new environment also sees the packages of the Python that it is made from, so pip installs only what that lacks.
make_venv_over() {
  local purelib='import sysconfig; print(sysconfig.get_path("purelib"))'
  "$2" -m venv "$1"
  "$2" -c "$purelib" >"$("$1/bin/python" -c "$purelib")/beneath.pth"
  "$1/bin/python" -m pip install --quiet --disable-pip-version-check "${@:3}"
}

make_conda() {
  local folder=$1
  shift
  micromamba create --quiet --yes --prefix "$folder" --channel conda-forge "$@"
}

# The folder that pip installs in, for the interpreter $python.
site_packages() { "$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }

# fetch_arrow [PYTHON] sets $arrow to a folder with Apache Arrow's headers and libraries: that of pyarrow's wheel, which
# works with any recent C++ library. PYTHON can import it.
fetch_arrow() {
  local python wheel=pyarrow==27.0.0
  if (($#)); then use_python make_venv_of "$1" "$wheel"; else use_python make_venv "$wheel"; fi
  # shellcheck disable=SC2034  # It is for the caller.
  arrow=$(site_packages)/pyarrow
}

# Points CMake at the headers of cudnn-frontend, for fused attention, unless the environment does. They come in a wheel,
# whose version cmake/NvidiaLibraries.cmake names too.
use_cudnn_frontend() {
  local python
  if [[ -n ${CUDNN_FRONTEND_ROOT:-} ]] || ! has_cuda_toolkit; then return; fi
  use_python make_venv --no-deps nvidia-cudnn-frontend==1.35.1
  CUDNN_FRONTEND_ROOT=$(site_packages)
  export CUDNN_FRONTEND_ROOT
}

# Points CMake at the machine's CUDA toolkit. Without one, it installs nvcc and the CUDA runtime from NVIDIA's wheels.
use_cuda_toolkit() {
  local python nvcc supported
  if nvcc=$(find_nvcc); then
    has nvcc || export CUDAToolkit_ROOT=${nvcc%/bin/nvcc}  # CMake looks on the PATH, but not in CUDA_HOME.
    return
  fi
  # The wheels of CUDA 12 have no nvcc.
  supported=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p') || true
  ((${supported:-13} >= 13)) || die "there is no CUDA toolkit, and the NVIDIA driver is too old for CUDA 13, which \
this script could install. Update the driver, or install a toolkit for CUDA 12 and set CUDA_HOME to its folder"
  use_python make_venv --no-deps nvidia-{cuda-nvcc,cuda-crt,nvvm}==13.0.88 nvidia-cuda-runtime==13.0.96 \
    nvidia-{cuda-cccl,nvtx}==13.0.85
  CUDAToolkit_ROOT=$(site_packages)/nvidia/cu13
  export CUDAToolkit_ROOT
  # A wheel cannot hold links, and nvcc and CMake look for these two.
  ln -sfn lib "$CUDAToolkit_ROOT/lib64"
  ln -sfn libcudart.so.13 "$CUDAToolkit_ROOT/lib/libcudart.so"
}

# read_cmake_cache PRESET VARIABLE prints the variable's value, if the preset's folder has one.
read_cmake_cache() { sed -n "s/^$2:[A-Z]*=//p" "build/$1/CMakeCache.txt" 2>/dev/null || true; }

# configure_cuda PRESET [CMAKE_OPTION...] configures the whole CUDA back end, with fused attention. Whatever CMake
# cannot find for that is installed from NVIDIA's wheels, in the cache.
configure_cuda() {
  local python missing wheel folders
  use_cuda_toolkit
  use_cudnn_frontend
  configure "$@" -DFSDP_CUDA=ON 2>/dev/null || true  # This lists what is missing. The next one reports any error.
  IFS=';' read -ra missing <<<"$(read_cmake_cache "$1" FSDP_MISSING_WHEELS)"
  folders=$(read_cmake_cache "$1" FSDP_WHEEL_DIRS)
  for wheel in "${missing[@]}"; do
    use_python make_venv --no-deps "$wheel"
    folders+=${folders:+;}$(site_packages)
  done
  configure "$@" -DFSDP_CUDA=ON "-DFSDP_WHEEL_DIRS=$folders"
  wheel=$(read_cmake_cache "$1" FSDP_MISSING_WHEELS)
  [[ -z $wheel ]] || die "CMake did not find ${wheel//;/ and }, though pip installed it. Remove build/$1 and try again"
}

# use_python MAKER PACKAGE... sets $python to the interpreter of a cached environment with them.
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
