#!/bin/bash
# One run on all the hosts of a TPU pod, each of which has vit_jax[tpu] installed:
#
#   examples/tpu_pod.sh POD ZONE DEVICES --config=augreg_i1k --workdir=gs://BUCKET/b16
#
# DEVICES counts those that JAX sees on all the hosts. A pod has no shared disk, so the workdir is in a
# bucket. The run outlives this connection, and each host appends to ~/vit_jax.log. The same command resumes it.
set -eu
pod=$1 zone=$2 devices=$3
shift 3
command=$(printf '%q ' vit-jax "$@" --detect_cluster --expect_devices="$devices")

gcloud compute tpus tpu-vm ssh "$pod" --zone="$zone" --worker=all \
  --command="PATH=\$PATH:~/.local/bin nohup $command >> ~/vit_jax.log 2>&1 < /dev/null &"
