"""The Conclave estimator: consensus phenotyping of cells in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import ClusterMixin
from sklearn.utils.validation import check_is_fitted

from conclave_gpu.api.base import (
    DeviceEstimator,
    make_default_marker_names,
    move_to_host,
    move_to_input_device,
)
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.consensus.calibration import plan_transfer_subsamples, transfer_normalizer
from conclave_gpu.consensus.clustering import find_clusters
from conclave_gpu.consensus.labeling import LabelingPass
from conclave_gpu.consensus.model import build_model
from conclave_gpu.consensus.prediction import predict_types
from conclave_gpu.consensus.qc.summary_tables import make_mean_table, make_quality_tables, make_tile_table
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.storage.serialization import load_model, save_model
from conclave_gpu.core.errors import InputError, require_choice
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.progress import log
from conclave_gpu.io.array_source import ArraySource
from conclave_gpu.io.raw_values import DETECTION_ROWS, choose_spaced_indices, infer_cofactor
from conclave_gpu.results.stage_timer import StageTimer
from conclave_gpu.streaming.cohort import Cohort
from conclave_gpu.streaming.identity import get_sample_fingerprints

Annotations = Mapping[str, Mapping[int, str] | Sequence[str]]
_SETTINGS_PARAMETERS = (
    "methods",
    "normalize",
    "sampling",
    "sample_size",
    "reduce",
    "min_votes",
    "classify",
    "preset",
)
_CONSENSUS_ROW = 0
"""In a chunk's type codes, which have a further row for each method."""


class _Classification(NamedTuple):
    cells: pd.DataFrame
    tile_tables: list[pa.Table]
    type_codes: np.ndarray
    labeling: LabelingPass


