#SBATCH --nodes 4 --ntasks-per-node 1
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun rolemaker launch --nnodes 4 --rdzv-endpoint "$head:29400" --rdzv-id "$SLURM_JOB_ID" \
    --servers 1 --workers 7 --max-restarts 2 job.py
