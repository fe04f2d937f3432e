"""Exports of other programs: synthetic headers in each format, and published files."""

import json

import anndata
import flowio
import numpy as np
import pandas as pd
import pytest

from conclave_gpu.core.errors import InputError
from tests.io.helpers import make_cell_table, read_inputs

# Columns marked * are CD3 and FoxP3; s, x and y mark the sample and the position.
HEADERS = {
    "QuPath": (
        "s=Image|Object ID|x=Centroid X µm|y=Centroid Y µm|Nucleus: Area|Nucleus: CD3 mean|*Cell: CD3 mean"
        "|Cell: CD3 std dev|*Cell: FoxP3 (Opal 570) mean|Cell: DAPI mean|Nucleus/Cell area ratio"
    ),
    "QuPath 2": (
        "x=Centroid X px|y=Centroid Y px|CD3: Cell: Median|*CD3: Cell: Mean|CD3: Membrane: Mean"
        "|CD3: Cell: Max|*FoxP3: Nucleus: Mean|DAPI-01: Cell: Mean|Smoothed: 25 µm: CD3: Cell: Mean"
        "|Detection probability"
    ),
    "QuPath 3": (
        "x=Centroid X µm|y=Centroid Y µm|Cell: Area µm^2|*Cell: CD3: Mean|*Cell: FoxP3: Mean|Cell: CD3: Min"
    ),
    "QuPath 4": (
        "x=Centroid X µm|y=Centroid Y µm|Area µm^2|DAPI: Max|CD3: Median|*CD3: Mean|CD3: Std.Dev."
        "|*FoxP3 (Opal 570): Mean|FoxP3 (Opal 570): Min"
    ),
    "table of statistics": (
        "x=Centroid.X.µm|y=Centroid.Y.µm|Nucleus..CD3.mean|*Cell..CD3.mean|Cell..CD3.std.dev|Cell..DAPI.max"
        "|*FoxP3..Cell..Mean|FoxP3..Cell..Max|Cell..Area"
    ),
    "table of statistics 2": "label|area|CD3_max|*CD3_mean|CD3_std|DAPI_mean|*FoxP3",
    "CODEX 2": "cell_id:cell_id|x=x:x|y=y:y|size:size|DAPI1:DAPI1|*CD3:CD3|*FoxP3",
    "ark-analysis 2": "*CD3|cell_size|eccentricity|extent|label|*FoxP3",
    "plain table 2": (
        "*CD3|*FoxP3|DNA1(Ir191Di)|Nuclei1|DAPI_INT_1|total_counts|nCount_RNA|n_neighbors|dist_to_tumor|XM|cx"
        "|Perim.|IntDen|NumPixels|rowid|Slice|cellLabelInImage"
    ),
    "MCMICRO": (
        "CellID|CD3_intensity_median|DNA1_cellMask|CD3_nucleiMask|*CD3_cellMask|*FoxP3_cellMask"
        "|A488 background|x=X_centroid|y=Y_centroid|Area|Solidity"
    ),
    "HALO": (
        "s=Image Location|Object Id|x=XMin|XMax|y=YMin|YMax|CD3 Positive Classification"
        "|CD3 Nucleus Intensity|*CD3 Cell Intensity|*FoxP3 Nucleus Intensity|DAPI Nucleus Intensity"
        "|CD3 % Nucleus Completeness|Cell Area (µm²)"
    ),
    "inForm": (
        "s=Sample Name|Cell ID|x=Cell X Position|y=Cell Y Position"
        "|*Entire Cell CD3 (Opal 520) Mean (Normalized Counts, Total Weighting)"
        "|Entire Cell CD3 (Opal 520) Total (Normalized Counts, Total Weighting)"
        "|*Entire Cell FoxP3 (Opal 570) Mean"
        "|Entire Cell Autofluorescence Mean (Normalized Counts, Total Weighting)"
    ),
    "CODEX": (
        "cell_id:cell_id|s=region:region|tile_num:tile_num|x=x:x|y=y:y|z:z|x_tile:x_tile|size:size"
        "|cyc001_ch001:HOECHST1|cyc001_ch002:Blank|*cyc002_ch002:CD3|*cyc002_ch003:FoxP3|cyc003_ch004:Empty2"
    ),
    "CellProfiler": (
        "s=ImageNumber|ObjectNumber|AreaShape_Area|*Intensity_MeanIntensity_CD3"
        "|Intensity_MeanIntensityEdge_CD3|Intensity_MedianIntensity_CD3|*Intensity_Mean_FoxP3"
        "|Intensity_MeanIntensity_DNA|x=Location_Center_X|y=Location_Center_Y"
        "|Location_CenterMassIntensity_X_CD3"
    ),
    "ark-analysis": ("cell_size|*CD3|*FoxP3|H3|label|area|y=centroid-0|x=centroid-1|CD3_nuclear|s=fov"),
    "mass cytometry": ("Time|Event_length|*170Er_CD3|*FoxP3(Dy162)Di|191Ir_DNA1|Ce140Di|Center|Residual"),
    "flow cytometry": (
        "FSC-A|SSC-A|*Comp-FITC-A :: CD3|*Comp-PE-A :: FoxP3|Comp-APC-A|Comp-BV510-A :: Live/Dead|Time"
    ),
    "plain table": (
        "s=sample_id|x=Pos_X|y=Pos_Y|*CD3|*FoxP3|Hoechst2|cellSize|UMAP_1|leiden|PatientID|Age|OS_months"
    ),
}


