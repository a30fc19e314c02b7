#!/bin/bash
# Trains in jobs of an hour until the run is complete: sbatch examples/resume.slurm
# This script has not been run on SLURM. Check it against your cluster's own guide.
#SBATCH --nodes=1
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=8
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# torchrun kills the ranks 30 s after it has passed SIGTERM on. Older versions of torch ignore this setting.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120

# The next job may get another node, so --out must be on a disk that all nodes see.
torchrun --standalone --nproc_per_node 2 examples/resume.py --out out/resume --workers 3 &
launcher=$!

# "B:" sends the time limit's warning to this shell alone. It is passed on as SIGTERM, since SIGUSR1 would kill torchrun.
trap 'time_is_up=1; kill -TERM $launcher' USR1
# SIGTERM means pre-emption or scancel. SLURM requeues the first by itself, where the cluster is set up to.
trap 'kill -TERM $launcher' TERM

wait $launcher
status=$?
while kill -0 $launcher 2>/dev/null; do  # a trap ends the wait early
    wait $launcher
    status=$?
done

if [ -n "$time_is_up" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
