"""The options that determine how cell tables are read."""

from pathlib import Path
from typing import Annotated, Any

from conclave_gpu.cli.groups import drop_none_values
from conclave_gpu.cli.options import make_option
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import COMPARTMENTS, TRANSFORMS


def parse_input_options(
    markers: Annotated[str | None, make_option("A,B,...", "Markers to use. Default: detected.")] = None,
    markers_file: Annotated[Path | None, make_option("FILE", "Markers to use, one per line.")] = None,
    sample_column: Annotated[
        str | None, make_option("NAME", "Each cell's sample, or A+B; '' for one per file. Default: detected.")
    ] = None,
    x_column: Annotated[
        str | None, make_option("NAME", "Each cell's x; '' for none. Default: detected.")
    ] = None,
    y_column: Annotated[
        str | None, make_option("NAME", "Each cell's y; '' for none. Default: detected.")
    ] = None,
    id_column: Annotated[
        str | None, make_option("NAME", "Each cell's id; '' for none. Default: detected.")
    ] = None,
    transform: Annotated[
        str | None, make_option("|".join(TRANSFORMS), "Default: arcsinh for raw cytometry, otherwise none.")
    ] = None,
    cofactor: Annotated[
        float | None,
        make_option(
            "NUMBER", "The arcsinh cofactor. Default: 5; for fluorescence, from its range or values."
        ),
    ] = None,
    logicle_top: Annotated[
        float | None, make_option("NUMBER", "Top of the logicle scale. Default: the detectors' range.")
    ] = None,
    compartment: Annotated[
        str | None, make_option("|".join(COMPARTMENTS), "For an export that has several. Default: cell.")
    ] = None,
    layer: Annotated[str | None, make_option("NAME", "AnnData layer, or raw. Default: X.")] = None,
    sample_sheet: Annotated[
        Path | None, make_option("FILE", "A row per sample or file, with patient, batch, condition, ...")
    ] = None,
    compensation: Annotated[
        str | None, make_option("file|none|FILE", "Spillover matrix for FCS. Default: each file's own.")
    ] = None,
    gate: Annotated[
        list[str] | None,
        make_option("'DNA1>100'", "Exclude cells that fail this, before the transform. Repeatable."),
    ] = None,
) -> dict[str, Any]:
    """Return the fields of `InputSettings` that the user specified."""
    if markers is not None and markers_file is not None:
        raise InputError("Use --markers or --markers-file, not both.")
    marker_names = None if markers is None else markers.split(",")
    if markers_file is not None:
        from conclave_gpu.io.small_tables import read_names

        marker_names = read_names(markers_file)
    return drop_none_values(
        markers=marker_names and tuple(marker_names),
        sample_column=sample_column,
        x_column=x_column,
        y_column=y_column,
        id_column=id_column,
        transform=transform,
        cofactor=cofactor,
        logicle_top=logicle_top,
        compartment=compartment,
        layer=layer,
        sample_sheet=sample_sheet and str(sample_sheet),
        compensation=compensation,
        gates=tuple(gate) if gate else None,
    )