def write_synthetic_export(style, path):
    """Write random values under `HEADERS[style]`; return the frame, marker headers and header per role."""
    tagged_headers = HEADERS[style].split("|")
    names = [name.lstrip("*").partition("=")[2] or name.lstrip("*") for name in tagged_headers]
    frame = pd.DataFrame(np.random.default_rng(0).uniform(20, 900, (9, len(names))).round(2), columns=names)
    roles = {name[0]: name[2:] for name in tagged_headers if name[1] == "="}
    frame = frame.assign(**{roles["s"]: 1} if "s" in roles else {})
    frame.to_csv(path, index=False)
    return frame, [name[1:] for name in tagged_headers if name[0] == "*"], roles


@pytest.mark.parametrize("style", HEADERS)
def test_format_markers_and_roles_are_detected_from_headers(style, tmp_path, conclave):
    frame, columns, roles = write_synthetic_export(style, path := tmp_path / "a.csv")
    summary = json.loads(conclave("inspect", path, "--json").stdout)
    assert summary["format"] == style.rstrip(" 234")
    assert summary["n_cells"] == 9
    assert summary["markers"] == ["CD3", "FoxP3"]
    assert [summary[f"{role}_column"] for role in ("sample", "x", "y")] == [roles.get(role) for role in "sxy"]
    assert summary["transform"] == ("arcsinh" if "cytometry" in style else "none")
    np.testing.assert_array_equal(
        read_inputs(path, transform="none").values, frame[columns].to_numpy(np.float32)
    )


def test_protein_names_override_non_marker_patterns(tmp_path):
    names = ["Histone H3 (pS28)", "Serum response factor", "Y-box 1", "Blood group A", "Collagen type I"]
    frame = pd.DataFrame(np.random.default_rng(0).random((9, len(names))), columns=names)
    for header_template in "{}", "Cell: {} mean":
        frame.rename(columns=header_template.format).to_csv(path := tmp_path / "a.csv", index=False)
        assert read_inputs(path).source.markers == names


def test_non_marker_anndata_variables_are_excluded(tmp_path):
    frame = pd.DataFrame(
        np.random.default_rng(0).random((9, 5)), list("abcdefghi"), [*"xy", "Area", "CD3", "CD4"]
    )
    anndata.AnnData(frame).write_h5ad(path := tmp_path / "a.h5ad")
    result = read_inputs(path)
    assert result.source.markers == ["CD3", "CD4"] and result.details["y"] == list(frame["y"])


@pytest.mark.parametrize("placeholder", ["-", "#DIV/0!", "n.d."])
def test_marker_with_leading_placeholders_is_not_classified_as_text(placeholder, tmp_path):
    frame = make_cell_table(400).assign(note="-")
    frame["CD3"] = frame["CD3"].astype(str).where(frame.index > 300, placeholder)
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=r"column 'CD3', data row 1: .* is not a number"):
        read_inputs(path)


