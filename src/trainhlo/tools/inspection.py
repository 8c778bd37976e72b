"""Summarizes what a step asks of a runtime: its signature, its ops, its composites, its FLOPs and its memory."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trainhlo.artifact.arrays import scaled, type_text
from trainhlo.artifact.signature import call_text, layout_of
from trainhlo.errors import printable
from trainhlo.exported import Exported, ExportedStep
from trainhlo.hlo import collectives, ir
from trainhlo.hlo.conv_attributes import Convolution
from trainhlo.hlo.jax_private import stablehlo
from trainhlo.hlo.location import Origin
from trainhlo.hlo.loops import repetitions
from trainhlo.hlo.sharding import axes_within, mesh_text
from trainhlo.tools.peak_memory import peak_memory

_STATE_SHOWN = 12
_CONSTANTS_SHOWN = 24


def executed_ops(
    module: ir.Module, has_kernel: Callable[[ir.Op], bool] = lambda op: False
) -> Iterator[tuple[ir.Op, Origin]]:
    """Yield the ops that `@main` runs, a function's once for each call. Skip composites that have a kernel."""
    bodies = {name: ir.walk(function) for name, function in ir.functions(module).items()}

    def visit(name: str, caller: Origin) -> Iterator[tuple[ir.Op, Origin]]:
        for op in bodies[name]:
            if op.name in ir.STRUCTURE or (op.name == "stablehlo.composite" and has_kernel(op)):
                continue
            # Layers share functions, so only the call knows which layer this is.
            origin = caller or Origin.of(op)
            if op.name != "func.call":
                yield op, origin
            if callee := ir.callee(op):
                yield from visit(callee, origin)

    return visit("main", Origin())


def summarize(exported: ExportedStep) -> dict[str, Any]:
    """Return the facts that `trainhlo inspect --json` prints."""
    ops: dict[str, Counter[str]] = defaultdict(Counter)
    composites: Counter[tuple[Any, ...]] = Counter()
    flops, mesh = 0, layout_of(exported.signature).mesh
    sent: dict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    with ir.opened(exported.module) as module:
        for op, _ in executed_ops(module):
            ops[op.name][_dtype_label(op)] += 1
            flops += flops_of(op) * repetitions(op) if op.name in ir.PRODUCTS else 0
            if op.name in collectives.OPS:
                varying = {axis for group in collectives.groups_of(op) for axis in axes_within(mesh, group)}
                sent[op.name, tuple(x for x in mesh if x in varying)] += [collectives.bytes_sent(op)] * repetitions(op)
            if op.name == "stablehlo.composite":
                attributes = str(ir.composite_attributes(op))
                composites[op.attributes["name"].value, attributes, _types(op.operands), _types(op.results)] += 1
    signature = exported.signature
    return {
        "stablehlo_version": exported.stablehlo_version,
        **{role: list(map(dataclasses.asdict, getattr(signature, role))) for role in ("inputs", "outputs", "state")},
        "constants": {path: _as_json(value) for path, value in exported.constants.items()},
        "replicas": signature.replicas,
        "mesh": mesh,
        "checks": list(signature.checks),
        **{f"{part}_bytes": size for part, size in peak_memory(exported.module, len(signature.state)).items()},
        "reference_cases": len(exported.reference.cases) if exported.reference else 0,
        "flops": flops,
        "sent_bytes": sum(map(sum, sent.values())),
        "collectives": [
            {"name": name, "axes": list(axes), "count": len(sizes), "sent_bytes": sum(sizes)}
            for (name, axes), sizes in sorted(sent.items())
        ],
        "composites": [
            dict(zip(("name", "attributes", "operands", "results", "count"), (*form, count), strict=True))
            for form, count in sorted(composites.items())
        ],
        "ops": {name: dict(dtypes.most_common()) for name, dtypes in sorted(ops.items())},
    }


