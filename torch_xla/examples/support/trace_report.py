"""Summarises a profiler trace and torch_xla's counters."""

import gzip
import json
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch_xla.debug.metrics as met

_ITEM = "aten::_local_scalar_dense"


def check_writable(folder: Path) -> None:
    """Fail now if the folder cannot be written. The profiler would find that out only when it stops."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SystemExit(f"cannot write traces to {folder} ({error.strerror}): name another --trace") from None


def trace_report(folder: Path, spans: Sequence[str]) -> str:
    """Summarize the newest trace in the folder."""
    trace = max(folder.glob("plugins/profile/*/*.trace.json.gz"), key=lambda path: path.stat().st_mtime)
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    milliseconds = {span: [event["dur"] / 1000 for event in events if event.get("name") == span] for span in spans}
    total = sum(map(sum, milliseconds.values()))
    compilations, nanoseconds, _ = met.metric_data("CompileTime")
    fallbacks = [f"{op} ({met.counter_value(op)} calls)" for op in met.executed_fallback_ops() if op != _ITEM]
    return "\n".join(
        [
            f"{'span':<12}{'ms a step':>10}{'share':>8}",
            *(f"{span:<12}{sum(ms) / len(ms):>10.2f}{sum(ms) / total:>8.0%}" for span, ms in milliseconds.items()),
            "Tensors are lazy: the spans before the sync only record the graph, and the sync runs all of it.",
            f"compilations in the whole run: {compilations}, in {nanoseconds / 1e9:.1f} s",
            f"CPU fallbacks: {', '.join(fallbacks) or 'none'}",
            f"values read with .item(): {met.counter_value(_ITEM) or 0}",
            f"Perfetto: open {trace} at https://ui.perfetto.dev",
            f"XProf: pip install xprof && xprof --logdir {shlex.quote(str(folder))}",
        ]
    )
