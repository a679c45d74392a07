"""No false declaration survives a change of what a model takes."""

import random

import numpy as np
import onnx
import pytest

import modelkit as mk
from modelkit.protos.types import type_of
from tests.support.generated import assert_same_results, generate, seeds
from tests.support.inference import assert_declarations_hold, sizes_given


def assert_sound(changed, model, feeds):
    changed.check()
    onnx.shape_inference.infer_shapes(changed.proto, check_type=True, strict_mode=True)
    results = assert_declarations_hold(changed, feeds)
    assert_same_results(results, list(model.run(feeds).values()))


@pytest.mark.parametrize("seed", seeds(12))
def test_sizes_are_fixed_and_freed_again(seed):
    case = generate(seed)
    model, feeds = mk.Model(case.proto).infer_types(), case.feeds[seed % 3]
    assert_sound(model.with_dims(sizes_given(model, feeds)), model, feeds)
    types = {name: type_of(value) for name, value in feeds.items() if not isinstance(value, list)}
    fixed = model.with_inputs(types).infer_types()
    assert_sound(fixed, model, feeds)
    freed = fixed.with_inputs(model.inputs)
    for other in case.feeds:
        assert_sound(freed, model, other)


@pytest.mark.parametrize("seed", seeds(12))
def test_a_constant_that_becomes_an_input_may_take_other_values(seed):
    case, chance = generate(seed), random.Random(seed)
    model, feeds = mk.Model(case.proto).infer_types(), case.feeds[0]
    made = [name for node in case.proto.graph.node for name in node.output]
    values = model.run(feeds, [*(made + list(model.weights))])
    integers = [k for k, v in values.items() if getattr(v, "dtype", None) == np.int64 and v.size]
    for name in chance.sample(integers, min(2, len(integers))):
        part = model.extract(list(dict.fromkeys([*model.inputs, name])), list(model.outputs))
        assert_declarations_hold(part, feeds | {name: values[name]})
        for other in (values[name] + 1, np.flip(values[name]).copy()):
            try:
                part.run(feeds | {name: other})
            except mk.RunError:
                continue
            assert_declarations_hold(part, feeds | {name: other})
