import json

import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy import ndimage

from conclave_gpu.core.errors import InputError
from conclave_gpu.imaging.discovery import find_fields
from conclave_gpu.imaging.mibi.pulse_heights import TuningCurve, compute_divisors, fit_pulse_heights
from conclave_gpu.imaging.mibi.rosetta import Rosetta
from conclave_gpu.results.lock import lock_output_directory
from tests.imaging.tissue import blur_stack, make_synthetic_field, snapshot_files, write_field

MASSES, TARGETS = [39, 117, 142, 197], ["chan_39", "Noodle", "CD3", "Au"]
MATRIX = np.array([[0, 0, 0.01, 0], [0, 0, 0.2, 0], [0.05, 0, 0, 0.3], [0, 0.1, 0.02, 0]])


@pytest.fixture
def mibi_directory(tmp_path):
    """A directory with one field, a toffy panel, and a compensation matrix with permuted masses."""
    write_field(tmp_path, "fov-1-scan-1", make_synthetic_field(0).stack, channels=TARGETS)
    panel = {"Mass": MASSES, "Target": TARGETS, "Start": np.array(MASSES) - 0.3, "Stop": MASSES}
    pd.DataFrame(panel).to_csv(tmp_path / "panel.csv", index=False)
    pd.DataFrame(MATRIX, MASSES, MASSES).iloc[::-1, [2, 0, 1, 3]].to_csv(tmp_path / "matrix.csv")
    return tmp_path


def run_compensate(conclave, mibi_directory, *options, status=0):
    file_options = "--panel", mibi_directory / "panel.csv", "--matrix", mibi_directory / "matrix.csv"
    return conclave(
        "mibi",
        "compensate",
        mibi_directory / "images",
        *file_options,
        "--out",
        mibi_directory / "out",
        *options,
        status=status,
    )


def compute_expected_compensation(matrix):
    stack = blur_stack(make_synthetic_field(0).stack, 1)
    stack[0] *= stack[0].mean() / ndimage.gaussian_filter(stack[0], 100)
    return np.maximum(stack - np.einsum("st,syx->tyx", matrix, stack), 0)


def test_rosetta_matches_worked_example(tmp_path, cpu):
    write_field(tmp_path, "fov", np.arange(1, 5)[:, None, None] * np.ones((4, 6, 6)), channels=TARGETS)
    matrix = np.zeros((4, 4))
    matrix[:, 0] = 0.01, 0.02, 0.04, 0.08
    ((_, stack),) = Rosetta(TARGETS, matrix).compensate_tiles(cpu, find_fields(tmp_path / "images")[0])
    np.testing.assert_allclose(stack[:, 3, 3], [0.51, 2, 3, 4], rtol=1e-6)


def test_tiled_rosetta_matches_formula(mibi_directory, backend):
    (field,) = find_fields(mibi_directory / "images", tile_side=60)
    compensated = np.empty((4, 70, 90))
    for tile, stack in Rosetta(TARGETS, MATRIX, flat_field_channels=["chan_39"]).compensate_tiles(
        backend, field
    ):
        compensated[(slice(None), *tile.slices)] = stack
    np.testing.assert_allclose(compensated, compute_expected_compensation(MATRIX), atol=2e-5)


def test_compensate_writes_tuning_variants_and_preserves_input(mibi_directory, conclave):
    files_before = snapshot_files(mibi_directory)
    run_compensate(conclave, mibi_directory, "--tune", "noodle", "--divisor", 200)
    for subdirectory, factor in ("tune_half", 0.5), ("rescaled", 1), ("tune_double", 2):
        images = [
            tifffile.imread(mibi_directory / "out" / "fov-1-scan-1" / subdirectory / f"{name}.tiff")
            for name in TARGETS
        ]
        np.testing.assert_allclose(
            images, compute_expected_compensation(MATRIX * [[1], [factor], [1], [1]]) / 200, atol=1e-7
        )
    run_compensate(conclave, mibi_directory, "--flat-field", "", "--blur", 0)
    (field,) = find_fields(mibi_directory / "out")
    raw_stack = make_synthetic_field(0).stack
    np.testing.assert_allclose(
        field.read_channel("chan_39"), np.maximum(raw_stack[0] - 0.05 * raw_stack[2], 0), atol=1e-5
    )
    assert files_before.items() <= snapshot_files(mibi_directory).items()


