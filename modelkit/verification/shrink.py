"""`mk.shrink`: cut a failing model down to a few nodes that still fail."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from modelkit.engine.values import checked_feeds
from modelkit.errors import (
    BuildTypeError,
    BuildValueError,
    RunError,
    VerificationError,
    did_you_mean,
)
from modelkit.model import Model, ModelLike, Session, as_model
from modelkit.verification.compare import Comparer
from modelkit.verification.inputs import Feeds, InputMaker
from modelkit.verification.peers import Onnxruntime, Runtime, find_runtime
from modelkit.verification.runs import MAX_TRIPS, generated_trial
from modelkit.verification.submodels import Shrinker, same_words
from modelkit.verification.trials import Verification

_TRIALS = 3


def shrink(
    model: ModelLike,
    fails: Callable[[Model], object] | str | Onnxruntime,
    *,
    inputs: Mapping[str, Any] | None = None,
    progress: Callable[[Model], object] | None = None,
) -> Model:
    """Find a small model that fails as this one does.

    Nodes are dropped, subgraphs and functions opened, and tensors cut. Each candidate carries its
    inputs as defaults, so it runs with no feeds.

    Args:
        model: A model, a proto or a path. It need not be valid, or run.
        fails: A function that says whether a candidate still fails; one for which it raises does
            not. Or `"onnxruntime"`, an `Onnxruntime` or `"reference"`, to keep whatever `verify`
            finds against that peer: a difference, a refusal or a crash.
        inputs: One feed dict. Without it, three generated ones are tried.
        progress: A function that is given each smaller model as it is found.

    Returns:
        The smallest model found that still fails.

    Raises:
        BuildError: The model itself does not fail.

    Example:
        >>> text = "g (float[2] x) => (float[2] y) { a = Neg(x)  b = Log(a)  y = Exp(b) }"
        >>> has_nan = lambda m: any(np.isnan(y).any() for y in m.run().values())
        >>> small = mk.shrink(mk.parse(text), has_nan, inputs={"x": [1, 2]})
        >>> [node.op_type for node in small.proto.graph.node]
        ['Log']
    """
    model, peer = as_model(model), find_runtime(fails)
    if peer is None and not callable(fails):
        raise BuildTypeError(f'fails is a function, "onnxruntime" or "reference", not {fails!r}')
    for feeds in _generated(model) if inputs is None else [_checked(model, inputs)]:
        test, suspect = _failure_against(model, peer, feeds) if peer else (fails, None)
        if callable(test) and (shrinker := Shrinker(test, progress)).start(model, feeds):
            return shrinker.shrink(suspect)
    tried = "generated inputs; give inputs on which it does" if inputs is None else "these inputs"
    raise BuildValueError(f"there is nothing to shrink: the model does not fail on {tried}")


def _checked(model: Model, inputs: Any) -> Feeds:
    feeds = inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs
    if not isinstance(feeds, Mapping):
        raise BuildTypeError(f"inputs is one feed dict, not {type(inputs).__name__}")
    for name in feeds.keys() - model.inputs.keys():
        raise RunError(f"the model has no input {name!r}{did_you_mean(str(name), model.inputs)}")
    return checked_feeds(feeds, model.inputs)


def _generated(model: Model) -> Iterator[Feeds]:
    """Inputs that the engine takes or, since its refusal may be the failure, the first made."""
    maker = InputMaker(model)
    for number in range(_TRIALS if maker.types else 1):
        feeds = next(maker.attempts(number)).feeds
        with suppress(RunError):
            feeds = generated_trial(model, Session(model, max_trips=MAX_TRIPS), maker, number).feeds
        yield feeds


def _failure_against(
    model: Model, peer: Runtime, feeds: Feeds
) -> tuple[Callable[[Model], bool] | None, str | None]:
    """A test for what goes wrong with the peer, if anything does, and a value near it."""

    def refusal(candidate: Model, given: Feeds) -> str:
        try:
            peer.load(candidate)(given)
        except RunError as error:
            return str(error)
        return ""

    # The peer may refuse a model that the engine cannot run either.
    if first := refusal(model, feeds):
        return lambda candidate: same_words(first, refusal(candidate, {})), None
    verification = Verification(model, peer, Comparer())
    try:
        verification.run(verification.given([feeds]))
    except VerificationError as error:
        culprit = error.report.divergence
        return verification.fails_alike, culprit and culprit.outer_value
    return None, None
