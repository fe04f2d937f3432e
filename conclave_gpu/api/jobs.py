"""The phenotyping functions of `conclave_gpu.jobs`: thin wrappers of `conclave_gpu.consensus.jobs`."""

from functools import partial
from pathlib import Path
from typing import Unpack

from conclave_gpu.api.job_arguments import (
    InputsArgument,
    PathArgument,
    ResourceOptions,
    SettingsArgument,
    list_inputs,
    load_settings_layer,
    open_job_backend,
    to_local_path,
)
from conclave_gpu.backends import select_backend
from conclave_gpu.consensus import jobs as consensus_jobs
from conclave_gpu.consensus.settings import Settings


def run(
    inputs: InputsArgument,
    output_directory: PathArgument,
    *,
    settings: SettingsArgument = None,
    signatures: str | Path | None = None,
    write_reports: bool = True,
    **resources: Unpack[ResourceOptions],
) -> Path:
    """Cluster, name the clusters automatically and label every cell, as `conclave run` does.

    Writes the files of both `cluster` and `label`. Repeating an interrupted call resumes it.

    Parameters
    ----------
    inputs : path or list of paths
        The cell tables: files, directories, globs or URLs.
    output_directory : path
        A new or empty directory, or that of a previous run.
    settings : dict or path, optional
        A YAML settings file, or its entries, such as ``{"seed": 1, "input": {"sample_column": "image"}}``.
    signatures : path or "starter", optional
        A table of cell types by markers from which to name the clusters. By default, clusters are named
        after their high markers.
    write_reports : bool
        Whether to write annotate.html and report.html. `report` can write them later.
    **resources
        Where to compute, with any of these keywords:

        - `device`: "auto" (default), "cpu" or "cuda".
        - `threads`: the number of CPU threads; by default, all available. Unlike `--threads`, it does not
          resize the thread pools of Arrow and BLAS.
        - `workers`: the number of local Dask processes, or of GPUs. In a script, pass it only under
          ``if __name__ == "__main__":``.
        - `scheduler`: the address of an existing Dask cluster, instead of `workers`.
        - `memory_limit`, `gpu_memory_limit`: a size with its unit, such as "4GB".

    Returns
    -------
    Path
        The run directory, which the other jobs, `conclave_gpu.pl` and `Conclave.load` accept.
    """
    directory = to_local_path("output_directory", output_directory)
    run_settings = Settings.build(load_settings_layer(settings))
    with open_job_backend(**resources) as backend:
        return consensus_jobs.run_pipeline(
            list_inputs(inputs), directory, run_settings, backend, signatures, write_reports
        ).path


def cluster(
    inputs: InputsArgument,
    output_directory: PathArgument,
    *,
    settings: SettingsArgument = None,
    write_reports: bool = True,
    **resources: Unpack[ResourceOptions],
) -> Path:
    """Cluster a subsample of the cells with each method, as `conclave cluster` does.

    Writes run.json, settings.yaml, clusters.parquet, clustering.npz, positions.parquet and, in annotations/,
    annotation_template_<method>.csv and cluster_medians_<method>.csv.

    Parameters
    ----------
    inputs : path or list of paths
        The cell tables: files, directories, globs or URLs.
    output_directory : path
        A new or empty directory, or that of a previous run.
    settings : dict or path, optional
        A YAML settings file, or its entries.
    write_reports : bool
        Whether to write annotate.html.
    **resources
        `device`, `threads`, `workers`, `scheduler`, `memory_limit` and `gpu_memory_limit`; see `run`.

    Returns
    -------
    Path
        The run directory.
    """
    directory = to_local_path("output_directory", output_directory)
    run_settings = Settings.build(load_settings_layer(settings))
    with open_job_backend(**resources) as backend:
        return consensus_jobs.cluster_cells(
            list_inputs(inputs), directory, run_settings, backend, write_reports
        ).path


def annotate(
    run_directory: PathArgument,
    *,
    signatures: str | Path | None = None,
    from_column: str | None = None,
    inputs: InputsArgument | None = None,
    write_reports: bool = True,
    device: str = "auto",
    threads: int | None = None,
) -> Path:
    """Name the clusters that have no manual name, as `conclave annotate` does.

    Updates annotations/annotation_template_<method>.csv. Without `signatures` or `from_column`, clusters are
    named after their high markers.

    Parameters
    ----------
    run_directory : path
        A clustered run.
    signatures : path or "starter", optional
        A table of cell types by markers.
    from_column : str, optional
        A partly labelled column of the input, instead of `signatures`.
    inputs : path or list of paths, optional
        The current location of the run's input, if it has moved.
    write_reports : bool
        Whether to write annotate.html.
    device : {"auto", "cpu", "cuda"}
        Where to compute. Only `from_column` uses a device.
    threads : int, optional
        The number of CPU threads; by default, all available.

    Returns
    -------
    Path
        The run directory.
    """
    directory = to_local_path("run_directory", run_directory)
    create_backend = partial(select_backend, device, threads)
    return consensus_jobs.annotate_clusters(
        directory, create_backend, signatures, from_column, list_inputs(inputs), write_reports
    ).path


