"""Encodes and decodes `signature.json`, which holds the signature, the versions and the files' checksums."""

import hashlib
import json
import os
from typing import Any, BinaryIO

from trainhlo.artifact.nesting import nesting_of, unflatten
from trainhlo.artifact.signature import FAILED_CHECK, MAX_TENSORS, Signature, TensorSpec
from trainhlo.artifact.state_names import KINDS
from trainhlo.errors import ArgumentError, ArtifactError
from trainhlo.version import __version__

FORMAT = "trainhlo"
FORMAT_VERSION = 2  # the newest; a step that format 1 can express is written as that
MODULE, REFERENCE = "module.mlirbc", "reference.safetensors"
_FEATURES = ("checks",)  # what a reader of format 2 must know, of those that this release does
MAX_BYTES = 256 * 2**20
_OPTIONAL = ("aliases", "nonzero", "narrowed", "kind", "owner", "overwrites")


def encode(signature: Signature, stablehlo_version: str, files: dict[str, Any]) -> bytes:
    """Return the bytes of `signature.json`. `files` has each other file's size and checksum."""

    def entries(specs: tuple[TensorSpec, ...], role: str) -> list[dict[str, Any]]:
        return [
            {"name": spec.name, "role": role, "shape": spec.shape, "dtype": spec.dtype}
            | {key: getattr(spec, key) for key in _OPTIONAL if getattr(spec, key)}
            for spec in specs
        ]

    manifest: dict[str, Any] = {
        "format": FORMAT,
        "format_version": 1,
        "producer": f"trainhlo {__version__}",
        "stablehlo_version": stablehlo_version,
    }
    program: dict[str, Any] = {
        "arguments": entries(signature.state, "state") + entries(signature.inputs, "input"),
        "results": entries(signature.state, "state") + entries(signature.outputs, "output"),
        "nesting": signature.nesting,
        "constants": {path: nesting_of(v, path, lambda name, _: name) for path, v in signature.constants.items()},
    }
    if signature.checks:
        program["results"] += entries((FAILED_CHECK,), "check")
        homes = {"step": "step", "module": MODULE} | ({"reference": REFERENCE} if REFERENCE in files else {})
        programs = [homes | program | {"checks": signature.checks}]
        manifest |= {"format_version": 2, "features": ["checks"], "state": entries(signature.state, "state")}
        manifest |= {"programs": programs, "files": files}
    else:
        manifest |= program | {"files": files}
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
    content = {key: value for key, value in manifest.items() if key != "sha256"}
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


def decode(file: BinaryIO) -> tuple[Signature, dict[str, tuple[int, str]]]:
    """Check a `signature.json`, and return the signature and each listed file's size and checksum."""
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
        program = manifest if version == 1 else _only_program(path, manifest)
        if len(program["arguments"]) > MAX_TENSORS or len(program["results"]) > MAX_TENSORS:
            raise ValueError(f"it lists more than the limit of {MAX_TENSORS:,} tensors")
        if manifest["sha256"] != checksum(manifest):
            raise ArtifactError(
                f"{path} was altered: its content does not match its checksum. Restore it or export again"
            )
        checks, results = program.get("checks", ()) if version == 2 else (), list(program["results"])
        if checks and (results[-1]["role"] != "check" or _spec(results.pop()) != FAILED_CHECK):
            raise ValueError(f"it has checks, and its last result is not {FAILED_CHECK.name}")
        state, inputs = _split(program["arguments"], "input")
        returned, outputs = _split(results, "output")
        if returned != state or (version == 2 and tuple(map(_spec, manifest["state"])) != state):
            raise ValueError("the state differs between its arguments and its results")
        files = {name: (int(entry["bytes"]), str(entry["sha256"])) for name, entry in manifest["files"].items()}
        constants = {path: unflatten(nesting, iter(())) for path, nesting in program.get("constants", {}).items()}
        return Signature(state, inputs, outputs, program["nesting"], constants, checks), files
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


def _only_program(path: str, manifest: dict[str, Any]) -> dict[str, Any]:
    if unknown := [feature for feature in manifest["features"] if feature not in _FEATURES]:
        raise ArtifactError(f"{path} needs {unknown[0]!r}, which trainhlo {__version__} lacks: upgrade trainhlo")
    program, *others = manifest["programs"]
    if others or (program["module"], program.get("reference", REFERENCE)) != (MODULE, REFERENCE):
        raise ValueError(f'without the feature "job" it must have one program, in {MODULE}')
    return program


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
