"""Knows along which dimensions each standard composite may be split."""

from typing import Any

from trainhlo.hlo import grouped_matmul, ir
from trainhlo.hlo.split_rules import ATTRIBUTE, SplitRule
from trainhlo.passes.kernels import python_attributes

CROSS_ENTROPY, FLASH_ATTENTION, CLIP = "trainhlo.cross_entropy", "trainhlo.flash_attention", "trainhlo.clip_grad_norm"
ROWS = "rows"  # the dimension that a grouped matmul's groups divide
_RANDOM = "its random numbers depend on where an element lies in the whole tensor"
UNSPLITTABLE = {
    "trainhlo.dropout": _RANDOM,
    "trainhlo.random_bits": _RANDOM,
    CLIP: "it needs the norm of all gradients, and each device has only its share of them",
}


class Unsplittable(Exception):
    """A composite cannot be computed on shares, for the reason that this gives."""


def forward_name(op: ir.Op) -> str:
    return op.attributes["name"].value.removesuffix("_backward")


def is_backward(op: ir.Op) -> bool:
    return op.attributes["name"].value.endswith("_backward")


def is_update(op: ir.Op) -> bool:
    """Return whether an op is an optimizer's composite, under any name."""
    if op.name != "stablehlo.composite":
        return False
    operands = python_attributes(op).get("operands")
    return isinstance(operands, list) and operands[:2] == ["parameter", "gradient"]


def is_mean(op: ir.Op) -> bool:
    return forward_name(op) == CROSS_ENTROPY and python_attributes(op).get("reduction") == "mean"


def rule_of(op: ir.Op) -> SplitRule:
    """Return a composite's own rule, or the standard one for its name. Raises `Unsplittable` if there is neither."""
    name, attributes = forward_name(op), python_attributes(op)
    operands, results = ([value.type.rank for value in values] for values in (op.operands, op.results))
    try:
        if ATTRIBUTE in op.attributes:
            return SplitRule.parse(op.attributes[ATTRIBUTE].value, operands, results)
        if is_update(op):
            return SplitRule.parse(
                "->".join(",".join(["..."] * len(x)) for x in (operands, results)), operands, results
            )
        if name == FLASH_ATTENTION and is_backward(op) and not attributes["dropout_p"]:
            text = "... _ _, " * 4 + "... _, ... _ _" + _mask(attributes, operands[-1])
            both = SplitRule.parse(f"{text} ->", operands, [])
            return both.backward([], attributes["grad_operands"])
        if not is_backward(op):
            return SplitRule.parse(_text(name, attributes, operands), operands, results)
        forward = SplitRule.parse(_text(name, attributes, operands[:-1]), operands[:-1], operands[-1:])
        return forward.backward([0], attributes["grad_operands"])
    except (KeyError, IndexError, ValueError):
        raise Unsplittable("its operands or attributes are not those of the standard composite of that name") from None


def _mask(attributes: dict[str, Any], rank: int) -> str:
    return "" if not attributes["mask"] else ", ... _ _" if rank > 1 else ", " + "_" * rank


def _text(name: str, attributes: dict[str, Any], ranks: list[int]) -> str:
    match name.removeprefix("trainhlo.") if name.startswith("trainhlo.") else "":
        case "gelu":
            return "... -> ..."
        case "layer_norm" | "rms_norm":
            tensor = "..." + " _" * len(attributes["axes"])
            return f"{tensor} -> {tensor}"
        case "softmax":
            tensor = " ".join("_" if i == attributes["axis"] else f"d{i}" for i in range(ranks[0]))
            return f"{tensor} -> {tensor}"
        case "attention" | "flash_attention":
            if attributes["dropout_p"]:
                raise Unsplittable(f"it has dropout, and {_RANDOM}")
            logsumexp = ", ... _" if name == FLASH_ATTENTION else ""
            return f"... _ _, ... _ _, ... _ _{_mask(attributes, ranks[-1])} -> ... _ _{logsumexp}"
        case "embedding":
            if "max_norm" in attributes:
                raise Unsplittable("max_norm changes the rows that the whole batch looks up")
            return "..., _ width -> ... width"
        case "cross_entropy":
            if attributes["reduction"] == "mean" and attributes["weight"] and attributes["label_smoothing"]:
                raise Unsplittable("a mean with both class weights and label smoothing is no mean of the shares' means")
            scores, target = ("batch" + " _" * (rank - 1) for rank in ranks[:2])
            losses = "batch" + " _" * (ranks[0] - 2) if attributes["reduction"] == "none" else ""
            return f"{scores}, {target} -> {losses}" if ranks[0] > 1 else "->"
    if name == grouped_matmul.NAME:
        return f"{ROWS} k, g k n, g, g -> {ROWS} n" if ranks[1] == 3 else f"m {ROWS}, {ROWS} n, g, g -> g m n"
    raise Unsplittable(
        UNSPLITTABLE.get(name, "it does not say how it may be split: give its Composite a rule, as split=")
    )
