"""`mk.text.format` keeps the model and every comment, and agrees with the printer."""

import random
import textwrap

import pytest

import modelkit as mk
from modelkit.text import format, parse_model, to_text
from tests.support.engine import case_data
from tests.support.node_cases import node_cases
from tests.support.roundtrip_cases import CASES
from tests.support.text import comment_numbers, sample_texts, token_spans, with_comments


def assert_formats_soundly(text, count):
    formatted = format(text)
    assert parse_model(formatted).SerializeToString() == parse_model(text).SerializeToString()
    assert comment_numbers(formatted) == list(range(count))
    assert format(formatted) == formatted


@pytest.mark.parametrize("chance", [0, 0.02, 0.1, 0.4, 1])
def test_comments_in_any_place_stay_in_order(chance):
    generator = random.Random(chance)
    for text in sample_texts() * (6 if 0 < chance < 1 else 1):
        assert_formats_soundly(*with_comments(text, generator, chance))


def test_a_sample_of_the_node_cases():
    generator = random.Random(0)
    for case in list(node_cases().values())[::20]:
        text = to_text(case_data(case)[0])
        assert format(text) == text
        assert_formats_soundly(*with_comments(text, generator, 0.1))


def test_printed_text_is_formatted_and_spacing_does_not_matter():
    for model in [build() for name, build in CASES.items() if name != "names_not_utf8"]:
        text = to_text(model)
        assert format(text) == text
        assert format("\n".join(text[start:end] for start, end in token_spans(text))) == text


def test_a_file_as_a_person_writes_it():
    written = """

        # A licence.


        <ir_version:10,opset_import:["":21]> # versions

        main( float[N, 2] x , # a batch
           bool c)=>(float[N,2] y,)
        <float[2,2] w={1,0, # first row
                       .0,1e0},
         # float[2] old = {1, 2},

         float b = {+.50}>
        { # the body

              # Layer one.
            t=Gemm<alpha=1.50>(x,w)   # trailing



            u = Concat(t, # left
               t) <axis=01>
            y = If(c) <then_branch=a()=>(r){r=Neg(u)# negated
            }, else_branch=b=>(r){r=Abs(u)}>
            # y = Relu(u)

        }
        #> c = bool {1}

        #> c = bool {0}
        <domain:"my">
        # Doubles.
        F(a)=>(b){b=Add(a,a)}"""
    assert format(written) == textwrap.dedent("""\
        # A licence.

        <ir_version: 10, opset_import: ["" : 21]>  # versions

        main (
          float[N,2] x,  # a batch
          bool c
        ) => (float[N,2] y) <
          float[2,2] w = {
            1, 0,  # first row
            .0, 1e0
          },
          # float[2] old = {1, 2},

          float b = {+.50}
        > {  # the body
          # Layer one.
          t = Gemm(x, w) <alpha = 1.50>  # trailing

          u = Concat(
            t,  # left
            t
          ) <axis = 01>
          y = If(c) <
            then_branch = a () => (r) {
              r = Neg(u)  # negated
            },
            else_branch = b () => (r) {
              r = Abs(u)
            }
          >
          # y = Relu(u)
        }

        #> c = bool {1}

        #> c = bool {0}
        <domain: "my">
        # Doubles.
        F (a) => (b) {
          b = Add(a, a)
        }
        """)


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_line_endings_and_a_byte_order_mark_do_not_matter(ending):
    text = 'g () => (y) { # c\n\n y = Op() <a = "two\nlines">\n} # end'
    assert format("\ufeff" + text.replace("\n", ending)) == format(text) == format(text + "\n")


def test_text_that_does_not_parse_is_refused():
    with pytest.raises(mk.ParseError, match="out of range"):
        format("g () => () <int8 w = {300}> {}")