@pytest.mark.parametrize(
    ("corrupt_matrix", "expected_message"),
    [
        (lambda matrix: matrix.drop(index=142, columns=142), "no row for mass 142"),
        (lambda matrix: matrix.rename(columns={142: 143}), "column for mass 143, which is not in the panel"),
        (lambda matrix: matrix + np.eye(4), "0 on its diagonal"),
        (lambda matrix: matrix.replace(0.3, np.nan), "column of mass 197 has a blank"),
        (lambda matrix: pd.concat([matrix, matrix[:1]]), "two rows for one mass"),
    ],
)
def test_invalid_matrix_is_rejected(mibi_directory, conclave, corrupt_matrix, expected_message):
    corrupt_matrix(pd.DataFrame(MATRIX, MASSES, MASSES)).to_csv(mibi_directory / "matrix.csv")
    assert (
        expected_message in run_compensate(conclave, mibi_directory, status=2).output
        and not (mibi_directory / "out").exists()
    )


def test_step_locks_output_directory_until_finished(mibi_directory, conclave, monkeypatch):
    with lock_output_directory(mibi_directory / "out", "mibi.json"):
        assert "Another conclave command" in run_compensate(conclave, mibi_directory, status=2).output
    finished_flags = []

    def assert_locked(*_):
        with (
            pytest.raises(InputError, match="Another conclave command"),
            lock_output_directory(mibi_directory / "out", "mibi.json"),
        ):
            pass
        finished_flags.append(json.loads((mibi_directory / "out" / "mibi.json").read_text())["finished"])

    monkeypatch.setattr("conclave_gpu.imaging.mibi.quality_job.save_plots", assert_locked)
    conclave("mibi", "qc", mibi_directory / "images", "--out", mibi_directory / "out")
    assert finished_flags == [False] and not (mibi_directory / "out" / ".lock").exists()


def test_default_curve_matches_worked_example_and_divisors_are_clipped():
    assert TuningCurve()(5000) == pytest.approx(0.6740, abs=5e-5)
    np.testing.assert_allclose(
        compute_divisors(np.array([100, 5000, 1e6, np.nan]), TuningCurve()), [0.1, 0.674, 1.1, 1], atol=1e-4
    )
    assert TuningCurve("poly_2", [2, 3, 5])(10) == 2 * 10 + 3 * 100 + 5


def test_outliers_are_smoothed_before_the_second_fit():
    acquisition_order = np.arange(30)
    heights = 5000 - 20 * acquisition_order + 0.3 * acquisition_order**2
    noisy_heights, smoothed_heights = heights.copy(), heights.copy()
    noisy_heights[[1, 14, 15]] *= [1.25, 0.7, 1.3]
    smoothed_heights[1] = heights[[0, 2, 3]].mean()
    smoothed_heights[14] = heights[[12, 13, 16, 17]].mean()
    smoothed_heights[15] = smoothed_heights[[13, 14, 16, 17]].mean()
    fitted_heights, is_outlier = fit_pulse_heights(noisy_heights)
    assert list(np.flatnonzero(is_outlier)) == [1, 14, 15]
    np.testing.assert_allclose(
        fitted_heights, np.polyval(np.polyfit(acquisition_order, smoothed_heights, 2), acquisition_order)
    )
    np.testing.assert_allclose(fit_pulse_heights(heights * (acquisition_order != 5))[0], heights)
    assert set(fit_pulse_heights(noisy_heights[:10])[0]) == {np.median(noisy_heights[:10])}
    assert set(fit_pulse_heights(noisy_heights, autogain=True)[0]) == {np.median(noisy_heights)}


def write_mass_table(directory, fov, metric, masses, values):
    directory.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame({"mass": masses, "fov": fov, metric: values})
    table.to_csv(directory / f"{fov}_{metric}s.csv", index=False)


def test_calibrate_recovers_curve_from_detector_sweep(tmp_path, conclave):
    heights = np.linspace(4000, 7000, 6)
    for index, height in enumerate([*heights, 9000]):
        counts = np.array([1e6, 2e6]) * (TuningCurve()(height) if index < 6 else 2)
        write_mass_table(tmp_path / "sweep" / f"{index}v", "fov-1-scan-1", "pulse_height", [92, 98], height)
        write_mass_table(tmp_path / "sweep" / f"{index}v", "fov-1-scan-1", "channel_count", [92, 98], counts)
    assert "6v" in conclave("mibi", "calibrate", tmp_path / "sweep", "--out", tmp_path / "out").output
    fitted_curve = TuningCurve.from_file(tmp_path / "out" / "norm_func.json")
    np.testing.assert_allclose(fitted_curve(heights), TuningCurve()(heights) / TuningCurve()(7000), rtol=1e-6)


