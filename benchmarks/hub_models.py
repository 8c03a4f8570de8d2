"""Times a training step of SegFormer and of RF-DETR beside transformers', in float32.

python -m benchmarks.hub_models --batch=2 --rounds=3

transformers makes fresh weights, and both sides train those with AdamW on the same random batch.
"""

import os
import statistics
import tempfile

from absl import app, flags

from benchmarks.case import DetectorCase
from benchmarks.sides import Ratio, Side, alternate

_SIDES = {"segformer": 512, "rf_detr": 384, "rf_detr_masks": 384}
_HEADS = flags.DEFINE_multi_enum("head", [*_SIDES], [*_SIDES], "The models.")
_BATCH = flags.DEFINE_integer("batch", 2, "Images in a step.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed turns for each side.", lower_bound=1)


def main(_: list[str]) -> None:
    """Prints the table. transformers starts with glibc's allocator tuned."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides share a GPU's memory.
    print(f"| Model | Side, px | Ours, images/s | transformers | Speed over its |\n{'|---' * 5}|")
    for head in _HEADS.value:
        case = DetectorCase(head, _BATCH.value, (_SIDES[head],) * 2, True)
        with Side() as ours, Side(tuned=True) as peer, tempfile.TemporaryDirectory() as folder:
            machine = ours.call("ours.machine", "float32")
            peer.prepare("peer_hub_models.make_step", case, folder, machine.platform)
            ours.prepare("our_detectors.make_loaded_step", case, folder)
            seconds = alternate({"ours": ours, "peer": peer}, _ROUNDS.value)
        speeds = [f"{case.batch / statistics.median(x):.2f}" for x in seconds.values()]
        cells = [head, _SIDES[head], *speeds, Ratio.of(*seconds.values())]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(f"\n{machine.name}; batch {_BATCH.value}")


if __name__ == "__main__":
    app.run(main)
