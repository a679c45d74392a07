"""The runtimes that a traced model is tested on."""

import os

ENGINE_ONLY = bool(os.environ.get("ENGINE_ONLY"))
"""Set for a Python that onnxruntime has no build for yet."""


def runners(model, on_onnxruntime=True):
    """A function of the feeds for the engine, and one for onnxruntime with its optimizations."""
    runs = [lambda feeds: list(model.run(feeds).values())]
    if on_onnxruntime and not ENGINE_ONLY:
        import onnxruntime

        options, quiet = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
        options.log_severity_level = quiet.log_severity_level = 4
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model.to_bytes(), options)
        runs.append(lambda feeds: session.run(None, feeds, quiet))
    return runs