class Conclave(ClusterMixin, DeviceEstimator):
    """CONCLAVE consensus phenotyping (Nazari et al. 2025), equivalent to `conclave run`.

    `fit` clusters and labels the cells, naming each cluster after its high markers. `annotate` labels them
    again with your cluster names. A setting that is None is taken from `settings`, or else from the preset.

    Parameters
    ----------
    methods : list, optional
        The clustering methods that vote: names, import paths, scikit-learn-style clusterers, or pairs
        (name, clusterer). The default is phenograph, kmeans and flowsom.
    normalize : str, optional
        The normalization, such as "aligned" (default), "zscore", "minmax", "log" or "none".
    sampling : str, optional
        The subsampling method, such as "balanced" (default), "random" or "none".
    sample_size : int, optional
        The number of cells to cluster; 20,000 by default.
    reduce : str, optional
        The dimensionality reduction before clustering, such as "none" (default), "pca" or "umap".
    min_votes : int, optional
        The number of methods that must agree on a cell; 2 by default.
    classify : str, optional
        The classifier that labels all cells, such as "network" (default), "neighbours", "forest" or "svm".
    preset : {"default", "paper"}, optional
        The defaults of all settings. "paper" is the published pipeline.
    cofactor : float, optional
        Values are first transformed by arcsinh(x / cofactor). By default, raw cytometry is recognized from
        its values and gets a cofactor, unless there are `positions` or the preset is "paper". To prevent
        that, pass ``settings={"input": {"transform": "none"}}``.
    settings : dict, optional
        Any entries of a settings file, such as ``{"parameters": {"phenograph": {"n_neighbors": 30}}}``. Its
        `seed` applies if `random_state` is 0. Of its section `input`, the markers and the transform apply.
    random_state : int, RandomState or None
        The random seed.
    device : {"auto", "cpu", "cuda"}
        Where to compute. "auto" selects a GPU if one is usable.
    n_jobs : int, optional
        The number of CPU threads. None and -1 use all available.

    Attributes
    ----------
    cells_ : DataFrame
        A row per cell, with `sample`, `cell_type`, `confidence`, `neighbour_share`, `<method>_type` and
        `flag`, and with `x` and `y` if there are positions.
    labels_ : int32 array of shape (n_cells,)
        Indices into `types_`, or -1 for Unknown. It is on the same device as `X`.
    types_ : array of str
        The names of the cell types, without Unknown.
    cofactor_ : float or None
        The cofactor that was given or chosen, or None if there is no arcsinh transform.
    clusters_ : DataFrame
        A row per subsampled cell, with its `row` in `X`, a cluster id per method, `umap_1` and `umap_2`.
    weights_ : float32 array of shape (n_subsampled_cells,) or None
        How many cells of `X` each row of `clusters_` represents; None unless `sampling` is "balanced". That
        over-represents rare populations, so sum these weights instead of counting rows.
    annotations_ : dict of list of str
        For each method, the name of each cluster.
    qc_ : dict of DataFrame
        The quality tables "samples" (with the flags), "types", "jsd" and "means", as in a run's qc directory,
        and "tiles" and "regions" if there are positions.
    """

    def __init__(
        self,
        *,
        methods: Sequence[Any] | None = None,
        normalize: str | None = None,
        sampling: str | None = None,
        sample_size: int | None = None,
        reduce: str | None = None,
        min_votes: int | None = None,
        classify: str | None = None,
        preset: str | None = None,
        cofactor: float | None = None,
        settings: Mapping[str, Any] | None = None,
        random_state: Any = 0,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.methods = methods
        self.normalize = normalize
        self.sampling = sampling
        self.sample_size = sample_size
        self.reduce = reduce
        self.min_votes = min_votes
        self.classify = classify
        self.preset = preset
        self.cofactor = cofactor
        self.settings = settings
        self.random_state = random_state
        self.device = device
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None, *, samples: Any = None, positions: Any = None) -> Self:
        """Cluster a subsample of `X`, name the clusters after their high markers, and label every cell.

        Parameters
        ----------
        X : array or DataFrame of shape (n_cells, n_markers)
            The marker values, as NumPy, pandas, CuPy or cuDF data. NaN is a missing value.
        y : None
            Ignored; present for scikit-learn's API.
        samples : array of shape (n_cells,), optional
            Each cell's sample. By default, all cells are one sample.
        positions : array of shape (n_cells, 2), optional
            Each cell's x and y coordinates in the tissue, for the spatial quality tables.

        Returns
        -------
        self
            The fitted estimator.
        """
        settings = self._build_settings()
        X = _select_markers(X, settings.input, samples)
        backend, cells = self._validate_cells(X, reset=True, allow_missing=True)
        if positions is None:  # cells with positions come from images
            settings = _infer_transform(backend, cells, settings)
        self.cofactor_ = settings.input.cofactor
        cohort = self._wrap_cells(backend, cells, samples, positions, settings)
        self.clustering_ = clustering = find_clusters(cohort, settings, StageTimer(cohort.backend))
        self._settings = replace(settings, input=replace(settings.input, markers=tuple(clustering.markers)))
        embedding = dict(zip(("umap_1", "umap_2"), clustering.embedding.T, strict=True))
        self.clusters_ = pd.DataFrame({"row": clustering.rows, **clustering.clusters, **embedding})
        self.weights_ = clustering.weights
        return self._fit_labels(X, cohort, {})

    def cluster_medians(self, method: str) -> pd.DataFrame:
        """Return the marker medians of each cluster, from which to choose its name.

        Parameters
        ----------
        method : str
            The name of a fitted clustering method.

        Returns
        -------
        DataFrame of shape (n_clusters, n_markers)
            The medians on the normalized scale, weighted by any `weights_` and indexed by `cluster_id`.
        """
        check_is_fitted(self, "clustering_")
        require_choice("method", method, self.clustering_.clusters)
        medians = (
            self.clustering_.estimates.get(method) or self.clustering_.compute_profiles(method)
        ).medians
        return pd.DataFrame(medians, columns=self.clustering_.markers).rename_axis("cluster_id")

    def annotate(
        self, X: Any, annotations: Annotations, *, samples: Any = None, positions: Any = None
    ) -> Self:
        """Label the fitted cells again with new cluster names, without clustering again.

        Parameters
        ----------
        X : array or DataFrame of shape (n_cells, n_markers)
            The same cells as in `fit`.
        annotations : dict
            For each method, a dict of names by cluster id, or a list of names. An omitted cluster is unnamed.
            Each cluster of an omitted method gets the majority name of its cells under the first method.
        samples : array of shape (n_cells,), optional
            The same samples as in `fit`.
        positions : array of shape (n_cells, 2), optional
            Each cell's x and y coordinates in the tissue, for the spatial quality tables.

        Returns
        -------
        self
            The estimator, with new `cells_`, `labels_`, `types_`, `annotations_` and `qc_`.
        """
        check_is_fitted(self, "clustering_")
        names_by_method = {
            method: self._list_cluster_names(method, method_annotations)
            for method, method_annotations in annotations.items()
        }
        cohort = self._create_cohort(X, samples, positions, self._settings)
        if sorted(get_sample_fingerprints(cohort).tolist()) != sorted(self.clustering_.sample_keys.tolist()):
            raise InputError("annotate requires the same X and samples as fit. For other cells, use predict.")
        return self._fit_labels(X, cohort, names_by_method)

    def predict(self, X: Any, *, samples: Any = None) -> Any:
        """Predict the cell types of new cells.

        Parameters
        ----------
        X : array or DataFrame of shape (n_cells, n_markers)
            The marker values. A DataFrame's columns are matched to the fitted markers by name.
        samples : array of shape (n_cells,), optional
            Each cell's sample, which is then normalized as the fitted samples were. By default, the cells are
            assumed to be stained like the pooled fitted cohort.

        Returns
        -------
        int32 array of shape (n_cells,)
            Indices into `types_`, or -1 for Unknown, on the same device as `X`.
        """
        check_is_fitted(self)
        backend, cells = self._validate_cells(X, reset=False, allow_missing=True)
        labels = predict_types(backend, self.model_, cells, move_to_host(samples))
        return move_to_input_device(backend, X, labels)

    def predict_table(self, X: Any, *, samples: Any = None) -> pd.DataFrame:
        """Predict the cell types of new cells, with confidences and flags.

        Parameters
        ----------
        X : array or DataFrame of shape (n_cells, n_markers)
            The marker values. A DataFrame's columns are matched to the fitted markers by name.
        samples : array of shape (n_cells,), optional
            Each cell's sample, which is then normalized as the fitted samples were. By default, the cells are
            assumed to be stained like the pooled fitted cohort.

        Returns
        -------
        DataFrame
            A row per cell, with `sample`, `cell_type`, `confidence`, `neighbour_share`, `<method>_type` and
            `flag`. It has the index of `X` if that is a pandas DataFrame.
        """
        check_is_fitted(self)
        cohort = self._create_cohort(X, samples, None, self.model_.settings)
        return self._classify_cells(X, cohort, by_sample=samples is not None).cells

    def save(self, folder: str | Path) -> None:
        """Write the model as model.json and arrays.npz.

        Parameters
        ----------
        folder : path
            A new or empty directory.
        """
        check_is_fitted(self)
        if Path(folder).exists() and any(Path(folder).iterdir()):
            raise InputError(f"{folder} is not empty. Pass a new or empty directory as folder.")
        save_model(Path(folder), self.model_)

    @classmethod
    def load(cls, folder: str | Path, *, device: str = "auto", n_jobs: int | None = None) -> Self:
        """Load a model that `save` or a run wrote.

        Parameters
        ----------
        folder : path
            The directory passed to `save`, or a labelled run directory.
        device : {"auto", "cpu", "cuda"}
            Where to compute. "auto" selects a GPU if one is usable.
        n_jobs : int, optional
            The number of CPU threads. None and -1 use all available.

        Returns
        -------
        Conclave
            An estimator that supports `predict`, `predict_table` and `save`, and has `types_`.
        """
        directory, estimator = Path(folder), cls(device=device, n_jobs=n_jobs)
        estimator.model_ = model = load_model(
            directory / "model" if (directory / "model").is_dir() else directory
        )
        estimator.types_ = np.array(model.vocabulary.types[:-1], object)
        estimator.n_features_in_ = len(model.markers)
        estimator.cofactor_ = model.settings.input.cofactor
        if model.markers != make_default_marker_names(len(model.markers)):
            estimator.feature_names_in_ = np.array(model.markers, object)
        return estimator

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _build_settings(self) -> Settings:
        if not isinstance(self.settings or {}, Mapping):
            raise InputError(f"settings must be a dict, as from yaml.safe_load; got {self.settings!r}.")
        parameters = {name: getattr(self, name) for name in _SETTINGS_PARAMETERS}
        parameters["seed"] = self._resolve_seed() or None
        overrides = {name: value for name, value in parameters.items() if value is not None}
        if self.cofactor is not None:
            overrides["input"] = {"transform": "arcsinh", "cofactor": self.cofactor}
        return Settings.build(self.settings or {}, overrides)

    def _create_cohort(self, X: Any, samples: Any, positions: Any, settings: Settings) -> Cohort:
        backend, cells = self._validate_cells(X, reset=False, allow_missing=True)
        return self._wrap_cells(backend, cells, samples, positions, settings)

    def _wrap_cells(
        self, backend: Backend, cells: Array, samples: Any, positions: Any, settings: Settings
    ) -> Cohort:
        source = ArraySource(
            cells, self._get_marker_names(), settings.input, move_to_host(samples), move_to_host(positions)
        )
        return Cohort(source, backend)

    def _list_cluster_names(self, method: str, annotations: Any) -> list[str]:
        """Return a name for each cluster of `method`: "" unless `annotations`, a dict or a list, has one."""
        require_choice("method", method, self.clustering_.clusters)
        items = annotations.items() if hasattr(annotations, "items") else enumerate(annotations)
        name_by_id = {int(key) if str(key).isdecimal() else key: name for key, name in items}
        cluster_ids = range(len(self.clustering_.get_cluster_sizes(method)))
        if unknown_ids := [cluster_id for cluster_id in name_by_id if cluster_id not in cluster_ids]:
            raise InputError(
                f"{method} has clusters 0 to {cluster_ids[-1]}; got a name for {unknown_ids[0]!r}."
            )
        names = [name_by_id.get(cluster_id) for cluster_id in cluster_ids]
        return ["" if pd.isna(name) else str(name) for name in names]

    def _fit_labels(self, X: Any, cohort: Cohort, user_annotations: dict[str, list[str]]) -> Self:
        annotations = self.clustering_.complete_names(user_annotations)
        self.model_ = build_model(cohort.backend, self.clustering_, annotations, self._settings)
        self.annotations_ = annotations
        self.types_ = np.array(self.model_.vocabulary.types[:-1], object)
        result = self._classify_cells(X, cohort, by_sample=True)
        self.cells_ = result.cells
        labels = result.type_codes.astype(np.int32)
        labels[labels >= len(self.types_)] = -1  # Unknown
        self.labels_ = move_to_input_device(cohort.backend, X, labels)
        self.qc_ = {
            name: pd.DataFrame(columns) for name, columns in make_quality_tables(result.labeling).items()
        }
        if result.tile_tables:
            self.qc_["tiles"] = _to_string_dataframe(pa.concat_tables(result.tile_tables))
        if (means := make_mean_table(result.labeling)) is not None:
            self.qc_["means"] = _to_string_dataframe(means)
        return self

    def _classify_cells(self, X: Any, cohort: Cohort, *, by_sample: bool) -> _Classification:
        model, tile_tables = self.model_, []
        settings = replace(model.settings, per_sample=model.settings.per_sample and by_sample)
        cohort.register_subsamples(*plan_transfer_subsamples(settings))
        normalizer = transfer_normalizer(model.normalizer, model.sample_keys, cohort, settings)
        labeling = LabelingPass(cohort, model, normalizer)
        cell_tables, code_arrays = [], []
        for chunk in labeling.label_chunks(
            write_tiles=lambda tiles: tile_tables.append(make_tile_table(tiles, cohort.sample_names)),
            encode_parquet=False,
        ):
            cell_tables.append(chunk.cells.drop_columns("row"))
            code_arrays.append(chunk.labels.types[_CONSENSUS_ROW])
        cells = pa.concat_tables(cell_tables).to_pandas()
        return _Classification(
            cells=cells.set_axis(X.index) if isinstance(X, pd.DataFrame) else cells,
            type_codes=np.concatenate(code_arrays),
            tile_tables=tile_tables,
            labeling=labeling,
        )


