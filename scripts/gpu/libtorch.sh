# shellcheck shell=bash disable=SC2154
# The stage that builds the LibTorch adapter against this machine's PyTorch, and trains through it.

# Builds $work/torch_device_check. In a conda environment, LibTorch lies in the prefix and not in the Python package.
build_libtorch_check() {
  local package library torch source pids=() mpi=("$root"/lib/shared/libmpi.so*)
  package=$("$python" -c 'import torch; print(torch.__path__[0])') || return
  library=$(realpath "$package/lib/libtorch_cpu.so") torch=${library%/lib/*}
  [[ -e ${mpi[0]} ]] || read -ra mpi < <(mpicc --showme:link)
  for source in torch torch_device_check; do
    bounded "${CXX:-c++}" -std=c++20 -DOMPI_SKIP_MPICXX -c "$root/libtorch/$source.cpp" -o "$work/$source.o" \
      -I"$root"/libtorch/{include,mpi} -I"$torch"/include{,/torch/csrc/api/include} &
    pids+=($!)
  done
  wait "${pids[0]}" && wait "${pids[1]}" || return
  # The program names nothing in LibTorch's CUDA library, but needs its kernels.
  bounded "${CXX:-c++}" "$work"/torch{,_device_check}.o -o "$work/torch_device_check" "$root/lib/libfsdp.so.0" "${mpi[@]}" \
    -L"$torch/lib" -Wl,--no-as-needed,--allow-shlib-undefined -ltorch -ltorch_cpu -lc10 \
    "-Wl,--disable-new-dtags,-rpath,$torch/lib:$root/lib" &&
    "$python" -c 'import torch; print("against PyTorch", torch.__version__)'
}

# run_libtorch_check ROUTE RANKS. LibTorch cannot compute on the emulated GPU, so beside that it takes the CPU.
run_libtorch_check() {
  # shellcheck disable=SC2034  # fsdp_on starts it.
  local executable=("$work/torch_device_check") device=cuda
  [[ $plugin != *_emulated.so ]] || device=cpu
  fsdp_on "$1" "$2" $device "$scratch"
}

stage_libtorch() {
  if ! "$python" -c 'import torch' 2>/dev/null; then
    add_row 'the adapter' skipped "$python has no PyTorch. Name another in FSDP_PYTHON"
    return
  fi
  has_mpi || return
  alone 'building the adapter' 240 build_libtorch_check
  [[ -x $work/torch_device_check ]] || return
  beside '1 rank' 90 run_libtorch_check host 1
  beside '2 ranks through the host' 90 run_libtorch_check host 2
  if ((cards > 1)); then beside '2 cards' 90 run_libtorch_check cards 2; fi
}
