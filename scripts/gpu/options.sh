# shellcheck shell=bash
# The command line of gpu-check, which scripts/gpu-check and the bundle share.

all_stages=(first bench selftest suites sanitizer training ranks abort large libtorch eager compiled)
all_workloads=(gpt2-gpu qwen-gpu qwen-chats-gpu qwen-long-gpu gpt2-xl-gpu)

describe_options() {
  cat <<EOF
Stages run in this order, and all of them if none is named. A failure does not stop the rest.

  first      Train with default options, compare the loss with the CPU's, and time the first workload. It needs no MPI.
  bench      Time each workload with fsdp bench.
  selftest   Compare each kernel with the CPU's, and time it.
  suites     Run the test suites on the GPU.
  sanitizer  Run selftest under compute-sanitizer's memcheck, racecheck and synccheck.
  training   Train in fp32, with dropout and with offload, and compare with the CPU.
  ranks      Train on several ranks, through the host, through NCCL, and on all cards. It needs MPI.
  abort      Stop one of two NCCL ranks, and expect the other to end with an error. It needs MPI.
  large      Train on tensors of more than 2^31 elements.
  libtorch   Build the LibTorch adapter against the machine's PyTorch, and train through it. It needs MPI and c++.
  eager      Time each workload under PyTorch's FSDP2.
  compiled   Time each workload under FSDP2 with torch.compile.

The stages from suites to large run side by side. The others take timings, so they have the GPU to themselves.

  --quick           Shrink the models and the benchmarks, as the emulated GPU needs. The timings then mean little.
  --workloads LIST  Time only these (default: $(IFS=, && echo "${all_workloads[*]}")).

The logs go into one archive in the folder FSDP_LOGS, or else in fsdp-gpu-check/logs. PyTorch is that of FSDP_PYTHON, or
else of python3.
EOF
}

# is_among WORD LIST...
is_among() {
  local each
  for each in "${@:2}"; do [[ $each != "$1" ]] || return 0; done
  return 1
}

# read_options ARGUMENT... sets quick, stages and workloads. It calls the caller's `die` if an argument is wrong.
# shellcheck disable=SC2034
read_options() {
  local workload
  quick=0 stages=() workloads=("${all_workloads[@]}")
  while (($#)); do
    case $1 in
      --quick) quick=1 ;;
      --workloads)
        [[ -n ${2:-} ]] || die "--workloads needs a list, such as gpt2-gpu,qwen-gpu"
        shift
        IFS=, read -ra workloads <<<"$1"
        ;;
      -*) die "there is no option $1. See gpu-check --help" ;;
      *)
        is_among "$1" "${all_stages[@]}" || die "there is no stage $1. Choose from: ${all_stages[*]}"
        stages+=("$1")
        ;;
    esac
    shift
  done
  for workload in "${workloads[@]}"; do
    is_among "$workload" "${all_workloads[@]}" || die "there is no workload $workload. Choose from: ${all_workloads[*]}"
  done
  ((${#stages[@]})) || stages=("${all_stages[@]}")
}