def _infer_transform(backend: Backend, cells: Array, settings: Settings) -> Settings:
    """Return `settings` with arcsinh if they specify no transform and `cells` are raw cytometry."""
    input_settings = settings.input
    if settings.preset == "paper" or input_settings.transform is not None or input_settings.cofactor:
        return settings
    rows = backend.asarray(choose_spaced_indices(len(cells), DETECTION_ROWS))
    cofactor = infer_cofactor(backend.to_host(cells[rows]))
    if cofactor is None:
        return settings
    log.info("The values look like raw cytometry: using arcsinh with cofactor %g.", cofactor)
    return replace(settings, input=replace(input_settings, transform="arcsinh", cofactor=cofactor))


def _to_string_dataframe(table: pa.Table) -> pd.DataFrame:
    """Return `table` with strings instead of categories, like the other quality tables."""
    frame = table.to_pandas()
    return frame.astype(dict.fromkeys(frame.select_dtypes("category"), str))


def _select_markers(X: Any, input_settings: InputSettings, samples: Any) -> Any:
    """Return the marker columns of `X`. Reject `input_settings` that apply to files only."""
    if input_settings.gates:
        raise InputError("input.gates applies to files only. Remove it, and filter the rows of X instead.")
    if input_settings.sample_column and samples is None:
        raise InputError(
            f"input.sample_column applies to files only. Pass {input_settings.sample_column!r} as samples."
        )
    markers = list(input_settings.markers or ())
    if missing_markers := [name for name in markers if name not in getattr(X, "columns", ())]:
        raise InputError(f"input.markers lists {missing_markers[0]!r}, but X has no column with that name.")
    return X[markers] if markers else X
