"""What the tests that compare with timm, transformers and torchvision share."""

import numpy as np
import pytest

from tests.write_peer_fixtures import _nchw as nchw
from tests.write_peer_fixtures import _randomise as randomised
from tests.write_peer_fixtures import images_of

__all__ = ["assert_close", "images_of", "nchw", "peer", "randomised"]


def peer(name):
    return pytest.importorskip(name, reason="`make reference` installs the reference extra")


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, np.asarray(theirs), 0, 1e-4)
