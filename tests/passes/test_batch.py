import numpy as np
import onnx
import onnxruntime
import pytest

import modelkit as mk
from tests.support.rewriting import operators, parse


def weight(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32) / 2


def on_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.to_bytes(), options).run(None, feeds)


def assert_freed(make, batch, axis=None, output_axis=0):
    """`make(n)` is a model with the batch n in it. Freed, it must be the one made for 5."""
    free = mk.with_batch(make(batch), "N", axis=axis)
    free.check()
    onnx.checker.check_model(free.proto, full_check=True)
    wanted = make(5)
    random = np.random.default_rng(0)
    feeds = {
        name: random.normal(size=[4 if isinstance(n, str) else n for n in type.shape]).astype("f")
        for name, type in wanted.inputs.items()
    }
    for found, value in zip(on_runtime(free, feeds), wanted.run(feeds).values(), strict=True):
        assert found.shape == value.shape
        np.testing.assert_allclose(found, value, rtol=1e-4, atol=1e-5)
    assert "N" in str(next(iter(free.outputs.values())).shape[output_axis])
    return free


def vision_transformer(n):
    """As an exporter writes it: the class token is folded, and heads are merged with the batch."""

    def forward(x):
        patches = x.Conv(weight(8, 3, 4, 4), strides=[4, 4]).Reshape([n, 8, 4])
        token = np.tile(weight(1, 1, 8), (n, 1, 1))
        x = mk.op.Concat(token, patches.Transpose(perm=[0, 2, 1]), axis=1) + weight(1, 5, 8)
        rows = x.LayerNormalization(weight(8)).Transpose(perm=[1, 0, 2])
        q, k, v = (
            part.Reshape([5, n * 2, 4]).Transpose(perm=[1, 0, 2])
            for part in (rows @ weight(8, 24)).Split(num_outputs=3, axis=2)
        )
        mixed = (q @ k.Transpose(perm=[0, 2, 1])).Softmax() @ v
        flat = mixed.Transpose(perm=[1, 0, 2]).Reshape([5 * n, 8]).Gemm(weight(8, 8))
        x = x + flat.Reshape([5, n, 8]).Transpose(perm=[1, 0, 2])
        return x.Gather(0, axis=1) @ weight(8, 2)

    return mk.trace(forward, mk.float32[n, 3, 8, 8])


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_a_vision_transformer(batch):
    assert_freed(vision_transformer, batch)


def test_a_transpose_of_the_batch_that_became_a_reshape():
    def simplified(n):
        return mk.simplify(vision_transformer(n))

    def directions(n):
        def forward(x):
            rows = x.Transpose(perm=[1, 2, 0, 3])
            rows = rows if n == 1 else rows.Transpose(perm=[0, 2, 1, 3])
            return rows.Reshape([0, n, 6]).RNN(weight(1, 2, 6), weight(1, 2, 2), hidden_size=2)

        return mk.trace(forward, mk.float32[n, "T", 2, 3])

    assert_freed(simplified, 1)
    assert_freed(directions, 1, output_axis=2)


def test_a_reshape_does_not_hide_that_samples_are_mixed():
    model = mk.trace(lambda x: x.Reshape([1, 2, 3]).ReduceMean([0]), mk.float32[1, 6])
    with pytest.raises(mk.VerificationError, match="ReduceMean"):
        mk.with_batch(model)


def rows_of(n, *shape):
    return np.tile(weight(1, *shape), (n,) + (1,) * len(shape))


def scatter(x, n):
    places = np.array([[[b, 1]] for b in range(n)])
    return x.ScatterND(places, np.ones((n, 1, 3), np.float32))


