"""A new metric over a whole split: Cohen's kappa.

python examples/new_metric.py runs/kappa
vit-jax eval --import=examples/new_metric.py --model=runs/kappa --dataset=digits --metrics=kappa
"""

import sys
from typing import Any

import numpy as np
from sklearn.metrics import cohen_kappa_score

import vit_jax


class Kappa(vit_jax.Metric):
    """The agreement between predictions and labels, beyond what chance would give."""

    def __call__(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        """Returns kappa, from the logits and the class numbers of all the images."""
        return float(cohen_kappa_score(targets, outputs.argmax(axis=-1)))


vit_jax.register("kappa", Kappa())


def main(workdir: str, **changes: Any) -> dict[str, Any]:
    """Trains the demo's small ViT on scikit-learn's digits, and adds kappa to its results."""
    return vit_jax.train("demo", workdir, {"metrics": "kappa", **changes})


if __name__ == "__main__":
    print(main(sys.argv[1]))
