#!/bin/bash
# Submit once, and the run finishes however often it meets the time limit:
#   sbatch tools/train.sbatch configs/mnist_cnn.py --work-dir work_dirs/mnist
# In a job array, %a in an argument stands for the task's number:
#   sbatch --array=0-3 tools/train.sbatch configs/mnist_cnn.py --work-dir work_dirs/seed%a \
#       --cfg-options randomness.seed=%a
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
# Two minutes must be enough for a step and a save. Slurm may send it up to a minute earlier.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

words=()
last=
for word in "$@"; do
    if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
        # Tasks cannot share a folder.
        is_a_folder=
        [[ $word == --work-dir=?* || $word == work_dir=?* ]] && is_a_folder=1
        [[ $last == --work-dir && -n $word ]] && is_a_folder=1
        [[ -n $is_a_folder && $word != *%a* ]] && word+=/%a
        last=$word
        word=${word//%a/$SLURM_ARRAY_TASK_ID}
    fi
    words+=("$word")
done

# `--wait=0` keeps srun from ending rank 0, which asks for the requeue, when another rank exits.
srun --wait=0 --kill-on-bad-exit=0 runner-pkg train "${words[@]}" --launcher slurm --resume \
    --cfg-options requeue=True watchdog.exit=True
