import re

import pytest
from onnx import AttributeProto

from modelkit.ops.schemas import find_operator, operator_history, versions_of
from modelkit.ops.signature import choices
from modelkit.ops.traits import REVIEWED_OPSET, TRAITS, implied_outputs, traits_of
from modelkit.protos.versions import NEWEST_OPSETS

OPERATORS = [operator for key in operator_history() for operator in versions_of(*key)]

FREE_TEXT = {"to", "equation", "pattern", "locale", "delimiter", "format", "y"}
FREE_TEXT |= {"default_string", "value_string"}


def test_every_operator_is_classified():
    assert not operator_history().keys() - TRAITS.keys()
    assert NEWEST_OPSETS[""] <= REVIEWED_OPSET


def test_traits_agree_with_the_schemas():
    for key in operator_history():
        newest, traits = versions_of(*key)[-1], TRAITS[key]
        assert traits.may_be_random == ("seed" in newest.attributes), newest
        assert all(position < len(newest.inputs) for position in traits.sized_by), newest
        if traits.elementwise:
            assert newest.max_outputs == 1, newest
        if traits.commutative:
            assert len({parameter.variable for parameter in newest.inputs}) == 1, newest
        if traits.indices is not None:
            assert newest.inputs[traits.indices].name == "indices", newest


def test_an_operator_of_another_domain_has_no_traits():
    assert traits_of("ai.onnx", "RandomNormal").random
    assert not traits_of("mine", "RandomNormal").random


@pytest.mark.parametrize(
    ("domain", "name", "inputs", "attributes", "count"),
    [
        ("", "Split", 1, {"num_outputs": 3}, 3),
        ("", "Split", 2, {}, None),
        ("", "BatchNormalization", 5, {"training_mode": 1}, 3),
        ("", "BatchNormalization", 5, {}, None),
        ("ai.onnx.preview.training", "Adam", 10, {}, 6),
    ],
)
def test_implied_outputs(domain, name, inputs, attributes, count):
    assert implied_outputs(find_operator(domain, name, 21), inputs, attributes) == count


def test_every_text_attribute_has_choices_that_its_schema_names():
    for operator in OPERATORS:
        for name, spec in operator.attributes.items():
            if spec.kind == AttributeProto.STRING and name not in FREE_TEXT:
                words = set(re.findall(r"\w+", operator.schema.attributes[name].description))
                assert set() < set(choices(operator, name)) <= words, (operator, name)
