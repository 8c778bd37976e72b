"""Encodes and decodes `signature.json`, which holds the signature, the versions and the files' checksums."""

import hashlib
import json
import os
from typing import Any, BinaryIO

from trainhlo.artifact.nesting import nesting_of, unflatten
from trainhlo.artifact.signature import MAX_TENSORS, Signature, TensorSpec
from trainhlo.artifact.state_names import KINDS
from trainhlo.errors import ArgumentError, ArtifactError
from trainhlo.version import __version__

FORMAT = "trainhlo"
FORMAT_VERSION = 1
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
        "format_version": FORMAT_VERSION,
        "producer": f"trainhlo {__version__}",
        "stablehlo_version": stablehlo_version,
        "arguments": entries(signature.state, "state") + entries(signature.inputs, "input"),
        "results": entries(signature.state, "state") + entries(signature.outputs, "output"),
        "nesting": signature.nesting,
        "constants": {path: nesting_of(v, path, lambda name, _: name) for path, v in signature.constants.items()},
        "files": files,
    }
    manifest["sha256"] = checksum(manifest)
    data = ("{\n" + ",\n".join(f'  "{key}": {_layout(value)}' for key, value in manifest.items()) + "\n}\n").encode()
    if len(data) > MAX_BYTES:
        raise ArtifactError(f"the signature takes {len(data):,} bytes, over the limit of {MAX_BYTES:,}")
    return data


def _layout(value: Any) -> str:
    """Return JSON with one tensor or file to a line."""
    if isinstance(value, dict):
        return "{\n" + ",\n".join(f"    {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()) + "\n  }"
    if isinstance(value, list):
        return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
    return json.dumps(value)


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
        if version != FORMAT_VERSION:
            raise ValueError(f"its format_version is {version!r}")
        if len(manifest["arguments"]) > MAX_TENSORS or len(manifest["results"]) > MAX_TENSORS:
            raise ValueError(f"it lists more than the limit of {MAX_TENSORS:,} tensors")
        if manifest["sha256"] != checksum(manifest):
            raise ArtifactError(
                f"{path} was altered: its content does not match its checksum. Restore it or export again"
            )
        state, inputs = _split(manifest["arguments"], "input")
        returned, outputs = _split(manifest["results"], "output")
        if returned != state:
            raise ValueError("the state differs between its arguments and its results")
        files = {name: (int(entry["bytes"]), str(entry["sha256"])) for name, entry in manifest["files"].items()}
        constants = {path: unflatten(nesting, iter(())) for path, nesting in manifest.get("constants", {}).items()}
        return Signature(state, inputs, outputs, manifest["nesting"], constants), files
    except KeyError as error:
        raise ArtifactError(f"{path} is malformed: it lacks {error}") from None
    except (
        ArgumentError,
        AttributeError,
        OverflowError,
        RecursionError,
        StopIteration,
        TypeError,
        ValueError,
    ) as error:
        raise ArtifactError(f"{path} is malformed: {error}") from None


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
