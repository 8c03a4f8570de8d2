"""Tracing on a CPU what an accelerator would be given."""

import contextlib

import jax
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from vit_jax.ops import hardware

HOST_CALLS = r"callback|stablehlo\.(send|recv|infeed|outfeed)"
FUSED_ATTENTION = {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}


@contextlib.contextmanager
def standing_in_for(platform):
    """`cuda` is an H100 with cuDNN 9. The other is `tpu`."""
    cuda, cudnn = platform == "cuda", fused_attention_stablehlo
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "platform", lambda: "gpu" if cuda else "tpu")
        patch.setattr(hardware, "is_ampere_or_newer", lambda: cuda)
        patch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
        patch.setattr(cudnn, "check_compute_capability", lambda _: True)
        patch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda name: name == "9.0")
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()
