"""The builder, inference and the engine agree on which sizes are equal, and every type is true."""

import itertools
import random

import numpy as np
import pytest
from onnx import GraphProto, TensorProto

import modelkit as mk
from modelkit.infer.check import infer_facts
from modelkit.protos.walk import bodies, copy_of
from tests.support.generated import generate, seeds
from tests.support.inference import assert_declarations_hold, holds, sizes_given


def as_exported(proto, seed):
    """The same model, with its sizes named as exporters name them, or with no inner declaration."""
    proto, chance = copy_of(proto), random.Random(seed)
    for value in proto.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if not dim.WhichOneof("value") and (name := chance.choice(["?", "None", "-1", ""])):
                dim.dim_param = name
            elif not dim.WhichOneof("value"):
                dim.dim_value = -1
        for i in range(2 if value.type.HasField("sequence_type") else 0):
            index = proto.graph.initializer.add(
                name=f"index{i}", data_type=TensorProto.INT64, int64_data=[i]
            )
            proto.graph.node.add(
                op_type="SequenceAt", input=[value.name, index.name], output=[f"item{i}"]
            )
    for body in bodies(proto):
        ports = [*body.input, *body.output] if isinstance(body, GraphProto) else []
        for value in (*ports, *body.value_info):
            items = value.type.sequence_type.elem_type
            for dim in (*items.tensor_type.shape.dim, *value.type.tensor_type.shape.dim):
                if dim.dim_param == "L":  # It differs from item to item, whatever it is called.
                    dim.dim_param = "N"
            # After no iteration, only a declaration tells a runtime the shape of a Loop's items.
            is_item = body.name == "step" and value.name == body.output[-1].name
            if seed % 2 and body is not proto.graph and not is_item:
                value.ClearField("type")
    return proto


@pytest.mark.parametrize("seed", seeds(30))
def test_each_inferred_type_is_true_when_the_model_runs(seed):
    case = generate(seed, steps=8)
    model = mk.Model(as_exported(case.proto, seed))
    typed, facts = model.infer_types(), infer_facts(model.proto)
    for feeds in case.feeds:
        assert_declarations_hold(typed, feeds)
        sizes = sizes_given(model, feeds)
        for name, value in model.run(feeds, list(facts)).items():
            if isinstance(type := facts[name].type, mk.TensorType) and type.shape:
                # A name that no input has stands for one size too.
                pairs = zip(type.shape, value.shape, strict=False)
                sizes = {k: n for k, n in pairs if isinstance(k, str) and k.isidentifier()} | sizes
            assert holds(facts[name], value, sizes), (name, facts[name], value)


@pytest.mark.parametrize("seed", seeds(15))
def test_the_builder_measures_and_equates_sizes_as_the_engine_finds_them(seed):
    case = generate(seed)
    model = mk.Model(as_exported(case.proto, seed))
    g, axes = mk.Graph.from_model(model), {}
    for name, fact in infer_facts(model.proto).items():
        value = g.value(name)
        assert value.type == fact.type, name
        if isinstance(value.type, mk.TensorType) and value.type.shape:
            axes |= {(name, i): n for i, n in enumerate(value.shape) if not isinstance(n, int)}
    axes = dict(random.Random(seed).sample(list(axes.items()), min(len(axes), 8)))
    equal = [(a, b) for a, b in itertools.combinations(axes, 2) if (axes[a] == axes[b]) is True]
    for (name, axis), size in axes.items():
        g.output(f"{name}.{axis}", size.Identity())
    measured = g.build()
    for feeds in case.feeds:
        values = model.run(feeds, [name for name, _ in axes])
        real = {(name, axis): np.shape(values[name])[axis] for name, axis in axes}
        results = measured.run(feeds)
        assert {(name, axis): results[f"{name}.{axis}"] for name, axis in axes} == real
        assert all(real[a] == real[b] for a, b in equal)
