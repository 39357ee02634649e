# shellcheck shell=bash disable=SC2154
# The stages that take timings. Each program's line of JSON goes to $work/figures/WORKLOAD.PROGRAM.

# choose_sizes WORKLOAD sets steps, and sets sizes to options that fsdp bench and torch_bench.py share.
choose_sizes() {
  sizes=()
  case $1 in
    qwen-gpu) steps=3 ;;
    qwen-long-gpu | gpt2-xl-gpu) steps=5 ;;
    *) steps=20 ;;
  esac
  ((quick)) || return 0
  steps=1 sizes=(--model llama-nano --seq-len 40 --global-batch 1)
  [[ $1 == qwen* ]] || sizes[1]=gpt-nano
}

# keep_figures FILE takes the line of JSON from the check's log.
keep_figures() {
  local line
  line=$(grep -m 1 '^{"workload"' "$log") || complain 'the program printed no figures' || return
  echo "$line" >"$1"
}

# time_fsdp WORKLOAD PROGRAM OPTION...
time_fsdp() {
  local figures=$work/figures/$1.$2 steps sizes
  choose_sizes "$1"
  fsdp bench "$1" --device cuda --steps "$steps" --json "${sizes[@]}" "${@:3}" && keep_figures "$figures" || return
  printf '%.0f tokens/s. In ms: matmul and attention %.1f, other kernels %.1f, optimizer %.1f, the rest %.1f\n' \
    "$(field items_per_s "$figures")" "$(field products_ms "$figures")" "$(field other_kernels_ms "$figures")" \
    "$(field optimizer_ms "$figures")" "$(field other_ms "$figures")"
  expect_fused_attention
}

timed_workloads=()

# Times a workload unless an earlier stage has.
check_workload() {
  is_among "$1" "${timed_workloads[@]}" && return
  timed_workloads+=("$1")
  alone "$1" 60 time_fsdp "$1" fsdp
}

stage_bench() {
  local workload
  for workload in "${workloads[@]}"; do check_workload "$workload"; done
  if is_among gpt2-gpu "${workloads[@]}"; then
    alone 'gpt2-gpu, offloaded' 60 time_fsdp gpt2-gpu offloaded --offload cpu
  fi
}

run_selftest() {
  fsdp selftest --device cuda --rows $((quick ? 40 : 8192)) --repeats $((quick ? 1 : 10))
  local status=$?
  cp "$log" "$work/figures/selftest"
  return $status
}

stage_selftest() { alone 'every kernel' 150 run_selftest; }

# time_pytorch WORKLOAD eager|compiled gives PyTorch the micro-batch that fsdp bench took.
time_pytorch() {
  local figures=$work/figures/$1.$2 own=$work/figures/$1.fsdp steps sizes
  choose_sizes "$1"
  [[ ! -e $own ]] || sizes+=(--micro-batch "$(field micro_batch "$own")")
  [[ $2 == eager ]] || sizes+=(--compile)
  bounded "$python" -B "$root/benchmarks/torch_bench.py" "$1" fsdp2 "$steps" --device "$torch_device" "${sizes[@]}" &&
    keep_figures "$figures" || return
  if [[ -e $own ]] && ! awk "BEGIN { exit $(field items_per_step "$own") != $(field items_per_step "$figures") }"; then
    rm "$figures"
    complain 'PyTorch and fsdp bench did not take the same number of tokens'
    return
  fi
  printf '%.0f tokens/s with PyTorch %s on %s\n' "$(field items_per_s "$figures")" \
    "$(field torch "$figures" | tr -d '"')" "$torch_device"
}

# Sets torch_device to cuda or cpu, or to nothing if there is no PyTorch.
find_torch_device() {
  probe pytorch bounded "$python" -c 'import torch; print("cuda" if torch.cuda.is_available() else "cpu")'
  torch_device=$(grep -x -m 1 -E 'cuda|cpu' "$logs/pytorch.log")
}

# compare_with_pytorch eager|compiled. Under --quick the figures are not for comparing, so the CPU will do.
compare_with_pytorch() {
  local workload
  [[ -v torch_device ]] || find_torch_device
  if [[ $torch_device != cuda ]] && ! { ((quick)) && [[ $torch_device == cpu ]]; }; then
    add_row PyTorch skipped "$python has no PyTorch for this GPU. Name another in FSDP_PYTHON"
    return
  fi
  for workload in "${workloads[@]}"; do
    check_workload "$workload"
    alone "$workload, PyTorch" 240 time_pytorch "$workload" "$1"
  done
}

stage_eager() { compare_with_pytorch eager; }
stage_compiled() { compare_with_pytorch compiled; }
