"""Layers over sequences: attention and its companions, RNN, GRU and LSTM.

Their schemas have bodies, but those fail on empty sequences, take a rank for granted from the
attributes, and pass over caches of the wrong size. LinearAttention and FlexAttention use theirs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from modelkit.engine.binding import widened
from modelkit.engine.checks import check_broadcasts_to, check_size
from modelkit.engine.kernels import elementwise as functions
from modelkit.engine.kernels.convolution import convolve
from modelkit.engine.kernels.elementwise import softmax, swish
from modelkit.engine.kernels.indexing import reverse_sequence
from modelkit.engine.registry import kernel
from modelkit.protos.elements import DTYPES, Array, element_name, kind_of


@kernel("Attention", since=23)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    lengths: Array | None = None,
    *,
    is_causal: int,
    kv_num_heads: int | None,
    left_window_size: int = -1,
    q_num_heads: int | None,
    qk_matmul_output_mode: int,
    right_window_size: int = -1,
    scale: float | None,
    softcap: float,
    softmax_precision: int | None,
    opset: int,
    outputs: int,
) -> Array | tuple[Array, ...]:
    if not q.ndim == k.ndim == v.ndim:
        raise ValueError("Q, K and V must have the same rank")
    if qk_matmul_output_mode not in range(4):
        raise ValueError(f"qk_matmul_output_mode must be from 0 to 3, not {qk_matmul_output_mode}")
    rank, q = q.ndim, by_heads(q, q_num_heads, "q_num_heads")
    k, v = (by_heads(x, kv_num_heads, "kv_num_heads") for x in (k, v))
    k, v = after_past(k, v, past_key, past_value)
    batch, heads, queries, _ = q.shape
    shape = (batch, heads, queries, k.shape[2])
    check_size(shape, np.promote_types(q.dtype, np.float32))

    offset = np.array(0 if past_key is None else past_key.shape[2])
    if lengths is not None:
        if lengths.shape != (batch,) or past_key is not None:
            raise ValueError(f"nonpad_kv_seqlen must have shape [{batch}], and no past beside it")
        lengths = lengths.reshape(batch, 1, 1, 1)
        offset = lengths - queries
    window = left_window_size, right_window_size
    hidden = _out_of_reach(queries, k.shape[2], offset, lengths, is_causal, *window)
    bias = _bias(mask, hidden, shape, q.dtype, pads_mask=opset >= 24)

    y, stages = attend(q, k, v, bias, scale, softcap, softmax_precision)
    y = packed(y) if rank == 3 else y
    return y if outputs == 1 else (y, k, v, stages[qk_matmul_output_mode].astype(q.dtype))


def attend(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    scale: float | None,
    softcap: float = 0,
    precision: int | None = None,
) -> tuple[Array, list[Array]]:
    """The result by heads, and the scores: plain, capped, with the bias, and as probabilities."""
    batch, heads, _, size = q.shape
    if k.shape[:3] != v.shape[:3] or (len(k), k.shape[3]) != (batch, size):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise ValueError(f"Q, K and V do not fit together: by heads they are {shapes}")
    if not k.shape[1] or heads % k.shape[1]:
        raise ValueError(f"{heads} query heads cannot share {k.shape[1]} key heads")
    # Each stage is rounded to the input's type, as the specification draws it.
    factor = 1 / math.sqrt(size or 1) if scale is None else scale
    root = q.dtype.type(math.sqrt(abs(factor)))
    stages = [_grouped_product(q * (-root if factor < 0 else root), (k * root).swapaxes(2, 3))]
    stages.append(softcap * np.tanh(stages[0] / softcap) if softcap else stages[0])
    stages.append(stages[1] if bias is None else stages[1] + bias)
    stages.append(_probabilities(stages[2], bias, q.dtype, precision))
    return _grouped_product(stages[3], v), stages


def after_past(
    k: Array, v: Array, past_key: Array | None, past_value: Array | None
) -> tuple[Array, Array]:
    if past_key is None and past_value is None:
        return k, v
    if past_key is None or past_value is None:
        raise ValueError("past_key and past_value must be given together")
    for past, new in ((past_key, k), (past_value, v)):
        if past.shape[:2] + past.shape[3:] != new.shape[:2] + new.shape[3:]:
            raise ValueError(f"{list(new.shape)} cannot follow a past of {list(past.shape)}")
    return np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)


def _out_of_reach(
    queries: int,
    keys: int,
    offset: Array,
    lengths: Array | None,
    is_causal: int,
    left: int,
    right: int,
) -> Array | None:
    """The keys that each query may not see for their position, if there is a rule about that."""
    if min(left, right) < -1:
        raise ValueError(f"a window size must be -1 or more, not {min(left, right)}")
    right = 0 if is_causal else right
    if left < 0 and right < 0 and lengths is None:
        return None
    places = np.arange(keys)
    ahead = places - np.arange(queries)[:, None] - offset
    hidden: Array = ((right >= 0) & (ahead > right)) | ((left >= 0) & (ahead < -left))
    return hidden if lengths is None else hidden | (places >= lengths)


def _bias(
    mask: Array | None,
    hidden: Array | None,
    shape: tuple[int, ...],
    dtype: np.dtype[np.floating],
    pads_mask: bool,
) -> Array | None:
    """What is added to the scores."""
    zero, never = dtype.type(0), dtype.type(-np.inf)
    if mask is not None:
        mask = np.where(mask, zero, never) if mask.dtype == bool else mask.astype(dtype, copy=False)
        if pads_mask and mask.ndim and mask.shape[-1] < shape[3]:
            rest = np.full((*mask.shape[:-1], shape[3] - mask.shape[-1]), never)
            mask = np.concatenate([mask, rest], -1)
        check_broadcasts_to(mask, shape, "attn_mask")
    return mask if hidden is None else np.where(hidden, never, zero if mask is None else mask)


def _grouped_product(a: Array, b: Array) -> Array:
    """`a @ b` for each head, where neighbouring heads of `a` share one of `b`."""
    batch, heads, rows, inner = a.shape
    stacked = a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, inner)
    product: Array = widened(stacked) @ widened(b)
    return product.reshape(batch, heads, rows, b.shape[3]).astype(a.dtype, copy=False)


def _probabilities(
    scores: Array, bias: Array | None, dtype: np.dtype[np.floating], precision: int | None
) -> Array:
    """The softmax of the scores, and zeros for a query that may see no key."""
    if precision is not None and kind_of(DTYPES.get(precision, np.dtype(object))) != "f":
        raise ValueError(f"softmax_precision must be a float type, not {element_name(precision)}")
    inner = dtype if precision is None else DTYPES[precision]
    weights = softmax(widened(scores.astype(inner, copy=False)), axis=-1)
    weights = weights.astype(inner, copy=False).astype(dtype, copy=False)
    if bias is not None:
        sees_nothing = np.all(np.atleast_1d(bias) == -np.inf, -1, keepdims=True)
        np.copyto(weights, dtype.type(0), where=sees_nothing)
    return weights


@kernel("RotaryEmbedding", since=23, fresh=True)
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: int,
    num_heads: int | None,
    rotary_embedding_dim: int,
) -> Array:
    heads = by_heads(widened(x), num_heads, "num_heads")
    batch, _, length, size = heads.shape
    width = rotary_embedding_dim or size
    if width % 2 or not 0 <= width <= size:
        raise ValueError(f"the rotated width must be even and at most {size}, not {width}")
    half = width // 2
    for cache in (cos, sin):
        if cache.ndim != (3 if positions is None else 2) or cache.shape[-1] != half:
            wanted = f"[batch, sequence, {half}]" if positions is None else f"[positions, {half}]"
            raise ValueError(f"a cache must have shape {wanted}, not {list(cache.shape)}")
    if positions is not None:
        if positions.ndim != 2:
            raise ValueError(f"position_ids must have rank 2, not {positions.ndim}")
        cos, sin = cos.take(positions, 0), sin.take(positions, 0)
    check_broadcasts_to(cos, (batch, length, half), "the cosines")
    check_broadcasts_to(sin, (batch, length, half), "the sines")
    cos, sin = widened(cos)[:, None], widened(sin)[:, None]
    real = np.s_[..., 0:width:2] if interleaved else np.s_[..., :half]
    imaginary = np.s_[..., 1:width:2] if interleaved else np.s_[..., half:width]
    y = heads.astype(x.dtype)
    y[real] = cos * heads[real] - sin * heads[imaginary]
    y[imaginary] = sin * heads[real] + cos * heads[imaginary]
    return packed(y) if x.ndim == 3 else y


def by_heads(x: Array, heads: int | None, attribute: str) -> Array:
    """`x` as `[batch, heads, sequence, size]`, whether or not its heads are packed."""
    if x.ndim == 4:
        return x
    if x.ndim != 3:
        raise ValueError(f"the input must have rank 3 or 4, not {x.ndim}")
    if heads is None or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"an input of rank 3 needs a {attribute} that divides {x.shape[2]}")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def packed(x: Array) -> Array:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


@kernel("CausalConvWithState", since=27, widen=True)
def causal_conv_with_state(
    x: Array,
    w: Array,
    bias: Array | None = None,
    past: Array | None = None,
    *,
    activation: str,
    dilation: int = 1,
) -> tuple[Array, Array]:
    if x.ndim != 3 or w.ndim != 3 or w.shape[:2] != (x.shape[1], 1) or not w.shape[2]:
        raise ValueError("the input must have shape [B, C, L], and the weights [C, 1, K]")
    if dilation < 1:
        raise ValueError(f"dilation must be at least 1, not {dilation}")
    shape = (*x.shape[:2], (w.shape[2] - 1) * dilation)
    check_size(shape, x.dtype)
    if past is not None and past.shape != shape:
        raise ValueError(f"past_state must have shape {list(shape)}, not {list(past.shape)}")
    history = np.concatenate([np.zeros(shape, x.dtype) if past is None else past, x], 2)
    y = convolve(history, w, bias, dilations=[dilation], group=len(w)) if len(w) else x
    return y if activation == "none" else swish(y, alpha=1), history[:, :, x.shape[2] :].copy()


# RNN, GRU and LSTM. They differ only in the cell that takes the state one step further.

_Activation = Callable[[Array], Array]
_State = tuple[Array, ...]
_Step = Callable[..., _State]
"""From one step's projected input and the parts of the state, hidden first, to the next state."""

