import flowio
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.io.readers.fcs_header import read_fcs_header
from conclave_gpu.io.transforms import apply_transform
from tests.io.helpers import make_fcs_bytes, read_inputs

EVENTS = np.random.default_rng(0).integers(0, 1024, (50, 3))
NAMES, STAINS = ["FSC-A", "FITC-A", "PE-A"], ["", "CD3", "CD4"]


@pytest.fixture
def fcs_file_factory(tmp_path):
    def write_data_sets(*data_sets):
        (path := tmp_path / "a.fcs").write_bytes(b"".join(data_sets))
        return path

    return write_data_sets


@pytest.mark.parametrize("byte_order", ["little", "big"])
@pytest.mark.parametrize("bit_widths", [None, [16] * 3, [24] * 3, [16, 24, 32]])
@pytest.mark.parametrize("end_offset_error", [-1, 0, 1])
def test_events_are_decoded_for_each_byte_order_and_bit_width(
    fcs_file_factory, byte_order, bit_widths, end_offset_error
):
    events = EVENTS * (9001 if bit_widths == [24] * 3 else 1)
    path = fcs_file_factory(
        make_fcs_bytes(events, NAMES, STAINS, bit_widths, byte_order, end_offset_error=end_offset_error)
    )
    np.testing.assert_array_equal(read_inputs(path, transform="none").values, events[:, 1:])


def test_log_amplification_and_gain_are_reversed_and_flag_bits_masked(fcs_file_factory):
    keywords = {"$P2E": "4,0", "$P2R": 1024, "$P3G": 4, "$P3R": 1024}
    path = fcs_file_factory(make_fcs_bytes(EVENTS | 1 << 14, NAMES, STAINS, [16] * 3, keywords=keywords))
    expected = np.column_stack([10 ** (4 * EVENTS[:, 1] / 1024), EVENTS[:, 2] / 4])
    np.testing.assert_allclose(read_inputs(path, transform="none").values, expected, rtol=1e-7)


def test_compensation_recovers_dye_intensities(fcs_file_factory, tmp_path):
    measured = np.column_stack([EVENTS[:, 0], EVENTS[:, 1:] @ [[1, 0.25], [0.125, 1]]])
    path = fcs_file_factory(
        make_fcs_bytes(measured, NAMES, STAINS, keywords={"$SPILLOVER": "2,PE-A,FITC-A,1,0.125,0.25,1"})
    )
    result = read_inputs(path, markers=["CD4"])
    assert (
        result.source.is_transformed
        and "compensated with its own spillover matrix" in result.source.describe_settings()
    )
    np.testing.assert_allclose(result.values, np.arcsinh(EVENTS[:, 2:] / 150), atol=1e-6)
    np.testing.assert_array_equal(
        read_inputs(path, compensation="none", transform="none").values, measured[:, 1:]
    )
    (matrix := tmp_path / "matrix.csv").write_text(";FITC-A;PE-A\nPE-A;12,5;100\nFITC-A;100;25\n")
    result = read_inputs(
        fcs_file_factory(make_fcs_bytes(measured, NAMES, STAINS)), compensation=matrix, transform="none"
    )
    np.testing.assert_allclose(result.values, EVENTS[:, 1:], atol=1e-4)
    assert result.source.get_fingerprints()[-1]["path"] == str(matrix)


