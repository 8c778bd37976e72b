"""Encodes and decodes `signature.json`, which holds the signature, the versions and the files' checksums."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from trainhlo.artifact.arrays import is_float8
from trainhlo.artifact.disk.files import begins_like
from trainhlo.artifact.nesting import nesting_of, unflatten
from trainhlo.artifact.signature import FAILED_CHECK, MAX_TENSORS, Signature, TensorSpec, state_signature
from trainhlo.artifact.state_names import KINDS
from trainhlo.errors import ArgumentError, ArtifactError
from trainhlo.version import __version__

FORMAT = "trainhlo"
FORMAT_VERSION = 2  # the one that is written
SIGNATURE, MODULE = "signature.json", "module.mlirbc"
STATE, REFERENCE, CASES = "state.safetensors", "reference.safetensors", "cases.safetensors"
OTHER_FILES = re.compile(r"module(\.[0-9]+)?\.mlirbc|(state|reference|cases)\.safetensors")
_STORAGE = {"sketches", "zeros"}
# What a reader may have to know.
_FEATURES = ("checks", "edits", "float8", "job", "mesh", "replicas", "weightless", *_STORAGE)
MAX_BYTES = 256 * 2**20
MAX_PROGRAMS = 128
_OPTIONAL = ("aliases", "nonzero", "narrowed", "kind", "owner", "overwrites", "split", "sharding", "initial")


class Manifest(NamedTuple):
    """What `signature.json` says."""

    state: tuple[TensorSpec, ...]
    signatures: list[Signature]  # one for each program
    steps: list[str] | None  # in a job, the step that each program computes
    files: dict[str, tuple[int, str]]  # each other file's size and checksum
    storage: set[str]  # the features that say how those files hold their tensors

    @property
    def modules(self) -> list[str]:
        """The programs' files. They go by number, since a step's name may be any text."""
        return [MODULE] if self.steps is None else [f"module.{number}.mlirbc" for number in range(len(self.steps))]


def _entries(specs: tuple[TensorSpec, ...], role: str) -> list[dict[str, Any]]:
    return [
        {"name": spec.name, "role": role, "shape": spec.shape, "dtype": spec.dtype}
        | {key: getattr(spec, key) for key in _OPTIONAL if getattr(spec, key)}
        for spec in specs
    ]


def _program(signature: Signature) -> dict[str, Any]:
    state, checks = _entries(signature.state, "state"), signature.checks
    return {
        "arguments": state + _entries(signature.inputs, "input"),
        "results": state + _entries(signature.outputs, "output") + _entries((FAILED_CHECK,) * bool(checks), "check"),
        "nesting": signature.nesting,
        "constants": {path: nesting_of(v, path, lambda name, _: name) for path, v in signature.constants.items()},
        **({"checks": checks} if checks else {}),
        **({"replicas": signature.replicas} if signature.replicas > 1 else {}),
        **({"mesh": list(signature.mesh.items())} if signature.mesh else {}),  # a list, since their order counts
    }


def encode(index: Manifest, stablehlo_version: str) -> bytes:
    """Return the bytes of `signature.json`."""
    files = {name: {"bytes": size, "sha256": digest} for name, (size, digest) in index.files.items()}
    features = ["checks"] * any(signature.checks for signature in index.signatures) + ["job"] * bool(index.steps)
    features += ["edits"] * any("edits" in signature.nesting for signature in index.signatures)
    features += ["mesh"] * any(signature.mesh for signature in index.signatures)
    specs = (spec for signature in index.signatures for spec in (*signature.inputs, *signature.outputs))
    features += ["float8"] * any(is_float8(spec.dtype) for spec in (*index.state, *specs))
    features += ["replicas"] * any(signature.replicas > 1 for signature in index.signatures)
    features += ["weightless"] * any(spec.initial for spec in index.state)
    features += sorted(index.storage)
    reference = {"reference": REFERENCE} if REFERENCE in files else {}
    programs = zip(index.steps or ["step"], index.modules, index.signatures, strict=True)
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "producer": f"trainhlo {__version__}",
        "stablehlo_version": stablehlo_version,
        "features": features,
        "state": _entries(index.state, "state"),
        "programs": [
            {"step": step, "module": file} | reference | _program(program) for step, file, program in programs
        ],
    }
    if CASES in files:
        manifest["cases"] = files.pop(CASES)
    manifest["files"] = files
    manifest["sha256"] = checksum(manifest)
    data = f"{_layout(manifest, depth=2)}\n".encode()
    if len(data) > MAX_BYTES:
        raise ArtifactError(f"the signature takes {len(data):,} bytes, over the limit of {MAX_BYTES:,}")
    return data


def _layout(value: Any, depth: int, indent: str = "") -> str:
    """Return JSON with a line for each item down to `depth`, which is one tensor or file."""
    if not depth or not isinstance(value, (dict, list)):
        return json.dumps(value)
    items = value.items() if isinstance(value, dict) else ((None, item) for item in value)
    lines = (
        f"{indent}  {'' if key is None else f'{json.dumps(key)}: '}"
        + _layout(item, depth - 1 + 2 * (key == "programs" and not indent), f"{indent}  ")
        for key, item in items
    )
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}\n" + ",\n".join(lines) + f"\n{indent}{closing}"


def checksum(manifest: dict[str, Any]) -> str:
    """Hash a manifest's content, not its bytes, so that an editor may change the encoding or the layout."""
    return json_digest({key: value for key, value in manifest.items() if key != "sha256"})


