"""The generator that the laws rest on gives what it says."""

import numpy as np
import onnx

import modelkit as mk
from modelkit.protos.walk import bodies
from tests.support.generated import FEATURES, generate, seeds


def op_types(proto):
    return {node.op_type for body in bodies(proto) for node in body.node}


def test_models_are_valid_and_run_on_their_feeds():
    for seed in seeds(60):
        case = generate(seed)
        onnx.checker.check_model(case.proto, full_check=True)
        model = mk.Model(case.proto)
        for feeds in case.feeds:
            for name, result in model.run(feeds).items():
                if isinstance(result, np.ndarray):
                    declared = model.outputs[name]
                    assert result.dtype == declared.dtype, seed
                    for size, stated in zip(result.shape, declared.shape, strict=True):
                        assert size == stated or not isinstance(stated, int), seed


def test_a_seed_always_gives_the_same_model():
    assert generate(7).proto == generate(7).proto != generate(8).proto


def test_features_appear_unless_left_out():
    special = {"If", "Loop", "Scan", "SequenceAt", "F0"}
    whole = set().union(*(op_types(generate(seed).proto) for seed in range(100)))
    plain = set().union(*(op_types(generate(seed, without=FEATURES).proto) for seed in range(30)))
    assert special <= whole and len(whole) > 80
    assert not special & plain


def test_the_scale_multiplies_the_seeds(monkeypatch):
    monkeypatch.setenv("MODELKIT_LAW_SCALE", "100")
    assert seeds(3) == range(300)
