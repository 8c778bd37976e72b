"""Writes what the export recipes show besides the artifact: its text, how to read it, and their errors."""

import contextlib
import shlex
from argparse import Namespace
from collections.abc import Iterator

import trainhlo


def write_mlir(exported: trainhlo.ExportedStep, args: Namespace) -> None:
    """Write the module's text if `--mlir` asks. Otherwise remove an earlier export's, which would be stale."""
    path = args.output / "module.mlir"
    if args.mlir:
        path.write_text(exported.mlir_module(), encoding="utf-8")
    else:
        path.unlink(missing_ok=True)


def where_to_look(args: Namespace) -> str:
    """Say where the module is, and give the commands that show it."""
    folder = shlex.quote(str(args.output))
    return (
        f"the StableHLO is {args.output / 'module.mlirbc'}, in portable bytecode\n"
        f"  as text:    trainhlo inspect {folder} --mlir\n"
        f"  in summary: trainhlo inspect {folder}"
    )


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Show trainhlo's errors without a traceback, since they say what to do."""
    try:
        yield
    except trainhlo.Error as error:
        raise SystemExit(f"error: {error}") from None
