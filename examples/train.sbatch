#!/usr/bin/env bash
# Usage: sbatch train.sbatch --model MODEL --data FILE --out FOLDER [OPTION...]
#
# Runs fsdp train with one rank for each GPU. Five minutes before the time limit it saves, and queues itself again. After
# a pre-emption or a failed node it goes on from the last checkpoint. FOLDER must be on a file system that all nodes
# share, and Slurm must have PMIx: see srun --mpi=list.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" fsdp train --resume "$@" &
launcher=$!

out_of_time=0
trap 'out_of_time=1; kill -USR1 "$launcher"' USR1
wait "$launcher"
status=$?
if ((out_of_time)); then
  wait "$launcher" # The signal cut the first wait short.
  status=$?
  if ((status == 0)); then scontrol requeue "$SLURM_JOB_ID"; fi
fi
exit "$status"
