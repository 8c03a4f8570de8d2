#!/bin/bash
# One run on several nodes, which saves before each time limit and queues itself again:
#
#   sbatch examples/slurm.sh --config=augreg_i1k:ViT-L_16 --config.sharding=fsdp --workdir=/shared/l16
#
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Ten minutes before the limit, Slurm signals this script. Without --batch, scancel signals only the tasks.
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" vit-jax "$@" \
  --detect_cluster --expect_devices=$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE)) &
run=$!

# A signal ends a wait early.
wait $run
status=$?
if [[ $out_of_time ]]; then
  wait $run
  status=$?
fi

# A run that has ended, failed or been cancelled is not started again.
if [[ $out_of_time && $status == 143 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
