"""What the export recipes write besides the artifact: its text, and their errors."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator

import trainhlo


def write_mlir(exported: trainhlo.ExportedStep, args: Namespace) -> None:
    """Without --mlir, removes the text of an earlier export, which would describe another program."""
    path = args.output / "module.mlir"
    if args.mlir:
        path.write_text(exported.mlir_module(), encoding="utf-8")
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """trainhlo's errors say what to do, so they are shown without a traceback."""
    try:
        yield
    except trainhlo.Error as error:
        raise SystemExit(f"error: {error}") from None
