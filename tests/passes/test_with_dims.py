import pytest

from modelkit.errors import BuildTypeError, BuildValueError
from modelkit.model import parse

CACHE = """g (float[past,2] old, float[S,2] new, float["{name}"] mask) => (float["{name}",2] all) {{
    all = Concat<axis = 0>(old, new)
}}"""


def test_every_type_changes():
    text = """g (float[N,M] x, seq(float[N]) s, map(int64, float[N]) m, bool c) => (float[N,M] y)
    <float[N,M] t> {
        t = Neg(x)
        o = Optional<type = float[N]>()
        y = If(c) <then_branch = a () => (float[N,M] p) { p = Abs(t) },
                   else_branch = b () => (float[N,M] q) { q = Exp(t) }>
    }"""
    expected = text.replace("[N", "[0").replace(",M]", ",width]")
    assert parse(text).with_dims(N=0, M="width").proto == parse(expected).proto


def test_names_can_swap():
    model = parse("g (float[N,M] x) => (float[M,N] y) { y = Transpose(x) }")
    assert str(model.with_dims(N="M", M="N").inputs["x"]) == "float[M,N]"


@pytest.mark.parametrize(
    ("name", "sizes", "mask", "output"),
    [
        ("past + S", {"past": 4, "S": 1}, 5, 5),
        ("past+S", {"S": 1}, "past + 1", "past + 1"),
        ("past + S", {"S": "new"}, "new + past", "new + past"),
        ("max(S, (2*past + 2*S)//2)", {"past": 4, "S": 1}, 5, 5),
        ("floor(past + S/1)", {"past": 4, "S": 1}, None, 5),
        ("past + S", {"past + S": 7}, 7, "past + S"),
        ("total", {"past": 4, "S": 1}, "total", 5),
        ("past-length", {"past": 4}, "past-length", "past-length"),
    ],
)
def test_compound_names_do_not_go_stale(name, sizes, mask, output):
    model = parse(CACHE.format(name=name)).with_dims(sizes)
    assert (model.inputs["mask"].shape[0], model.outputs["all"].shape[0]) == (mask, output)


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ({"pats": 1}, BuildValueError, "no dimension 'pats'; did you mean past"),
        ({"batch": 1}, BuildValueError, "the model has 'S', 'S - past', 'past'"),
        ({"S": -1}, BuildValueError, "cannot be -1"),
        ({"S": 1, "past": 3}, BuildValueError, "'S - past' would be -2"),
        ({"S": 1.5}, BuildTypeError, "not 1.5"),
        ({"S": None}, BuildTypeError, "None"),
    ],
)
def test_mistakes_are_named(sizes, error, message):
    with pytest.raises(error, match=message):
        parse(CACHE.format(name="S - past")).with_dims(sizes)


def test_sizes_that_the_operators_cannot_take_are_refused():
    model = parse("g (float[2,K] x, float[3,4] w) => (float[2,4] y) { y = MatMul(x, w) }")
    model.with_dims(K=3).check()
    with pytest.raises(BuildValueError, match="MatMul node for 'y'"):
        model.with_dims(K=5)


def test_an_exporters_names_for_outputs_give_way_to_fixed_sizes():
    model = parse("g (float[B,S] x) => (float[Reluy_dim_0,Reluy_dim_1] y) { y = Relu(x) }")
    assert model.with_dims(B=1).outputs["y"].shape == (1, "Reluy_dim_1")


def test_stale_declarations_are_inferred_again():
    text = "g (float[B,4] x) => (float[{},4] y) <float[1,4] t> {{ t = Neg(x) y = Abs(t) }}"
    assert "float[3,4] t" in str(parse(text.format("B")).with_dims(B=3))
    assert parse(text.format(1)).with_dims(B=3).outputs["y"].shape == (3, 4)
