"""Functions of `scipy.special`, where SciPy looks for them."""

from modelkit.xp import _functions

_functions.complete(
    globals(),
    "scipy.special",
    """
    boxcox boxcox1p entr erf erfc erfcx expit expm1 exprel kl_div log1p log_expit log_ndtr logit
    ndtr rel_entr xlog1py xlogy
    """,
)
