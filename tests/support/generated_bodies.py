"""Recipes for nodes with bodies, and for local functions. They nest two deep."""

from onnx import AttributeProto, helper

from tests.support.generated_nodes import exact, item_of, varies
from tests.support.generated_scope import ANY, BOOL, FLOAT, INT, Free, Scope, Value, least


def inner(s, feature="bodies"):
    s.need(feature in s.shared.features and s.nesting < 2)
    return Scope(s.shared, s, is_function=feature == "functions")


def filled(body, like):
    """Grow a body, and give a result of the type of `like` that depends on its last nodes."""
    body.grow(body.chance.randint(1, 2))
    last = [value for value in body.made if value.items is None][-1:] or [like]
    if last[0].dtype != FLOAT or last[0].shape != like.shape:
        last = [body.total(last[0])]
    bounded = body.node("Softsign", last, last[0].but(rounded=True))
    return body.node(body.one_of("Add", "Sub", "Mul"), [like, bounded], like)


def condition(s):
    if s.maybe(0.15):
        return s.constant(s.maybe())
    total = s.total(s.pick(*ANY, where=exact))
    return s.node("Greater", [total, s.constant(0.1)], Value(BOOL, ()))


def branch(s):
    x, test = s.pick(), condition(s)
    first, second = inner(s), inner(s)
    a, b = filled(first, x), filled(second, x)
    result = x.but(rounded=True)
    if x.rank and s.opset >= 11 and "symbolic" in s.shared.features and s.maybe(0.3):
        b = second.node("Concat", [b, x], x.sized(0, Free(0)), axis=0)
        result = result.sized(0, Free(least(x.shape[0])))
    bodies = {"then_branch": first.graph("then", [a]), "else_branch": second.graph("else", [b])}
    s.node("If", [test], result, **bodies)


def loop(s):
    """A Loop of up to 3 iterations, that carries a tensor and may collect it in either way."""
    x, body = s.pick(where=lambda x: x.rank < 4).but(rounded=True), inner(s)
    index, going, carried = map(body.input, [Value(INT, ()), Value(BOOL, ()), x])
    fewest = 0 if "empty" in s.shared.features else 1
    if s.maybe():
        fewest = s.chance.randint(fewest, 3)
        count = s.constant(fewest)
    else:
        count = s.node(
            "Clip", [s.total(s.pick(where=exact))], x.but(shape=()), min=1.0 * fewest, max=3.0
        )
        count = s.cast(count, INT)
    step = filled(body, carried)
    if s.maybe(0.3):
        going = body.node("Less", [index, body.constant(1)], going)
    else:
        going = body.node("Identity", [going], going)
    inputs, outputs, results = [count, s.constant(True), x], [going, step], [x]
    if s.opset >= 13 and "sequences" in s.shared.features and s.maybe(0.3):
        inputs.append(s.node("SequenceConstruct", [x], x.but(items=1)))
        items = body.input(inputs[-1])
        outputs.append(body.node("SequenceInsert", [items, step], items))
        results.append(items)
    # After no iteration, only a fixed declaration tells the shape of the items.
    if (fewest or x.is_fixed) and s.maybe(0.7):
        outputs.append(body.node("Neg", [step], step))
        results.append(x.but(shape=(Free(min(fewest, 1)), *x.shape)))
    s.node("Loop", inputs, results, body=body.graph("step", outputs))


def scan(s):
    # onnxruntime can crash on a Scan of an empty tensor.
    x, body = s.pick(rank=1, where=lambda x: x.is_filled), inner(s)
    axis = s.axis(x)
    state, row = map(body.input, [Value(FLOAT, (), rounded=True), x.sized(axis)])
    item = filled(body, row)
    outputs = [body.node("Add", [state, body.total(item)], state), item]
    s.node(
        "Scan",
        [s.weight(), x],
        [state, x.but(shape=(x.shape[axis], *row.shape), rounded=True)],
        body=body.graph("row", outputs),
        num_scan_inputs=1,
        scan_input_axes=[axis] if axis else None,
        scan_input_directions=s.one_of(None, [1]),
    )


def map_sequence(s):
    items, body = s.pick(sequence=True), inner(s)
    result = filled(body, body.input(item_of(items)))
    shape = tuple(Free(size.least, varies=True) if varies(size) else size for size in items.shape)
    mapped = items.but(shape=shape, rounded=True)
    s.node("SequenceMap", [items], mapped, body=body.graph("each", [result]))


def refer(node, name):
    """Make an attribute of a node refer to the attribute `slope` of its function."""
    node.attribute.add(name=name, ref_attr_name="slope", type=AttributeProto.FLOAT)


def call(s):
    """Define a function with an attribute, with or without a default, and call it."""
    x, body = s.pick(), inner(s, "functions")
    arguments = [x, s.pick(*ANY)][: s.one_of(1, 2)]
    first, *_ = map(body.input, arguments)
    leaky = body.node(s.one_of("LeakyRelu", "Elu"), [first], first.but(rounded=True))
    refer(body.nodes[-1], "alpha")
    outputs = [filled(body, leaky), leaky][: s.one_of(1, 1, 2)]
    defaults = [helper.make_attribute("slope", 0.75)] if s.maybe() else []
    function = helper.make_function(
        "local",
        f"F{len(s.shared.functions)}",
        [value.name for value in body.inputs],
        [value.name for value in outputs],
        body.nodes,
        [helper.make_opsetid("", s.opset), helper.make_opsetid("local", 1)],
        attributes=[] if defaults else ["slope"],
        attribute_protos=defaults,
    )
    s.shared.functions.append(function)
    for _ in range(s.one_of(1, 2)):
        passes_on = s.is_function and s.maybe()
        slope = None if passes_on else s.one_of(None, 0.25, 1.5)
        s.node(function.name, arguments, outputs, domain="local", slope=slope)
        if passes_on:
            refer(s.nodes[-1], "slope")


BODY_RECIPES = [branch, branch, loop, loop, scan, map_sequence, call, call]
