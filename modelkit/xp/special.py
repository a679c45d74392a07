"""Functions of `scipy.special`, where SciPy looks for them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from modelkit.xp._calling import (
    binary,
    refusing,
    unary,
)

__all__ = [
    "boxcox",
    "boxcox1p",
    "entr",
    "erf",
    "erfc",
    "erfcx",
    "expit",
    "expm1",
    "exprel",
    "kl_div",
    "log1p",
    "log_expit",
    "log_ndtr",
    "logit",
    "ndtr",
    "rel_entr",
    "xlog1py",
    "xlogy",
]

entr = unary("scipy.special.entr")
erf = unary("scipy.special.erf")
erfc = unary("scipy.special.erfc")
erfcx = unary("scipy.special.erfcx")
expit = unary("scipy.special.expit")
expm1 = unary("scipy.special.expm1")
exprel = unary("scipy.special.exprel")
log1p = unary("scipy.special.log1p")
log_expit = unary("scipy.special.log_expit")
log_ndtr = unary("scipy.special.log_ndtr")
logit = unary("scipy.special.logit")
ndtr = unary("scipy.special.ndtr")

boxcox = binary("scipy.special.boxcox")
boxcox1p = binary("scipy.special.boxcox1p")
kl_div = binary("scipy.special.kl_div")
rel_entr = binary("scipy.special.rel_entr")
xlog1py = binary("scipy.special.xlog1py")
xlogy = binary("scipy.special.xlogy")


if not TYPE_CHECKING:
    __getattr__ = refusing("mk.xp.special", __all__, {})
