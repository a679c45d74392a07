"""Layers over sequences: attention and its companions, RNN, GRU and LSTM."""

from __future__ import annotations

from modelkit.errors import did_you_mean, plural, printable
from modelkit.infer.call import Call, format_sizes, may_match, rule
from modelkit.infer.facts import Fact, clash, either
from modelkit.infer.rules.elementwise import same_shape
from modelkit.infer.upstream import ask_onnx, improve_on_onnx
from modelkit.ops import dims
from modelkit.protos.types import Shape


@rule("Attention")
def attention(call: Call) -> list[Fact]:
    """onnx reads a named size as 0 here, so it is asked only to find faults."""
    query, key, value = (
        _by_head(call, position, "kv_num_heads" if position else "q_num_heads")
        for position in range(3)
    )
    _need_fitting_heads(call, query, key, value)
    batch, heads, queries, _ = query
    for position, name, count in ((0, "q_num_heads", heads), (1, "kv_num_heads", key[1])):
        if clash(stated := call.attribute(name) or None, count):
            call.fail(f"has {name}={stated}, but {call.type(position)} has {count} heads")
    call.bounded("qk_matmul_output_mode", 0, 3)
    call.bounded("left_window_size", -1)
    call.bounded("right_window_size", -1)
    call.need_float_type("softmax_precision")
    if call.has(4) != call.has(5):
        call.fail("needs past_key and past_value together")
    if call.has(4) and call.has(6):
        call.fail("takes either a past or nonpad_kv_seqlen, not both")
    past = call.sizes(4, 4)[2] if call.has(4) else 0
    for position, part in ((4, key), (5, value)):
        call.need_shape(position, (batch, part[1], past, part[3]), "batch, heads, length, size")
    call.need_shape(6, [batch], "one length for each sample")
    length = dims.add(past, key[2])
    mask, width = call.shape(3), length
    if mask and call.operator.since >= 24 and not dims.at_most(length, mask[-1]):
        width = mask[-1]  # A shorter mask is padded.
    call.need_broadcast(3, (batch, heads, queries, width))
    ask_onnx(call)
    y: Shape | None = (batch, heads, queries, value[3])
    if (rank := len(call.shape(0) or ())) != 4:
        y = (batch, queries, dims.multiply(heads, value[3])) if rank else None
    caches = [(batch, part[1], length, part[3]) for part in (key, value)]
    shapes = [y, *caches, (batch, heads, queries, length)]
    return [call.result(shapes[i], output=i) for i in range(len(call.results))]


@rule("RotaryEmbedding")
def rotary_embedding(call: Call) -> Fact:
    batch, _, length, size = _by_head(call, 0, "num_heads")
    width = call.bounded("rotary_embedding_dim", 0, size if isinstance(size, int) else None) or size
    if isinstance(width, int) and width % 2:
        call.fail(f"rotates pairs, so it cannot rotate {width} elements of a head")
    half = dims.floor_divide(width, 2)
    if call.has(3):
        call.need_rank(3, 2)
        call.need_broadcast(3, (batch, length))
    for position in (1, 2):
        rows = (None,) if call.has(3) else (None, None)
        call.need_shape(position, (*rows, half), "one column for each pair that is rotated")
        if call.has(3):
            count = call.sizes(position, 2)[0]
            call.need_values(
                3, dims.subtract(0, count), dims.subtract(count, 1), "a row of the cache"
            )
        else:
            call.need_broadcast(position, (batch, length, half))
    call.need_alike(2, 1)
    return same_shape(call)


@rule("LinearAttention")
def linear_attention(call: Call) -> list[Fact]:
    for position in range(3):
        call.need_rank(position, 3)
    stated = call.bounded("v_num_heads", 0)
    query, key = _by_head(call, 0, "q_num_heads"), _by_head(call, 1, "kv_num_heads")
    value = _by_head(call, 2, "v_num_heads" if stated else "kv_num_heads")
    batch, _, length, size = query
    heads = value[1]
    _need_fitting_heads(call, query, key, (value[0], key[1], *value[2:]))
    call.need_shape(1, (batch, length, None), "batch, length, heads times size")
    call.need_shape(3, (batch, heads, size, value[3]), "batch, heads, key size, value size")
    update = call.attribute("update_rule")
    for position, word, other in ((4, "gated", dims.multiply(heads, size)), (5, "delta", 1)):
        name = call.operator.inputs[position].name
        if call.has(position) != (word in update):
            need = "needs the input" if word in update else "has no use for"
            call.fail(f"{need} {name} with update_rule={update}")
        if not may_match(call.shape(position), (batch, length, other)):
            meaning = f"or {format_sizes((batch, length, other))}"
            call.need_shape(position, (batch, length, heads), meaning)
    return ask_onnx(call)


