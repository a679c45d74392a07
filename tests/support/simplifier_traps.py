"""Valid models whose results a careless simplifier changes: text for `parse`, and feeds."""

import numpy as np

from tests.support.rewriting import floats

SPECIAL = floats(-0.0, np.nan, -np.inf)
MAX = 2**63 - 1


def ones(*shape):
    return np.ones(shape, np.float32)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


TRAPS = {
    "cast_through_integers": (
        "(float[3] x) => (float[3] y) { a = Cast<to=6>(x) y = Cast<to=1>(a) }",
        {"x": floats(1.5, -2.7, 0.2)},
    ),
    "cast_through_half": (
        "(float[2] x) => (float[2] y) { a = Cast<to=10>(x) y = Cast<to=1>(a) }",
        {"x": floats(1.0001, 1e6)},
    ),
    "cast_through_double": (
        "(int64[1] x) => (int64[1] y) { a = Cast<to=11>(x) y = Cast<to=7>(a) }",
        {"x": np.array([2**53 + 1])},
    ),
    "cast_through_unsigned": (
        "(int8[1] x) => (int64[1] y) { a = Cast<to=12>(x) y = Cast<to=7>(a) }",
        {"x": np.array([-1], np.int8)},
    ),
    "add_tiny": (
        "(float[3] x) => (float[3] y) <float e = {1e-9}> { a = Add(x, e) y = Log(a) }",
        {"x": floats(0, 1, 2)},
    ),
    "add_zero_broadcasts": (
        "(float[N] x) => (float[?,?] y) <float[2,1] z = {0,0}> { a = Add(x, z) y = Relu(a) }",
        {"x": floats(1, 2, 3)},
    ),
    "times_one_broadcasts": (
        "(float[N] x) => (float[?] y) <float[3] k = {1,1,1}> { a = Mul(x, k) y = Relu(a) }",
        {"x": floats(2)},
    ),
    "add_zero_clears_a_sign": (
        """(float[3] x) => (float[3] y) <float z = {0}> {
          a = Add(x, z) b = Neg(a) y = Reciprocal(b) }""",
        {"x": SPECIAL},
    ),
    "two_zeros": (
        """(float[1] x) => (float[1] y, float[1] z) <float p = {0.0}, float m = {-0.0}> {
          a = Neg(p) b = Neg(m) y = Div(x, a) z = Div(x, b) }""",
        {"x": floats(1)},
    ),
    "times_zero": (
        "(float[3] x) => (float[3] y) <float z = {0}> { a = Mul(x, z) b = Sub(x,x) y = Add(a, b) }",
        {"x": SPECIAL},
    ),
    "input_default": (
        "(float[2] x, float[2] w) => (float[2] y) <float[2] w = {1,2}> { a = Neg(w) y = Add(x,a) }",
        {"x": floats(1, 2), "w": floats(5, 6)},
    ),
    "default_equals_a_weight": (
        """(float[1] x, float[1] w) => (float[1] y) <float[1] v = {2}, float[1] w = {2}> {
          a = Mul(x, v) y = Add(a, w) }""",
        {"x": floats(1), "w": floats(5)},
    ),
    "default_shape": (
        "(float[6] x, int64[1] s) => (float[?] y) <int64[1] s = {1}> { y = Tile(x, s) }",
        {"x": counting(6), "s": np.array([2])},
    ),
    "two_randoms": (
        """(float[50] x) => (bool y) <float z = {0}> {
          a = RandomUniformLike(x) b = RandomUniformLike(x) d = Sub(a, b)
          s = ReduceL1<keepdims=0>(d) y = Greater(s, z) }""",
        {"x": ones(50)},
    ),
    "two_randoms_in_a_function": (
        """(float[50] x) => (bool y) <float z = {0}> {
          a = local.Draw() b = local.Draw() d = Sub(a, b)
          s = ReduceL1<keepdims=0>(d) y = Greater(s, z) }
        FUNCTION Draw () => (r) { r = RandomUniform<shape=[50]>() }""",
        {"x": ones(50)},
    ),
    "dropout_in_training": (
        """(float[200] x) => (bool y) <float z = {0}, float r = {0.5}, bool t = {1}> {
          a = Dropout(x, r, t) b = Dropout(x, r, t) d = Sub(a, b)
          s = ReduceL1<keepdims=0>(d) y = Greater(s, z) }""",
        {"x": ones(200)},
    ),
    "dropout_mask": (
        "(float[2] x) => (float[2] y, bool[2] m) { y, m = Dropout(x) }",
        {"x": floats(1, 2)},
    ),
    "reshape_copies_a_size": (
        """(float[N,6] x) => (float[?,?] y) <int64[3] s = {-1,2,3}, int64[2] t = {0,-1}> {
          a = Reshape(x, s) y = Reshape(a, t) }""",
        {"x": counting(4, 6)},
    ),
    "reshape_copies_another_size": (
        """(float[N,6] x) => (float[?,?] y) <int64[2] s = {-1,3}, int64[2] t = {0,-1}> {
          a = Reshape(x, s) y = Reshape(a, t) }""",
        {"x": counting(4, 6)},
    ),
    "reshape_of_an_empty_batch": (
        """(float[N,M,2] x) => (float[?,?] y) <int64[1] two = {2}> {
          n = Shape<end=1>(x) m = Shape<start=1, end=2>(x) k = Mul(m, two)
          t = Concat<axis=0>(n, k) y = Reshape(x, t) }""",
        {"x": ones(0, 3, 2)},
    ),
    "reshape_allows_zero": (
        """(float[3,N] x) => (float[?,?] y) <int64[1] zero = {0}> {
          n = Shape<start=1>(x) t = Concat<axis=0>(zero, n) y = Reshape<allowzero=1>(x, t) }""",
        {"x": ones(3, 0)},
    ),
    "a_computed_zero_copies_a_size": (
        """(float[N,M] x) => (float[?,?] y) <int64[2] s = {-1,1}> {
          a = Reshape(x, s) t = Shape(x) y = Reshape(a, t) }""",
        {"x": ones(0, 0)},
    ),
    "unnamed_sizes_differ": (
        """(float[?] a, float[?] b) => (float[?] y) { s = Shape(b) y = Expand(a, s) }""",
        {"a": ones(1), "b": ones(3)},
    ),
    "a_declaration_is_stale": (
        """(float[N,2] x) => (int64[2] y) <float[1,2] a> { a = Relu(x) y = Shape(a) }""",
        {"x": ones(3, 2)},
    ),
    "slice_twice": (
        """(float[N] x) => (float[?] y) <int64[1] s = {1}, int64[1] e = {100}> {
          a = Slice(x, s, e) y = Slice(a, s, e) }""",
        {"x": counting(200)},
    ),
    "slice_reverses": (
        f"""(float[N] x) => (float[N] y) <int64[1] m = {{-1}}, int64[1] e = {{{-MAX}}}> {{
          a = Slice(x, m, e, m, m) y = Relu(a) }}""",
        {"x": counting(3)},
    ),
    "runtimes_differ_on_a_slice": (
        f"""(float[3] x) => (float[?] y) <int64[1] m = {{-1}}, int64[1] e = {{{MAX}}}> {{
          a = Slice(x, m, e, m, m) y = Relu(a) }}""",
        {"x": counting(3)},
    ),
    "transpose_a_square": (
        "(float[N,N] x) => (float[N,N] y) { a = Transpose(x) y = Relu(a) }",
        {"x": counting(2, 2)},
    ),
    "pad_shifts": (
        "(float[3] x) => (float[3] y) <int64[2] p = {1,-1}> { y = Pad(x, p) }",
        {"x": floats(1, 2, 3)},
    ),
    "clip_twice": (
        """(float[3] x) => (float[3] y)
        <float a = {0}, float b = {1}, float c = {2}, float d = {3}> {
          t = Clip(x, a, b) y = Clip(t, c, d) }""",
        {"x": floats(-1, 0.5, 5)},
    ),
    "integers_divide": (
        "(int64[3] x) => (int64[3] y) <int64 a = {2}> { t = Div(x, a) y = Mul(t, a) }",
        {"x": np.array([1, 3, 5])},
    ),
    "integers_overflow": (
        """(int32[1] x) => (int32[1] y) <int32 a = {2147483647}, int32 b = {2}> {
          t = Mul(a, b) y = Add(x, t) }""",
        {"x": np.array([1], np.int32)},
    ),
    "branches_capture": (
        """(float[2] x, bool c) => (float[2] y) { a = Identity(x) n = Neg(x) m = Neg(x)
          y = If(c) <then_branch = t () => (float[2] r) { r = Add(a, m) },
                     else_branch = e () => (float[2] q) { q = Mul(a, n) }> }""",
        {"x": floats(1, 2), "c": np.array(True)},
    ),
    "branches_repeat_each_other": (
        """(float[2] x, bool c) => (float[2] y, float[2] z) {
          y = If(c) <then_branch = t () => (float[2] r) { n = Neg(x) r = Exp(n) },
                     else_branch = e () => (float[2] r) { n = Neg(x) r = Abs(n) }>
          z = Neg(x) }""",
        {"x": floats(1, 2), "c": np.array(False)},
    ),
    "state_grows": (
        """(float[1] x) => (int64[?,1] y) <int64 n = {3}> {
          last, y = Loop(n, "", x) <body = b (int64 i, bool c, float[?] s) =>
              (bool d, float[?] t, int64[1] k) {
            d = Identity(c) k = Shape(s) t = Concat<axis=0>(s, s) }> }""",
        {"x": floats(1)},
    ),
    "outputs_repeat": (
        """(float[2] x) => (float[2] y, float[2] z, float[2] w, float c, float d) <float k = {2}> {
          y = Neg(x) z = Neg(x) w = Identity(x) c = Identity(k) d = Abs(k) }""",
        {"x": floats(1, 2)},
    ),
    "outputs_are_given": (
        "(float[2] x) => (float[2] x, float v, float w) <float v = {2}, float w = {2}> {}",
        {"x": floats(1, 2)},
    ),
    "a_layer_is_read_twice": (
        """(float[1,1,2] x) => (float[1,1,2] y, float[1,1,2] c)
        <float[1,1,1] w = {2}, float[1] s = {3}> {
          c = Conv(x, w) y = BatchNormalization(c,s,s,s,s) }""",
        {"x": counting(1, 1, 2)},
    ),
    "a_bias_is_not_by_channel": (
        """(float[1,1,2] x) => (float[1,2,2] y) <float[2,1,1] w = {2,3}, float[2] b = {1,5}> {
          c = Conv(x, w) y = Add(c, b) }""",
        {"x": counting(1, 1, 2)},
    ),
    "a_scale_overflows_the_weights": (
        """(float[1,1] x) => (float[1,1] y) <float[1,1] w = {1e30}, float k = {1e30}> {
          c = Gemm(x, w) y = Mul(c, k) }""",
        {"x": floats([1e-30])},
    ),
    "a_function_is_called_at_two_sizes": (
        """(float[2] a, float[3] b) => (int64[1] y, int64[1] z) { y = local.F(a) z = local.F(b) }
        FUNCTION F (x) => (s) { i = Identity(x) s = Shape(i) }""",
        {"a": ones(2), "b": ones(3)},
    ),
    "a_function_refers_to_attributes": (
        """(float[1] x) => (float[1] y) { a = local.F<k=1.0>(x) y = local.F<k=2.0>(a) }
        FUNCTION F <k> (x) => (y) { c = Constant<value_float: float = @k>() y = Mul(x, c) }""",
        {"x": floats(3)},
    ),
}