def summarize_job(job: Exported) -> dict[str, Any]:
    """Return the facts about a job's state, and under "programs" those of each program of the job or of its step."""
    names = job.frozen
    frozen = [spec for spec in job.state_specs if spec.name in names]
    programs: list[dict[str, Any]] = [
        {"step": target.step, "number": target.number, "call": call_text(target.program.signature)}
        | summarize(target.program)
        for target in job.targets()
    ]
    signatures = [target.program.signature for target in job.targets()]
    shares = {spec.name: signature.share(spec) for signature in signatures for spec in signature.state}
    state_bytes = sum(shares.get(spec.name, spec).nbytes for spec in job.state_specs)
    largest = max(programs, key=lambda each: each["peak_bytes"] - each["state_bytes"])
    return {
        "stablehlo_version": job.stablehlo_version,
        "state": list(map(dataclasses.asdict, job.state_specs)),
        "peak_bytes": state_bytes + largest["batch_bytes"] + largest["activations_bytes"],
        "state_bytes": state_bytes,
        **{key: largest[key] for key in ("batch_bytes", "activations_bytes")},
        "frozen": [spec.name for spec in frozen],
        "frozen_bytes": sum(shares.get(spec.name, spec).nbytes for spec in frozen),
        "programs": programs,
    }


def format_job_summary(summary: dict[str, Any], in_detail: bool) -> str:
    """Return what `trainhlo inspect` prints for the result of `summarize_job`."""
    programs, frozen = summary["programs"], f"{len(summary['frozen'])} tensors, {scaled(summary['frozen_bytes'], 'B')}"
    lines = [f"State: {len(summary['state'])} tensors, {scaled(summary['state_bytes'], 'B')}", f"Frozen: {frozen}"]
    lines += [_memory_text(summary), _contents_text(summary["state"], sum(x["reference_cases"] for x in programs))]
    if in_detail:
        lines += [f"\nProgram {x['number']}: {x['step']!r} {x['call']}\n{format_summary(x)}" for x in programs]
        return "\n".join(lines)
    rows = [
        (x["number"], repr(x["step"]), x["call"], scaled(x["flops"], "FLOP"), f"{len(x['state'])} state tensors")
        + (f"sends {scaled(x['sent_bytes'], 'B')}",) * (x["replicas"] > 1)
        for x in programs
    ]
    lines += _mesh_text(programs[0])
    heading = f"A job of {len(programs)} programs, for StableHLO {summary['stablehlo_version']}"
    return "\n".join([heading, *lines, "Programs:", *table(rows), "--step NAME shows a step's tensors and ops."])


def _contents_text(state: list[dict[str, Any]], cases: int) -> str:
    """Say what someone who is given the artifact gets."""
    held = ["the weights"] if any(not spec["initial"] for spec in state) else []
    held += ["the example batch"] if cases else []
    return f"Private data: the artifact holds {' and '.join(held) or 'no weights and no batch'}"


def _mesh_text(summary: dict[str, Any]) -> list[str]:
    text = f"Replicas: {summary['replicas']}, on the mesh {mesh_text(summary['mesh'])}; the figures are those of each"
    return [text] if summary["replicas"] > 1 else []


def _sent_text(summary: dict[str, Any]) -> list[str]:
    rows = [
        (x["name"], f"over {' and '.join(x['axes'])}", x["count"], scaled(x["sent_bytes"], "B"))
        for x in summary["collectives"]
    ]
    return [f"Sent: {scaled(summary['sent_bytes'], 'B')} a step", *table(rows)] if rows else []


def _memory_text(summary: dict[str, Any]) -> str:
    parts = (f"{part} {scaled(summary[f'{part}_bytes'], 'B')}" for part in ("state", "batch", "activations"))
    return f"Memory: about {scaled(summary['peak_bytes'], 'B')} at the peak: {', '.join(parts)}"


def _sharding_text(sharding: Sequence[Sequence[str]]) -> str:
    return f"split as {','.join(map('+'.join, sharding))}" if sharding else ""


def _as_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_as_json, value))
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def _types(values: Any) -> tuple[str, ...]:
    described = (ir.shape_and_dtype(value.type) for value in values)
    return tuple(type_text(dtype, shape) for shape, dtype in described)


