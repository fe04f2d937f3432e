"""Simulated inputs for the stored results. They are archived too, so tests never regenerate them."""

import numpy as np
import pandas as pd
import tifffile
import yaml

MARKERS = ["CD45", "CD3", "CD4", "CD8", "CD20", "CD68", "PanCK", "SMA"]
POSITIVE_MARKERS = {
    "CD4 T": ["CD45", "CD3", "CD4"],
    "CD8 T": ["CD45", "CD3", "CD8"],
    "B cell": ["CD45", "CD20"],
    "Macrophage": ["CD45", "CD68"],
    "Tumour": ["PanCK"],
    "Stroma": ["SMA"],
}
MASSES = [39, 117, 142, 197]
CHANNELS = ["chan_39", "Noodle", "CD3", "Au"]
FIELDS = ["T1_R1C1", "T1_R1C2", "T1_Tonsil", "T2_Tonsil"]


def write_inputs(directory):
    rng = np.random.default_rng(0)
    directory.mkdir()
    simulate_cells(rng, samples=["a", "b", "c"], cell_count=200).to_csv(directory / "cells.csv", index=False)
    simulate_new_cells(rng).to_csv(directory / "new_cells.csv", index=False)
    hierarchy = "cell_type,new_name,broad\nStroma,Fibroblast,Other\nB cell,,Immune\nCD4 T,,Immune\n"
    (directory / "hierarchy.csv").write_text(hierarchy)
    write_patient_tables(rng, directory)
    write_images(rng, directory)
    write_instrument_files(rng, directory)
    write_imaging_settings(directory / "imaging.yaml")


def simulate_cells(rng, *, samples, cell_count):
    """Simulate six types, with two-type mixtures, missing values, and a failed stain in the last sample."""
    profiles = np.array([np.isin(MARKERS, markers) for markers in POSITIVE_MARKERS.values()], float)
    tables = []
    for sample in samples:
        types, second_types = rng.integers(0, len(profiles), (2, cell_count))
        is_mixture = rng.random((cell_count, 1)) < 0.2
        weights = is_mixture * rng.uniform(0.3, 0.5, (cell_count, 1))
        signal = (1 - weights) * profiles[types] + weights * profiles[second_types]
        values = signal * rng.lognormal(0, 0.3, signal.shape) + rng.gamma(2, 0.06, signal.shape)
        values *= rng.lognormal(2, 0.15, len(MARKERS))
        values[rng.random(values.shape) < 0.005] = np.nan
        values[0] = np.nan
        table = pd.DataFrame(values.round(2), columns=MARKERS)
        x, y = rng.integers(0, 300, (2, cell_count))
        tables.append(table.assign(sample=sample, x=x, y=y, truth=np.array(list(POSITIVE_MARKERS))[types]))
    tables[-1]["SMA"] = 0.0
    return pd.concat(tables, ignore_index=True)


def simulate_new_cells(rng):
    """Simulate cells as `simulate_cells` does, with 30 profiles that match no type."""
    cells = simulate_cells(rng, samples=["d", "e"], cell_count=200)
    cells.loc[1:30, MARKERS] = (10 * rng.random((30, len(MARKERS))) ** 3).round(2)
    return cells


def write_patient_tables(rng, directory):
    """Write tables for 16 patients with one field each. Responders have more B cells."""
    tables = []
    for index in range(16):
        probabilities = [0.4, 0.3, 0.3] if index % 2 else [0.25, 0.3, 0.45]
        x, y = rng.integers(0, 150, (2, 50))
        columns = {
            "fov": f"fov{index}",
            "patient": f"P{index}",
            "x": x,
            "y": y,
            "cell_type": rng.choice(["B", "T", "Cancer"], 50, p=probabilities),
            "compartment": np.where(x < 75, "cancer_core", "stroma_core"),
            "Ki67": rng.gamma(2, 1, 50).round(1),
        }
        tables.append(pd.DataFrame(columns))
    pd.concat(tables).to_csv(directory / "patient_cells.csv", index=False)
    outcomes = {"patient": [f"P{index}" for index in range(16)], "response": ["no", "yes"] * 8}
    pd.DataFrame(outcomes).to_csv(directory / "outcomes.csv", index=False)


def write_images(rng, directory):
    """Write fields of nine square cells, each with high intensity in one channel."""
    (directory / "masks").mkdir()
    for field in FIELDS:
        mask = np.zeros((24, 24), np.uint8)
        rates = np.full((len(CHANNELS), *mask.shape), 0.2)
        for index in range(9):
            top, left = 8 * (index // 3), 8 * (index % 3)
            mask[top : top + 6, left : left + 6] = index + 1
            rates[rng.integers(len(CHANNELS)), mask == index + 1] = 8
        tifffile.imwrite(directory / "masks" / f"{field}_whole_cell.tiff", mask)
        (directory / "images" / field).mkdir(parents=True)
        for channel, image in zip(CHANNELS, rng.poisson(rates).astype(np.uint8), strict=True):
            tifffile.imwrite(directory / "images" / field / f"{channel}.tiff", image)


def write_instrument_files(rng, directory):
    """Write the panel, compensation matrix, pulse heights and detector sweep of a MIBI run."""
    pd.DataFrame({"Mass": MASSES, "Target": CHANNELS}).to_csv(directory / "panel.csv", index=False)
    matrix = rng.uniform(0, 0.1, (4, 4)).round(2) * (1 - np.eye(4))
    pd.DataFrame(matrix, MASSES, MASSES).to_csv(directory / "matrix.csv")
    for index, field in enumerate(FIELDS):
        write_measure(directory / "pulse_heights", field, measure="pulse_height", value=6000 - 150 * index)
    for index, height in enumerate(range(4000, 7001, 600)):
        sweep_directory = directory / "sweep" / f"{index}v"
        write_measure(sweep_directory, "fov-1", measure="pulse_height", value=height)
        write_measure(sweep_directory, "fov-1", measure="channel_count", value=int(1e4 * height**0.5))


def write_measure(directory, field, *, measure, value):
    directory.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame({"mass": MASSES, "fov": field, measure: value})
    table.to_csv(directory / f"{field}_{measure}s.csv", index=False)


def write_imaging_settings(path):
    settings = {
        "pixels": {"grid": [4, 4], "metaclusters": 5, "passes": 3, "training_share": 0.5},
        "cells": {"grid": [3, 3], "metaclusters": 4, "passes": 20},
    }
    path.write_text(yaml.safe_dump(settings))
