"""Times inference and a training step beside timm at its best, and OpenVINO.

It needs the `reference` extra, except on a TPU.

    python -m benchmarks.speed --models=ViT-B_16,pvt_v2_b1 --batch=8 --rounds=5 --json=speed.json

docs/performance.md describes the method.
"""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks.case import MODELS, Case, Machine
from benchmarks.sides import Ratio, Side, alternate

# timm's forms. The last two, like all other peers, start with glibc's allocator tuned.
_TIMM = ("eager", "eager_tuned", "compiled")
_FORMS = (*_TIMM, "openvino", "vit_jax_tuned")

_MODELS = flags.DEFINE_list(
    "models", "ViT-S_16,ViT-B_16,pvt_small,pvt_v2_b1", f"Any of {', '.join(MODELS)}."
)
_PEERS = flags.DEFINE_list("peers", "eager_tuned,compiled,openvino", f"Any of {', '.join(_FORMS)}.")
_MODES = flags.DEFINE_multi_enum("mode", ["inference", "training"], ["inference", "training"], "")
_PRECISION = flags.DEFINE_enum(
    "precision", "auto", ["auto", "float32", "bfloat16"], "float32 holds both sides to that."
)
_TUNED = flags.DEFINE_bool("tuned", False, "Whether our side too starts with glibc tuned.")
_BATCH = flags.DEFINE_integer("batch", None, "Images in a step: 8 on CPU, or 128.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Timed turns for each side.", lower_bound=1)
_JSON = flags.DEFINE_string("json", "runs/speed.json", "Where every measurement is written.")


def measure(case: Case, machine: Machine, peers: list[str], rounds: int) -> dict[str, Any]:
    """Every figure for one model and one kind of step."""
    peers = [name for name in peers if name != "openvino" or not case.train]
    form = _fastest_form(case, machine) if set(peers) & set(_TIMM) else ()
    steps: dict[str, tuple[Any, ...]] = {
        "vit_jax": ("ours.make_step", case),
        "vit_jax_tuned": ("ours.make_step", case),
        "openvino": ("peer_openvino.make_step", case),
        **{name: ("peer.make_step", case, *form, name == "compiled") for name in _TIMM},
    }
    with contextlib.ExitStack() as stack:
        sides, first, peaks = dict[str, Side](), {}, {}
        for name in ("vit_jax", *peers):
            is_tuned = _TUNED.value if name == "vit_jax" else name != "eager"
            sides[name] = stack.enter_context(Side(tuned=is_tuned))
            first[name] = sides[name].prepare(*steps[name])
            peaks[name] = sides[name].call(f"{'ours' if 'vit_jax' in name else 'peer'}.peak_bytes")
        ours = sides["vit_jax"]
        size = 2048 if machine.platform == "cpu" else 8192
        # A TPU admits one process at a time, so the matmul runs in ours.
        matmul = ours.sharing()
        matmul.prepare("ours.make_matmul", size, case.precision)

        seconds = alternate(sides | {"matmul": matmul}, rounds)
        figures: dict[str, Any] = {
            name: {
                "seconds": seconds[name],
                "images_per_second": case.batch / statistics.median(seconds[name]),
                "compile_seconds": max(first[name] - statistics.median(seconds[name]), 0),
                "peak_bytes": peaks[name],
            }
            for name in sides
        }
        flops = ours.call("ours.matmul_flops", case)

    for name in peers:
        figures[name]["ratio"] = dataclasses.asdict(Ratio.of(seconds["vit_jax"], seconds[name]))

    def median_seconds(name: str) -> float:
        return statistics.median(seconds[name])

    matmul_rate = 2 * size**3 / median_seconds("matmul")
    return dataclasses.asdict(case) | {
        "peer_form": form[1:],
        "best_of_timm": min(set(peers) & set(_TIMM), key=median_seconds, default=None),
        "matmul_flops_per_second": matmul_rate,
        "share_of_matmul_rate": flops / median_seconds("vit_jax") / matmul_rate,
        "sides": figures,
    }