@pytest.mark.parametrize(
    "keywords, expected_message",
    [
        ({"SPILL": "2,PE-A,FITC-A,1,1,1,1"}, "cannot be inverted"),
        ({"SPILL": "2,PE-A,APC-A,1,0.1,0,1"}, "no channel 'APC-A'"),
        ({"SPILL": "2,PE-A"}, "incomplete"),
        ({"$TOT": 51}, "truncated"),
        ({"$PAR": ""}, "not valid FCS"),
        ({"$MODE": "C"}, "list-mode"),
    ],
)
def test_invalid_keywords_raise_input_error(fcs_file_factory, keywords, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_inputs(fcs_file_factory(make_fcs_bytes(EVENTS, NAMES, STAINS, keywords=keywords)))


@pytest.mark.parametrize("byte_count", [8, 40, 200, 4100])
def test_truncation_in_any_segment_raises_input_error(fcs_file_factory, byte_count):
    with pytest.raises(InputError, match="truncated"):
        read_inputs(fcs_file_factory(make_fcs_bytes(EVENTS, NAMES, STAINS)[:byte_count]))


def test_lmd_uses_highest_resolution_data_set_with_stains_of_first(fcs_file_factory):
    low_resolution = make_fcs_bytes(
        EVENTS, ["FS Lin", "FL1 Log", "FL2 Log"], STAINS, [16] * 3, has_next_data_set=True
    )
    result = read_inputs(
        fcs_file_factory(
            low_resolution, make_fcs_bytes(EVENTS * 1000, ["FS", "FL1", "FL2"], bit_widths=[32] * 3)
        ),
        transform="none",
    )
    np.testing.assert_array_equal(result.values, EVENTS[:, 1:] * 1000)
    assert result.source.markers == ["CD3", "CD4"]
    assert "data set 2 of 2" in result.source.describe_settings()[-1]
    with pytest.raises(InputError, match="equal resolution"):
        read_inputs(fcs_file_factory(low_resolution, make_fcs_bytes(EVENTS, NAMES, bit_widths=[16] * 3)))


@pytest.mark.parametrize(
    "names, stains, markers",
    [
        (["FL1", "FL1", ""], [], ["FL1", "FL1 (2)", "P3"]),
        (NAMES, ["", "CD3", "CD3"], ["CD3 (FITC-A)", "CD3 (PE-A)"]),
        (["FITC-A", "FITC-H", "PE-A"], ["CD3 FITC", "CD3 FITC", "PE CD4"], ["CD3", "CD4"]),
        (["x:x", "cyc002_ch002:CD3", "cyc002_ch003:CD4"], [], ["CD3", "CD4"]),
        (["Time", "CD3", "CD4"], [], ["CD3", "CD4"]),
        (["HDR-CE", "V1-A", "R1-A"], ["HDR-CE", "CD4 VioBlue-A", "CD8 APC-A"], ["CD4", "CD8"]),
        (["FITC-A", "PE-A", "mCherry-A"], ["CD3", "CD4", "mCherry"], ["CD3", "CD4", "mCherry"]),
        (["Nd142Di", "Er170Di", "Tb159Di"], ["142Nd_CD19 (v)", "CD3", "159Tb_Environ"], ["CD19", "CD3"]),
        (["Nd142Di", "Er170Di", "Ce140Di"], ["142Nd_CD19", "CD3_170Er", "140Ce"], ["CD19", "CD3"]),
    ],
)
def test_marker_names_are_derived_from_channels_and_stains(fcs_file_factory, names, stains, markers):
    result = read_inputs(fcs_file_factory(make_fcs_bytes(EVENTS, names, stains)))
    assert result.source.markers == markers
    np.testing.assert_array_equal(read_inputs(result.source.paths[0], markers=markers).values, result.values)


def test_transformed_values_are_not_transformed_again(fcs_file_factory):
    assert not read_inputs(
        fcs_file_factory(make_fcs_bytes(np.arcsinh(EVENTS / 5), NAMES, STAINS))
    ).source.is_transformed


@pytest.mark.parametrize(
    "gates, inclusion_query",
    [
        (["CD3>100", "FSC-A <= 9e2"], "b > 100 and a <= 900"),
        (["200<FSC-A<800"], "200 < a < 800"),
        (["500 >= PE-A"], "c <= 500"),
        (["FSC-A/NK1/1<1.3"], "a / c < 1.3"),
    ],
)
def test_gates_exclude_cells_on_the_untransformed_scale(fcs_file_factory, gates, inclusion_query):
    path = fcs_file_factory(make_fcs_bytes(EVENTS, NAMES, ["", "CD3", "NK1/1"]))
    result = read_inputs(path, gates=gates)
    np.testing.assert_array_equal(
        result.excluded, ~pd.DataFrame(EVENTS, columns=list("abc")).eval(inclusion_query)
    )
    np.testing.assert_array_equal(result.values, read_inputs(path).values)


@pytest.mark.parametrize("gate", ["CD3", "CD3=4", "CD3>high", "CD33>1", ">1", "1<CD3<2<3"])
def test_invalid_gate_raises_input_error(fcs_file_factory, gate):
    with pytest.raises(InputError, match="--gate"):
        read_inputs(fcs_file_factory(make_fcs_bytes(EVENTS, NAMES, STAINS)), gates=[gate])


def test_logicle_inverts_the_published_biexponential():
    """Compare with Moore and Parks' parameterization, which differs from that of the implementation."""
    full_scale, decades, width = 262144, 4.5, 0.5
    w, b = width / decades, decades * np.log(10)
    d = brentq(lambda d: 2 * (np.log(d) - np.log(b)) + w * (b + d), 1e-6, b)
    c_a = np.exp(2 * w * (b + d))
    f_a = np.exp(b * w) - c_a * np.exp(-d * w)
    a = full_scale / (np.exp(b) - f_a - c_a * np.exp(-d))
    scale = np.linspace(w, 1.3, 200)
    data = a * (np.exp(b * scale) - c_a * np.exp(-d * scale) - f_a)
    values = np.array([[*data, *-data, np.nan]], np.float32)
    apply_transform(values, InputSettings(transform="logicle", logicle_top=full_scale))
    np.testing.assert_allclose(values[0], decades * np.array([*scale, *(2 * w - scale), np.nan]), atol=1e-6)


@pytest.mark.parametrize("path_step", [1, -1])
@pytest.mark.parametrize("events, names", [(EVENTS / 200, NAMES), (EVENTS, ["Time", "Nd142Di", "Er170Di"])])
def test_files_on_different_scales_require_an_explicit_transform(events, names, path_step, tmp_path):
    paths = [tmp_path / "a.fcs", tmp_path / "b.fcs"]
    paths[0].write_bytes(make_fcs_bytes(EVENTS, NAMES, STAINS))
    paths[1].write_bytes(make_fcs_bytes(events, names, STAINS))
    with pytest.raises(InputError, match=r"a\.fcs contains raw flow cytometry values"):
        read_inputs(*paths[::path_step])
    assert len(read_inputs(*paths, cofactor=5).values) == 100


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
@pytest.mark.parametrize("delimiter", "/|\\*\f!")
def test_header_keywords_equal_those_of_flowio(delimiter, encoding, tmp_path):
    fields = ["$PAR", "1", "$Tot", "0", "$DATATYPE", "F", "$P1N", "µ$1", "$P1B", "32", "$P1R", "8"]
    fields += ["$P1E", "0,0", "$P1S", f"NK1{2 * delimiter}1", "$FIL", f"a{4 * delimiter}b"]
    text = delimiter.join(["", *fields, ""]).encode(encoding)
    header = "FCS2.0    " + "".join(f"{offset:8d}" for offset in (58, 57 + len(text), 0, 0, 0, 0))
    (path := tmp_path / "a.fcs").write_bytes(header.encode() + text)
    assert read_fcs_header(path, offset=0).keywords == flowio.FlowData(path, only_text=True).text
