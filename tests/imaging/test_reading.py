import json
import subprocess
import sys
from html import escape

import numpy as np
import pytest
import tifffile

from conclave_gpu.core.errors import InputError
from conclave_gpu.imaging.discovery import find_fields, read_channel_names
from conclave_gpu.imaging.fields import resolve_common_channels
from conclave_gpu.imaging.settings import ImagingSettings, RelabelRule, read_imaging_settings
from conclave_gpu.imaging.tiff_writer import PlaneWriter
from conclave_gpu.imaging.tiles import Tile, make_tile_grid
from tests.imaging.tissue import CHANNELS, make_synthetic_field, write_cohort, write_field, write_mask

STACK = np.random.default_rng(0).integers(0, 60_000, (5, 50, 75)).astype(np.uint16)
CHANNEL_NAMES = ["DNA", "CD3", "Na/K & more", "α-SMA", "CD8"]
OME_OPTIONS = {"ome": True, "metadata": {"axes": "CYX", "Channel": {"Name": CHANNEL_NAMES}}}


def write_pages(path, make_description):
    with tifffile.TiffWriter(path) as file:
        for name, image in zip(CHANNEL_NAMES, STACK, strict=True):
            file.write(image, description=make_description(name), metadata=None)


def write_pyramid(path):
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(STACK, subifds=1, tile=(16, 16), metadata=OME_OPTIONS["metadata"], compression="zlib")
        file.write(STACK[:, ::2, ::2], subfiletype=1, tile=(16, 16))


def make_writer(pixels=STACK, **options):
    return lambda path: tifffile.imwrite(path, pixels, photometric="minisblack", **options)


# Layout name: (function that writes the file, whether the file stores channel names).
WRITERS = {
    "plain": (make_writer(), False),
    "big-endian": (make_writer(byteorder=">"), False),
    "lzw strips": (make_writer(compression="lzw", predictor=True, rowsperstrip=7), False),
    "planar samples": (make_writer(planarconfig="separate", compression="zlib", rowsperstrip=9), False),
    "interleaved samples": (
        make_writer(STACK.transpose(1, 2, 0), planarconfig="contig", tile=(16, 32)),
        False,
    ),
    "channels last": (make_writer(STACK.transpose(1, 2, 0)), False),
    "appended pages": (lambda path: [tifffile.imwrite(path, image, append=True) for image in STACK], False),
    "ome": (make_writer(**OME_OPTIONS), True),
    "ome tiles": (make_writer(**OME_OPTIONS, tile=(32, 16), compression="zstd", bigtiff=True), True),
    "ome pyramid": (write_pyramid, True),
    "imagej": (make_writer(imagej=True, metadata={"axes": "CYX", "Labels": CHANNEL_NAMES}), True),
    "named pages": (
        lambda path: write_pages(
            path, lambda name: f"<Name>Cy3</Name><Biomarker>{escape(name)}</Biomarker>".encode()
        ),
        True,
    ),
    "mibitiff": (lambda path: write_pages(path, lambda name: json.dumps({"channel.target": name})), True),
}


@pytest.mark.parametrize("layout", WRITERS)
def test_tile_with_halo_equals_padded_image_for_every_layout(tmp_path, layout):
    write_image, has_channel_names = WRITERS[layout]
    write_image(tmp_path / "a.tif")
    (field,) = find_fields(tmp_path, tile_side=23)
    assert field.channels == (
        CHANNEL_NAMES if has_channel_names else [f"channel_{index}" for index in range(1, 6)]
    )
    for halo in 0, 9, 120:
        padded = np.pad(STACK[3], halo, "symmetric")
        for tile in field.get_tiles():
            expected = padded[
                tile.add_halo(halo).get_relative_slices(Tile.from_shape(field.shape).add_halo(halo))
            ]
            np.testing.assert_array_equal(field.read_channel(field.channels[3], tile, halo), expected)