def test_space_delimited_file_is_rejected_with_a_hint(tmp_path):
    (path := tmp_path / "a.txt").write_text("CD3 CD4\n1.5 2.5\n3.5 4.5\n")
    with pytest.raises(InputError, match="Separate its columns"):
        read_inputs(path)


def test_compartment_selects_the_marker_columns(tmp_path):
    frame, _, _ = write_synthetic_export("QuPath", path := tmp_path / "a.csv")
    for result in read_inputs(path, compartment="nucleus"), read_inputs(path, markers=["Nucleus: CD3 mean"]):
        np.testing.assert_array_equal(result.values[:, 0], frame["Nucleus: CD3 mean"].astype(np.float32))
    with pytest.raises(InputError, match="among: cell, nucleus"):
        read_inputs(path, compartment="membrane")
    frame.drop(columns="Cell: CD3 mean").to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(InputError, match=r"b\.csv has no column 'Cell: CD3 mean'"):
        read_inputs(tmp_path)


def test_inspect_reports_unused_columns_with_reasons(tmp_path, conclave):
    write_synthetic_export("plain table", path := tmp_path / "a.csv")
    output = conclave("inspect", path, "--gate", "CD3>1e9").stdout
    for line in "nuclear stain: Hoechst2", "clinical: Age, OS_months", "9 excluded by gates":
        assert line in output
    (markers_path := tmp_path / "markers.txt").write_text("FoxP3\n")
    assert "not asked for: CD3" in conclave("inspect", path, "--markers-file", markers_path).stdout
    assert "Did you mean 'FoxP3'" in conclave("inspect", path, "--markers", "FoxP33", status=2).output


def test_steinbock_tables_are_joined_by_object_id(tmp_path):
    for subdirectory, content in (
        ("intensities", "Object,CD3\n1,0.5\n2,0.7\n"),
        ("regionprops", "Object,centroid-0,centroid-1\n2,20,21\n1,10,11\n"),
    ):
        (tmp_path / subdirectory).mkdir()
        (tmp_path / subdirectory / "image.csv").write_text(content)
    for input_path in tmp_path, tmp_path / "*" / "*.csv", tmp_path / "intensities" / "image.csv":
        assert read_inputs(input_path).details == {"cell_id": ["1", "2"], "x": [11, 21], "y": [10, 20]}
    (tmp_path / "regionprops" / "image.csv").write_text("Object,centroid-0,centroid-1\n2,20,21\n")
    with pytest.raises(InputError, match="Object '1'"):
        read_inputs(tmp_path)


def get_column_range(frame, first_column, last_column, *excluded_names):
    """Return the column names from `first_column` to `last_column` inclusive, without `excluded_names`."""
    return [name for name in frame.loc[:, first_column:last_column] if name not in excluded_names]


def read_reference_export(directory, name):
    """Read export `name` with pandas or anndata; return the table and its marker, sample, x and y columns."""
    if name == "steinbock":
        parts = [
            pd.read_csv(next((directory / name / part).iterdir())) for part in ("intensities", "regionprops")
        ]
        return parts[0].merge(parts[1]), list(parts[0])[1:], None, "centroid-1", "centroid-0"
    if name.endswith("h5ad"):
        data = anndata.read_h5ad(directory / name)
        return data.to_df().join(data.obs), list(data.var_names), "ImageId", "X_position", "Y_position"
    frame = pd.read_csv(directory / name, sep="\t" if name.endswith("txt") else ",")
    non_nuclear_columns = [
        name for name in frame if not any(stain in name for stain in ("DAPI", "DNA_", "HOECHST", "DRAQ"))
    ]
    match name.partition("_")[0]:
        case "ark":
            markers = get_column_range(frame, "Vimentin", "HLA.Class.1", "Background")
            return (
                frame,
                [marker for marker in markers if frame[marker].any()],
                "SampleID",
                "centroid-1",
                "centroid-0",
            )
        case "codex":
            return frame, [name for name in non_nuclear_columns if ":Cyc_" in name], "File Name", "X", "Y"
        case "halo":
            frame = frame.assign(x=frame.eval("(XMin + XMax) / 2"), y=frame.eval("(YMin + YMax) / 2"))
            return frame, [f"Dye {dye} Nucleus Intensity" for dye in range(2, 8)], None, "x", "y"
        case "inform":
            markers = [name for name in non_nuclear_columns if name.startswith("Entire") and "Mean" in name]
            return frame, markers, "Sample Name", "Cell X Position", "Cell Y Position"
        case "mcmicro":
            return (
                frame,
                get_column_range(frame[non_nuclear_columns], "ELANE", "NCAM"),
                None,
                "X_centroid",
                "Y_centroid",
            )
    return (
        frame,
        [name for name in non_nuclear_columns if name.endswith("mean")],
        None,
        "Centroid X µm",
        "Centroid Y µm",
    )


