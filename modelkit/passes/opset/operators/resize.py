"""Adapters for the operators that sample images: Resize, Upsample, GridSample and RoiAlign."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto

from modelkit.builder.value import Value
from modelkit.passes.opset.adapter import Rewrite, Unconvertible, down, up
from modelkit.passes.opset.operators.arguments import spread, to_input
from modelkit.protos.elements import DTYPES, Array

_MODE = "coordinate_transformation_mode"
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}


@up(9, "Upsample")
def scales_to_input(call: Rewrite) -> None:
    to_input(call, "scales", 1)


@down(9, "Upsample")
def scales_to_attribute(call: Rewrite) -> None:
    call.set("scales", call.values(1), AttributeProto.FLOATS)
    call.set_input(1, None)


@up(10, "Upsample")
def upsample_to_resize(call: Rewrite) -> Value | None:
    if call.target == 10:
        call.rename("Resize")
        return None
    return _resize(call, call.input(0), call.input(1), "floor")


@down(10, "Resize")
def resize_to_upsample(call: Rewrite) -> None:
    if min(call.values(1), default=1) < 1:
        raise Unconvertible("making an image smaller needs opset 10")
    call.rename("Upsample")


@up(11, "Resize")
def name_the_old_sampling(call: Rewrite) -> Value:
    """Resize-10 takes the nearest pixel by rounding down where it enlarges, and up elsewhere."""
    x, scales, known = call.input(0), call.input(1), call.known(1)
    if call.get("mode") != "nearest" or (known and min(known) >= 1):
        return _resize(call, x, scales, "floor")
    if known and max(known) <= 1:
        return _resize(call, x, scales, "ceil")
    one = call.constant([1], np.float32)
    smaller = _resize(call, x, scales.Min(one), "ceil")
    larger = scales.Max(one)
    sizes = zip(known or (), call.shape(0) or (), strict=False)
    if any(scale >= 2 or (isinstance(n, int) and n * scale > n + 1) for scale, n in sizes):
        return _resize(call, smaller, larger, "floor")
    # onnxruntime copies an input whose shape stays, though a scale of 1.1 moves its elements.
    # So where the first step shrinks it, the second doubles a new axis as well.
    shrinks = scales.ReduceMin().Less(one)
    larger = call.op.Concat(one.Add(call.cast(shrinks, TensorProto.FLOAT)), larger, axis=0)
    return _resize(call, smaller.Unsqueeze([0]), larger, "floor").Gather(0)


def _resize(call: Rewrite, x: Value, scales: Value, rounding: str) -> Value:
    mode = _GRID_MODES.get(call.get("mode"), call.get("mode"))
    options: dict[str, Any] = {_MODE: "asymmetric"}
    if mode == "nearest":
        options["nearest_mode"] = rounding
    return x.Resize(None, scales, mode=mode, **options)


@down(11, "Resize")
def require_the_old_sampling(call: Rewrite) -> None:
    mode, rounding = call.get("mode"), call.pop("nearest_mode")
    if call.pop(_MODE) != "asymmetric" or mode == "cubic" or _is_used(call, 3):
        raise Unconvertible(
            "before opset 11 it is nearest or linear, asymmetric, and takes only scales"
        )
    scales = call.values(2) if mode == "nearest" else []
    if any(scale != 1 and rounding != ("floor" if scale > 1 else "ceil") for scale in scales):
        raise Unconvertible(f"nearest_mode={rounding} needs opset 11")
    for name in ("cubic_coeff_a", "exclude_outside", "extrapolation_value"):
        call.drop(name)
    call.keep_inputs(0, 2)


@up(13, "Resize")
def omit_empty_inputs(call: Rewrite) -> None:
    if call.get(_MODE) == "tf_half_pixel_for_nn":
        raise Unconvertible("tf_half_pixel_for_nn was removed in opset 13")
    call.set_input(2 if _is_used(call, 3) else 3, None)
    if not _is_used(call, 1):
        call.set_input(1, None)


@down(13, "Resize")
def give_empty_inputs(call: Rewrite) -> None:
    for position in (1, 2):
        if not call.has(position):
            call.set_input(position, call.constant([], np.float32))


@down(18, "Resize")
def resize_every_axis(call: Rewrite) -> None:
    if call.get("mode") == "nearest":
        call.drop("antialias")
    if not _is_used(call, 3):
        call.drop("keep_aspect_ratio_policy")
    if (listed := call.pop("axes")) is None:
        return
    rank = call.rank(0)
    axes = [axis % rank for axis in listed]
    if _is_used(call, 1):
        whole = np.repeat([0, 1], rank).astype(DTYPES[call.element(1)])
        _fill(call, 1, whole, axes + [rank + axis for axis in axes])
    if _is_used(call, 3):
        shape = call.input(0).Shape()
        call.set_input(3, spread(call, call.input(3), shape, axes, rank))
    else:
        _fill(call, 2, np.ones(rank, np.float32), axes)


def _fill(call: Rewrite, position: int, defaults: Array, places: list[int]) -> None:
    if call.known(position) is None:
        others = call.constant(defaults, defaults.dtype)
        call.set_input(position, spread(call, call.input(position), others, places, len(defaults)))
    else:
        defaults[places] = call.values(position)
        call.set_input(position, call.constant(defaults, defaults.dtype))


def _is_used(call: Rewrite, position: int) -> bool:
    return call.has(position) and call.known(position) != []


@up(20, "GridSample")
def use_new_mode_names(call: Rewrite) -> None:
    call.set("mode", _GRID_MODES.get(call.get("mode"), call.get("mode")))


@down(20, "GridSample")
def use_old_mode_names(call: Rewrite) -> None:
    if call.rank(1 if call.shape(0) is None else 0) != 4:
        raise Unconvertible("before opset 20 it samples only in two dimensions")
    old_names = {new: old for old, new in _GRID_MODES.items()}
    call.set("mode", old_names.get(call.get("mode"), call.get("mode")))


@up(16, "RoiAlign")
def name_the_old_coordinates(call: Rewrite) -> None:
    call.set(_MODE, "output_half_pixel")


@down(16, "RoiAlign")
def require_the_old_coordinates(call: Rewrite) -> None:
    if call.pop(_MODE) != "output_half_pixel":
        raise Unconvertible("half_pixel coordinates need opset 16")