def json_digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def read_json(file: BinaryIO) -> dict[str, Any]:
    """Parse a `signature.json` of any format version, and check only that trainhlo wrote it."""
    path = file.name
    if (size := os.fstat(file.fileno()).st_size) > MAX_BYTES:
        raise ArtifactError(f"{path} has {size:,} bytes, over the limit of {MAX_BYTES:,}")
    try:
        manifest = json.loads(file.read())
    except RecursionError:
        raise ArtifactError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise ArtifactError(f"{path} is truncated or is not JSON: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ArtifactError(f'{path} is not the signature of a trainhlo artifact: it lacks "format": "{FORMAT}"')
    return manifest


def is_cut_short(path: Path) -> bool:
    """Return whether a file that cannot be parsed begins as our `signature.json` does, as far as it goes."""
    return path.is_file() and begins_like(path, f'{{\n  "format": "{FORMAT}"'.encode())


def listed_files(manifest: dict[str, Any]) -> set[str]:
    """Return the names of the other files that a manifest claims, however damaged it is otherwise."""
    files = manifest.get("files")
    names = {*(files if isinstance(files, dict) else ()), *[CASES] * ("cases" in manifest)}
    return set(filter(OTHER_FILES.fullmatch, names))


def decode(file: BinaryIO) -> Manifest:
    """Read and check a `signature.json`."""
    path, manifest = file.name, read_json(file)
    version = manifest.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ArtifactError(
            f"{path} has format {version}, newer than the format {FORMAT_VERSION} that trainhlo "
            f"{__version__} reads: upgrade trainhlo"
        )
    try:
        if version not in (1, 2):
            raise ValueError(f"its format_version is {version!r}")
        features = manifest["features"] if version == 2 else ()
        if unknown := [feature for feature in features if feature not in _FEATURES]:
            raise ArtifactError(f"{path} needs {unknown[0]!r}, which trainhlo {__version__} lacks: upgrade trainhlo")
        programs = manifest["programs"] if version == 2 else [manifest | {"module": MODULE, "checks": ()}]
        steps = _steps(programs) if "job" in features else None
        if steps is None and [(x.get("module"), x.get("reference", REFERENCE)) for x in programs] != [
            (MODULE, REFERENCE)
        ]:
            raise ValueError(f'without the feature "job" it must have one program, in {MODULE}')
        if any(
            len(program["arguments"]) > MAX_TENSORS or len(program["results"]) > MAX_TENSORS for program in programs
        ):
            raise ValueError(f"it lists more than the limit of {MAX_TENSORS:,} tensors")
        if manifest["sha256"] != checksum(manifest):
            raise ArtifactError(
                f"{path} was altered: its content does not match its checksum. Restore it or export again"
            )
        signatures = list(map(_signature, programs))
        state = state_signature(map(_spec, manifest["state"])).state if version == 2 else signatures[0].state
        if not (
            all(map(set(state).issuperset, (x.state for x in signatures))) if steps else signatures[0].state == state
        ):
            raise ValueError("the state differs between the artifact and a program")
        files = manifest["files"] | ({CASES: manifest["cases"]} if "cases" in manifest else {})
        files = {name: (int(file["bytes"]), str(file["sha256"])) for name, file in files.items()}
        index = Manifest(state, signatures, steps, files, _STORAGE.intersection(features))
        if [program["module"] for program in programs] != index.modules:
            raise ValueError(f"its programs are not in the files {index.modules[0]} and so on")
        return index
    except KeyError as error:
        raise ArtifactError(f"{path} is malformed: it lacks {error}") from None
    except (
        ArgumentError,
        AttributeError,
        OverflowError,
        IndexError,
        RecursionError,
        StopIteration,
        TypeError,
        ValueError,
    ) as error:
        raise ArtifactError(f"{path} is malformed: {error}") from None


def _steps(programs: list[dict[str, Any]]) -> list[str]:
    if not 0 < len(programs) <= MAX_PROGRAMS:
        raise ValueError(f"it has {len(programs):,} programs, and a job has from 1 to {MAX_PROGRAMS}")
    if not all(isinstance(program["step"], str) for program in programs):
        raise ValueError("the name of a step is not a string")
    return [program["step"] for program in programs]


def _signature(program: dict[str, Any]) -> Signature:
    checks, results = program.get("checks", ()), list(program["results"])
    if checks and (results[-1]["role"] != "check" or _spec(results.pop()) != FAILED_CHECK):
        raise ValueError(f"it has checks, and its last result is not {FAILED_CHECK.name}")
    state, inputs = _split(program["arguments"], "input")
    returned, outputs = _split(results, "output")
    if returned != state:
        raise ValueError("the state differs between its arguments and its results")
    constants = {path: unflatten(nesting, iter(())) for path, nesting in program.get("constants", {}).items()}
    replicas, mesh = program.get("replicas", 1), dict(program.get("mesh", ()))
    return Signature(state, inputs, outputs, program["nesting"], constants, checks, replicas, mesh)


def _split(entries: list[dict[str, Any]], other_role: str) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    roles = [entry["role"] for entry in entries]
    count = roles.count("state")
    if roles != ["state"] * count + [other_role] * (len(roles) - count):
        raise ValueError(f"the roles are not state first and then {other_role}")
    specs = tuple(map(_spec, entries))
    return specs[:count], specs[count:]


def _spec(entry: dict[str, Any]) -> TensorSpec:
    optional = {key: entry[key] for key in _OPTIONAL if key in entry}
    if optional.get("kind") not in KINDS:  # a later release may add a kind without changing the format
        optional["kind"] = None
    return TensorSpec(entry["name"], entry["shape"], entry["dtype"], **optional)
