"""The manifest fields that workflows have in common, and the check of a file's format version."""

import json
from pathlib import Path
from typing import Any, TypedDict

from conclave_gpu.core.errors import InputError

FORMAT_VERSION = 2
"""The highest format that is read, and that of consensus runs and their models.

Format 2 adds a model's network and the canonical order of its types. Other manifests keep their own number
until their content changes, and then take the next value of this one.
"""

RUN_MANIFEST_NAME = "run.json"
FLOWSOM_MANIFEST_NAME = "flowsom.json"
PIXIE_KIND = "pixie"
"""The `kind` that distinguishes Pixie's run.json from that of a consensus run."""

STARTED, CLUSTERED, LABELED = "started", "clustered", "labelled"


class Manifest(TypedDict, total=False):
    """The base of every manifest. All keys are optional, because a command adds them as it proceeds."""

    format_version: int
    format: int
    """The name of `format_version` in flowsom.json and tune.json."""
    version: str
    """The release of conclave-gpu that created the result."""


class StageRecord(TypedDict):
    seconds: float
    device: str
    implementation: dict[str, str]


class RunManifest(Manifest, total=False):
    """The keys of run.json that consensus and Pixie runs have in common."""

    kind: str
    state: str
    settings: dict[str, Any]
    markers: list[str]
    samples: list[str]
    n_cells: int
    device: str
    stages: dict[str, StageRecord]
    summary: dict[str, Any]


def read_versioned_json(path: Path, format_key: str = "format_version") -> dict[str, Any]:
    """Return the content of a manifest or model.json, after checking the format under `format_key`."""
    try:
        content = json.loads(path.read_bytes())
        format_version = int(content[format_key])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is corrupt or was not written by conclave. Use another directory."
        ) from error
    if format_version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {format_version}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade conclave-gpu."
        )
    return content
