# shellcheck shell=bash disable=SC2154
# The stages that check results. Each check makes its own reference, so that none depends on another.

# write_llama FOLDER LAYERS WIDTH MLP_WIDTH VOCABULARY writes the config of a Qwen2 whose two heads share their keys.
write_llama() {
  mkdir "$1"
  printf '{"model_type": "qwen2", "num_hidden_layers": %d, "hidden_size": %d, "intermediate_size": %d, "vocab_size": %d,
    "num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": true}\n' "${@:2}" >"$1/config.json"
}

# Writes chats of uneven length, and sets the options of three short runs: small, gpt_on_text and llama_on_chats.
make_training_data() {
  write_llama "$work/llama" 2 $((quick ? 64 : 256)) $((quick ? 96 : 704)) 256
  tr -cs 'a-zA-Z,.' ' ' <"$root/text.txt" | awk -v most=$((quick ? 20 : 300)) '{
    for (chat = 0; chat < 96; ++chat) {
      question = substr($0, 400 * chat + 1, 1 + chat * 13 % 10)
      answer = substr($0, 400 * chat + 50, 1 + int(most * (chat / 96) ^ 3))
      printf "{\"messages\": [{\"role\": \"user\", \"content\": \"%s\"}, ", question
      printf "{\"role\": \"assistant\", \"content\": \"%s\"}]}\n", answer
    }
  }' >"$work/chats.jsonl"

  small=(--model gpt-nano --data "$root/text.txt" --global-batch 7 --micro-batch 2)
  gpt_on_text=(--model gpt-mini --data "$root/text.txt" --steps 4)
  llama_on_chats=(--model "$work/llama" --data "$work/chats.jsonl")
  if ((quick)); then
    small+=(--steps 2 --seq-len 8)
    gpt_on_text=(--model gpt-nano --data "$root/text.txt" --steps 2 --seq-len 8)
    llama_on_chats+=(--steps 2)
  else
    small+=(--steps 6)
  fi
}

# train RUN ROUTE RANKS OPTION... trains on the GPU, or on the CPU if ROUTE is cpu. One rank runs without MPI.
train() {
  local arguments=(train --out "$scratch/$1" "${@:4}")
  if [[ $2 == cpu ]]; then
    fsdp "${arguments[@]}" --device cpu --threads $((($(nproc) + 3) / 4))
  elif (($3 == 1)); then
    fsdp "${arguments[@]}" --device cuda
  else
    fsdp_on "$2" "$3" "${arguments[@]}" --device cuda --timeout 90
  fi && cat "$scratch/$1/metrics.jsonl"
}

# Prints each step's loss, and the gradient's norm in step 1, which shows a wrong backward pass at once.
list_results() {
  field loss "$scratch/$1/metrics.jsonl"
  field grad_norm "$scratch/$1/metrics.jsonl" | sed -n 1p
}

# expect_alike TOLERANCE compares the runs named `actual` and `expected`. The tolerance is relative.
expect_alike() {
  paste <(list_results actual) <(list_results expected) | awk -v tolerance="$1" '
    !($1 + 0 > 0 && $2 + 0 > 0) { missing = 1; exit }
    { gap = $1 > $2 ? $1 / $2 - 1 : 1 - $1 / $2; if (gap > worst) worst = gap; loss[NR] = $1; reference[NR] = $2 }
    END {
      if (missing || NR < 2) { print "error: a loss or a gradient norm is missing or not finite"; exit 1 }
      failed = worst > tolerance + 0
      printf "%sloss %.5f against %.5f. The worst difference is %.1e, and %s is allowed\n",
        (failed ? "error: " : ""), loss[NR - 1], reference[NR - 1], worst, tolerance
      exit failed
    }'
}

# by_default OPTION... leaves precision, attention and the plan to fsdp.
by_default() {
  train expected cpu 1 "$@" && train actual host 1 "$@" && expect_alike 1e-2 && expect_fused_attention
}

