"""Hypothesis strategies for the attributes of convolution and pooling."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from modelkit.engine.kernels import convolution, pooling
from modelkit.engine.kernels import windows as window_kernels
from tests.support.engine import sample

# Each example makes a session on both engines, so these tests take a share of the profile's.
quick = settings(max_examples=settings().max_examples // 3)


def lists_of(count, low, high):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


@st.composite
def windows(draw, *, dilated=True, auto_pads=("VALID", "SAME_UPPER", "SAME_LOWER")):
    """Spatial sizes, and the attributes of a window that fits in them."""
    rank = draw(st.integers(1, 3))
    kernel = draw(lists_of(rank, 1, 4))
    auto_pad = draw(st.sampled_from([None, None, None, *auto_pads]))
    dilations = draw(st.none() | lists_of(rank, 1, 3)) if dilated else None
    pads = None
    if auto_pad is None and draw(st.booleans()):
        pads = [draw(st.integers(0, size - 1)) for size in kernel * 2]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations or [1] * rank, strict=True)]
    sizes = [span + draw(st.integers(0, 6)) for span in spans]
    return sizes, {
        "auto_pad": auto_pad,
        "dilations": dilations,
        "kernel_shape": kernel,
        "pads": pads,
        "strides": draw(st.none() | lists_of(rank, 1, 3)),
    }


@st.composite
def sweeps(draw):
    """A context in which even a small input is swept, in blocks of some size."""
    room = draw(st.sampled_from([1, 300, 3000, 2**19]))
    return _sweeping(room)


@contextmanager
def _sweeping(room):
    with (
        patch.object(window_kernels, "SWEEP_BYTES", room),
        patch.object(convolution, "suits_sweep", lambda *_: True),
        patch.object(pooling, "suits_sweep", lambda *_: True),
    ):
        yield


@st.composite
def with_extremes(draw, shape, dtype):
    """A sample with a few values that are not finite, if the type has any."""
    x = sample(shape, dtype)
    for value in (np.nan, np.inf, -np.inf) if x.dtype.kind == "f" else ():
        x.flat[draw(st.integers(0, x.size - 1))] = value
    return x


def is_same(window):
    return (window["auto_pad"] or "").startswith("SAME")


def skips_elements(window):
    """Whether a stride is longer than the kernel, so that SAME may ask for negative padding."""
    return any(s > k for s, k in zip(window["strides"] or [], window["kernel_shape"], strict=False))