def test_multi_file_ome_tiff_is_one_field(tmp_path):
    planes = "".join(
        f'<TiffData FirstC="{index}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="c{index}.ome.tif">urn:uuid:{index}</UUID></TiffData>'
        for index in range(2)
    )
    for index in range(2):
        description = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{index}"><Image ID="Image:0">'
            '<Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="75" SizeY="50" SizeC="2" SizeZ="1" '
            'SizeT="1">'
            f'<Channel Name="CD3"/><Channel Name="CD8"/>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(tmp_path / f"c{index}.ome.tif", STACK[index], description=description, metadata=None)
    (field,) = find_fields(tmp_path)
    np.testing.assert_array_equal([field.read_channel("CD3"), field.read_channel("CD8")], STACK[:2])


def test_plane_writer_accepts_tiles_in_any_order(tmp_path):
    image = np.random.default_rng(0).integers(0, 999, (530, 700)).astype(np.uint16)
    with PlaneWriter(tmp_path / "a.tiff", image.shape, image.dtype) as plane_writer:
        for tile in reversed(make_tile_grid(image.shape, (200, 333))):
            plane_writer.write_tile(tile, image[tile.slices])
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.tiff"), image)
    assert [path.name for path in tmp_path.iterdir()] == ["a.tiff"]


def test_fields_are_found_in_natural_order_with_their_masks(tmp_path):
    stack, mask, _ = make_synthetic_field(0)
    for name, stored_mask in (
        ("fov10", mask[None]),
        ("fov2", mask[..., None]),
        ("fov1", mask.astype(np.float32)),
    ):
        write_field(tmp_path, name, stack, stored_mask, subfolder="TIFs")
    write_mask(tmp_path, "FOV2_nuclear", mask)
    (tmp_path / "images" / "fov1" / "TIFs" / "._CD3.tiff").write_text("from a Mac")
    fields = find_fields(tmp_path / "images", tmp_path / "masks")
    assert [(field.name, field.nuclear_mask is not None) for field in fields] == [
        ("fov1", 0),
        ("fov2", 1),
        ("fov10", 0),
    ]
    for field in fields:
        assert field.channels == CHANNELS
        np.testing.assert_array_equal(field.read_labels(), mask)
        np.testing.assert_array_equal(field.read_channel("cd-20"), stack[1])


def test_multiple_field_versions_require_subfolder_option(tmp_path):
    stack = make_synthetic_field(0).stack
    write_field(tmp_path, "fov1", stack, subfolder="rescaled")
    write_field(tmp_path, "fov1", 2 * stack, subfolder="normalized")
    with pytest.raises(InputError, match="--subfolder"):
        find_fields(tmp_path / "images")
    for root in tmp_path / "images", tmp_path / "images" / "fov1":
        (field,) = find_fields(root, subfolder="normalized")
        assert field.name == "fov1" and np.array_equal(field.read_channel("CD3"), 2 * stack[0])


def test_channel_files_are_not_detected_as_fields(tmp_path):
    stack = make_synthetic_field(0).stack
    write_field(tmp_path, "fov1", stack, channels=["Nuclear", "Mast_cell", "CD3", "CD4"])
    (field,) = find_fields(tmp_path / "images" / "fov1")
    assert field.channels == ["CD3", "CD4", "Mast_cell", "Nuclear"]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-900])