# like_cpu ROUTE RANKS OPTION... trains the small model in fp32. The options are for the GPU's run only.
like_cpu() {
  local shared=("${small[@]}" --dropout 0.1 --param-dtype fp32)
  train expected cpu 1 "${shared[@]}" && train actual "$1" "$2" "${shared[@]}" "${@:3}" && expect_alike 1e-4
}

bf16_like_cpu() {
  train expected cpu 1 "${small[@]}" --dropout 0.1 &&
    train actual host 1 "${small[@]}" --dropout 0.1 --param-dtype bf16 && expect_alike 1e-2
}

# like_one_rank ROUTE RANKS OPTION...
like_one_rank() {
  local shared=("${small[@]}" --deterministic "${@:3}")
  train expected host 1 "${shared[@]}" && train actual "$1" "$2" "${shared[@]}" &&
    cmp "$scratch"/{expected,actual}/model/model.safetensors && echo 'the same bytes as one rank'
}

stage_first() {
  beside 'GPT-2 on text, by default' 50 by_default "${gpt_on_text[@]}"
  beside 'Llama on chats, by default' 50 by_default "${llama_on_chats[@]}"
  check_workload "${workloads[0]}"
}

# A suite has one card, since ranks that are threads of one process can deadlock in NCCL's calls to the driver.
run_suite() {
  ours FSDP_TEST_DEVICE=cuda "CUDA_VISIBLE_DEVICES=$first_card" "${loader[@]}" "$1" --gtest_color=no \
    --gtest_filter='-Cpu*:Host*:Slow*' && grep -m 1 -oP '^\[  PASSED  \] \K.*' "$log" && return
  complain "these tests failed or did not end: $(awk '/^\[ RUN / { open[$4] } /^\[ +(OK|SKIPPED) \]/ { delete open[$4] }
    END { for (name in open) printf "%s ", name }' "$log")"
}

stage_suites() {
  local program
  for program in "$root"/tests/*_test; do beside "${program##*/}" 180 run_suite "$program"; done
}

# sanitize SANITIZER TOOL watches only our own kernels. NCCL's start makes calls that are meant to fail, so errors of
# the API do not count.
sanitize() {
  ours "$1" --tool "$2" --error-exitcode 1 --report-api-errors no --kernel-name kns=fsdp \
    "${executable[@]}" selftest --device cuda --rows 70 --repeats 1 --threads 1
}

stage_sanitizer() {
  local sanitizer tool
  if ! sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer); then
    add_row compute-sanitizer skipped 'it is not installed'
  elif [[ $plugin == *_emulated.so ]]; then
    add_row compute-sanitizer skipped 'it cannot watch the emulated GPU'
  else
    for tool in racecheck memcheck synccheck; do beside "$tool" 150 sanitize "$sanitizer" "$tool"; done
  fi
}

stage_training() {
  beside 'fp32' 60 like_cpu host 1
  beside 'bf16, with dropout' 60 bf16_like_cpu
  beside 'offload to the host, recomputation' 60 like_cpu host 1 --offload cpu --recompute
  beside 'offload to disk' 60 like_cpu host 1 --offload disk
}

# Tries MPI once, on the CPU. If it does not work, the current stage gets one failure that says so.
has_mpi() {
  if [[ ! -v mpi_status ]]; then
    probe mpi fsdp_on host 2 generate --model gpt-nano --prompt . --tokens 0 --device cpu
    mpi_status=$?
  fi
  ((mpi_status == 0)) && return
  add_row MPI FAILED "two ranks do not start: $(grep -v -m 1 -E '^(\$ |-*$)' "$logs/mpi.log")"
  return 1
}