def test_normalize_corrects_simulated_drift(mibi_directory, conclave):
    true_stack = make_synthetic_field(0, shape=(20, 24)).stack
    for index in range(12):
        fov, heights = f"fov-{index + 1}-scan-1", (6000 - 150 * index) * np.array([0, 1, 0.95, 1.05])
        sensitivities = np.append(1, TuningCurve()(heights[1:]))
        write_field(mibi_directory, fov, true_stack * sensitivities[:, None, None], channels=TARGETS)
        write_mass_table(mibi_directory / "mph", fov, "pulse_height", MASSES, heights)
        (mibi_directory / "mph" / f"{fov}.json").write_text(
            '{"hvDac": [{"name": "Detector", "currentSetPoint": 1400}]}'
        )
    file_options = "--panel", mibi_directory / "panel.csv", "--pulse-heights", mibi_directory / "mph"
    command = "mibi", "normalize", mibi_directory / "images", *file_options, "--out", mibi_directory / "out"
    assert "no pulses: chan_39" in conclave(*command).output
    fields = find_fields(mibi_directory / "out")
    assert len(fields) == 12
    for field in fields:
        np.testing.assert_allclose([field.read_channel(name) for name in TARGETS], true_stack, rtol=1e-5)
    coefficients = pd.read_csv(mibi_directory / "out" / fov / "normalization_coefs.csv")
    assert list(coefficients.channels) == TARGETS and np.allclose(coefficients.norm_vals, sensitivities)
    (mibi_directory / "mph" / f"{fov}.json").write_text(
        json.dumps({"hvDac": [{"name": "Detector", "currentSetPoint": 1450}]})
    )
    assert "from 1400 to 1450 at fov-12" in conclave(*command, status=2).output
    pd.concat(map(pd.read_csv, mibi_directory.glob("mph/*.csv"))).to_csv(
        mibi_directory / "mph" / "all.csv", index=False
    )
    assert (
        "from 1400"
        in conclave(*command, "--pulse-heights", mibi_directory / "mph" / "all.csv", status=2).output
    )
    (mibi_directory / "mph" / f"{fov}_pulse_heights.csv").unlink()
    assert "for field fov-12" in conclave(*command, status=2).output


def test_qc_detects_simulated_effects_in_images_and_toffy_tables(tmp_path, conclave, monkeypatch):
    # Rendering figures is slow.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **options: path.touch())
    stack = make_synthetic_field(0).stack * np.array([1, 0, 1, 1])[:, None, None]
    gains = {"T1_Tonsil": 1, "T2_tonsil": 3, "T1_R1C1": 1, "T1_R1C2": 3, "T2_R1C1": 50, "T2_R12C1": 20}
    for name, gain in gains.items():
        write_field(tmp_path, name, gain * stack, channels=["CD3", "CD4", "CD8", "Au"])
    for input_directory, output_directory in (
        (tmp_path / "images", tmp_path / "a"),
        (tmp_path / "a", tmp_path / "b"),
    ):
        conclave("mibi", "qc", input_directory, "--out", output_directory, "--controls", "tonsil")
        for metric, expected in {
            "nonzero_mean": [image[image > 0].mean() if image.any() else 0 for image in stack],
            "total_intensity": stack.sum(axis=(1, 2)),
            "percentile_99_9": np.percentile(stack, 99.9, axis=(1, 2)),
        }.items():
            actual = pd.read_csv(output_directory / f"T1_R1C1_{metric}_stats.csv", index_col="channel").iloc[
                :, 1
            ]
            np.testing.assert_allclose(actual[["CD3", "CD4", "CD8", "Au"]], expected, rtol=1e-6)
        slide_effects = pd.read_csv(output_directory / "slide_effects.csv")
        assert list(slide_effects.channel) == ["CD3", "CD4", "CD8"] * 2
        np.testing.assert_allclose(
            slide_effects.log2_nonzero_mean, np.log2([0.5, np.nan, 0.5, 1.5, np.nan, 1.5]), 1e-6
        )
        position_effects = pd.read_csv(output_directory / "position_effects.csv").round(6)[
            ["array", "row", "column", "z_nonzero_mean"]
        ]
        assert position_effects.to_numpy().tolist() == [
            ["T1", 1, 1, -1],
            ["T1", 1, 2, 1],
            ["T2", 1, 1, 1],
            ["T2", 12, 1, -1],
        ]
