import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import modelkit as mk
from modelkit.ort import process
from modelkit.verification.peers import Loaded, Onnxruntime
from tests.support.verifying import CHAIN, ENDLESS

ONES = {"x": np.ones((2, 3), np.float32)}


def test_one_process_serves_every_load():
    Loaded(mk.parse(CHAIN))
    first = process.shared_process()
    with pytest.raises(mk.ModelkitError, match="Nonesuch"):
        Loaded(mk.parse(CHAIN.replace("Erf", "Nonesuch")))
    assert process.shared_process() is first


def test_a_hang_is_an_error_and_other_models_carry_on():
    sound = Loaded(mk.parse(CHAIN))
    before = sound(ONES)["y"]
    endless = Loaded(mk.parse(ENDLESS))
    endless._timeout = 0.2
    with pytest.raises(process.PeerTimeoutError, match=r"stopped after 0\.2 seconds"):
        endless({"x": np.float32(1)})
    np.testing.assert_array_equal(sound(ONES)["y"], before)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_crash_is_a_finding():
    class Fatal(str):
        def __reduce__(self):
            return os.abort, ()

    settings = Onnxruntime(providers=[Fatal("CPUExecutionProvider")])
    with pytest.raises(mk.VerificationError, match=r"cannot load the model: it crashed \(SIGABRT"):
        mk.verify(mk.parse(CHAIN), settings)
    assert mk.verify(mk.parse(CHAIN)).passed


def test_threads_share_the_process():
    loaded = Loaded(mk.parse("g (float x) => (float y) { y = Neg(x) }"))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: loaded({"x": np.float32(x)})["y"], range(40))
    assert list(results) == list(range(0, -40, -1))


def test_a_script_needs_no_main_guard_and_ends_quietly(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"import modelkit as mk\nprint(mk.verify(mk.parse({CHAIN!r})).passed)")
    command = [sys.executable, "-W", "error::ResourceWarning", script]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_options_reach_onnxruntime(tmp_path):
    options = {"optimized_model_filepath": str(tmp_path / "o.onnx"), "intra_op_num_threads": "1"}
    options["graph_optimization_level"] = "ORT_ENABLE_BASIC"
    assert mk.verify(mk.parse(CHAIN), Onnxruntime(options=options)).passed
    assert list(mk.load(tmp_path / "o.onnx").outputs) == ["y"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"providers": ["Abacus"]}, "no provider 'Abacus' here, only .*CPUExecutionProvider"),
        ({"options": {"intra_op_threads": 1}}, "did you mean intra_op_num_threads"),
        ({"options": {"graph_optimization_level": "some"}}, "one of ORT_DISABLE_ALL"),
        ({"options": {"intra_op_num_threads": "many"}}, "a valid int"),
        ({"options": 3}, "options is a dict"),
        ({"timeout": 0}, "above 0"),
    ],
)
def test_wrong_settings_are_refused(settings, words):
    with pytest.raises(mk.BuildError, match=words):
        Onnxruntime(**settings)


def test_other_kinds_of_output_beside_bfloat16():
    model = mk.parse("""g (bfloat16[2] x, float[1,2] z)
    => (bfloat16[2] y, seq(float[1,2]) s, string[1] t, seq(map(int64, float)) m) {
        y = Identity(x)  s = SequenceConstruct(z)  t = Constant<value_strings = ["a"]>()
        m = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(z)
    }""")
    assert mk.verify(model).passed


@pytest.mark.parametrize("type", ["seq(float[2])", "string[2]", "map(int64, float)"])
def test_an_input_that_cannot_be_fed_beside_a_bfloat16_output(type):
    model = mk.parse(f"g (bfloat16[2] x, {type} s) => (bfloat16[2] y) {{ y = Identity(x) }}")
    with pytest.raises(mk.RunError, match=r"gives 'y', a tensor\(bfloat16\), only .* 's' is not"):
        mk.verify(model)
