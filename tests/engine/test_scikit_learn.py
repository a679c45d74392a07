"""Pipelines converted by skl2onnx give what they give on onnxruntime."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import (
    DictionaryType,
    FloatTensorType,
    StringTensorType,
)
from sklearn import ensemble, linear_model, naive_bayes, neighbors, preprocessing, svm, tree
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

import modelkit as mk
from modelkit.protos.walk import copy_of
from tests.support.engine import assert_same, run_onnxruntime, run_ours, sample

pytestmark = pytest.mark.filterwarnings("ignore")

X, UNSEEN = sample([90, 5]), sample([40, 5], seed=1)
Y = X[:, 0] + np.sin(X[:, 1]) * X[:, 2]
LABELS = {
    "two": (Y > 0).astype(np.int64) * 3 + 2,
    "three": np.array(["low", "mid", "high"])[np.digitize(Y, [-1, 1])],
}


def assert_agree(model, x):
    undeclared = copy_of(model)  # The converter declares a false shape for RidgeClassifier.
    undeclared.graph.ClearField("output")
    mk.Model(undeclared).check()
    feeds = {model.graph.input[0].name: x}
    assert_same(run_ours(model, feeds), run_onnxruntime(model, feeds), rtol=1e-4, atol=1e-5)


def seeded(estimator):
    names = [name for name in estimator.get_params() if name.endswith("random_state")]
    return estimator.set_params(**dict.fromkeys(names, 0))


def name_of(estimator):
    return type(estimator).__name__


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize(
    "classifier",
    [
        tree.DecisionTreeClassifier(),
        ensemble.RandomForestClassifier(7),
        ensemble.ExtraTreesClassifier(5, max_depth=4),
        ensemble.GradientBoostingClassifier(n_estimators=5),
        ensemble.AdaBoostClassifier(n_estimators=3),
        linear_model.LogisticRegression(),
        linear_model.RidgeClassifier(),
        linear_model.SGDClassifier(loss="log_loss"),
        svm.SVC(),
        svm.SVC(kernel="poly", degree=2, probability=True),
        svm.NuSVC(probability=True),
        CalibratedClassifierCV(svm.SVC(kernel="sigmoid"), cv=2),
        naive_bayes.GaussianNB(),
        neighbors.KNeighborsClassifier(3),
        MLPClassifier([4], max_iter=5),
    ],
    ids=name_of,
)
def test_classifiers(classifier, labels):
    pipeline = seeded(make_pipeline(preprocessing.StandardScaler(), classifier))
    assert_agree(to_onnx(pipeline.fit(X, LABELS[labels]), X[:1]), UNSEEN)


@pytest.mark.parametrize("labels", LABELS)
def test_linear_svc(labels):
    """skl2onnx cannot put this one in a pipeline."""
    assert_agree(to_onnx(seeded(svm.LinearSVC()).fit(X, LABELS[labels]), X[:1]), UNSEEN)


@pytest.mark.parametrize(
    "estimator",
    [
        tree.DecisionTreeRegressor(),
        ensemble.RandomForestRegressor(5),
        ensemble.GradientBoostingRegressor(n_estimators=5),
        ensemble.IsolationForest(n_estimators=2),
        linear_model.Ridge(),
        svm.SVR(),
        svm.LinearSVR(),
        svm.OneClassSVM(),
        preprocessing.MinMaxScaler(),
        preprocessing.RobustScaler(),
        preprocessing.Normalizer("l1"),
        preprocessing.Binarizer(),
        preprocessing.PolynomialFeatures(),
        preprocessing.KBinsDiscretizer(3, encode="onehot-dense"),
        SelectKBest(k=2),
        PCA(2),
    ],
    ids=name_of,
)
def test_regressors_and_transformers(estimator):
    model = to_onnx(seeded(estimator).fit(X, Y), X[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    assert_agree(model, UNSEEN)


def test_missing_values():
    pipeline = seeded(make_pipeline(SimpleImputer(), tree.DecisionTreeRegressor()))
    model = to_onnx(pipeline.fit(np.where(X > 3, np.nan, X), Y), X[:1])
    assert_agree(model, np.where(UNSEEN > 2, np.nan, UNSEEN))


def test_categories():
    words = np.array([*"abcd"], object)[X[:, :2].astype(int) % 4]
    encoders = make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0]),
        (preprocessing.OrdinalEncoder(), [1]),
    )
    pipeline = make_pipeline(encoders, linear_model.LogisticRegression()).fit(
        words, LABELS["three"]
    )
    words[0, 0] = "unseen"
    assert_agree(to_onnx(pipeline, initial_types=[("x", StringTensorType([None, 2]))]), words)


@pytest.mark.parametrize(
    "vectorizer",
    [
        CountVectorizer(),
        CountVectorizer(analyzer="char", ngram_range=(1, 3)),
        TfidfVectorizer(ngram_range=(1, 2), stop_words=["the"], sublinear_tf=True),
    ],
    ids=name_of,
)
def test_text(vectorizer):
    texts = ["The cat sat on the mat.", "Dogs chase the cat", "Stocks fell 3%", "The café's stocks"]
    pipeline = make_pipeline(vectorizer, naive_bayes.MultinomialNB()).fit(texts, [0, 0, 1, 1])
    types, options = [("x", StringTensorType([None]))], {type(vectorizer): {"locale": "C.UTF-8"}}
    model = to_onnx(pipeline, initial_types=types, options=options)
    assert_agree(model, np.array([*texts, "A CAT, a cat and STOCKS", "", "?"], object))


def test_dicts():
    rows = [{"a": 1.0, "b": 2.0}, {"b": 1.0, "c": 4.0}, {"a": 3.0}]
    pipeline = make_pipeline(DictVectorizer(sparse=False), linear_model.Ridge()).fit(
        rows, [1, 2, 3]
    )
    types = [("x", DictionaryType(StringTensorType([]), FloatTensorType([])))]
    assert_agree(to_onnx(pipeline, initial_types=types), {"c": 0.5, "a": 2.0, "unseen": 1.0})


def test_a_converted_forest_joins_a_traced_pipeline():
    x = np.random.default_rng(0).normal(size=(40, 4))
    scaler, forest = (
        preprocessing.StandardScaler(),
        ensemble.RandomForestRegressor(3, random_state=0),
    )
    forest.fit(scaler.fit_transform(x), x[:, 0])
    converted = to_onnx(forest, x[:1].astype(np.float32))

    def predict(x):
        return mk.inline(converted, scaler.transform(x).astype(np.float32))[:, 0]

    result = mk.trace(predict, mk.float64["N", 4]).run({"x": x})["output"]
    np.testing.assert_allclose(result, forest.predict(scaler.transform(x)), 1e-5)