stage_ranks() {
  has_mpi || return
  beside '2 ranks through NCCL' 120 like_cpu nccl 2
  beside '3 ranks through NCCL, in order' 120 like_one_rank nccl 3
  beside 'selftest through NCCL' 120 fsdp_on nccl 2 selftest --device cuda --rows $((quick ? 16 : 256)) --repeats 1
  beside '3 ranks through the host' 120 like_one_rank host 3 --dropout 0.1 --param-dtype fp32
  ((cards > 1)) || return 0
  beside "$cards cards" 120 like_cpu cards "$cards"
  beside "$cards cards, in order" 120 like_one_rank cards "$cards"
}

# Rank 1 is stopped and not killed, since mpirun would answer a death by ending the job itself. Rank 0 is then left with
# NCCL's kernels waiting on its GPU, and can report only once it has aborted them.
survive_a_stopped_rank() {
  local timeout_s=20 grace_s=25 job stopped stopped_at waited_s
  fsdp_on "$1" 2 train --model gpt-nano --data "$root/text.txt" --seq-len 8 --global-batch 2 --steps 1000000 \
    --device cuda --timeout $timeout_s --out "$scratch/run" &
  job=$!
  until [[ -s $scratch/run/metrics.jsonl ]]; do
    kill -0 $job 2>/dev/null || complain 'the job ended before its first step' || return
    sleep 0.1
  done
  sleep 0.5 # The stop should not always come between two steps, where nothing waits on the GPU.
  stopped=$(<"$scratch/rank-1") stopped_at=$SECONDS
  kill -STOP "$stopped"
  wait $job
  waited_s=$((SECONDS - stopped_at))
  # mpirun has ended the stopped rank, unless it was killed itself.
  if grep -qaF "$scratch/run" "/proc/$stopped/cmdline" 2>/dev/null; then kill -KILL "$stopped"; fi
  if grep -q 'share a GPU' "$log"; then
    complain 'the ranks did not use NCCL'
  elif ((waited_s > timeout_s + grace_s)); then
    complain "the job ended $waited_s s after rank 1 was stopped, with a --timeout of $timeout_s s"
  elif grep -E 'error: .*timeout' "$log" >"$scratch/error"; then
    echo "it ended after $waited_s s: $(sed -n '1s/.*error: //p' "$scratch/error")"
  else
    complain 'the job ended without an error about the timeout'
  fi
}

stage_abort() {
  local route=nccl
  ((cards <= 1)) || route=cards
  if has_mpi; then beside 'a rank stops under NCCL' 120 survive_a_stopped_rank $route; fi
}

# like_small_micro_batches SAMPLES LENGTH WIDTH takes steps as one micro-batch, whose MLP activations have
# SAMPLES * LENGTH * WIDTH elements, and again in ten parts. Only the order of sums differs between the two.
like_small_micro_batches() {
  local shared=(--model "$scratch/model" --data "$scratch/tokens.bin" --seq-len "$2" --global-batch "$1" --steps 3
    --param-dtype bf16 --threads 1)
  write_llama "$scratch/model" 1 $((quick ? 32 : 256)) "$3" "$3"
  # Each character is a token, and takes two bytes.
  tr -cd ' -~' <"$root/text.txt" | sed 's/./&\x00/g' >"$scratch/tokens.bin"
  train expected host 1 "${shared[@]}" --micro-batch $(($1 / 10)) &&
    train actual host 1 "${shared[@]}" --micro-batch "$1" && expect_alike 2e-3
}

stage_large() {
  local mebibytes
  mebibytes=$(nvidia-smi --id="$first_card" --query-gpu=memory.total --format=csv,noheader,nounits 2>/dev/null)
  if ((quick)); then
    beside 'one large micro-batch, shrunk' 60 like_small_micro_batches 10 8 128
  elif [[ $mebibytes =~ ^[0-9]+$ ]] && ((mebibytes < 44 << 10)); then
    add_row 'tensors of 2.7e9 elements' skipped 'it needs a GPU with 48 GB'
  else
    beside 'tensors of 2.7e9 elements' 90 like_small_micro_batches 80 1024 32768
  fi
}