FIRST_MARKER_BY_EXPORT = {
    "ark_cell_table.csv": "Vimentin",
    "codex_schurch.csv": "CD44",
    "halo_object_results.csv": "Opal 620",
    "inform_merge_cell_seg_data.txt": "Alexa 594",
    "mcmicro_exemplar-001--unmicst_cell.csv": "ELANE",
    "qupath_measurements.csv": "CD15",
    "scimap_example.h5ad": "CD25",
    "steinbock": "Ag107",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FIRST_MARKER_BY_EXPORT)
def test_published_tables_match_reference_readers(name, public_data):
    frame, markers, sample, x, y = read_reference_export(public_data / "exports", name)
    result = read_inputs(public_data / "exports" / name)
    assert result.source.markers[0] == FIRST_MARKER_BY_EXPORT[name] and not result.source.is_transformed
    np.testing.assert_array_equal(result.values, frame[markers].to_numpy(np.float32))
    np.testing.assert_allclose([result.details["x"], result.details["y"]], frame[[x, y]].T, rtol=1e-12)
    assert result.samples == list(frame[sample].astype(str)) if sample else len(set(result.samples)) == 1


@pytest.mark.parametrize(
    "name, cofactor, unused_prefixes",
    [
        ("attune_G11", 600, "VL1-H VL1-W"),
        ("bd_68983", 150, "AmCyan-A Qdot"),
        ("bd_fortessa", 150, ""),
        ("cytof_krieg_patient15", 5, "Ir19 Pt19"),
        ("facscalibur_data1", 5.7, "FL2-A"),
    ],
)
def test_published_fcs_files_match_flowio(name, cofactor, unused_prefixes, public_data):
    data = flowio.FlowData(path := public_data / "exports" / "fcs" / f"{name}.fcs")
    # FlowIO would log-amplify the CyTOF file's floats, which the FCS standard prohibits.
    frame = pd.DataFrame(data.as_array(preprocess=data.data_type == "I"), columns=data.pnn_labels)
    if spillover := data.text.get("spill"):
        channel_count, *fields = spillover.split(",")
        spillover_channels = fields[: int(channel_count)]
        matrix = np.array(fields[int(channel_count) :], float).reshape(int(channel_count), -1)
        frame[spillover_channels] = np.linalg.solve(matrix.T, frame[spillover_channels].T).T
    markers = [
        channel
        for channel in frame
        if not channel.startswith(("FSC", "SSC", "Time", *unused_prefixes.split()))
    ]
    result = read_inputs(path)
    np.testing.assert_allclose(result.values, np.arcsinh(frame[markers] / cofactor), atol=1e-6)
    assert set(result.samples) == {name} and result.details == {}


def test_clinical_columns_are_excluded_even_when_renamed(public_data, tmp_path):
    path = public_data / "labelled" / "keren_tnbc_mibi.parquet"
    frame = pd.read_parquet(path)
    markers = get_column_range(frame, "Beta catenin", "Vimentin", "dsDNA")
    assert read_inputs(path).source.markers == markers
    clinical_columns = get_column_range(frame, "patient", "survival_days")
    opaque_names = {name: f"Q{index}" for index, name in enumerate(clinical_columns)}
    frame[::20].rename(columns=opaque_names).to_parquet(tmp_path / "a.pq")
    assert read_inputs(tmp_path / "a.pq").source.markers == markers
