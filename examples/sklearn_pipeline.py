"""Turn a fitted scikit-learn pipeline into a model, by tracing scikit-learn's own code."""

import numpy as np
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import modelkit as mk

data, labels = load_iris(return_X_y=True)
pipeline = make_pipeline(StandardScaler(), PCA(3), LogisticRegression()).fit(data, labels)


def classify(x: np.ndarray) -> dict[str, np.ndarray]:
    return {"label": pipeline.predict(x), "probabilities": pipeline.predict_proba(x)}


model = mk.trace(classify, mk.float64["N", 4])
print(model.inputs, model.outputs)
probabilities = model.run({"x": data})["probabilities"]
print("as in scikit-learn:", np.allclose(probabilities, pipeline.predict_proba(data)))

# Output:
# {'x': double[N,4]} {'label': int64[N], 'probabilities': double[N,3]}
# as in scikit-learn: True
