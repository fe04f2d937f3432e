"""Readers for the CSV and JSON files of a MIBI run, as written by toffy and the instrument."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import casefold_name, format_list, make_natural_sort_key, parse_number
from conclave_gpu.io.small_tables import read_small_table

Panel = dict[float, str]
"""Channel names by mass, in ascending order of mass."""
MassValuesByField = dict[str, dict[float, float]]
"""Values by field name (in natural order) and mass."""


def read_panel(path: Path) -> Panel:
    """Read a panel CSV with unique values in the columns Mass and Target."""
    table = read_small_table(path, ("Mass", "Target"))
    masses, targets = parse_finite_numbers(table["Mass"], path, "Mass"), table["Target"]
    if not masses or "" in targets:
        raise InputError(f"{path} has no channels, or a mass without a Target. Enter a Target for each mass.")
    for keys in [f"{mass:g}" for mass in masses], list(map(casefold_name, targets)):
        ((key, count),) = Counter(keys).most_common(1)
        if count > 1:
            raise InputError(f"{path} lists {key} {count} times. Each mass and target must have one row.")
    return dict(sorted(zip(masses, targets, strict=True)))


def resolve_mass(panel: Panel, mass_or_target: str, option_name: str) -> float:
    """Return the mass in `panel` that `mass_or_target`, the value of `option_name`, refers to."""
    for mass, target in panel.items():
        if casefold_name(target) == casefold_name(mass_or_target) or parse_number(mass_or_target) == mass:
            return mass
    raise InputError(f"{option_name} must be a mass or target of the panel; got {mass_or_target!r}.")


def read_rosetta_matrix(path: Path, panel: Panel) -> np.ndarray:
    """Read Rosetta's coefficients (sources, targets), with both axes sorted in the order of `panel`."""
    table = read_small_table(path)
    if len(table) < 2:
        raise InputError(f"{path} is not a matrix. It must have a row and a column for each mass.")
    index_header, *mass_headers = table
    masses_by_axis = {
        "row": parse_finite_numbers(table[index_header], path, "the first column"),
        "column": parse_finite_numbers(mass_headers, path, "the header"),
    }
    for axis, masses in masses_by_axis.items():
        missing, unexpected = sorted(panel.keys() - set(masses)), sorted(set(masses) - panel.keys())
        if unexpected:
            reason = f"a {axis} for mass {_format_masses(unexpected)}, which is not in the panel"
        elif missing:
            reason = f"no {axis} for mass {_format_masses(missing)}"
        elif len(masses) != len(panel):
            reason = f"two {axis}s for one mass"
        else:
            continue
        raise InputError(f"{path} does not match the panel: it has {reason}. Both must list the same masses.")
    values = np.array(
        [parse_finite_numbers(table[header], path, f"the column of mass {header}") for header in mass_headers]
    ).T
    matrix = values[np.ix_(np.argsort(masses_by_axis["row"]), np.argsort(masses_by_axis["column"]))]
    diagonal = zip(panel, matrix.diagonal(), strict=True)
    if invalid_masses := [mass for mass, coefficient in diagonal if coefficient >= 1]:
        raise InputError(
            f"{path} has a diagonal coefficient of 1 or more for mass {_format_masses(invalid_masses)}, "
            "which would produce empty images. Unlike a spillover matrix, a Rosetta matrix has 0 on its "
            "diagonal."
        )
    return matrix


def read_values_by_mass(source: Path, column_name: str) -> MassValuesByField:
    """Read `column_name` ("pulse_height" or "channel_count") by field and mass.

    `source` is a CSV file or a directory of `<fov>_<column_name>s.csv` files.
    """
    paths = [source]
    if source.is_dir():
        matches = [path for path in sorted(source.iterdir()) if f"{column_name}s" in casefold_name(path.name)]
        matches = [
            path for path in matches if path.suffix.lower() == ".csv" and not path.name.startswith(".")
        ]
        if not (paths := [path for path in matches if "combined" not in path.name] or matches):
            raise InputError(
                f"{source} has no file named <fov>_{column_name}s.csv. Extract these files with toffy first."
            )
    values_by_field: MassValuesByField = {}
    for path in paths:
        table = read_small_table(path, ("mass", "fov", column_name))
        masses = parse_finite_numbers(table["mass"], path, "mass")
        values = parse_finite_numbers(table[column_name], path, column_name)
        for fov, mass, value in zip(table["fov"], masses, values, strict=True):
            if values_by_field.setdefault(fov, {}).setdefault(mass, value) != value or value < 0:
                raise InputError(
                    f"{path}: the {column_name} of mass {mass:g} in {fov} is {value:g}, which is negative or "
                    "conflicts with a previous row. Pass one run at a time."
                )
    return {fov: values_by_field[fov] for fov in sorted(values_by_field, key=make_natural_sort_key)}


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`; raise `InputError` if it is invalid."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Copy it again.") from error


def read_detector_voltages(directory: Path, fovs: Sequence[str]) -> dict[str, float]:
    """Read the detector voltage of each of `fovs` that has an instrument file `<fov>.json` in `directory`."""
    voltages = {}
    for fov in fovs:
        if Path(fov).name == fov and (path := directory / f"{fov}.json").is_file():
            try:
                entries = read_json(path)["hvDac"]
                detector = next(entry for entry in entries if entry["name"] == "Detector")
                voltages[fov] = float(detector["currentSetPoint"])
            except (KeyError, TypeError, StopIteration) as error:
                raise InputError(
                    f"{path} contains no detector voltage. Use the file written by the instrument."
                ) from error
    return voltages


def parse_finite_numbers(strings: Sequence[str], path: Path, location: str) -> list[float]:
    """Parse `strings` as finite numbers; `path` and `location` identify them in the error message."""
    numbers = []
    for text in strings:
        if (number := parse_number(text)) is None or not math.isfinite(number):
            value = repr(text) if text else "a blank value"
            raise InputError(f"{path}: {location} has {value}; expected a finite number.")
        numbers.append(number)
    return numbers


def _format_masses(masses: Sequence[float]) -> str:
    return format_list([f"{mass:g}" for mass in masses])
