"""The strings given to `derive_rng_key` seed the results, so renaming one changes them."""

import ast
from hashlib import blake2b
from pathlib import Path

import pandas as pd

import conclave_gpu
from conclave_gpu.core.rng import derive_rng_key
from tests.formats.inputs import MARKERS

# Add the name of a new stream, and remove that of a deleted one. Never edit a name.
LITERAL_NAMES = {
    "*/batches",
    "*/cells",
    "*/order",
    "align",
    "background",
    "candidates",
    "cell examples",
    "consensus/*",
    "depeche",
    "depeche/*/*",
    "doctor",
    "fifth",
    "forest",
    "groups",
    "kmeans",
    "labelled",
    "landmarks",
    "lasso/*",
    "lists",
    "maps",
    "marker weights",
    "matrix/*",
    "medians",
    "neighbourhoods/*",
    "noise",
    "offsets",
    "pacmap",
    "phenograph/*",
    "pixel examples",
    "pixel sample/*",
    "pool",
    "profiles",
    "projection",
    "prototypes/*",
    "recall",
    "regions",
    "resample",
    "sample",
    "scored",
    "shown",
    "shuffle/*",
    "som cells",
    "som start",
    "som/*",
    "spread",
    "start",
    "sweep/*",
    "thresholds/*",
    "tissue",
    "tsne",
    "umap",
    "weights",
}


def find_literal_names():
    """Return the arguments after the seed of each `derive_rng_key` call, with * for non-literals."""
    names = set()
    for path in Path(conclave_gpu.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not (isinstance(node, ast.Call) and ast.unparse(node.func) == derive_rng_key.__name__):
                continue
            parts = [str(part.value) if isinstance(part, ast.Constant) else "*" for part in node.args[1:]]
            if set(parts) - {"*"}:
                names.add("/".join(parts))
    return names


def test_literal_names_are_unchanged():
    assert find_literal_names() == LITERAL_NAMES


def test_names_passed_through_variables_are_unchanged(release_directory, monkeypatch):
    """The stream names of the lasso and of simulated cells are covered by test_unchanged_outputs.py."""
    names = set()

    def record_name(name, **options):
        names.add(name.decode())
        return blake2b(name, **options)

    monkeypatch.setattr("conclave_gpu.core.rng.blake2b", record_name)
    cells = pd.read_csv(release_directory / "inputs/cells.csv")
    conclave_gpu.Conclave().fit(cells[MARKERS])
    assert names >= {"0/relabel", "0/method", "0/template", "0/network", "0/network/cells"}


def test_key_derivation_is_unchanged():
    assert derive_rng_key(7, "kmeans", 3) == 13446235126098033356