def _dtype_label(op: ir.Op) -> str:
    """Return the dtype that an op computes in. A change of dtype needs another kernel, so both are shown."""
    operand, result = ([ir.shape_and_dtype(x.type)[1] for x in list(xs)[:1]] for xs in (op.operands, op.results))
    if op.name in ("stablehlo.compare", "stablehlo.is_finite"):
        return operand[0]
    if op.name.endswith(("convert", "dot_general", "convolution")) and operand != result:
        return f"{operand[0]}->{result[0]}"
    return (result or operand or ["none"])[0]


def flops_of(op: ir.Op) -> int:
    if op.name == "stablehlo.convolution":
        return Convolution.of(op).flops
    if op.name == "stablehlo.dot_general":
        contracted = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"]).lhs_contracting_dimensions
    elif op.name == "stablehlo.dot":
        contracted = [-1]
    else:
        return 0
    return 2 * math.prod(op.result.type.shape) * math.prod(op.operands[0].type.shape[i] for i in contracted)


def format_summary(summary: dict[str, Any]) -> str:
    """Return what `trainhlo inspect` prints for the result of `summarize`."""

    def tensors(specs: list[dict[str, Any]]) -> list[str]:
        return table([(x["name"], type_text(x["dtype"], x["shape"]), _sharding_text(x["sharding"])) for x in specs])

    state, ops = summary["state"], summary["ops"]
    loops = " (a loop counts by its most rounds, or once if it has no limit)" if "stablehlo.while" in ops else ""
    lines = [
        f"StableHLO {summary['stablehlo_version']}, {summary['reference_cases']} reference cases",
        _contents_text(state, summary["reference_cases"]),
        *_mesh_text(summary),
        f"Work: {scaled(summary['flops'], 'FLOP')} a step in matmuls and convolutions{loops}",
        _memory_text(summary),
        *_sent_text(summary),
        "Inputs:",
        *tensors(summary["inputs"]),
        "Outputs:",
        *tensors(summary["outputs"]),
        f"State: {len(state)} tensors, {scaled(summary['state_bytes'], 'B')}"
        + ", saved without weights" * any(spec["initial"] for spec in state),
        *tensors(state[:_STATE_SHOWN]),
    ]
    if len(state) > _STATE_SHOWN:
        lines.append(f"  and {len(state) - _STATE_SHOWN} more, which --json lists")
    # Shortest paths first: the user's own settings lie nearer to the step than those of the layers.
    constants = sorted(summary["constants"].items(), key=lambda item: item[0].count("."))
    lines.append(f"Constants: {len(constants)} Python values, frozen at export")
    lines += table([(path, repr(value)) for path, value in constants[:_CONSTANTS_SHOWN]])
    if len(constants) > _CONSTANTS_SHOWN:
        lines.append(f"  and {len(constants) - _CONSTANTS_SHOWN} more, which --json lists")
    if summary["checks"]:
        lines += ["Checks:", *table([message.splitlines()[:1] for message in summary["checks"]])]
    lines.append("Composites:" if summary["composites"] else "Composites: none")
    lines += table(
        [
            (
                form["name"],
                form["count"],
                f"({', '.join(form['operands'])}) -> ({', '.join(form['results'])}) {form['attributes']}",
            )
            for form in summary["composites"]
        ]
    )
    lines.append(f"Ops: {len(ops)} kinds")
    lines += table(
        [
            (name, sum(dtypes.values()), ", ".join(f"{dtype} {count}" for dtype, count in dtypes.items()))
            for name, dtypes in ops.items()
        ]
    )
    return "\n".join(map(printable, lines))


def table(rows: Sequence[Sequence[Any]]) -> list[str]:
    """Return the rows as indented lines with aligned columns."""
    rows = [tuple(printable(cell) if isinstance(cell, str) else cell for cell in row) for row in rows]
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return [
        "  " + "  ".join(f"{cell:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    ]
