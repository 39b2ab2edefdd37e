#!/bin/bash -p
# jobtrack records the job, then this behaves as sbatch. On a node without this Python it only does the latter.
if [ -x $PYTHON ] && [ -r $PACKAGE/slurm/stand_in.py ]; then exec $PYTHON -I -S $PACKAGE/slurm/stand_in.py $FOLDER sbatch "$@"; fi
rest=$PATH: PATH=
while [ -n "$rest" ]; do [ "${rest%%:*}" = $FOLDER ] || PATH=$PATH:${rest%%:*}; rest=${rest#*:}; done
PATH=${PATH#:}
exec sbatch "$@"
