"""The `trainhlo` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import trainhlo

# The commands import what they need, so that --help and a mistyped flag answer at once.


def _load(args: argparse.Namespace) -> Any:
    exported = trainhlo.load(args.path)
    if args.step is not None and not isinstance(exported, trainhlo.ExportedJob):
        raise trainhlo.ArgumentError(f"{args.path} holds one step and no job: leave out --step")
    return exported if args.step is None else exported[args.step]


def _verify(args: argparse.Namespace) -> int:
    print(trainhlo.verify(_load(args), args.runtime, args.device))
    return 0


def _inspect(args: argparse.Namespace) -> int:
    from trainhlo.diagnose import inspection, supported
    from trainhlo.job import targets

    if args.mlir and args.supported:
        raise trainhlo.ArgumentError("--mlir prints the module alone: leave out --supported")
    exported = _load(args)
    if args.mlir:
        # MLIR's tools split their input at this line.
        texts = (f"// {x.label}\n" * bool(x.label) + x.program.mlir_module() for x in targets(exported))
        print("\n// -----\n".join(texts))
        return 0
    if args.supported:
        found = supported.find_missing([each.program for each in targets(exported)], args.supported)
        print(json.dumps(found, indent=2) if args.json else supported.format_missing(found))
        return int(bool(found["missing"]))
    if isinstance(exported, trainhlo.ExportedStep):
        summary = inspection.summarize(exported)
        print(json.dumps(summary, indent=2) if args.json else inspection.format_summary(summary))
    else:
        summary = inspection.summarize_job(exported)
        print(json.dumps(summary, indent=2) if args.json else inspection.format_job_summary(summary, bool(args.step)))
    return 0


def _convert(args: argparse.Namespace) -> int:
    from trainhlo.exported import contents_of
    from trainhlo.job import rewritten

    def for_version(program: trainhlo.ExportedStep) -> trainhlo.ExportedStep:
        version = args.stablehlo_version or program.stablehlo_version
        return trainhlo.ExportedStep(*contents_of(program), stablehlo_version=version)

    exported = rewritten(_load(args), lambda program: program)
    rewritten(exported.narrowed() if args.narrow else exported, for_version).save(args.output)
    print(f"wrote {args.output}")
    return 0


def _compile(args: argparse.Namespace) -> int:
    from trainhlo.job import targets
    from trainhlo.run.iree.compiler import save_vmfbs

    programs, output = targets(_load(args)), args.output
    paths = [output.parent / f"{output.stem}.{x.number}{output.suffix}" for x in programs] if programs[1:] else [output]
    modules = [(each.program.narrowed() if args.narrow else each.program).module for each in programs]
    save_vmfbs(dict(zip(paths, modules, strict=True)), args.iree_backend, args.iree_flag)
    for path, each in zip(paths, programs, strict=True):
        print(f"wrote {path}" + f" for {each.label}" * bool(each.label))
    return 0


def _bisect(args: argparse.Namespace) -> int:
    trainhlo.check_destination(args.output)
    fault = trainhlo.bisect(_load(args), args.runtime, args.device, against=args.against)
    if fault is None:
        print(f"{args.runtime} matches eager PyTorch: there is no fault to find")
        return 0
    print(fault)
    fault.save(args.output)
    print(f"Wrote it with its inputs and expected outputs to {args.output}; trainhlo verify runs it there.")
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trainhlo", description="Check, read and compile an exported step or job.")
    parser.add_argument("--version", action="version", version=f"trainhlo {trainhlo.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: object, name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("path", type=Path, metavar="PATH", help="the artifact's folder")
        sub.add_argument("--step", metavar="NAME", help="one step of a job (default: all)")
        sub.set_defaults(run=run)
        return sub

    verify = command(_verify, "verify", "compare a runtime's results with eager PyTorch's")
    inspect = command(_inspect, "inspect", "show the signature, state size, FLOPs, composites and ops")
    bisect = command(_bisect, "bisect", "find the first op that a runtime rejects or gets wrong")
    compile_ = command(_compile, "compile", "compile the step to an IREE .vmfb file")
    convert = command(_convert, "convert", "save the step again, for an older consumer or without 64-bit types")

    runtimes = "xla, iree, reference or package.module:factory"
    verify.add_argument("--runtime", default="xla", help=f"{runtimes} (default: xla)")
    bisect.add_argument("--runtime", required=True, help=runtimes)
    bisect.add_argument("--against", metavar="RUNTIME", help="the runtime to trust (default: xla, on the CPU)")
    bisect.add_argument("-o", "--output", type=Path, default=Path("faulty-op"), help="a folder (default: faulty-op)")
    for sub in (verify, bisect):
        sub.add_argument("--device", help="the runtime's device, such as cpu or cuda:1")

    form = inspect.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--mlir", action="store_true", help="print the module as text")
    inspect.add_argument("--supported", type=Path, metavar="FILE", help="a runtime's ops: say which are missing")

    compile_.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        help="the .vmfb file to write; several programs get their numbers: step.0.vmfb",
    )
    compile_.add_argument("--iree-backend", default="llvm-cpu", help="IREE's target backend (default: llvm-cpu)")
    compile_.add_argument(
        "--iree-flag", action="append", default=[], metavar="FLAG", help="passed to iree-compile: --iree-flag=--FLAG"
    )
    convert.add_argument("-o", "--output", type=Path, required=True, help="the folder to write")
    convert.add_argument("--stablehlo-version", metavar="X.Y.Z", help="the oldest StableHLO that must read it")
    for sub in (compile_, convert):
        sub.add_argument("--narrow", action="store_true", help="replace 64-bit types by 32-bit ones")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 for success, 1 for a mismatch or a missing op, and 2 if it cannot do its work."""
    args = _parser().parse_args(argv)
    if ":" in f"{getattr(args, 'runtime', '')}{getattr(args, 'against', '')}":
        sys.path.append(os.getcwd())  # `python -m trainhlo` finds a runtime beside the user, and so does `trainhlo`
    try:
        status = args.run(args)
        sys.stdout.flush()
        return status
    except trainhlo.Error as error:
        print(f"trainhlo: {error}", file=sys.stderr)
        return 1 if isinstance(error, trainhlo.VerificationError) else 2
    except BrokenPipeError:  # the reader was `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
