"""Describes an op on which a runtime fails, and holds the step that reproduces it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainhlo.artifact.disk import files
from trainhlo.artifact.reference import Case, Reference
from trainhlo.artifact.signature import Signature
from trainhlo.errors import REJECTED, WRONG, last_lines, printable
from trainhlo.exported import ExportedStep
from trainhlo.hlo.location import Origin
from trainhlo.tools.verification import advice_on_precision


@dataclass(frozen=True, repr=False)
class Fault:
    """The op, or the run of ops, on which a runtime fails. Print it for a summary.

    Attributes:
        ops: The ops' names.
        problem: The runtime's error, or how far its result is off.
        origin: The layer and source line of the last op.
        reproducer: A step made of these ops alone, with their real inputs and expected outputs as its reference.
        program: In a job, the step's name and the call that the faulty program takes.
        verdict: "wrong" for its result, "rejected" if the runtime raises, "crashed" or "hung".
        stderr: What the runtime printed as it failed, if it ran in a child process.
        at_step: With `steps=`, the step of the run in which it showed, counted from 1.
        passes_with: The `precision=` with which the whole step would pass, if there is one.
    """

    ops: tuple[str, ...]
    problem: str
    origin: Origin
    reproducer: ExportedStep
    program: str = ""
    verdict: str = WRONG
    stderr: str = ""
    at_step: int | None = None
    passes_with: str | None = None

    def __repr__(self) -> str:
        return f"<Fault: {self._what} {'is' if self.verdict in (WRONG, REJECTED) else 'has'} {self.verdict}>"

    def __str__(self) -> str:
        return self.text("First fault")

    @property
    def is_rejected(self) -> bool:
        """Whether the runtime raises on it."""
        return self.verdict == REJECTED

    @property
    def _what(self) -> str:
        return self.ops[0] if len(self.ops) == 1 else f"{len(self.ops)} ops together, {self.ops[0]} to {self.ops[-1]}"

    def text(self, heading: str) -> str:
        """Describe the fault for a person.

        Args:
            heading: The words that it begins with.

        Returns:
            A few lines.
        """
        origin, signature = self.origin, self.reproducer.signature
        inputs, outputs = (", ".join(map(str, specs)) for specs in (signature.inputs, signature.outputs))
        facts = {
            "step": self.program,
            "problem": " ".join(self.problem.splitlines()),
            "when": self.at_step and f"in step {self.at_step} of the run",
            "layer": origin.layer and f"{origin.layer} ({origin.layer_type})",
            "line": f"{origin.source} {origin.code}".strip(),
            "phase": origin.phase,
            "ATen op": origin.aten,
            "note": "" if origin else "export with export_node_metadata=True to see its layer and line",
        }
        lines = [f"  {label + ':':9}{fact}" for label, fact in facts.items() if fact]
        lines += [f"  stderr:  {line}" for line in last_lines(self.stderr)]
        lines += [advice_on_precision(self.passes_with)] if self.passes_with else []
        return "\n".join(map(printable, [f"{heading}: {self._what} ({inputs}) -> ({outputs})", *lines]))

    def as_dict(self) -> dict[str, Any]:
        """Describe the fault for a program.

        Returns:
            What `trainhlo bisect --json` prints for it, with the reproducer's text under "module".
        """
        signature = self.reproducer.signature
        return {
            "ops": list(self.ops),
            "verdict": self.verdict,
            "problem": self.problem,
            "stderr": self.stderr,
            "at_step": self.at_step,
            "operands": list(map(str, signature.inputs)),
            "results": list(map(str, signature.outputs)),
            "step": self.program,
            **dataclasses.asdict(self.origin),
            "passes_with": self.passes_with,
            "module": self.reproducer.mlir_module(),
        }

    def save(self, path: files.PathLike) -> None:
        """Write the reproducer as an artifact, with its module also as text in `module.mlir`, and `stderr.txt`.

        Args:
            path: The folder, as for `ExportedStep.save`.

        Raises:
            ArtifactError: The path holds something else, or cannot be written.
        """
        self.reproducer.save(path)
        for name, text in {"module.mlir": self.reproducer.mlir_module(), "stderr.txt": self.stderr}.items():
            with files.replacing(Path(path, name)) as staging:
                staging.write_text(text, encoding="utf-8")


def reproducer(
    module: bytes, inputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerances: Sequence[float], calls: int
) -> ExportedStep:
    """Return a step without state, whose reference calls the module that often with the same inputs."""
    signature = Signature.from_example({}, inputs, outputs=list(expected))
    input_names, output_names = ([spec.name for spec in specs] for specs in (signature.inputs, signature.outputs))
    case = Case(
        inputs=dict(zip(input_names, inputs, strict=True)),
        state={},
        expected=dict(zip(output_names, expected, strict=True)),
        tolerance=dict(zip(output_names, tolerances, strict=True)),
    )
    return ExportedStep(module, signature, {}, Reference((case,) * calls))
