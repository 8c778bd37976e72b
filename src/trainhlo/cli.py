"""The `trainhlo` command."""

import argparse
import json
import math
import os
import re
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import trainhlo
from trainhlo.errors import printable

# The commands import what they need, so that --help and a mistyped flag answer at once.


def _load(args: argparse.Namespace) -> Any:
    exported = trainhlo.load(args.path)
    if args.step is not None and not isinstance(exported, trainhlo.ExportedJob):
        raise trainhlo.ArgumentError(f"{args.path} holds one step and no job: leave out --step")
    return exported if args.step is None else exported[args.step]


def _verify(args: argparse.Namespace) -> int:
    exported = _make_room_for_replicas(_load(args))
    print(trainhlo.verify(exported, args.runtime, args.device, precision=args.precision))
    return 0


def _inspect(args: argparse.Namespace) -> int:
    from trainhlo.tools import inspection, supported

    if args.mlir and args.supported:
        raise trainhlo.ArgumentError("--mlir prints the module alone: leave out --supported")
    exported = _load(args)
    if args.mlir:
        # MLIR's tools split their input at this line.
        texts = (
            f"// {printable(target.label)}\n" * bool(target.label) + target.program.mlir_module()
            for target in exported.targets()
        )
        print("\n// -----\n".join(texts))
        return 0
    if args.supported:
        missing = supported.find_missing([target.program for target in exported.targets()], args.supported)
        print(json.dumps(missing, indent=2) if args.json else supported.format_missing(missing))
        return int(bool(missing["missing"]))
    if isinstance(exported, trainhlo.ExportedStep):
        summary = inspection.summarize(exported)
        print(json.dumps(summary, indent=2) if args.json else inspection.format_summary(summary))
    else:
        summary = inspection.summarize_job(exported)
        print(json.dumps(summary, indent=2) if args.json else inspection.format_job_summary(summary, bool(args.step)))
    return 0


def _convert(args: argparse.Namespace) -> int:
    from trainhlo.artifact.disk import files
    from trainhlo.tools import fitting, replicas, supported

    if args.replicas is None and (args.shardy or args.replicate):
        raise trainhlo.ArgumentError("--shardy and --replicate need --replicas N")
    trainhlo.check_destination(args.output)
    exported = _load(args)
    inputs = [spec.name for target in exported.targets() for spec in target.program.signature.inputs]
    if unknown := set(args.replicate) - set(inputs):
        raise trainhlo.ArgumentError(f"--replicate names {min(unknown)!r}, and the inputs are {', '.join(inputs)}")
    has = args.supported and supported.OpList(args.supported, [target.program for target in exported.targets()])
    exported = exported.rewritten(lambda each: each.with_module(each.module, args.stablehlo_version))
    exported = exported.narrowed() if args.narrow else exported
    if args.replicas is not None and not args.shardy:  # first, or a lookup's mask would be that of the whole batch
        exported = exported.rewritten(lambda each: replicas.for_replicas(each, args.replicas, args.replicate))
    if has:
        _make_room_for_replicas(exported, at_most=fitting.MAX_CHECKED_REPLICAS)
        exported = exported.rewritten(lambda each: fitting.fitted(each, has))
    annotated = {
        f"module{f'.{target.number}' * bool(target.step)}.shardy.mlir": replicas.with_shardy(
            target.program, args.replicas, args.replicate
        )
        for target in (exported.targets() if args.shardy else ())
    }
    exported.save(args.output)
    for name, text in annotated.items():
        with files.replacing(args.output / name) as staging:
            staging.write_text(text, encoding="utf-8")
    print(f"wrote {args.output}" + f", with {', '.join(annotated)}" * bool(annotated))
    return 0


def _make_room_for_replicas(exported: Any, at_most: float = math.inf) -> Any:
    from trainhlo.run.xla.replicas import ask_for_cpu_devices

    if 1 < (count := max(target.program.signature.replicas for target in exported.targets())) <= at_most:
        ask_for_cpu_devices(count)
    return exported


