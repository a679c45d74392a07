import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.numpy_face import (
    ALL,
    OPSETS,
    arrays,
    assert_like_numpy,
    dimension_styles,
    examples,
    expected_of,
    shapes,
)


class Fed:
    """Stands in an index for one of the function's arguments."""

    def __init__(self, position):
        self.position = position

    def __repr__(self):
        return f"fed[{self.position}]"


def filled(index, fed):
    def fill(item):
        if isinstance(item, slice):
            return slice(fill(item.start), fill(item.stop), fill(item.step))
        return fed[item.position] if isinstance(item, Fed) else item

    return tuple(map(fill, index))


@st.composite
def indices(draw, shape, kinds):
    """An index for a shape, and the arrays that are fed to the model for some of its items."""
    fed, items, axis = [], [], 0
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    common = draw(shapes(1, 2))

    def either_way(constant):
        if constant is None or draw(st.integers(0, 2)):
            return constant
        fed.append(np.asarray(constant))
        return Fed(len(fed) - 1)

    bounds = st.none() | st.integers(-7, 7) | st.sampled_from([-(2**63), 2**63 - 2])
    has_ellipsis = False
    while len(items) < 5 and draw(st.integers(0, 5)):
        kind = draw(st.sampled_from(kinds if axis < len(shape) else ["new", "ellipsis"]))
        size = shape[axis] if axis < len(shape) else 0
        if kind == "new":
            items.append(None)
        elif kind == "ellipsis":
            if not has_ellipsis:
                items.append(...)
                has_ellipsis, axis = True, draw(st.integers(axis, len(shape)))
        elif kind == "mask":
            rank = draw(st.sampled_from([1, 1, 2, 0, 3]))
            items.append(either_way(np.asarray(random.random(shape[axis : axis + rank]) < 0.6)))
            axis = min(axis + rank, len(shape))
        else:
            if kind == "scalar" and size:
                items.append(either_way(draw(st.integers(-size, size - 1))))
            elif kind == "array" and size:
                own = [1 if random.random() < 0.2 else n for n in common[draw(st.booleans()) :]]
                key = random.integers(-size, size, own, draw(st.sampled_from(["int64", "int8"])))
                items.append(
                    either_way(key.tolist() if key.size and random.random() < 0.3 else key)
                )
            elif kind == "whole":
                items.append(slice(None))
            else:
                step = draw(st.sampled_from([None, -1, 1, 2, -2, -3]))
                items.append(slice(*map(either_way, (draw(bounds), draw(bounds), step))))
            axis += 1
    if has_ellipsis:
        items += [slice(None)] * (len(shape) - axis)
    return items, fed


BASIC = ["slice", "scalar", "whole", "new", "ellipsis"]
KINDS = {
    "basic": BASIC,
    "arrays": ["array", "array", "array", *BASIC],
    "masks": ["mask", "mask", "mask", "array", *BASIC],
}


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("kinds", KINDS)
@examples(25)
@given(data=st.data(), x=arrays(ALL, shapes(1, 4)), style=dimension_styles)
def test_indexing(kinds, opset, data, x, style):
    index, fed = data.draw(indices(x.shape, KINDS[kinds]))
    assert_like_numpy(lambda x, *fed: x[filled(index, fed)], x, *fed, opset=opset, style=style)


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("kinds", KINDS)
@examples(25)
@given(data=st.data(), x=arrays(ALL, shapes(1, 4)), style=dimension_styles)
def test_assignment(kinds, opset, data, x, style):
    index, fed = data.draw(indices(x.shape, KINDS[kinds]))
    target = np.shape(expected_of(lambda x: x[filled(index, fed)], [x]))
    kept = target[data.draw(st.integers(0, len(target))) :]
    shape = tuple(size if data.draw(st.integers(0, 3)) else 1 for size in kept)
    if kept == target and data.draw(st.integers(0, 5)) == 5:
        shape = (1, *shape)

    def assign(x, update, *fed):
        x[filled(index, fed)] = update
        return x

    update = data.draw(arrays(x.dtype, shape))
    assert_like_numpy(assign, x, update, *fed, opset=opset, style=style)