CASES = {
    "sizes that equal the batch": lambda x, n: x.Reshape([n, 1, 3, 2, 1]) * weight(1, 2, 1),
    "a target with -1": lambda x, n: x.Reshape([n, -1]),
    "a target with 0": lambda x, n: x.Reshape([n, 0, -1, 1]),
    "a computed target": lambda x, n: x.Reshape(mk.op.Concat(x.Shape(end=1), [6], axis=0)),
    "merged with tokens": lambda x, n: x.Reshape([n * 2, 3]) @ weight(3, 2),
    "flattened whole": lambda x, n: x.Reshape([n * 6]).Relu().Reshape([n, 6]).Softmax(),
    "a constant for each head": lambda x, n: (
        x.Reshape([n * 2, 3]) + rows_of(n, 2, 3).reshape(-1, 3)
    ),
    "the batch inside": lambda x, n: (
        (x.Transpose(perm=[1, 0, 2]).Reshape([2 * n, 3]) + weight(2, 3).repeat(n, 0))
        .Reshape([2, n, 3])
        .Transpose(perm=[1, 0, 2])
    ),
    "a mask for each head": lambda x, n: (
        x.Unsqueeze([2]).Reshape([n * 2, 1, 3]).Reshape([n, 2, 1, 3]) + x.Unsqueeze([3])
    ),
    "Expand of samples": lambda x, n: x.Unsqueeze([1]).Expand([n, 2, 2, 3]),
    "Expand of a constant": lambda x, n: mk.op.Concat(
        x, x.graph.op.Expand(weight(1, 1, 3), [n, 1, 3]), axis=1
    ),
    "Tile of a constant": lambda x, n: mk.op.Concat(
        x, x.graph.op.Tile(weight(1, 1, 3), [n, 2, 1]), axis=1
    ),
    "ConstantOfShape": lambda x, n: mk.op.Concat(x, x.graph.op.ConstantOfShape([n, 2, 1]), axis=2),
    "zeros alone": lambda x, n: x.Shape().ConstantOfShape(),
    "a folded addend": lambda x, n: x + rows_of(n, 2, 3),
    "Resize": lambda x, n: x.Unsqueeze([1]).Resize(sizes=[n, 1, 4, 6]),
    "AffineGrid": lambda x, n: x.AffineGrid([n, 1, 2, 2]),
    "Slice": lambda x, n: x.Slice([0, 1], [n, 2]),
    "Squeeze of all": lambda x, n: (x.ReduceMax([1]).Squeeze() @ weight(3, 2)).Softmax(),
    "Flatten": lambda x, n: x.Flatten(axis=2),
    "Einsum": lambda x, n: mk.op.Einsum(x, rows_of(n, 3, 2), equation="bij,bjk->bik"),
    "GatherElements": lambda x, n: x.GatherElements(np.ones((n, 1, 3), np.int64), axis=1),
    "a row of each sample": lambda x, n: x.Reshape([n * 2, 3]).Gather(
        x.ReduceSum([2], keepdims=0).ArgMax(axis=1, keepdims=0) + np.arange(n) * 2
    ),
    "ScatterND": scatter,
    "a sequence": lambda x, n: x.SplitToSequence(axis=1).ConcatFromSequence(axis=2).Reshape([n, 6]),
    "a loop": lambda x, n: mk.scan(
        lambda state, row: ((state + row).Reshape([n, 3]).Tanh(), state),
        np.zeros((n, 3), np.float32),
        x.Transpose(perm=[1, 0, 2]),
    )[0],
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_what_holds_the_batch(name, batch):
    assert_freed(lambda n: mk.trace(lambda x: CASES[name](x, n), mk.float32[n, 2, 3]), batch)


@pytest.mark.parametrize("batch", [1, 2])
def test_other_sizes_may_be_free(batch):
    def make(n):
        def forward(x):
            target = mk.op.Concat([n], x.Shape(start=1, end=2), [2, 3], axis=0)
            return x.Reshape(target).Transpose(perm=[0, 2, 1, 3]).Reshape([n * 2, -1, 3])

        return mk.trace(forward, mk.float32[n, "S", 6])

    assert_freed(make, batch)


@pytest.mark.parametrize("batch", [1, 2])
def test_recurrent_states_and_a_batch_that_is_not_first(batch):
    def make(n):
        def forward(x, h):
            cell = np.zeros((1, n, 2), np.float32)
            y = x.LSTM(weight(1, 8, 3), weight(1, 8, 2), None, None, h, cell, hidden_size=2)
            return y.Squeeze([1])

        return mk.trace(forward, mk.float32[4, n, 3], mk.float32[1, n, 2])

    assert_freed(make, batch, axis=1, output_axis=1)
    with pytest.warns(UserWarning, match="the batch is axis 1"):
        assert_freed(make, batch, output_axis=1)
    with pytest.raises(mk.VerificationError, match="LSTM"):
        mk.with_batch(make(batch), axis=0)


@pytest.mark.parametrize("batch", [1, 2])
def test_bodies_and_functions(batch):
    def make(n):
        return parse(
            f"""(float[{n},6] x) => (float[{n},6] y) <int64 k = {{2}}, bool c = {{1}}> {{
            z = Constant <value = float[{n},6] {{{",".join(["1"] * 6 * n)}}}> ()
            y = Loop(k, c, z) <body = b (int64 i, bool go, float[{n},6] s)
                => (bool on, float[{n},6] t) {{
                on = Identity(go) odd = Cast <to = 9> (i)
                t = If(odd) <then_branch = p () => (float[{n},6] u) {{ u = local.Mix(s, x) }},
                    else_branch = q () => (float[{n},6] v) {{ v = Neg(z) }}> }}> }}
            FUNCTION Mix (a, b) => (d) {{
                to = Constant <value_ints = [{n}, 6]> () e = Add(a, b) d = Reshape(e, to) }}"""
        )

    assert_freed(make, batch)


def test_inputs_without_the_batch_are_shared():
    def make(n):
        types = mk.float32[n, 2], mk.float32[2, 3]
        return mk.trace(lambda x, w: (x @ w).Reshape([n, 3, 1]), *types)

    assert assert_freed(make, 1).inputs["w"] == mk.float32[2, 3]
    assert assert_freed(make, 2, axis={"x": 0}).inputs["w"] == mk.float32[2, 3]


def test_a_batch_that_is_only_declared_free():
    model = parse("(float[B,2,3] x) => (float[B,6] y) <int64[2] s = {2, 6}> { y = Reshape(x, s) }")
    assert mk.with_batch(model).run({"x": weight(5, 2, 3)})["y"].shape == (5, 6)
    free = mk.trace(lambda x: x.Reshape(x.Shape()).Relu(), mk.float32["B", "S"])
    assert operators(mk.with_batch(free)) == operators(free)


def test_samples_are_not_interleaved_in_an_output():
    with pytest.raises(mk.VerificationError, match=r"Tile node.*interleave"):
        mk.with_batch(mk.trace(lambda x: x.Tile([2, 1]), mk.float32[1, 3]))


def test_a_node_that_nothing_reads_is_dropped():
    model = parse("(float[1,3] x) => (float[1,3] y) { m = ReduceMax(x) n = Neg(m) y = Abs(x) }")
    assert operators(mk.with_batch(model)) == "Abs"


def test_another_fixed_size():
    assert list(mk.with_batch(vision_transformer(1), 4).outputs.values()) == [mk.float32[4, 2]]


def test_each_sample_draws_its_own_numbers():
    model = parse(
        "(float[1,4] x) => (float[1,4] y) { r = RandomNormal <shape = [1, 4]> () y = Add(x, r) }"
    )
    y = mk.with_batch(model).run({"x": np.zeros((3, 4), np.float32)})["y"]
    assert len(np.unique(y)) == 12


@pytest.mark.parametrize(
    ("batch", "node"),
    [
        (1, "ReduceMean <axes = [0]> (r)"),
        (1, "Softmax <axis = 0> (r)"),
        (1, "Gemm <transB = 1> (r, r)"),
        (1, "NonZero(r)"),
        (2, "ReduceMax(r)"),
        (2, "CumSum(r, zero)"),
        (2, "Gather(r, swap)"),
        (2, "Add(r, column)"),
        (2, "Reshape(r, across)"),
        (2, "Pad(r, shift)"),
        (2, "Pow(r, counts)"),
    ],
)
def test_a_node_that_mixes_the_samples_is_named(batch, node):
    model = parse(
        f"""(float[{batch},3] x) => (y) <int64 zero = {{0}}, int64[2] swap = {{1, 0}},
        float[2,1] column = {{1, 2}}, int64[2] across = {{3, 2}}, int64[4] shift = {{1, 0, -1, 0}},
        int64[2,1] counts = {{1, 2}}> {{ r = Abs(x) [culprit] m = {node} y = Identity(m) }}""",
        17,
    ).infer_types()
    with pytest.raises(mk.VerificationError, match="node 'culprit'"):
        mk.with_batch(model)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        ("S", {}, "already names another dimension"),
        (0, {}, "from 1 up"),
        (1.5, {}, "a name or an int"),
        ("N", {"axis": 2}, "has no axis 2"),
        ("N", {"axis": {"xx": 0}}, "no input 'xx'"),
        ("N", {"inputs": [{"x": [[1.0]]}, {"x": [[1.0, 2.0]]}]}, "same names and shapes"),
        ("N", {"inputs": [{}]}, "'x'"),
    ],
)
def test_mistakes(size, options, message):
    with pytest.raises(mk.ModelkitError, match=message):
        mk.with_batch(parse("(float[1,S] x) => (float[1,S] y) { y = Relu(x) }"), size, **options)