@rule("CausalConvWithState")
def causal_conv_with_state(call: Call) -> list[Fact]:
    batch, channels, length = call.sizes(0, 3)
    call.need_shape(1, (channels, 1, None), "one kernel for each channel")
    call.need_shape(2, [channels], "one value for each channel")
    taps = call.sizes(1, 3)[2]
    if taps == 0:
        call.fail(f"cannot use the empty kernel {call.type(1)}")
    history = dims.multiply(dims.subtract(taps, 1), call.bounded("dilation", 1) or 1)
    call.need_shape(3, (batch, channels, history), "what the kernel reaches back to")
    return improve_on_onnx(call, [(batch, channels, length), (batch, channels, history)])


def _by_head(call: Call, position: int, count: str) -> Shape:
    """An input as batch, heads, length and the size of a head."""
    call.need_rank(position, 4, 3)
    shape, heads = call.shape(position) or (None,) * 4, call.attribute(count)
    if len(shape) == 4:
        return shape
    if heads is None or heads < 1:
        call.fail(f"needs a positive {count} to cut {call.type(position)} into heads")
    call.need_multiple(shape[2], heads, "feature", f"heads in {call.type(position)}")
    return shape[0], heads, shape[1], dims.floor_divide(shape[2], heads)


def _need_fitting_heads(call: Call, query: Shape, key: Shape, value: Shape) -> None:
    operands = f"{call.type(0)}, {call.type(1)} and {call.type(2)}"
    if len({len(shape) for position in range(3) if (shape := call.shape(position))}) > 1:
        call.fail(f"cannot combine {operands}: the ranks differ")
    for what, a, b in (
        ("batch sizes", query[0], either(key[0], value[0])),
        ("batch sizes", key[0], value[0]),
        ("head sizes of queries and keys", query[3], key[3]),
        ("head counts of keys and values", key[1], value[1]),
        ("lengths of keys and values", key[2], value[2]),
    ):
        if clash(a, b):
            call.fail(f"cannot combine {operands}: the {what} are {a} and {b}")
    call.need_multiple(query[1], either(key[1], value[1]), "query head", "key heads")


# Recurrent layers.

_GATES = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}
"""How many gates each has, and how many activations."""

_ACTIVATIONS = (
    *("Relu", "Tanh", "Sigmoid", "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh"),
    *("HardSigmoid", "Elu", "Softsign", "Softplus"),
)


@rule("GRU LSTM RNN")
def recurrent(call: Call) -> list[Fact]:
    x, w, r = (call.sizes(position, 3) for position in range(3))
    if clash(x[2], w[2]):
        call.fail(
            f"cannot apply the weights {call.type(1)} to {call.type(0)}: {w[2]} is not {x[2]}"
        )
    call.bounded("hidden_size", 0)
    hidden = call.attribute("hidden_size", r[2])
    if clash(hidden, r[2]):
        call.fail(f"has a hidden_size of {hidden}, but R is {call.type(2)}")
    if not call.attribute("clip", 1) > 0:
        call.fail(f"needs a positive clip, not {call.attribute('clip')}")
    directions = 2 if call.attribute("direction") == "bidirectional" else 1
    every: Shape
    last: Shape
    if call.bounded("layout", 0, 1):
        batch, steps = x[:2]
        every, last = (batch, steps, directions, hidden), (batch, directions, hidden)
    else:
        steps, batch = x[:2]
        every, last = (steps, directions, batch, hidden), (directions, batch, hidden)
    gates, activations = _GATES[call.operator.name]
    rows = dims.multiply(gates, hidden)
    meaning = (
        f"{plural(directions, 'direction')}, {plural(gates, 'gate')} of {format_sizes([hidden])}"
    )
    call.need_shape(1, (directions, rows, x[2]), meaning)
    call.need_shape(2, (directions, rows, hidden), meaning)
    call.need_shape(3, (directions, dims.multiply(2, rows)), f"{meaning}, for W and for R")
    call.need_shape(4, [batch], "one length for each sample")
    call.need_values(4, 0, steps)
    call.need_shape(5, last)
    call.need_shape(6, last)
    call.need_shape(7, (directions, dims.multiply(3, hidden)))
    _need_activations(call, activations * directions)
    return [call.result(last if i else every, output=i) for i in range(len(call.results))]


def _need_activations(call: Call, count: int) -> None:
    names = call.attribute("activations") or ()
    # The default of RNN has two names, whatever the direction.
    if len(names) not in (0, count, 2 if call.operator.name == "RNN" else 0):
        call.fail(f"needs {plural(count, 'activation')}, not {len(names)}")
    for name in names:
        if name.lower() not in map(str.lower, _ACTIVATIONS):
            call.fail(f"has no activation '{printable(name)}'{did_you_mean(name, _ACTIVATIONS)}")
