"""The `trainhlo` command."""

import argparse
import contextlib
import itertools
import json
import math
import os
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import trainhlo
from trainhlo.errors import CRASHED, HUNG, printable

# The commands import what they need, so that --help and a mistyped flag answer at once.

_TIMEOUT = 600.0  # seconds


def _load(args: argparse.Namespace, path: Path | None = None) -> Any:
    exported = trainhlo.load(path := path or args.path)
    if args.step is not None and not isinstance(exported, trainhlo.ExportedJob):
        raise trainhlo.ArgumentError(f"{path} holds one step and no job: leave out --step")
    return exported if args.step is None else exported[args.step]


def _checking_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return what `verify` and `bisect` share. XLA's own device needs no process of its own, nor its memory."""
    is_trusted = args.runtime == "xla" and args.device in (None, "cpu")
    if not is_trusted and not getattr(args, "against", None):
        import jax

        jax.config.update("jax_platforms", "cpu")  # or this process might take a device that the child needs
    timeout = _TIMEOUT if args.timeout is None and not is_trusted else args.timeout
    return {name: getattr(args, name) for name in ("precision", "steps", "batches")} | {"timeout": timeout}


def _verify(args: argparse.Namespace) -> int:
    from trainhlo.tools.suite import verdicts

    if args.plot and args.paths[1:]:
        raise trainhlo.ArgumentError("--plot draws the run of one artifact: name only one")
    artifacts = [(path, _load(args, path)) for path in args.paths]
    _make_room_for_replicas([exported for _, exported in artifacts])
    options = _checking_options(args) | {"plot": args.plot}
    if not args.json and not artifacts[1:]:
        print(trainhlo.verify(artifacts[0][1], args.runtime, args.device, **options))
        return 0
    found = []
    try:
        for entry in verdicts(artifacts, args.runtime, args.device, **options):
            found.append(entry)
            if not args.json:
                print(printable(f"{entry['path']}: {entry['verdict']}\n{entry['report']}", keep="\n"), flush=True)
    finally:  # also if the runtime has stopped working
        if args.json:
            print(json.dumps(found, indent=2))
    return int(any(entry["verdict"] != "passed" for entry in found))


def _inspect(args: argparse.Namespace) -> int:
    from trainhlo.tools import inspection, layer_costs, meshes, supported

    if args.mlir and (args.supported or args.by_layer):
        other = "--supported" if args.supported else "--by-layer"
        raise trainhlo.ArgumentError(f"--mlir prints the module alone: leave out {other}")
    mesh, exported, inlined = _mesh(args), _load(args), dict[str, str]()
    exported = meshes.for_each_device(exported, mesh, inlined) if mesh else exported
    _print_inlined(inlined, sys.stderr)
    if args.by_layer:
        rows = [row for target in exported.targets() for row in layer_costs.by_layer(target)]
        print(json.dumps(rows, indent=2) if args.json else layer_costs.format_rows(rows))
        return 0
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
    from trainhlo.tools import fitting, meshes, supported

    mesh, inlined = _mesh(args), dict[str, str]()
    trainhlo.check_destination(args.output)
    exported = _load(args)
    has = args.supported and supported.OpList(args.supported, [target.program for target in exported.targets()])
    exported = exported.rewritten(lambda each: each.with_module(each.module, args.stablehlo_version))
    exported = exported.narrowed() if args.narrow else exported
    if mesh and not args.shardy:  # first, or a lookup's mask would be that of the whole batch
        exported = meshes.for_each_device(exported, mesh, inlined)
    if has:
        _make_room_for_replicas([exported], at_most=fitting.MAX_CHECKED_REPLICAS)
        exported = exported.rewritten(lambda each: fitting.fitted(each, has))
    annotated = {
        f"module{f'.{target.number}' * bool(target.step)}.shardy.mlir": meshes.with_shardy(target, inlined)
        for target in (exported.targets(mesh) if args.shardy else ())
    }
    exported.save(args.output)
    for name, text in annotated.items():
        with files.replacing(args.output / name) as staging:
            staging.write_text(text, encoding="utf-8")
    _print_inlined(inlined, sys.stdout)
    print(f"wrote {args.output}" + f", with {', '.join(annotated)}" * bool(annotated))
    return 0


def _mesh(args: argparse.Namespace) -> Any:
    from trainhlo.tools.meshes import mesh_from_flags

    if args.mesh is None and args.replicas is None:
        if args.shard or args.shard_state or args.replicate or getattr(args, "shardy", False):
            raise trainhlo.ArgumentError("--shard, --shard-state, --replicate and --shardy need --mesh or --replicas")
        return None
    if args.replicas is not None and args.replicas < 1:
        raise trainhlo.ArgumentError(f"--replicas is {args.replicas}: give a whole number from 1 on")
    axes = f"data={args.replicas}" if args.mesh is None else args.mesh
    return mesh_from_flags(axes, args.shard, args.shard_state, args.replicate)


def _print_inlined(inlined: Mapping[str, str], file: TextIO) -> None:
    for name, reason in inlined.items():
        print(printable(f"inlined the composite {name}, since {reason}"), file=file)


