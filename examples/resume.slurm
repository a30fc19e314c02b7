#!/bin/bash
# Trains in jobs of an hour until the run is complete.
#
#     sbatch examples/resume.slurm              # one node with two GPUs
#     sbatch --nodes=2 examples/resume.slurm    # two such nodes
#     sbatch --array=0-4 examples/resume.slurm  # five runs, each with its own folder and port
#
# It has been tested against imitations of SLURM's commands, and not on SLURM. Check it against your cluster's guide.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=8
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# torchrun kills the ranks 30 s after it has passed SIGTERM on. Older versions of torch ignore this setting.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120

out=out/resume${SLURM_ARRAY_TASK_ID:+/task_$SLURM_ARRAY_TASK_ID}

if [ "$SLURM_JOB_NUM_NODES" -eq 1 ]; then
    rendezvous=(--standalone)
else  # each node runs one torchrun, and they meet at the first node, on a port that follows from the job and its task
    first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    port=$((20000 + (${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID} + ${SLURM_ARRAY_TASK_ID:-0}) % 10000))
    rendezvous=(--nnodes "$SLURM_JOB_NUM_NODES" --rdzv_backend c10d --rdzv_id "$SLURM_JOB_ID")
    rendezvous+=(--rdzv_endpoint "$first_node:$port")
fi

# "B:" sends the time limit's warning to this shell alone, since SIGUSR1 would kill torchrun. scancel passes it on to
# the job step as SIGTERM. Never `kill` srun itself: on SIGTERM, it ends its tasks at once with SIGKILL.
trap 'time_is_up=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# SIGTERM means pre-emption or scancel, and the step has got it too. Stay, for the job ends when this shell does.
# SLURM requeues a pre-empted job by itself, where the cluster is set up to.
trap : TERM

# srun makes torchrun a job step. The warning of a pre-emption goes to steps, and not to this shell's other children.
# Stopped ranks exit with an error, and then so does torchrun. That must not kill another node that is still saving.
# The next job may get other nodes, so --out must be on a disk that all nodes see.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 \
    torchrun "${rendezvous[@]}" --nproc_per_node 2 examples/resume.py --out "$out" --workers 3 &
step=$!

wait $step
status=$?
while kill -0 $step 2>/dev/null; do  # a trap ends the wait early
    wait $step
    status=$?
done

# With DistStop, 0 means that the run is complete. torchrun turns the ranks' 143 into 1.
if [ -n "$time_is_up" ] && [ $status -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