def _compile(args: argparse.Namespace) -> int:
    from trainhlo.run.iree.compiler import save_vmfbs

    programs, output = _load(args).targets(), args.output
    paths = (
        [output.parent / f"{output.stem}.{target.number}{output.suffix}" for target in programs]
        if programs[1:]
        else [output]
    )
    modules = [(target.program.narrowed() if args.narrow else target.program).module for target in programs]
    save_vmfbs(dict(zip(paths, modules, strict=True)), args.iree_backend, args.iree_flag)
    for path, target in zip(paths, programs, strict=True):
        print(f"wrote {path}" + f" for {printable(target.label)}" * bool(target.label))
    return 0


def _bisect(args: argparse.Namespace) -> int:
    output = args.output or Path("faulty-ops" if args.all else "faulty-op")
    trainhlo.check_destination(output / "0" if args.all else output)
    subject, options = (_load(args), args.runtime, args.device), {"against": args.against, "precision": args.precision}
    found = trainhlo.find_faults(*subject, **options) if args.all else [trainhlo.bisect(*subject, **options)]
    faults = {output / _folder_name(fault.ops) if args.all else output: fault for fault in found if fault}
    for number, fault in enumerate(() if args.json else faults.values(), 1):
        print(fault.text(f"Fault {number} of {len(faults)}") if args.all else fault)
    for path, fault in faults.items():
        fault.save(path)
    if args.json:
        print(json.dumps([fault.as_dict() | {"reproducer": str(path)} for path, fault in faults.items()], indent=2))
    elif not faults:
        print(f"{args.runtime} matches eager PyTorch: there is no fault to find")
    else:
        what, where = "each" if args.all else "it", ", ".join(map(str, faults))
        print(f"Wrote {what} with its inputs and expected outputs to {where}; trainhlo verify runs it there.")
    return int(bool(faults))


def _folder_name(ops: Sequence[str]) -> str:
    """Name a fault's folder. A composite's name may be any text, so only a checksum keeps those apart."""
    text = " ".join(ops).replace("stablehlo.", "")
    name = "-".join(re.findall(r"[a-z0-9_]+", text.lower()))[:60]
    return name if name == text else f"{name}-{zlib.crc32(text.encode()):08x}"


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
    inspect = command(_inspect, "inspect", "show the signature, peak memory, FLOPs, composites and ops")
    bisect = command(_bisect, "bisect", "find the ops that a runtime rejects or gets wrong")
    compile_ = command(_compile, "compile", "compile the step to an IREE .vmfb file")
    convert = command(_convert, "convert", "save the step again, for a chip that lacks ops or types, or for replicas")

    runtimes = "xla, iree, reference or package.module:factory"
    verify.add_argument("--runtime", default="xla", help=f"{runtimes} (default: xla)")
    bisect.add_argument("--runtime", required=True, help=runtimes)
    bisect.add_argument("--against", metavar="RUNTIME", help="the runtime to trust (default: xla, on the CPU)")
    bisect.add_argument("--all", action="store_true", help="go on, and list every kind of op that is at fault")
    bisect.add_argument("--json", action="store_true", help="print a JSON list of the faults")
    bisect.add_argument("-o", "--output", type=Path, help="a folder (default: faulty-op, or faulty-ops with --all)")
    for sub in (verify, bisect):
        sub.add_argument("--device", help="the runtime's device, such as cpu or cuda:1")
        sub.add_argument("--precision", help="bf16 or tf32, for a chip that rounds the operands of matmuls to that")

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
    convert.add_argument("--supported", type=Path, metavar="FILE", help="a chip's ops: rewrite the others with them")
    convert.add_argument("--replicas", type=int, metavar="N", help="write one replica's module, with collectives")
    convert.add_argument("--shardy", action="store_true", help="with --replicas: annotate the whole module instead")
    convert.add_argument(
        "--replicate", action="append", default=[], metavar="INPUT", help="an input that is no batch, such as a mask"
    )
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
