# shellcheck shell=bash disable=SC2154
# Runs checks within time limits, alone or side by side. Each leaves a log and a row of the final table.

row_count=0
most_side_by_side=$((($(nproc) + 1) / 2)) # A check may have several ranks, and each keeps a core busy.

# Sets row to a name that sorts in the order of the table.
next_row() { printf -v row '%02d-%s-%s' $((++row_count)) "$stage" "${1//[^a-zA-Z0-9]/_}"; }

# write_row NAME VERDICT TIME NOTE also shows the row at once.
write_row() {
  local width=100
  [[ $2 != FAILED ]] || width=300
  printf '%-9s %-34s %-7s %5s  %.*s\n' "$stage" "$1" "$2" "$3" $width "$4" | tee "$work/rows/$row.$2" >&2
}

# add_row NAME VERDICT NOTE records a check that did not run.
add_row() {
  next_row "$1"
  write_row "$1" "$2" '' "$3"
}

# count_rows VERDICT
count_rows() { find "$work/rows" -name "*.$1" | wc -l; }

# The check's function sees `scratch`, which is a folder of its own, and `log`, which holds its output so far.
run_check() {
  local start=$SECONDS ends_at=$((SECONDS + $2 * (quick ? 4 : 1))) log=$logs/$row.log scratch=$work/${row%%-*}
  trap '' TERM # stop_checks ends the check's programs, and the check then writes its row.
  mkdir "$scratch"
  # shellcheck disable=SC2094
  if "${@:3}" >>"$log" 2>&1 </dev/null; then
    write_row "$1" ok "$((SECONDS - start)) s" "$(tail -n 1 "$log")"
  else
    # A launcher often adds lines of its own after the one that says what went wrong.
    write_row "$1" FAILED "$((SECONDS - start)) s" \
      "$(grep -m 1 -oE '(\berror|^timeout): .*' "$log" || tail -n 1 "$log")"
  fi
  rm -rf "$scratch"
}

# beside NAME SECONDS FUNCTION ARGUMENT... starts a check and returns. If the function succeeds, the last line of its
# output goes in the table. The limit is four times as long under --quick, since the emulated GPU is slow.
beside() {
  while (($(jobs -rp | wc -l) >= most_side_by_side)); do wait -n; done
  next_row "$1"
  run_check "$@" &
}

# The same for a check that has the machine to itself.
alone() {
  wait
  beside "$@"
  wait
}

# bounded COMMAND... runs a program in the time that is left to the current check.
bounded() {
  local pid status
  if [[ -e $work/stopping ]] || ((SECONDS >= ends_at)); then
    echo 'timeout: no time was left'
    return 1
  fi
  timeout --verbose --kill-after 5 $((ends_at - SECONDS)) "$@" &
  pid=$!
  touch "$work/pids/$pid"
  wait $pid
  status=$?
  rm -f "$work/pids/$pid"
  return $status
}

# probe LOG FUNCTION ARGUMENT... runs a function as a check would, for up to two minutes, but adds no row.
# The subshell keeps the report of an interrupted run out of that log.
probe() {
  local ends_at=$((SECONDS + 120)) log=$logs/$1.log scratch=$work
  ("${@:2}" >"$log" 2>&1 </dev/null)
}

# Ends the programs that are running, and lets no other start.
stop_checks() {
  local file
  touch "$work/stopping"
  for file in "$work"/pids/*; do
    if [[ -e $file ]]; then kill "${file##*/}" 2>/dev/null; fi
  done
}

# complain TEXT... fails a check.
complain() {
  echo "error: $*"
  return 1
}

# Fails a check if any of its programs has left cuDNN's fused attention.
expect_fused_attention() {
  local reason
  ! reason=$(grep -m 1 -o 'attention runs tiled.*' "$log") || complain "$reason"
}

# field KEY FILE prints a value from each line of JSON.
field() { sed -n "s/.*\"$1\": \([^,}]*\).*/\1/p" "$2"; }
