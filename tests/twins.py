"""What the tests that compare with timm, transformers and torchvision share."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.write_peer_fixtures import images_of, nchw, randomised

__all__ = ["assert_close", "images_of", "nchw", "peer", "randomised", "saved"]


def peer(name):
    return pytest.importorskip(name, reason="`make reference` installs the reference extra")


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, np.asarray(theirs), 0, 1e-4)


def saved(path, tree):
    """Saves NumPy arrays with safetensors or torch, by the path's suffix, and returns the path."""
    torch = peer("torch")

    def tensors(x):
        if isinstance(x, dict):
            return {key: tensors(value) for key, value in x.items()}
        return torch.tensor(x) if isinstance(x, np.ndarray) else x

    if path.suffix == ".safetensors":
        save_file(tree, path)
    else:
        torch.save(tensors(tree), path)
    return path
