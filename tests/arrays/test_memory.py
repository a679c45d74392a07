"""What the table says of each function's memory, against what NumPy does."""

import numpy as np
import pytest

import modelkit as mk
from modelkit.builder.handles import Form, Layout, Stale
from tests.arrays.calls import functions, on_arrays, on_values, sample
from tests.support.numpy_face import assert_like_numpy

FUNCTIONS = functions()

ARGUMENTS = [
    ((3, 3, 3), lambda x: x),
    ((3, 3, 3), lambda x: x.transpose(0, 2, 1)),
    ((6, 3, 3), lambda x: x[::-2]),
    ((), lambda x: x),
]
"""The shape of an array, and the view of it that a function is given."""


def accepted_calls(entry, dtype):
    """A function that claims no view and no order needs one call, and any other needs all."""
    for shape, view in ARGUMENTS:
        for call in entry.calls:
            array = sample(shape, dtype)
            if (results := on_arrays(call, entry.function, view(array))) is not None:
                yield call, view, array, results
                if not entry.how.view:
                    break
        if entry.how.traced and not (entry.how.order or entry.how.view):
            return


def check_layout(value, array):
    if value._layout is Layout.CONTIGUOUS:
        assert np.asarray(array).flags.c_contiguous
    if value._layout is Layout.ORDERED:
        assert np.copy(array).flags.c_contiguous
    if not np.ndim(array) and value._form is not Form.EITHER:
        assert (value._form is Form.ARRAY) == isinstance(array, np.ndarray)


def check_writes(whole, part, whole_array, part_array):
    """A write to either reaches the other as it does in NumPy."""
    before = part.real._slot
    whole[...] = whole_array[...] = whole_array + 100
    if isinstance(part.real._slot, Stale):
        raise part.real._slot.refusal()
    if np.shares_memory(whole_array, part_array):
        np.testing.assert_array_equal(part.const_value, part_array)
    else:
        assert part.real._slot is before
    if isinstance(part_array, np.ndarray) and part.real.flags.writeable:
        part[...] = 1
        part_array[...] = 1
        np.testing.assert_array_equal(whole.const_value, whole_array)
    elif isinstance(part_array, np.ndarray):
        assert not part_array.flags.writeable


@pytest.mark.filterwarnings("ignore:.*broadcast_array")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_views_layouts_and_scalars_are_numpys(name):
    entry, checked = FUNCTIONS[name], 0
    for dtype in ["float64", *["complex128"] * entry.takes_complex, "int64", "uint8"]:
        if checked and dtype != "complex128" and not (entry.how.view and dtype == "int64"):
            continue
        for call, view, array, expected in accepted_calls(entry, dtype):
            whole = mk.Graph("g", promote=True).constant(array.real.copy())
            whole = np.array(whole, array.dtype, like=whole)
            try:
                results = on_values(call, entry.function, view(whole))
            except mk.BuildError:
                continue
            for result, wanted in zip(results, expected, strict=True):
                if isinstance(result, mk.Value):
                    check_layout(result, wanted)
            try:
                check_writes(whole, results[0], array, expected[0])
            except mk.BuildError as error:
                assert entry.how.view
                assert "copy()" in str(error)
            checked += 1
    assert checked, "it needs a call in calls.py"


def test_complex_values_are_written_through_their_parts_and_views():
    def function(x):
        z = x + 1j * x[::-1]
        real, rows, flat = z.real, z[1:], z.reshape(-1)
        rows += 2j
        real *= 2
        z.imag[0] = 7
        rows.real = x[0]
        flat[-1] = 3 - 1j
        z.T[0] *= 1j
        np.multiply(z, 2, out=z)
        return real, z.imag, rows.imag, flat.real

    assert_like_numpy(function, np.arange(6.0).reshape(3, 2), promote=True)
