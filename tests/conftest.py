import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def _download(repository, filename):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, filename)


@pytest.fixture(scope="session")
def minilm_path():
    return _download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture(scope="session")
def minilm_int8_path():
    return _download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


@pytest.fixture(scope="session")
def piper_path():
    return _download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
