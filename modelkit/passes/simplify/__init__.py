"""`mk.simplify`, with one module for each kind of simplification."""

from typing import Literal, get_args

MAX_GROWTH = 16_384
"""The bytes that folding one node may add to a model, unless the user says otherwise."""

Name = Literal[
    "constant_folding",
    "shared_constants",
    "shape_folding",
    "dead_code",
    "no_ops",
    "common_subexpressions",
    "merge_layout",
    "merge_casts",
    "merge_clips",
    "fuse_scales",
    "fuse_gemm",
    "fuse_pads",
    "sequences",
    "spelling",
]
"""What `skip` calls each group of steps."""

NAMES: tuple[Name, ...] = get_args(Name)