@pytest.mark.parametrize(
    ("relative_path", "corrupt_file", "expected_message"),
    [
        ("images/fov2/CD20.tiff", lambda path: path.unlink(), "fov2 has no channel 'CD20'"),
        (
            "images/fov2/CD3.tiff",
            make_writer(np.ones((9, 9))),
            "CD3.tiff has 9×9 pixels, but field fov2 has 64×57",
        ),
        ("images/fov2/CD3.tiff", make_writer(np.full((64, 57), np.nan)), "NaN"),
        ("images/fov2/CD3.tiff", lambda path: path.write_bytes(b""), "cannot be read as a TIFF"),
        ("images/fov2/CD3.tiff", lambda path: path.write_bytes(b"II*\0\0\0\0\0"), "cannot be read as a TIFF"),
        ("images/fov2/CD3.tiff", truncate_file, "cannot be read as a TIFF"),
        ("images/fov2/CD3.tiff", make_writer(np.ones((2, 2, 64, 57))), "has the axes"),
        ("masks/fov2_whole_cell.tiff", truncate_file, "cannot be read as a TIFF"),
        ("masks/fov2_whole_cell.tiff", lambda path: path.unlink(), "no mask for field fov2"),
        (
            "masks/fov2_whole_cell.tiff",
            make_writer(np.ones((57, 64))),
            "has 57×64 pixels, but field fov2 has 64×57",
        ),
        ("masks/fov2_whole_cell.tiff", make_writer(np.full((64, 57), 0.5)), "not a label mask"),
        ("masks/fov2_whole_cell.tiff", make_writer(np.full((64, 57), -3, np.int16)), "not a label mask"),
        ("masks/fov2_mask.tiff", make_writer(np.ones((64, 57))), "could be the mask of fov2"),
    ],
)
def test_invalid_file_raises_input_error(tmp_path, relative_path, corrupt_file, expected_message):
    write_cohort(tmp_path)
    corrupt_file(tmp_path / relative_path)
    with pytest.raises(InputError, match=expected_message):
        fields = find_fields(tmp_path / "images", tmp_path / "masks")
        resolve_common_channels(fields)
        fields[1].read_channel("CD3")
        fields[1].read_labels()


@pytest.mark.parametrize("format_options", [{"ome": True}, {"imagej": True}, {}])
@pytest.mark.parametrize("axis", "ZT")
def test_depth_and_time_axes_are_not_channels(tmp_path, format_options, axis):
    make_writer(metadata={"axes": f"{axis}YX"}, **format_options)(tmp_path / "fov.tiff")
    with pytest.raises(InputError, match=f"fov.tiff is a .* axis {axis} has 5 planes"):
        find_fields(tmp_path)
    make_writer(STACK[None], metadata={"axes": f"{axis}CYX"}, **format_options)(tmp_path / "fov.tiff")
    assert len(find_fields(tmp_path)[0].channels) == 5


def test_single_field_is_not_matched_to_mask_of_another_field(tmp_path):
    stack, mask, _ = make_synthetic_field(0)
    write_field(tmp_path, "fov1", stack)
    write_mask(tmp_path, "fov2_whole_cell", mask)
    with pytest.raises(InputError, match="no mask for field fov1"):
        find_fields(tmp_path / "images", tmp_path / "masks")


def test_settings_accept_spelling_and_type_variants(tmp_path):
    (path := tmp_path / "s.yaml").write_text(
        "Channels:\n  lineage: CD3, CD4\n  nuclear-include: FOXP3\ncell_types:\n"
        "pixels: {grid: [10, 12], blur: 1}\nrules:\n- {clusters: 7, marker: CD4, above: 1e-3, name: CD4T}\n"
    )
    settings = read_imaging_settings(path)
    assert (settings.channels.lineage, settings.channels.nuclear_include) == (("CD3", "CD4"), ("FOXP3",))
    assert (settings.pixels.grid, settings.pixels.blur, settings.cells) == (
        (10, 12),
        1,
        ImagingSettings().cells,
    )
    assert settings.rules == (RelabelRule(("7",), "CD4T", "CD4", above=0.001),)


