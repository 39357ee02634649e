# shellcheck shell=bash disable=SC2154
# The final tables, and the archive of logs.

describe_machine() {
  cat "$root/version.txt"
  nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>/dev/null
  echo "$(nproc) cores, and the module $plugin"
  needs_of "$plugin" | awk '/not found/ { print } /lib(cudart|cublasLt|cudnn|nccl|nvrtc)\.so.* => \// {
    system("realpath \"" $3 "\"") }'
}

# Puts an operation's three rows of fsdp selftest on one line.
print_kernel_rates() {
  [[ -e $work/figures/selftest ]] || return 0
  printf '\n%-28s %8s %8s %8s\n' kernel fp32 bf16 fp16
  awk '
    function flush() {
      if (name != "") printf "%-28s %8s %8s %8s %s\n", name, rate["fp32"], rate["bf16"], rate["fp16"], unit
      split("", rate); unit = ""
    }
    /^[a-z]/ && match($0, / (fp32|bf16|fp16) +([0-9]|inf|FAILED)| skipped: /) {
      operation = substr($0, 1, RSTART); sub(/ +$/, "", operation)
      if (operation != name) flush()
      name = operation
      split(substr($0, RSTART), words)
      if (words[1] == "skipped:") unit = "skipped"
      else if (/FAILED/) rate[words[1]] = "FAILED"
      else { rate[words[1]] = words[3]; unit = words[4] }
    }
    END { flush() }' "$work/figures/selftest"
}

# print_timing WORKLOAD PROGRAM LABEL
print_timing() {
  local figures=$work/figures/$1.$2 own=$work/figures/$1.fsdp own_rate=''
  [[ -e $figures ]] || return 0
  if [[ -e $own && $3 == PyTorch* ]]; then own_rate=$(field items_per_s "$own"); fi
  awk -v workload="$1" -v label="$3" -v rate="$(field items_per_s "$figures")" -v ms="$(field step_ms "$figures")" \
    -v bytes="$(field peak_bytes "$figures")" -v micro_batch="$(field micro_batch "$figures")" -v own="$own_rate" \
    'BEGIN {
      printf "%-15s %-19s %9.0f %9.1f %10s %12d%s\n", workload, label, rate, ms,
        (bytes == "" ? "" : sprintf("%.2f", bytes / 2 ^ 30)), micro_batch,
        (own == "" ? "" : sprintf(" %17.2fx", own / rate))
    }'
}

print_timings() {
  local workload
  compgen -G "$work/figures/*-gpu.*" >/dev/null || return 0
  printf '\n%-15s %-19s %9s %9s %10s %12s %18s\n' workload program tokens/s 'step, ms' 'peak, GiB' micro-batch \
    'fsdp.cpp/PyTorch'
  for workload in "${all_workloads[@]}"; do
    print_timing "$workload" fsdp fsdp.cpp
    print_timing "$workload" offloaded 'fsdp.cpp, offloaded'
    print_timing "$workload" eager 'PyTorch, eager'
    print_timing "$workload" compiled 'PyTorch, compiled'
  done
  if ((quick)); then echo 'These are the shrunk workloads of --quick.'; fi
}

report() {
  echo
  cat "$logs/machine.txt"
  print_kernel_rates
  echo
  cat "$work"/rows/*
  print_timings
  echo
  echo "$(count_rows ok) passed, $(count_rows FAILED) failed and $(count_rows skipped) skipped, in $SECONDS s."
  echo "The logs are in $archive"
}

# Checks may still be writing their logs, which tar reports by a status of 1.
write_archive() { tar -C "$work" -czf "$archive" --warning=no-file-changed logs || (($? == 1)); }
