#!/usr/bin/env bash
# Installs the wheel with the onnx, wandb and mlflow extras into a new environment, which has neither
# torch nor TensorFlow. Then it runs the main job outside the checkout, and the extras' tests. ONNX needs
# an older Orbax than requirements.txt has, so checkpoints are tested with that too.
set -euo pipefail
unset PYTHONPATH
root=$(cd "$(dirname "$0")/.." && pwd)
uv="$root/.venv/bin/uv --quiet"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

mkdir source
cp -r "$root"/{pyproject.toml,README.md,vit_jax,configs} source
$uv build --wheel --out-dir dist source
$uv venv --python "$root/.venv/bin/python" env
source env/bin/activate
grep -v ^orbax "$root/requirements.txt" > versions.txt
$uv pip install --constraint versions.txt "$(echo dist/*.whl)[onnx,wandb,mlflow]" pytest hypothesis \
  gcp-storage-emulator
python -c 'import importlib.util as u; assert not u.find_spec("torch") and not u.find_spec("tensorflow")'

export VIT_JAX_CACHE=$scratch/cache ORT_DISABLE_TELEMETRY=1
vit-jax --config=demo --workdir=demo --config.total_steps=20
vit-jax export --model=demo --format=npz --out=demo.npz
vit-jax --config=finetune --workdir=tuned --config.pretrained=demo.npz --config.dataset=digits \
  --config.total_steps=2
vit-jax predict --model=tuned --attention --out=pictures "$root/docs/attention.jpg"
test -s pictures/attention.jpg.attention.png

cp -r "$root"/{tests,docs} .
python -m pytest --quiet -W ignore::pytest.PytestUnknownMarkWarning \
  tests/export tests/models/test_token_merging.py tests/integration/test_{own_models,promises,later_models}.py \
  tests/training/test_trackers.py -k 'onnx or stored or real_tracker'