@pytest.mark.parametrize(
    ("yaml_text", "expected_message"),
    [
        ("chanels: {}", "Unknown setting 'chanels'. Did you mean 'channels'"),
        ("pixels: {blurr: 2}", "Unknown setting 'pixels.blurr'"),
        ("pixels: {blur: -1}", "pixels.blur must be a number from 0 to 100"),
        ("cells: {grid: 10}", "cells.grid must be a list of 2"),
        ("cells: {metaclusters: 2.5}", "an integer"),
        ("cell_types: {cancer: [no]}", "in quotes"),
        ("rules: [{clusters: a, name: b, above: 1}]", "needs both a marker"),
        ("rules: [{clusters: a}]", "is missing the required key 'name'"),
    ],
)
def test_invalid_setting_raises_input_error(tmp_path, yaml_text, expected_message):
    (tmp_path / "s.yaml").write_text(yaml_text)
    with pytest.raises(InputError, match=expected_message):
        read_imaging_settings(tmp_path / "s.yaml")


def test_missing_imaging_extra_is_reported(tmp_path):
    script = "import sys; sys.modules['tifffile'] = None; from conclave_gpu.cli import main; main()"
    command = [sys.executable, "-c", script, "mibi", "qc", tmp_path, "--out", tmp_path / "out"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 2 and "the extra imaging" in process.stderr


def write_stack(path, names=CHANNEL_NAMES):
    path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, STACK, ome=True, metadata={"axes": "CYX", "Channel": {"Name": names}})


def test_overview_image_among_field_directories_raises_input_error(tmp_path):
    write_cohort(tmp_path)
    tifffile.imwrite(tmp_path / "images" / "overview.tif", np.ones((20, 20, 3), np.uint8))
    with pytest.raises(InputError, match="both multi-channel files, such as overview"):
        find_fields(tmp_path / "images")


def test_explicit_mask_file_is_excluded_from_channels(tmp_path):
    stack, mask, _ = make_synthetic_field(0)
    write_field(tmp_path, "fov1", [*stack, mask], channels=[*CHANNELS, "stardist"])
    (field,) = find_fields(tmp_path / "images", tmp_path / "images" / "fov1" / "stardist.tiff")
    assert field.channels == CHANNELS


def test_mask_matching_two_fields_raises_input_error(tmp_path):
    for name in "A_full", "A_image":
        write_stack(tmp_path / "images" / f"{name}.tif")
    write_mask(tmp_path, "A_mask", STACK[0])
    with pytest.raises(InputError, match="A_full and A_image would share one mask"):
        find_fields(tmp_path / "images", tmp_path / "masks")


def test_only_unnamed_channel_gets_default_name(tmp_path):
    write_stack(tmp_path / "a.tif", ["DNA", "", *CHANNEL_NAMES[2:]])
    assert find_fields(tmp_path)[0].channels == ["DNA", "channel_2", *CHANNEL_NAMES[2:]]


def test_channel_names_are_rejected_when_channel_orders_differ(tmp_path):
    write_stack(tmp_path / "a.tif")
    write_stack(tmp_path / "b.tif", CHANNEL_NAMES[::-1])
    with pytest.raises(InputError, match="different orders"):
        find_fields(tmp_path, channel_names=list("vwxyz"))


@pytest.mark.parametrize(
    "csv_text",
    [
        "DNA\nYb176\n",
        "channel,name,keep,deepcell\nIr191,DNA,1,1\nXe131,Xe,0,\nYb176,,1,\n",
        "Channel;Name\nIr191;DNA\nYb176;\n",
    ],
)
def test_steinbock_panel_lists_retained_channels(tmp_path, csv_text):
    (tmp_path / "panel.csv").write_text(csv_text)
    assert read_channel_names(tmp_path / "panel.csv") == ["DNA", "Yb176"]


def test_binary_mask_with_multiple_objects_is_rejected(tmp_path, conclave):
    stack, mask, _ = make_synthetic_field(0)
    write_field(tmp_path, "fov1", stack, (mask > 0).astype(np.uint8) * 255)
    command = "quantify", tmp_path / "images", "--masks", tmp_path / "masks", "--out", tmp_path / "cells.csv"
    assert "all objects have the value 255" in conclave(*command, status=2).output
    write_mask(tmp_path, "fov1_whole_cell", (mask == mask.max()).astype(np.uint8))
    conclave(*command)
