"""Fitted scikit-learn estimators trace as they are, with a free batch."""

import numpy as np
import pytest
from sklearn import (
    compose,
    decomposition,
    discriminant_analysis,
    ensemble,
    gaussian_process,
    impute,
    kernel_ridge,
    linear_model,
    mixture,
    naive_bayes,
    neural_network,
    preprocessing,
)
from sklearn.pipeline import make_pipeline, make_union

import modelkit as mk
from tests.support.scripts import assert_fails, check

rng = np.random.default_rng(0)
X = np.column_stack([rng.normal(size=(60, 3)), rng.integers(0, 3, 60)])
Y = (X[:, 0] > 0).astype(int) + (X[:, 1] > 0)
COLUMNS = compose.make_column_transformer(
    (preprocessing.RobustScaler(), [0, 1, 2]),
    (preprocessing.OneHotEncoder(sparse_output=False), [3]),
)

ESTIMATORS = [
    (preprocessing.MinMaxScaler(clip=True), "transform"),
    (preprocessing.PowerTransformer(), "transform"),
    (preprocessing.QuantileTransformer(n_quantiles=10), "transform"),
    (decomposition.KernelPCA(2, kernel="rbf"), "transform"),
    (naive_bayes.GaussianNB(), "predict_proba"),
    (discriminant_analysis.QuadraticDiscriminantAnalysis(), "predict_proba"),
    (neural_network.MLPClassifier(hidden_layer_sizes=5, max_iter=5, random_state=0), "predict"),
    (kernel_ridge.KernelRidge(kernel="rbf"), "predict"),
    (gaussian_process.GaussianProcessRegressor(), "predict"),
    (mixture.GaussianMixture(2, random_state=0), "predict_proba"),
    (make_pipeline(preprocessing.PolynomialFeatures(), linear_model.Ridge()), "predict"),
    (make_pipeline(COLUMNS, linear_model.LogisticRegression()), "predict_proba"),
    (make_union(decomposition.PCA(2), preprocessing.Normalizer()), "transform"),
]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("estimator", "method"), ESTIMATORS, ids=lambda x: str(x)[:20])
def test_an_estimator_agrees(estimator, method):
    check(getattr(estimator.fit(X, Y), method), X[:9], X[:1])


def test_labels_may_be_strings_and_features_may_be_missing():
    gaps = np.where(rng.random(X.shape) < 0.2, np.nan, X)
    pipeline = make_pipeline(impute.SimpleImputer(), linear_model.LogisticRegression())
    check(pipeline.fit(gaps, np.array(["a", "b", "c"])[Y]).predict, gaps[:9])


def test_the_checks_of_the_input_are_guards():
    model = check(linear_model.Ridge().fit(X, Y).predict, X[:2])
    assert_fails(model, X[:0], match="Found array with")
    assert_fails(model, X[:1] * np.nan, match="contains NaN")


def test_a_forest_is_refused_by_name_with_a_recipe():
    forest = ensemble.RandomForestRegressor(3, random_state=0)
    pipeline = make_pipeline(preprocessing.StandardScaler(), forest).fit(X, Y)
    with pytest.raises(mk.BuildError, match=r"^RandomForestRegressor cannot.*skl2onnx.*mk.inline"):
        mk.trace(pipeline.predict, mk.float64["N", 4])