@pytest.mark.download
def test_minilm(minilm_path):
    model = mk.load(minilm_path)
    free = mk.with_batch(mk.simplify(model.with_dims(batch_size=1, sequence_length=6)))
    ids = np.random.default_rng(0).integers(1000, 20_000, (3, 6))
    feeds = {
        "input_ids": ids,
        "attention_mask": np.tri(3, 6, 3, np.int64),
        "token_type_ids": ids % 2,
    }
    np.testing.assert_allclose(on_runtime(free, feeds)[0], on_runtime(model, feeds)[0], atol=1e-4)


def test_a_free_batch_whose_results_depend_on_its_size_is_refused():
    model = mk.trace(lambda x: x / x.Shape(end=1).Cast(to=mk.float32), mk.float32["N", 4])
    with pytest.raises(mk.VerificationError, match="runs at other batch sizes already"):
        mk.with_batch(model, "N")


def test_a_free_batch_whose_shapes_depend_on_its_size_is_refused():
    model = mk.trace(lambda x: x.Reshape([1, -1]), mk.float32["B", 2, 3])
    with pytest.raises(mk.VerificationError, match="runs at other batch sizes already"):
        mk.with_batch(model)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("layers", [1, 2, 3])
def test_a_stacked_cache(batch, layers):
    def make(n):
        def forward(x, past):
            new = mk.op.Concat(*[x.Reshape([1, n, 2, 1, 2])] * layers, axis=0)
            present = mk.op.Concat(past, new, axis=3)
            return present.Gather(0).ReduceMean([2]), present

        return mk.trace(forward, mk.float32[n, 4], mk.float32[layers, n, 2, "P", 2])

    assert assert_freed(make, batch).inputs["past"].shape[:2] == (layers, "N")


