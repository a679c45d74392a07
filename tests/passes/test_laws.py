"""A transform gives the same results, for empty tensors too, or refuses."""

import random
from collections import Counter

import onnx
import pytest

import modelkit as mk
from modelkit.protos.walk import bodies, value_names
from tests.support.generated import OPSETS, assert_same_results, generate, seeds
from tests.support.same_model import differences

MODELS = 20


def raised(model, case, chance):
    return model.with_opset(chance.randint(case.opset, OPSETS[-1]))


def lowered(model, case, chance):
    return model.with_opset(chance.randint(7, case.opset))


def there_and_back(model, case, chance):
    return model.with_opset(chance.choice(OPSETS)).with_opset(case.opset)


def through_python(model, case, chance):
    module = {}
    try:
        exec(mk.to_python(model), module)
        rebuilt = module["build"]()
    except mk.BuildError as error:
        raise AssertionError("the builder can make all of these models") from error
    assert rebuilt.inputs == model.inputs
    return rebuilt


def inlined(model, case, chance):
    """The functions are first taken to another opset, so that they must be converted back."""
    proto = model.proto
    if proto.functions and chance.random() < 0.5:
        other = model.with_opset(chance.choice(OPSETS)).proto
        if len(other.functions) == len(proto.functions) and other.graph == proto.graph:
            proto.ClearField("functions")
            proto.functions.extend(other.functions)
    result = mk.Model(proto).inline_functions()
    assert not result.proto.functions
    return result


def renamed(model, case, chance):
    """The values of the main graph swap names among themselves."""
    names = [name for node in case.proto.graph.node for name in node.output]
    names += model.inputs
    result = model.rename(dict(zip(names, chance.sample(names, len(names)), strict=True)))
    assert set(value_names(result.proto)) == set(value_names(case.proto))
    return result


def shuffled_and_sorted(model, case, chance):
    proto = model.proto
    for body in reversed(list(bodies(proto))):
        nodes = chance.sample(list(body.node), len(body.node))
        body.node.extend(nodes)
        del body.node[: len(nodes)]
    return mk.Model(proto).sort_nodes()


def through_text(model, case, chance):
    result = mk.parse(model.to_text())
    assert differences(result.proto, case.proto) == []
    return result


# With the least share of models that each must not refuse.
TRANSFORMS = {
    raised: 1,
    lowered: 0.5,
    there_and_back: 0.5,
    through_python: 1,
    inlined: 0.8,
    renamed: 1,
    shuffled_and_sorted: 1,
    through_text: 1,
}


@pytest.fixture(scope="module")
def cases():
    """Each case with its model, and the results for each set of feeds."""
    models = [(case, mk.Model(case.proto)) for case in map(generate, seeds(MODELS))]
    return [(case, model, [model.run(feeds) for feeds in case.feeds]) for case, model in models]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_results_are_kept_or_the_transform_refuses(cases, transform):
    outcomes = Counter()
    for case, model, results in cases:
        try:
            new = transform(model, case, random.Random(case.seed + 1))
            onnx.checker.check_model(new.proto, full_check=True)
        except mk.BuildError:
            outcomes["refused"] += 1
            continue
        except Exception as error:
            error.add_note(f"seed {case.seed}")
            raise
        names = dict(zip(model.inputs, new.inputs, strict=True))
        for feeds, expected in zip(case.feeds, results, strict=True):
            actual = new.run({names[name]: value for name, value in feeds.items()})
            assert_same_results(list(actual.values()), list(expected.values()), case.seed)
        outcomes["kept"] += 1
    assert outcomes["kept"] >= TRANSFORMS[transform] * len(cases), outcomes


def test_an_extracted_part_computes_its_share(cases):
    """Some values become inputs, and are fed what they were."""
    for case, model, _ in cases:
        chance = random.Random(case.seed)
        names = [name for node in case.proto.graph.node for name in node.output]
        chance.shuffle(names)
        outputs, cuts = names[:2], names[2:4]
        part = model.extract([*model.inputs, *cuts], outputs)
        part.check()
        for feeds in case.feeds:
            values = model.run(feeds, [*outputs, *cuts])
            actual = part.run(feeds | {name: values[name] for name in cuts})
            assert_same_results(list(actual.values()), [values[n] for n in outputs], case.seed)
