"""Turn a fitted scikit-learn pipeline into a model, by tracing scikit-learn's own code.

Output:

    {'x': double[N,4]} {'label': int64[N], 'probabilities': double[N,3]}
    as in scikit-learn: True
"""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when it is imported.

import numpy as np
import sklearn
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils._array_api import move_estimator_to

import modelkit as mk

data, labels = load_iris(return_X_y=True)
pipeline = make_pipeline(StandardScaler(), PCA(3), LogisticRegression()).fit(data, labels)


def classify(x: mk.Value) -> dict[str, mk.Value]:
    moved = move_estimator_to(pipeline, mk.xp, x.device)  # The fitted arrays become constants.
    return {"label": moved.predict(x), "probabilities": moved.predict_proba(x)}


with sklearn.config_context(array_api_dispatch=True, assume_finite=True):
    model = mk.trace(classify, mk.float64["N", 4], promote=True, assume={"N": (1, None)})

print(model.inputs, model.outputs)
probabilities = model.run({"x": data})["probabilities"]
print("as in scikit-learn:", np.allclose(probabilities, pipeline.predict_proba(data)))