def label(
    run_directory: PathArgument,
    *,
    annotations: PathArgument | None = None,
    inputs: InputsArgument | None = None,
    write_reports: bool = True,
    **resources: Unpack[ResourceOptions],
) -> Path:
    """Label every cell from the cluster names in the annotation files, as `conclave label` does.

    Writes cells.parquet, qc/ and model/, and updates run.json.

    Parameters
    ----------
    run_directory : path
        A clustered run whose clusters have names.
    annotations : path, optional
        A file of names downloaded from the run's annotate.html, to import first.
    inputs : path or list of paths, optional
        The current location of the run's input, if it has moved.
    write_reports : bool
        Whether to write annotate.html and report.html.
    **resources
        `device`, `threads`, `workers`, `scheduler`, `memory_limit` and `gpu_memory_limit`; see `run`.

    Returns
    -------
    Path
        The run directory.
    """
    directory = to_local_path("run_directory", run_directory)
    annotation_path = None if annotations is None else to_local_path("annotations", annotations)
    with open_job_backend(**resources) as backend:
        return consensus_jobs.label_cells(
            directory, backend, list_inputs(inputs), annotation_path, write_reports
        ).path


def subcluster(
    run_directory: PathArgument,
    cell_type: str,
    *,
    settings: SettingsArgument = None,
    signatures: str | Path | None = None,
    inputs: InputsArgument | None = None,
    write_reports: bool = True,
    **resources: Unpack[ResourceOptions],
) -> Path:
    """Run the consensus within one cell type, as `conclave subcluster` does.

    Writes a run under subclusters/ and its model under model/subtypes/, and adds the columns `cell_subtype`
    and `subtype_confidence` to the parent's cells.parquet.

    Parameters
    ----------
    run_directory : path
        A labelled run.
    cell_type : str
        The type to divide.
    settings : dict or path, optional
        Overrides of the run's settings, such as ``{"input": {"markers": ["CD4", "CD8"]}}``.
    signatures : path or "starter", optional
        A table of subtypes by markers from which to name the clusters.
    inputs : path or list of paths, optional
        The current location of the run's input, if it has moved.
    write_reports : bool
        Whether to write annotate.html and report.html.
    **resources
        `device`, `threads`, `workers`, `scheduler`, `memory_limit` and `gpu_memory_limit`; see `run`.

    Returns
    -------
    Path
        The directory of the new run under subclusters/.
    """
    directory = to_local_path("run_directory", run_directory)
    overrides = [load_settings_layer(settings)]
    with open_job_backend(**resources) as backend:
        return consensus_jobs.subcluster_type(
            directory, cell_type, overrides, backend, signatures, list_inputs(inputs), write_reports
        ).path


def merge(
    run_directory: PathArgument,
    table: PathArgument,
    *,
    inputs: InputsArgument | None = None,
    write_reports: bool = True,
    **resources: Unpack[ResourceOptions],
) -> Path:
    """Rename, merge and group cell types, and label the cells again, as `conclave merge` does.

    Rewrites the files of `label`. cells.parquet gets a column `cell_type_<level>` for each level in `table`.
    The annotation files do not change.

    Parameters
    ----------
    run_directory : path
        A labelled run.
    table : path
        A table with the column `cell_type`, and any of `new_name`, `broad`, `intermediate` and `detailed`.
    inputs : path or list of paths, optional
        The current location of the run's input, if it has moved.
    write_reports : bool
        Whether to write annotate.html and report.html.
    **resources
        `device`, `threads`, `workers`, `scheduler`, `memory_limit` and `gpu_memory_limit`; see `run`.

    Returns
    -------
    Path
        The run directory.
    """
    directory, table_path = to_local_path("run_directory", run_directory), to_local_path("table", table)
    with open_job_backend(**resources) as backend:
        return consensus_jobs.merge_types(
            directory, table_path, backend, list_inputs(inputs), write_reports
        ).path


def apply(
    run_directory: PathArgument,
    inputs: InputsArgument,
    output_directory: PathArgument,
    *,
    sample_sheet: PathArgument | None = None,
    sample_column: str | None = None,
    x_column: str | None = None,
    y_column: str | None = None,
    id_column: str | None = None,
    write_reports: bool = True,
    **resources: Unpack[ResourceOptions],
) -> Path:
    """Label new samples with the models of a labelled run, as `conclave apply` does.

    Writes run.json and the files of `label` to `output_directory`.

    Parameters
    ----------
    run_directory : path
        The labelled run, which is not modified.
    inputs : path or list of paths
        The new cell tables: files, directories, globs or URLs.
    output_directory : path
        A new or empty directory, or that of a previous `apply`.
    sample_sheet : path, optional
        A sample sheet for the new samples.
    sample_column, x_column, y_column, id_column : str, optional
        The names of these columns in `inputs`; by default, as in the run. "" means no such column.
    write_reports : bool
        Whether to write report.html.
    **resources
        `device`, `threads`, `workers`, `scheduler`, `memory_limit` and `gpu_memory_limit`; see `run`.

    Returns
    -------
    Path
        The new run directory.
    """
    model_run = to_local_path("run_directory", run_directory)
    directory = to_local_path("output_directory", output_directory)
    input_options = {
        "sample_sheet": sample_sheet,
        "sample_column": sample_column,
        "x_column": x_column,
        "y_column": y_column,
        "id_column": id_column,
    }
    overrides = {name: value for name, value in input_options.items() if value is not None}
    with open_job_backend(**resources) as backend:
        return consensus_jobs.apply_model(
            model_run, list_inputs(inputs), directory, backend, write_reports, overrides
        ).path


def report(run_directory: PathArgument) -> Path:
    """Write annotate.html for a clustered run and report.html for a labelled one, as `conclave report` does.

    Parameters
    ----------
    run_directory : path
        The run. Its input files are not required.

    Returns
    -------
    Path
        The run directory.
    """
    return consensus_jobs.write_run_reports(to_local_path("run_directory", run_directory)).path
