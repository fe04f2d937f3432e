"""Every public callable has a numpydoc docstring that matches its signature."""

import inspect
import re

import numpy as np
import pytest

import conclave_gpu
from conclave_gpu import SOM, Conclave, FlowSOM, PhenoGraph, jobs, stability
from tests.consensus.cohorts import PANEL

SweepResult = inspect.signature(stability.tune).return_annotation
RESULT_CLASSES = (SweepResult, jobs.PixelClusteringResult)
"""Functions return these; users do not construct them."""
UNDOCUMENTED_ATTRIBUTES = {"n_features_in_", "feature_names_in_", "clustering_", "model_"}
"""Two that every scikit-learn estimator has, and two instances of internal classes."""


def collect_public_callables():
    """Return the exported functions and classes, and the methods that this package defines, by name."""
    exports = {"stability.tune.result": SweepResult}
    for name in conclave_gpu.__all__:
        value = getattr(conclave_gpu, name)
        if inspect.ismodule(value):
            exports |= {f"{name}.{member}": getattr(value, member) for member in value.__all__}
        elif not issubclass(value, Exception):
            exports[name] = value
    callables = {name: value for name, value in exports.items() if callable(value)}
    for class_name, value in exports.items():
        if inspect.isclass(value):
            for name, method in inspect.getmembers(value, inspect.isroutine):
                if not name.startswith("_") and method.__module__.startswith("conclave_gpu"):
                    callables[f"{class_name}.{name}"] = method
    return callables


PUBLIC_CALLABLES = collect_public_callables()


def parse_section(documented_object, title):
    """Return the names in a docstring section, asserting that each entry has a description."""
    docstring = inspect.cleandoc(documented_object.__doc__ or "")
    section = re.search(rf"^{title}\n-+\n(.*?)(?=^\w[\w ]*\n-+$|\Z)", docstring, re.DOTALL | re.MULTILINE)
    names = []
    for heading, description in re.findall(
        r"^(\S.*)(\n {4}\S)?", section[1] if section else "", re.MULTILINE
    ):
        assert description, f"{heading!r} has no description"
        names += heading.partition(" : ")[0].lstrip("*").split(", ")
    return names


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_docstring_matches_signature(name):
    public_callable = PUBLIC_CALLABLES[name]
    signature = inspect.signature(public_callable)
    if public_callable not in RESULT_CLASSES:
        expected = [parameter for parameter in signature.parameters if parameter != "self"]
        assert parse_section(public_callable, "Parameters") == expected
    if inspect.isclass(public_callable):
        assert parse_section(public_callable, "Attributes")
    else:
        assert bool(parse_section(public_callable, "Returns")) == (signature.return_annotation is not None)


@pytest.mark.parametrize("estimator_class", [Conclave, FlowSOM, PhenoGraph, SOM])
def test_documented_attributes_match_fitted_estimator(estimator_class, table):
    estimator = estimator_class(device="cpu").fit(table[PANEL].to_numpy(np.float32)[::5])
    fitted_attributes = {name for name in vars(estimator) if name.endswith("_")}
    assert set(parse_section(estimator_class, "Attributes")) == fitted_attributes - UNDOCUMENTED_ATTRIBUTES
