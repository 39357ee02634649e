# shellcheck shell=bash disable=SC2154
# Finds the libraries, the cards and MPI, and starts our programs with them.

python=${FSDP_PYTHON:-python3}
plugin=${FSDP_CUDA_PLUGIN:-$root/lib/fsdp/libfsdp_cuda.so}
# These are for our programs only: the machine's own tools may not work with them. The bundle has none of NVIDIA's.
libraries=$root/lib/shared${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

needs_of() { LD_LIBRARY_PATH=$libraries ldd "$@" 2>&1; }

# Prints the folders of NVIDIA's Python wheels, then the usual ones of a toolkit.
list_nvidia_folders() {
  local site
  { "$python" -c 'import sys; print(*sys.path, sep="\n")' 2>/dev/null || true; } |
    while read -r site; do printf '%s\n' "$site"/nvidia/*/lib; done
  printf '%s\n' "${CUDA_HOME:-/usr/local/cuda}"/lib{64,}
}

# An installed module finds NVIDIA's libraries through its RUNPATH, which does not help those libraries to find their
# own. The bundle must load them in the same way, or it would hide faults. So its module's RUNPATH has an entry for each
# library, and this links the entries of those that the loader misses to the folders that have them.
link_missing_libraries() {
  local links=$root/lib/fsdp/nvidia folders name folder
  [[ -d $links ]] || return 0
  find "$links" -type l -delete
  mapfile -t folders < <(list_nvidia_folders)
  for name in $(needs_of "$root/lib/fsdp/libfsdp_cuda.so" | awk '/=> not found/ { print $1 }' | sort -u); do
    for folder in "${folders[@]}"; do
      if [[ -e $folder/$name && ! -e $links/$name ]]; then ln -s "$folder" "$links/$name"; fi
    done
  done
}
link_missing_libraries

# The bundle's C and C++ libraries are used only where the machine's own are too old.
loader=()
if [[ -d $root/lib/system && $(needs_of "$plugin" "$root"/{bin,tests,lib/shared}/*) == *"' not found"* ]]; then
  loader=("$root/lib/system/loader" --library-path "$root/lib/system:$libraries")
fi
environment=(env "LD_LIBRARY_PATH=$libraries" "FSDP_CUDA_PLUGIN=$plugin" "FSDP_CACHE=$work/cache")
executable=("${loader[@]}" "$root/bin/fsdp")

mpirun=(mpirun)
if [[ -d $root/mpi ]]; then
  mpirun=("OMPI_MCA_mca_base_component_path=$root/mpi/components" "PMIX_MCA_mca_base_component_path=$root/mpi/pmix"
    "OPAL_PKGDATADIR=$root/mpi/help" OMPI_MCA_plm=isolated 'OMPI_MCA_btl=self,vader' OMPI_MCA_pml=ob1
    "${loader[@]}" "$root/mpi/orterun")
fi
mpirun+=(--allow-run-as-root --oversubscribe --bind-to none)

first_card=${CUDA_VISIBLE_DEVICES:-0}
first_card=${first_card%%,*}
cards=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU')
# shellcheck disable=SC2034
if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then cards=$(tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | wc -l); fi

# ours [NAME=VALUE...] COMMAND... runs one of our programs, or a tool that starts one.
ours() {
  echo "\$ ${*//"$root"\//}"
  bounded "${environment[@]}" "$@"
}

# fsdp ARGUMENT... runs one rank, without MPI.
fsdp() { ours "${executable[@]}" "$@"; }

# fsdp_on ROUTE RANKS ARGUMENT... runs several ranks, each of which writes its process id to $scratch/rank-N.
# By the route `host` they share the first card, and pass tensors through the host. By `cards` each has its own card.
# By `nccl` they share a card but claim to be on different hosts, so that NCCL accepts them. NVIDIA does not support
# that, so it is good only for checking results.
fsdp_on() {
  local route=$1 settings=()
  # shellcheck disable=SC2016
  local start='echo $$ >"$0/rank-$OMPI_COMM_WORLD_RANK" && exec "$@"'
  [[ $route == cards ]] || settings=("CUDA_VISIBLE_DEVICES=$first_card")
  if [[ $route == nccl ]]; then
    settings+=(NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1)
    start="export NCCL_HOSTID=host\$OMPI_COMM_WORLD_RANK && $start"
  fi
  # Launchers that start together race to make their shared folder, so each has its own.
  ours "TMPDIR=$scratch" "NCCL_DEBUG=${NCCL_DEBUG:-WARN}" "${settings[@]}" "${mpirun[@]}" -np "$2" \
    sh -c "$start" "$scratch" "${executable[@]}" "${@:3}" --threads 1 || return
  [[ $route == host ]] || ! grep -q 'share a GPU' "$log" || complain 'the ranks did not use NCCL'
}
