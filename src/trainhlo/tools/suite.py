"""Verifies several artifacts on one runtime, and goes on after each that fails."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainhlo.errors import CompileError, VerificationError
from trainhlo.exported import Exported
from trainhlo.run.child import isolated
from trainhlo.tools.runners import Suspect
from trainhlo.tools.verification import verify


def verdicts(
    artifacts: Sequence[tuple[Path, Exported]], runtime: str, device: Any, **options: Any
) -> Iterator[dict[str, Any]]:
    """Yield each artifact's entry in `trainhlo verify --json`. Raises `CompileError` once the runtime does not work."""
    for path, exported in artifacts:
        if not options["steps"] and not all(target.program.reference for target in exported.targets()):
            raise VerificationError(f"{path} has no reference: export it without reference=False, or give --steps")
    for path, exported in artifacts:
        try:
            verdict, report, stderr = "passed", str(verify(exported, runtime, device, **options)), ""
        except VerificationError as error:
            if error.verdict is None:
                raise VerificationError(f"{path}: {error}") from None
            verdict, report, stderr = error.verdict, str(error), ""
        except CompileError as error:
            with isolated(runtime, device, options["timeout"]) as fresh:
                Suspect(fresh, device).require_working(str(path))
            verdict, report, stderr = error.verdict, str(error), error.stderr
        yield {"path": str(path), "verdict": verdict, "report": report, "stderr": stderr}
