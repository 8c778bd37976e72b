"""Writes what the export recipes show besides the artifact: its text, and their errors."""

import contextlib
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


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Show trainhlo's errors without a traceback, since they say what to do."""
    try:
        yield
    except trainhlo.Error as error:
        raise SystemExit(f"error: {error}") from None
