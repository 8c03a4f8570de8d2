"""vit-jax finetune DATA --workdir=DIR [--model=SOURCE] [--kind=KIND] [--minutes=N] [--dry_run]

Fine-tunes a classifier, a segmenter or a detector, and chooses every setting that no
--config.KEY=VALUE gives. The same command resumes it. docs/finetune.md explains the choices.
"""

import time
from collections.abc import Sequence

from absl import flags

from vit_jax.cli.arguments import parse, shared_flags
from vit_jax.cli.compilation import use_cache
from vit_jax.cli.config_keys import split_off_keys
from vit_jax.devices import determinism
from vit_jax.errors import UserError
from vit_jax.names import safe_message

_FLAGS = {
    "workdir": "the folder for the run's files.",
    "model": "the pretrained weights, such as a hub id; by default DINOv2.",
    "kind": "classification, segmentation, detection or instances; by default the data decides.",
}


def run(arguments: Sequence[str]) -> None:
    """Plans the run and trains, or with `--dry_run` only prints the plan."""
    started, values = time.monotonic(), shared_flags("prompt")
    for name, meaning in _FLAGS.items():
        flags.DEFINE_string(name, None, meaning, flag_values=values)
    flags.DEFINE_float("minutes", None, "how long the whole command may take.", flag_values=values)
    flags.DEFINE_bool("dry_run", False, "only print the plan.", flag_values=values)
    others, keys = split_off_keys(arguments)
    data = parse(values, others, __doc__, positional=True)
    if len(data) != 1:
        raise UserError("Name one folder or file of data, as in `vit-jax finetune photos/`.")
    if not (values.workdir or values.dry_run):
        raise UserError(f"--workdir is required: {_FLAGS['workdir']}")
    if values.prompt:
        keys["prompt"] = "|".join(values.prompt)
    if keys.get("deterministic"):
        determinism.set_flag()
    use_cache()

    from vit_jax.finetuning import run
    from vit_jax.finetuning.planning import Request
    from vit_jax.library import finetuning_keys
    from vit_jax.training import provenance
    from vit_jax.transfer.run import table

    given = finetuning_keys(keys, data[0], values.model)
    request = Request(given, values.kind, values.minutes, started)
    if values.dry_run:
        print(safe_message("\n".join(run.dry_run(request))))
        return
    with provenance.started_by(["finetune", *arguments]):
        results = run.finetune(request, values.workdir)
    if "trials" in results:
        print(safe_message(table(results)))
