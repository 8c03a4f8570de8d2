"""Times RetinaNet and Mask R-CNN on ResNet-50 beside torchvision's, in float32.

python -m benchmarks.detectors --size=800,1088 --batch=1 --rounds=3
"""

import itertools
import os
import statistics

from absl import app, flags

from benchmarks.case import DETECTORS, DetectorCase
from benchmarks.sides import Ratio, Side, alternate

_HEADS = flags.DEFINE_multi_enum("head", DETECTORS, DETECTORS, "The detectors.")
_MODES = flags.DEFINE_multi_enum("mode", ["inference", "training"], ["inference", "training"], "")
_SIZE = flags.DEFINE_list("size", ["800", "1088"], "The height and width, multiples of 32.")
_BATCH = flags.DEFINE_integer("batch", 1, "Images in a step.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed turns for each side.", lower_bound=1)


def main(_: list[str]) -> None:
    """Prints the table. torchvision starts with glibc's allocator tuned."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides share a GPU's memory.
    height, width = map(int, _SIZE.value)
    print("| Model | Step | Ours, images/s | torchvision | Speed over its | Our peak GB | Its |")
    print(f"{'|---' * 7}|")
    for head, mode in itertools.product(_HEADS.value, _MODES.value):
        case = DetectorCase(head, _BATCH.value, (height, width), mode == "training")
        with Side() as ours, Side(tuned=True) as peer:
            machine = ours.call("ours.machine", "float32")
            ours.prepare("our_detectors.make_step", case)
            peer.prepare("peer_detectors.make_step", case, machine.platform)
            seconds = alternate({"ours": ours, "peer": peer}, _ROUNDS.value)
            peaks = [side.call("sides.peak_resident_bytes") / 1e9 for side in (ours, peer)]
        speeds = [f"{case.batch / statistics.median(x):.3f}" for x in seconds.values()]
        cells = [head, mode, *speeds, Ratio.of(*seconds.values()), *(f"{x:.1f}" for x in peaks)]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(f"\n{machine.name}; {height}x{width}; batch {_BATCH.value}")


if __name__ == "__main__":
    app.run(main)