def test_no_input_is_shared_for_the_sake_of_another_axis():
    def make(n):
        def forward(x, a, b):
            return x + b.Gather(0), a + b

        return mk.trace(forward, mk.float32[n, 4], mk.float32[1, n, 4], mk.float32[1, n, 4])

    assert_freed(make, 1)


@pytest.mark.filterwarnings("error")
def test_a_scale_and_a_flag_stay_shared():
    def forward(x, scale, gains, flag):
        return mk.cond(flag, lambda: x * scale, lambda: x * gains)

    types = mk.float32[1, 3, 2, 2], mk.float32[1], mk.float32[3, 1, 1], mk.bool_[1]
    free = mk.with_batch(mk.trace(forward, *types))
    assert list(free.inputs.values()) == [mk.float32["N", 3, 2, 2], *types[1:]]


def test_a_shared_input_that_looks_like_samples_is_named():
    model = mk.trace(lambda x, y: x + y.ReduceMax(keepdims=0), mk.float32[1, 3], mk.float32[1, 3])
    with pytest.warns(UserWarning, match="'y' cannot have the batch"):
        assert mk.with_batch(model).inputs["y"] == mk.float32[1, 3]


def test_an_input_is_repeated_for_each_sample_only_when_asked():
    types = mk.float32[1, 3], mk.float32[2, 1, 3]
    model = mk.trace(lambda x, y: x + y.CumSum(1).Gather(0), *types)
    with pytest.raises(mk.VerificationError, match="'y' cannot have it"):
        mk.with_batch(model)
    assert mk.with_batch(model, axis={"x": 0}).inputs["y"] == types[1]