def _make_room_for_replicas(artifacts: Sequence[Any], at_most: float = math.inf) -> None:
    from trainhlo.run.xla.devices import ask_for_cpu_devices

    count = max(target.program.signature.replicas for exported in artifacts for target in exported.targets())
    if 1 < count <= at_most:
        ask_for_cpu_devices(count)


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
    from trainhlo import progress
    from trainhlo.tools.bisection import search_faults

    output = args.output or Path("faulty-ops" if args.all else "faulty-op")
    trainhlo.check_destination(output / "0" if args.all else output)
    search = search_faults(_load(args), args.runtime, args.device, args.against, **_checking_options(args))
    faults = {}
    try:
        with progress.shown("bisect"), contextlib.closing(search):
            for fault in itertools.islice(search, None if args.all else 1):
                path = output / _folder_name(fault.ops) if args.all else output
                fault.save(path)
                faults[path] = fault
    finally:  # a search may take hours, and then lose its device or be interrupted
        if faults:
            _print_faults(faults, args)
    if not faults:
        passed = f"follows XLA for {args.steps} steps" if args.steps else "matches eager PyTorch"
        print("[]" if args.json else f"{args.runtime} {passed}: there is no fault to find")
    return int(bool(faults))


def _print_faults(faults: Mapping[Path, "trainhlo.Fault"], args: argparse.Namespace) -> None:
    if args.json:
        print(json.dumps([fault.as_dict() | {"reproducer": str(path)} for path, fault in faults.items()], indent=2))
        return
    for number, fault in enumerate(faults.values(), 1):
        print(fault.text(f"Fault {number} of {len(faults)}") if args.all else fault)
    what, where = "each" if args.all else "it", ", ".join(map(str, faults))
    print(f"Wrote {what} with its inputs and expected outputs to {where}; trainhlo verify runs it there.")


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
        if run is _verify:
            sub.add_argument("paths", type=Path, nargs="+", metavar="PATH", help="the folder of each artifact")
        else:
            sub.add_argument("path", type=Path, metavar="PATH", help="the artifact's folder")
        sub.add_argument("--step", metavar="NAME", help="one step of a job (default: all)")
        sub.set_defaults(run=run)
        return sub

    verify = command(_verify, "verify", "compare a runtime's results with eager PyTorch's")
    inspect = command(_inspect, "inspect", "show the signature, peak memory, FLOPs, composites and ops")
    bisect = command(_bisect, "bisect", "find the ops that a runtime rejects, gets wrong, crashes on or hangs on")
    compile_ = command(_compile, "compile", "compile the step to an IREE .vmfb file")
    convert = command(_convert, "convert", "save the step again, for a chip that lacks ops or types, or for a mesh")

    runtimes = "xla, iree, reference, package.module:factory or a PJRT plugin.so"
    verify.add_argument("--runtime", default="xla", help=f"{runtimes} (default: xla)")
    verify.add_argument("--json", action="store_true", help="print a JSON list with each path and its verdict")
    verify.add_argument("--plot", type=Path, metavar="FILE", help="with --steps: draw the losses of two free runs")
    bisect.add_argument("--runtime", required=True, help=runtimes)
    bisect.add_argument("--against", metavar="RUNTIME", help="the runtime to trust (default: xla, on the CPU)")
    bisect.add_argument("--all", action="store_true", help="go on, and list every kind of op that is at fault")
    bisect.add_argument("--json", action="store_true", help="print a JSON list of the faults")
    bisect.add_argument("-o", "--output", type=Path, help="a folder (default: faulty-op, or faulty-ops with --all)")
    for sub in (verify, bisect):
        sub.add_argument("--device", help="the runtime's device, such as cpu or cuda:1")
        sub.add_argument("--precision", help="bf16 or tf32, for a chip that rounds the operands of matmuls to that")
        sub.add_argument(
            "--timeout",
            type=float,
            metavar="SECONDS",
            help=f"for one compilation or run, or inf (default: {_TIMEOUT:g})",
        )
        sub.add_argument("--steps", type=int, metavar="N", help="also follow XLA through a run of this length")
        sub.add_argument("--batches", type=Path, metavar="FILE", help="that run's batches, as safetensors")

    form = inspect.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--mlir", action="store_true", help="print the module as text")
    view = inspect.add_mutually_exclusive_group()
    view.add_argument("--by-layer", action="store_true", help="show each layer's FLOPs and bytes")
    view.add_argument("--supported", type=Path, metavar="FILE", help="a runtime's ops: say which are missing")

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
    convert.add_argument("--shardy", action="store_true", help="with a mesh: annotate the whole module instead")
    for sub in (inspect, convert):
        devices = sub.add_mutually_exclusive_group()
        devices.add_argument("--mesh", metavar="AXES", help="one device's part on this mesh, such as data=8,model=4")
        devices.add_argument("--replicas", type=int, metavar="N", help="the same as --mesh data=N")
        sub.add_argument(
            "--shard",
            action="append",
            default=[],
            metavar="PATTERN=AXES",
            help="split these weights, as in '*.q_proj.weight=model,' or '*.o_proj=rowwise'",
        )
        sub.add_argument("--shard-state", action="store_true", help="split all state over data too, as FSDP does")
        sub.add_argument(
            "--replicate",
            action="append",
            default=[],
            metavar="INPUT",
            help="an input that is no batch, such as a mask",
        )
    for sub in (compile_, convert):
        sub.add_argument("--narrow", action="store_true", help="replace 64-bit types by 32-bit ones")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 for success, 1 for a fault or a missing op, and 2 if it cannot do its work."""
    args = _parser().parse_args(argv)
    if ":" in f"{getattr(args, 'runtime', '')}{getattr(args, 'against', '')}":
        sys.path.append(os.getcwd())  # `python -m trainhlo` finds a runtime beside the user, and so does `trainhlo`
    try:
        status = args.run(args)
        sys.stdout.flush()
        return status
    except trainhlo.Error as error:
        print(f"trainhlo: {error}", file=sys.stderr)
        if has_died := getattr(error, "verdict", None) in (CRASHED, HUNG) and args.run is _verify:
            print("trainhlo bisect, with the same options, names the op.", file=sys.stderr)
        return 1 if has_died or isinstance(error, trainhlo.VerificationError) else 2
    except BrokenPipeError:  # the reader was `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