def _fastest_form(case: Case, machine: Machine) -> tuple[str, ...]:
    """The eager peer's device, and its best precision and memory format."""
    device = "cuda" if machine.platform == "gpu" else "cpu"
    precisions = ["float32"]
    if machine.precision == "bfloat16":  # Without hardware for it, it is several times slower.
        # Weights that are bfloat16 themselves would round small updates away.
        precisions += ["autocast"] if case.train else ["autocast", "bfloat16"]
    forms = list(itertools.product([device], precisions, ("contiguous_format", "channels_last")))
    with Side() as process:
        sides = {str(form): process.sharing() for form in forms}
        for form in forms:
            sides[str(form)].prepare("peer.make_step", case, *form)
        seconds = alternate(sides, rounds=2)
    return min(forms, key=lambda form: min(seconds[str(form)]))


def table_row(result: dict[str, Any], peers: list[str]) -> str:
    """A result, in Markdown."""
    sides = result["sides"]
    ours, best = sides["vit_jax"], result["best_of_timm"]
    compiling = [sides[name] for name in ("vit_jax", "compiled") if name in sides]
    cells = [
        result["model"],
        "training" if result["train"] else "inference",
        f"{ours['images_per_second']:.2f}",
        *(str(Ratio(**sides[x]["ratio"])) if x in sides else "" for x in [best, *peers]),
        f"{result['share_of_matmul_rate']:.0%} of {result['matmul_flops_per_second'] / 1e9:.0f}",
        " / ".join(f"{side['compile_seconds']:.0f}" for side in compiling),
        " / ".join(f"{side['peak_bytes'] / 1e9:.1f}" for side in sides.values()),
    ]
    return f"| {' | '.join(cells)} |"


def main(_: list[str]) -> None:
    """Prints the table, and writes the JSON."""
    for flag, known in ((_MODELS, MODELS), (_PEERS, _FORMS)):
        if unknown := set(flag.value) - set(known):
            raise app.UsageError(f"--{flag.name} takes {', '.join(known)}, not {min(unknown)}.")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides share a GPU's memory.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    with Side() as side:
        machine: Machine = side.call("ours.machine", _PRECISION.value)
    if machine.devices != 1:
        raise app.UsageError(
            "This needs one device; choose it with CUDA_VISIBLE_DEVICES or TPU_VISIBLE_CHIPS."
        )
    peers = {
        "cpu": _PEERS.value,
        "gpu": [name for name in _PEERS.value if name in _TIMM],
        "tpu": [],  # Plain torch does not run there.
    }[machine.platform]
    packages: tuple[str, ...] = ("jax", "torch", "timm", "transformers") if peers else ("jax",)
    packages += ("openvino",) * ("openvino" in peers)
    versions = {name: importlib.metadata.version(name) for name in packages}
    batch = _BATCH.value or (8 if machine.platform == "cpu" else 128)

    headings = ["Model", "Step", "vit_jax, images/s"]
    headings += [f"Speed over {name}" for name in ("timm's best", *peers)]
    headings += ["Share of matmul GFLOP/s", "Compiling, s", "Peak GB"]
    print(f"{machine.name}; {machine.precision}; batch {batch}; {versions}\n")
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
    results: list[dict[str, Any]] = []
    path = Path(_JSON.value)
    path.parent.mkdir(parents=True, exist_ok=True)
    for model, mode in itertools.product(_MODELS.value, _MODES.value):
        with tempfile.TemporaryDirectory() as empty_cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty_cache
            case = Case(model, batch, mode == "training", machine.precision)
            results.append(measure(case, machine, peers, _ROUNDS.value))
        print(table_row(results[-1], peers), flush=True)
        report = {"machine": machine._asdict(), "versions": versions, "results": results}
        path.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    app.run(main)