@pytest.mark.parametrize(
    ("type", "given"),
    [
        (mk.float32[1, 1], [{"x": [[1, 2]], "y": [[3]]}]),
        (mk.float32[1, 1], [{"x": [[n, 2]], "y": [[3]]} for n in range(4)]),
        (mk.bool_[1, 1], None),
    ],
)
def test_the_check_varies_every_input(type, given):
    def forward(x, y):
        # All samples get the last one's y, which only differing values show.
        return x + y.Slice([-1], [2**40], [0]).Cast(to=mk.float32)

    model = mk.trace(forward, mk.float32[1, "S"], type)
    with pytest.raises(mk.VerificationError, match="Slice node"):
        mk.with_batch(model, axis={"x": 0, "y": 0}, inputs=given)


def test_copies_of_one_sample_are_no_check():
    model = mk.trace(lambda i: mk.op.Gather(weight(4, 2), i - 1000), mk.int64[1, 1])
    with pytest.raises(mk.VerificationError, match=r"same 'i'.*give inputs that differ"):
        mk.with_batch(model, inputs=[{"i": [[1001]]}])
    free = mk.with_batch(model, inputs=[{"i": [[1001]]}, {"i": [[1002]]}])
    assert free.inputs["i"] == mk.int64["N", 1]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("shape", "node"),
    [
        ("", "Gather(x, i)"),
        (",2", "GatherND(x, i)"),
        (",1", "ScatterND(x, i, x)"),
    ],
)
@pytest.mark.parametrize("axis", [None, {"x": 0}])
def test_fed_indices_into_the_batch_are_refused(batch, shape, node, axis):
    model = parse(f"(float[{batch},3] x, int64[{batch}{shape}] i) => (y) {{ y = {node} }}")
    model = model.infer_types()
    own = np.arange(batch).repeat(int(shape[1:] or 1)).reshape(model.inputs["i"].shape)
    with pytest.raises(mk.VerificationError, match="by fed indices"):
        mk.with_batch(model, axis=axis, inputs=[{"x": weight(batch, 3), "i": own}])


def test_indices_with_a_default_are_fed_too():
    model = parse("(float[2,3] x, int64[2] i = {0, 1}) => (float[2,3] y) { y = Gather(x, i) }")
    with pytest.raises(mk.VerificationError, match="by fed indices"):
        mk.with_batch(model)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rows_that_differ_by_rounding_are_equal(dtype):
    def make(steps):
        rows = np.array([[1, 2], [1 + steps * np.finfo(dtype).eps, 2]], dtype)
        return mk.trace(lambda x: x * rows, np.ones((2, 2), dtype))

    [y] = mk.with_batch(make(1)).run({"x": np.ones((3, 2), dtype)}).values()
    assert y.tolist() == [[1, 2]] * 3
    with pytest.raises(mk.VerificationError, match="treats the samples differently"):
        mk.with_batch(make(200))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("length", [3, "S"])
