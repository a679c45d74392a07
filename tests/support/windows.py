"""Hypothesis strategies for the attributes of convolution and pooling."""

from hypothesis import settings
from hypothesis import strategies as st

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


def is_same(window):
    return (window["auto_pad"] or "").startswith("SAME")


def skips_elements(window):
    """Whether a stride is longer than the kernel, so that SAME may ask for negative padding."""
    return any(s > k for s, k in zip(window["strides"] or [], window["kernel_shape"], strict=False))
