import numpy as np
import onnx
import pytest

from tests.support.engine import assert_same, run_onnxruntime, run_ours

pytestmark = pytest.mark.download


def test_minilm(minilm_path):
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 24))
    mask = (np.arange(24) < [[24], [15]]).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    model = onnx.load(minilm_path)
    assert_same(run_ours(model, feeds), run_onnxruntime(model, feeds), rtol=0, atol=2e-5)


def test_piper_without_noise(piper_path):
    feeds = {
        "input": np.random.default_rng(0).integers(1, 100, (1, 40)),
        "input_lengths": np.array([40]),
        "scales": np.array([0, 1, 0], np.float32),
    }
    model = onnx.load(piper_path)
    assert_same(run_ours(model, feeds), run_onnxruntime(model, feeds), rtol=0, atol=2e-4)