# Each function with the parameters that it takes, and their defaults.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], dict[str, float]]] = {
    "relu": (functions.relu, {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (functions.sigmoid, {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1, "beta": 0}),
    "leakyrelu": (functions.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: np.where(x < alpha, 0, x), {"alpha": 1}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1, "beta": 1}),
    "hardsigmoid": (functions.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (functions.elu, {"alpha": 1}),
    "softsign": (functions.softsign, {}),
    "softplus": (functions.softplus, {}),
}


class _Direction(NamedTuple):
    """What a cell needs for one direction."""

    r: Array
    """The recurrence weights, transposed: `[hidden, gates * hidden]`."""
    r_bias: Array
    peepholes: Array | None
    activations: list[_Activation]
    clip: float | None
    input_forget: int
    linear_before_reset: int

    def gate(self, index: int) -> _Activation:
        """One of the activations, with its input clipped."""
        activate, clip = self.activations[index], self.clip
        return activate if clip is None else lambda x: activate(x.clip(-clip, clip))


def _rnn_cell(given: _Direction) -> _Step:
    f = given.gate(0)
    return lambda x, h: (f(x + h @ given.r + given.r_bias),)


def _gru_cell(given: _Direction) -> _Step:
    f, g, size = given.gate(0), given.gate(1), len(given.r)
    gates_r, candidate_r = np.split(given.r, [2 * size], 1)
    gates_bias, candidate_bias = np.split(given.r_bias, [2 * size])

    def step(x: Array, h: Array) -> _State:
        gates = f(x[:, : 2 * size] + h @ gates_r + gates_bias)
        update, reset = gates[:, :size], gates[:, size:]
        if given.linear_before_reset:
            recurrence = reset * (h @ candidate_r + candidate_bias)
        else:
            recurrence = (reset * h) @ candidate_r + candidate_bias
        return ((1 - update) * g(x[:, 2 * size :] + recurrence) + update * h,)

    return step


def _lstm_cell(given: _Direction) -> _Step:
    # `clip` bounds the gates. As in onnxruntime, the cell state goes into `squash` as it is.
    f, g, squash = given.gate(0), given.gate(1), given.activations[2]
    size = len(given.r)
    peepholes = None if given.peepholes is None else given.peepholes.reshape(3, 1, size)

    def step(x: Array, h: Array, c: Array) -> _State:
        gates = (x + h @ given.r + given.r_bias).reshape(len(x), 4, size).swapaxes(0, 1)
        admit, emit, keep = f(gates[:3] if peepholes is None else gates[:3] + peepholes * c)
        c = (1 - admit if given.input_forget else keep) * c + admit * g(gates[3])
        if peepholes is not None:  # The output gate peeps at the new cell state.
            emit = f(gates[1] + peepholes[1] * c)
        return emit * squash(c), c

    return step


class _Kind(NamedTuple):
    cell: Callable[[_Direction], _Step]
    gates: int
    states: int
    activations: tuple[str, ...]


_RNN = _Kind(_rnn_cell, 1, 1, ("Tanh",))
_GRU = _Kind(_gru_cell, 3, 1, ("Sigmoid", "Tanh"))
LSTM = _Kind(_lstm_cell, 4, 2, ("Sigmoid", "Tanh", "Tanh"))


def recurrent(
    kind: _Kind,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    activation_alpha: list[float] | None,
    activation_beta: list[float] | None,
    activations: list[str] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> tuple[Array, ...]:
    """`output_sequence` says only whether a node may leave out Y, so it changes no result."""
    backwards = _directions(direction)
    if x.ndim != 3 or r.ndim != 3:
        raise ValueError(f"X and R must have rank 3, not {x.ndim} and {r.ndim}")
    if layout not in (0, 1):
        raise ValueError(f"layout must be 0 or 1, not {layout}")
    if clip is not None and not clip > 0:
        raise ValueError(f"clip must be positive, not {clip}")
    x = x.swapaxes(0, layout)
    steps, batch, features = x.shape
    count, hidden = len(backwards), r.shape[2] if hidden_size is None else hidden_size
    width = kind.gates * hidden
    state_shape = (batch, count, hidden) if layout else (count, batch, hidden)
    _check_shapes(
        W=(w, (count, width, features)),
        R=(r, (count, width, hidden)),
        B=(bias, (count, 2 * width)),
        sequence_lens=(sequence_lens, (batch,)),
        initial_h=(initial_h, state_shape),
        initial_c=(initial_c, state_shape),
        P=(peepholes, (count, 3 * hidden)),
    )
    lengths = np.full(batch, steps) if sequence_lens is None else sequence_lens
    if np.any((lengths < 0) | (lengths > steps)):
        raise ValueError(f"sequence_lens must be from 0 to {steps}, not {lengths.tolist()}")
    gates = _activations(kind, count, activations, activation_alpha, activation_beta)

    check_size((steps, batch, count * width), x.dtype)
    y = np.zeros((steps, count, batch, hidden), x.dtype)
    states = np.zeros((kind.states, *state_shape), x.dtype)
    for state, initial in zip(states, (initial_h, initial_c), strict=False):
        state[...] = 0 if initial is None else initial
    biases = np.zeros((count, 2 * width), x.dtype) if bias is None else bias
    rows = x.reshape(steps * batch, features)
    options = clip, input_forget, linear_before_reset
    for d, backward in enumerate(backwards):
        peeps = None if peepholes is None else peepholes[d]
        cell = kind.cell(_Direction(r[d].T, biases[d, width:], peeps, gates[d], *options))
        projected = (rows @ w[d].T + biases[d, :width]).reshape(steps, batch, width)
        state = states[:, :, d] if layout else states[:, d]
        state[...] = _unroll(cell, projected, tuple(state), lengths, backward, y[:, d])
        state[:, lengths == 0] = 0  # There is no last output, and onnxruntime gives zeros.
    return np.moveaxis(y, 2, 0) if layout else y, *states


for _name, _kind in (("RNN", _RNN), ("GRU", _GRU), ("LSTM", LSTM)):
    kernel(_name, widen=True)(partial(recurrent, _kind))


def _unroll(
    step: _Step, projected: Array, state: _State, lengths: Array, backward: bool, y: Array
) -> _State:
    """Fill `y` and give the last state. Steps past an entry's length leave both as they are."""
    if not y.size:
        return state
    if backward:
        turned = partial(reverse_sequence, lengths=lengths, batch_axis=1, time_axis=0)
        state = _unroll(step, turned(projected), state, lengths, False, y)
        y[...] = turned(y)
        return state
    shortest = int(lengths.min())
    for time in range(lengths.max()):
        # An entry that has ended goes in as zeros. That matters where the batch is quantized.
        following = step(projected[time], state[0] if time <= shortest else y[time - 1], *state[1:])
        if time < shortest:
            y[time], state = following[0], following
        else:
            running = (time < lengths)[:, None]
            np.copyto(y[time], following[0], where=running)
            state = tuple(np.where(running, *pair) for pair in zip(following, state, strict=True))
    return state


def _directions(direction: str) -> list[bool]:
    """For each direction, whether it runs backwards."""
    if direction in ("forward", "foward"):  # The default of GRU-1 is spelt so.
        return [False]
    if direction not in ("reverse", "bidirectional"):
        raise ValueError(f"direction must be forward, reverse or bidirectional, not {direction!r}")
    return [True] if direction == "reverse" else [False, True]


def _activations(
    kind: _Kind,
    directions: int,
    names: Sequence[str] | None,
    alphas: list[float] | None,
    betas: list[float] | None,
) -> list[list[_Activation]]:
    """The functions of each direction. Only those that have an alpha or a beta consume one."""
    each = len(kind.activations)
    names = names or kind.activations * directions
    # The default of RNN has two names, whatever the direction.
    if len(names) != each * directions and not (kind is _RNN and len(names) == 2):
        raise ValueError(f"activations must have {each * directions} names, not {len(names)}")
    given = {"alpha": iter(alphas or ()), "beta": iter(betas or ())}
    bound: list[_Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"there is no activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        bound.append(partial(function, **{k: next(given[k], v) for k, v in defaults.items()}))
    return [bound[start : start + each] for start in range(0, len(bound), each)]


def _check_shapes(**inputs: tuple[Array | None, tuple[int, ...]]) -> None:
    for name, (value, shape) in inputs.items():
        if value is not None and value.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(value.shape)}")
