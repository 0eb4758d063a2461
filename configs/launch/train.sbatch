#!/bin/bash
# From the checkout: sbatch configs/launch/train.sbatch --config coco256_icfg
# Two minutes before its time is up, the job saves and puts itself back in the queue.
# It does the same when SIGTERM, SIGUSR1 or SIGHUP stops the training. scancel ends it for good.
#SBATCH --job-name=icfg
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

source .venv/bin/activate
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# accelerate turns any status of train.py into 1, so a training that a signal has stopped also writes its status here.
export ICFG_STOP_FILE=$PWD/.icfg-stop-$SLURM_JOB_ID
rm -f "$ICFG_STOP_FILE"

# Runs one node's launcher, and passes stop signals directly to its workers. A launcher that gets SIGTERM kills its
# workers 30 s later, even during a save, and torch 2.11 has no setting for that timeout.
launch_node() {
    (trap '' USR1; exec accelerate launch --quiet --machine_rank "$SLURM_NODEID" "$@") &
    launcher=$!
    trap 'signalled=1; pkill -TERM -P "$launcher" || kill -TERM "$launcher"' USR1 TERM HUP
    while wait "$launcher"; status=$?; kill -0 "$launcher" 2>/dev/null; do :; done  # A signal interrupts wait.
    exit $((status && signalled ? 143 : status))
}
# This covers a SIGTERM that reaches the launcher too, in the versions of torch that read it.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-120}

trap 'out_of_time=1' USR1
# Some versions of srun do not inherit --cpus-per-task, and accelerate would give each process one thread.
threads=$((SLURM_CPUS_PER_TASK > SLURM_GPUS_ON_NODE ? SLURM_CPUS_PER_TASK / SLURM_GPUS_ON_NODE : 1))
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=120 \
    bash -c "$(declare -f launch_node)"'; launch_node "$@"' launch \
    --config_file configs/launch/multi_node.yaml --num_cpu_threads_per_process "$threads" \
    --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --main_process_ip "$first_node" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    train.py "$@" &
wait $!
status=$?

if [[ -n ${out_of_time:-} ]]; then
    scancel --signal=USR1 "$SLURM_JOB_ID"  # reaches launch_node on each node, not this script
    wait
fi
if [[ -s $ICFG_STOP_FILE ]]; then
    status=$(<"$ICFG_STOP_FILE")
fi
rm -f "$ICFG_STOP_FILE"
# These are 128 plus SIGHUP, SIGUSR1 and SIGTERM. A crash or a kill for memory would only happen again.
if [[ -n ${out_of_time:-} || $status =~ ^(129|138|143)$ ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
