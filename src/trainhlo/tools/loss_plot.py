"""Draws the losses of two free runs, a runtime's and XLA's, over the band that runs with other roundings cover."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainhlo.artifact.disk import files
from trainhlo.errors import ArgumentError
from trainhlo.run.protocol import Executable, Runtime, runtime_name
from trainhlo.tools.long_run import LongRun
from trainhlo.tools.rounding import roundings

_FORMATS = ("png", "svg", "pdf")
_BAND_RUNS = 8


class Curves(NamedTuple):
    """The loss of each step."""

    runtime: np.ndarray
    xla: np.ndarray
    low: np.ndarray
    high: np.ndarray


class LossPlot:
    """A plot that is yet to be drawn. What would keep it from being drawn is refused at once, before the long run."""

    def __init__(self, run: LongRun | None, path: files.PathLike) -> None:
        self._path = files.located(path)
        self._format = self._path.suffix[1:].lower()
        if run is None:
            raise ArgumentError("a plot shows a long run: give steps= (--steps) too")
        if self._format not in _FORMATS or self._path.is_dir():
            raise ArgumentError(f"cannot plot to {path}: name a file that ends in .{', .'.join(_FORMATS)}")
        try:
            from matplotlib.figure import Figure
        except ModuleNotFoundError:
            raise ArgumentError("a plot needs Matplotlib: pip install matplotlib") from None
        self._run, self._figure = run, Figure(figsize=(7, 6), layout="constrained")
        self._position, self._index, self._name = _find_loss(run)

    def curves(self, executables: Sequence[Executable], runtime: Runtime, precision: str | None) -> Curves:
        run = self._run

        def losses(executables: Sequence[Executable], runtime: Runtime, stage: str) -> np.ndarray:
            calls = (call for call in run.calls(executables, runtime, stage) if call.position == self._position)
            return np.array([call.results[self._index].item() for call in calls], np.float64)

        own = losses(executables, runtime, "training freely")
        band = [losses(run.on_xla(), "xla", "training on XLA")]
        for rounding in roundings(precision, _BAND_RUNS):
            emulated = [functools.partial(run.emulator(i).run, rounding) for i in range(len(run.targets))]
            band.append(losses(emulated, "xla", f"training with other roundings, run {len(band)}"))
        return Curves(own, band[0], np.fmin.reduce(band), np.fmax.reduce(band))

    def draw(self, executables: Sequence[Executable], runtime: Runtime, precision: str | None) -> None:
        curves, steps = self.curves(executables, runtime, precision), np.arange(1, self._run.steps + 1)
        losses, gaps = self._figure.subplots(2, sharex=True)
        for axes, base in (gaps, curves.xla), (losses, 0):  # the band is often thinner than a line
            band = axes.fill_between(steps, curves.low - base, curves.high - base, color="0.8")
            lines = axes.plot(steps, curves.xla - base, "k", steps, curves.runtime - base, "C3", linewidth=1)
        labels = "rounding alone" + (f", with {precision} matmuls" if precision else ""), "XLA", runtime_name(runtime)
        legend = losses.legend([band, *lines], labels)
        losses.set(ylabel=self._name, yscale="log" if np.nanmin(curves, initial=1) > 0 else "linear")
        gaps.set(xlabel="step", ylabel="difference from XLA")
        for text in (*legend.get_texts(), losses.yaxis.label):
            text.set_parse_math(False)  # a name may have dollar signs
        with files.replacing(self._path) as staging:
            self._figure.savefig(staging, format=self._format, dpi=150)


def _find_loss(run: LongRun) -> tuple[int, int, str]:
    """Return the program, the result and the name of the first float output with one element. A "loss" goes first."""
    numbers = [
        (position, len(target.program.signature.state) + index, spec.name)
        for position, target in enumerate(run.targets)
        for index, spec in enumerate(target.program.signature.outputs)
        if "float" in spec.dtype and np.prod(spec.shape) == 1
    ]
    if not numbers:
        raise ArgumentError("there is no loss to plot: have the step return one")
    return min(numbers, key=lambda number: "loss" not in number[2].lower())
