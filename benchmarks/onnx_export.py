"""Times our ONNX export beside the peer's own, in onnxruntime and OpenVINO, in float32.

It needs the extras `reference`, `onnx` and `openvino`.

    python -m benchmarks.onnx_export --models=ViT-S_16,pvt_v2_b1 --rounds=5
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from absl import app, flags

from benchmarks.case import Case
from benchmarks.sides import Ratio, Side, alternate, cpu_name

_MODELS = flags.DEFINE_list("models", "ViT-S_16,ViT-B_16,pvt_small,pvt_v2_b1", "As in `speed`.")
_BATCH = flags.DEFINE_integer("batch", 8, "Images in a call.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Timed turns for each side.", lower_bound=1)
_RUNTIMES = ("onnxruntime", "openvino")


def main(_: list[str]) -> None:
    """Prints our export's speed over the peer's."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print(f"{cpu_name()}; batch {_BATCH.value}\n\n| Model | {' | '.join(_RUNTIMES)} |")
    print("|---|---|---|")
    for model in _MODELS.value:
        case, cells = Case(model, _BATCH.value, train=False), [model]
        with tempfile.TemporaryDirectory() as folder, Side() as ours, Side() as peer:
            sides = {"ours": ours, "peer": peer}
            paths = {name: Path(folder, f"{name}.onnx") for name in sides}
            with ThreadPoolExecutor() as pool:
                written = [
                    pool.submit(side.call, f"onnx_sides.export_{name}", case, paths[name])
                    for name, side in sides.items()
                ]
            for export in written:
                export.result()
            for runtime in _RUNTIMES:
                for name, side in sides.items():
                    side.prepare("onnx_sides.make_step", case, paths[name], runtime)
                cells.append(str(Ratio.of(*alternate(sides, _ROUNDS.value).values())))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    app.run(main)
