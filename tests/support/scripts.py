"""Comparing a traced script with the Python that it came from."""

import numpy as np
import onnxruntime

from modelkit.builder.trees import leaves


def assert_agrees(model, function, examples, *, on_onnxruntime=True):
    model.check()
    runs = [lambda feeds: list(model.run(feeds).values())]
    if on_onnxruntime:
        session = onnxruntime.InferenceSession(model.to_bytes())
        runs.append(lambda feeds: session.run(None, feeds))
    for arguments in examples:
        expected = leaves(function(*(argument.copy() for argument in arguments)))
        for run in runs:
            results = run(dict(zip(model.inputs, arguments, strict=True)))
            for result, wanted in zip(results, expected, strict=True):
                assert result.shape == np.shape(wanted), arguments
                np.testing.assert_allclose(result, wanted, 1e-5, 1e-6, err_msg=str(arguments))