def test_sizes_that_are_outputs_are_true(batch, length):
    def make(n):
        def forward(x):
            shape = x.Shape(name="measure")
            y = x.Reshape([n, -1, 1]).Reshape(shape)
            count = shape.Gather(0).Cast(to=mk.float32)
            return y, shape, y.Size(), count, shape.Gather(1), shape[:1].ConstantOfShape()

        return mk.trace(forward, mk.float32[n, length])

    assert_freed(make, batch)


def test_a_size_that_leaves_a_body_is_refused():
    def forward(x, flag):
        return mk.cond(flag, lambda: x.Shape(), lambda: x.Shape() * 2)

    with pytest.raises(mk.VerificationError, match="would give the old batch size"):
        mk.with_batch(mk.trace(forward, mk.float32[1, "S"], mk.bool_[()]))


def patch_layers(n):
    """The batch is merged with patches, beside an axis of 1 that it could as well move to."""

    def forward(x):
        tokens = x.Reshape([n * 4, 1, 8])
        for _ in range(3):
            q, k, v = (
                (tokens @ weight(8, 8) * factor).Reshape([n * 4, 1, 2, 4]).Transpose(perm=order)
                for factor, order in ((1, [0, 2, 1, 3]), (2, [0, 2, 3, 1]), (3, [0, 2, 1, 3]))
            )
            mixed = ((q @ k).Softmax() @ v).Transpose(perm=[0, 2, 1, 3])
            tokens = (tokens + mixed.Reshape([n * 4, 1, 8])).Tanh()
        return tokens.Softmax(axis=1).Reshape([n, 32])

    return mk.trace(forward, mk.float32[n, 32])


def test_the_search_goes_back_past_other_choices():
    assert_freed(patch_layers, 1)


def test_a_search_that_gives_up_says_so(monkeypatch):
    monkeypatch.setattr("modelkit.passes.batch.propagation._PATIENCE", 1)
    with pytest.raises(mk.VerificationError, match="gave up"):
        mk.with_batch(patch_layers(1))


@pytest.mark.parametrize("rows", [5, 6, 100])
def test_constants_suggest_the_size_inside_a_free_batch(rows):
    model = mk.trace(lambda x: x.Reshape([rows * 2, 3]), mk.float32["B", 2, 3])
    [y] = mk.with_batch(model).run({"x": weight(7, 2, 3)}).values()
    assert y.shape == (14, 3)


def test_a_size_that_nothing_suggests_needs_inputs():
    model = mk.trace(lambda x: x.Reshape([1009, 3]), mk.float32["B", 3])
    with pytest.raises(mk.RunError, match="give inputs"):
        mk.with_batch(model)
    assert mk.with_batch(model, inputs=[{"x": weight(1009, 3)}]).inputs["x"].shape == ("N", 3)


def test_a_state_that_was_left_at_the_size_inside_a_free_batch():
    def forward(x, h):
        return mk.op.Concat(x, h.Gather(0), axis=1)

    free = mk.with_batch(mk.trace(forward, mk.float32["B", 3], mk.float32[2, 1, 3]))
    assert free.inputs["h"] == mk.float32[2, "N", 3]


def test_an_axis_of_one_is_the_batch_where_the_first_is_refused():
    model = mk.trace(lambda x: x.CumSum(0), mk.float32[5, 1, 2, 2])
    with pytest.warns(UserWarning, match="the batch is axis 1"):
        assert mk.with_batch(model).inputs["x"] == mk.float32[5, "N", 2, 2]


def test_given_feeds_must_have_a_sample():
    with pytest.raises(mk.BuildError, match="no samples of 'x'"):
        mk.with_batch(mk.trace(lambda x: x + 1, mk.float32["B", 2]), inputs=[{"x": weight(0, 2)}])


def test_samples_that_are_written_into_a_shared_table():
    model = mk.parse("""g (float[1,2] x) => (float[1,3] y)
        <float[1,3] table = {1, 2, 3}, int64[1,2,2] at = {0, 0, 0, 2}>
        { y = ScatterND(table, at, x) }""")
    assert mk.with_batch(model).run({"x": [[4, 5], [6, 7]]})["y"].tolist() == [[4, 2, 5], [6, 2, 7]]
