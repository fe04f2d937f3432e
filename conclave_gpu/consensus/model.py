"""The model that labels any cell, built from named clusters."""

from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.labeler import LabelerParameters, Network
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.consensus.clustering import Clustering
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.classifiers import CLASSIFIERS, fit_voting_embedding
from conclave_gpu.consensus.stages.network import NETWORK, select_training_set, train_network
from conclave_gpu.consensus.stages.normalize import Normalizer
from conclave_gpu.consensus.stages.template import (
    Template,
    estimate_max_squared_distance,
    predict_method_labels,
    relabel_cells,
    sample_per_class,
)
from conclave_gpu.consensus.stages.vote import UNDECIDED, compute_majority_labels, restore_separated_clusters
from conclave_gpu.core.cell_types import ClusterNames, Vocabulary, compute_type_order, invert_order
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.methods import get_method, require_cell_limit
from conclave_gpu.core.progress import log


@dataclass(frozen=True)
class Model:
    """Everything that the labelling pass needs, on the host."""

    settings: Settings
    markers: list[str]
    normalizer: Normalizer
    sample_keys: np.ndarray
    vocabulary: Vocabulary
    template: Template
    notes: list[str]
    """Warnings about the cluster names and the vote."""
    network: Network | None
    """Labels the cells that have every marker, if `settings.classify` is "network"."""


class CellVotes(NamedTuple):
    """Each method's vote on each clustered cell, where cells of one cluster may have different types."""

    names: list[str]
    codes: np.ndarray
    """(cells, methods): indices into `names`."""


def make_labeler_parameters(model: Model, normalizer: Normalizer) -> LabelerParameters:
    """Return the fused labeller's parameters for a model with a network, and the cohort's `normalizer`."""
    if model.network is None:
        raise ValueError(f"A model with classify={model.settings.classify!r} has no network.")
    return LabelerParameters(
        standardization=normalizer.make_standardization(),
        network=model.network,
        unknown_code=model.vocabulary.unknown_index,
        has_safeguards=model.settings.safeguards,
    )


def build_model(
    backend: Backend,
    clustering: Clustering,
    names: ClusterNames,
    settings: Settings,
    cell_votes: CellVotes | None = None,
) -> Model:
    """Vote on the cells of `clustering` by their clusters' `names`, relabel them and select the template.

    `cell_votes`, if given, replace the votes of the clusters.
    The network is trained only if `settings.classify` selects it.
    """
    if cell_votes:
        vocabulary = Vocabulary.from_names(cell_votes.names)
        method_labels = vocabulary.encode(cell_votes.names)[cell_votes.codes]
    else:
        vocabulary = Vocabulary.from_names(name for method in settings.methods for name in names[method])
        method_labels = np.column_stack(
            [vocabulary.encode(names[method])[clustering.clusters[method]] for method in settings.methods]
        )
    clusters = [clustering.clusters[method] for method in settings.methods]
    for method, column in zip(settings.methods, method_labels.T, strict=True):
        if (column == vocabulary.unknown_index).all():
            raise InputError(
                f"No {method} cluster has a name, and every method must vote. Name its clusters."
            )
    # Random keys and ties depend on a label's index, so labels are canonical indices from here on.
    type_order = compute_type_order(method_labels, len(vocabulary.types))
    method_labels = invert_order(type_order)[method_labels]
    standardized = backend.asarray(clustering.values)
    features = clustering.normalizer.compute_features(backend, standardized)
    if cell_votes:
        voted_labels = compute_majority_labels(method_labels, settings.required_votes)
    elif settings.safeguards:  # an unnamed cluster then votes for Unknown; in the paper it abstains
        voted_labels = restore_separated_clusters(
            backend,
            features,
            clusters,
            method_labels,
            compute_majority_labels(method_labels, settings.required_votes),
        )
    else:
        voted_labels = compute_majority_labels(
            np.where(method_labels == vocabulary.unknown_index, UNDECIDED, method_labels),
            settings.required_votes,
        )
    if np.isin(voted_labels, [UNDECIDED, vocabulary.unknown_index]).all():
        raise InputError(
            "The methods agree on no cell. Give each cell type the same name under every method."
        )
    embedding = _embed_for_relabeling(backend, features, voted_labels, settings)
    consensus = relabel_cells(backend, embedding, method_labels, voted_labels, settings)
    template_rows = sample_per_class(consensus, settings, "template")
    max_cells = get_method("classify", settings.classify, CLASSIFIERS).max_cells
    require_cell_limit(settings.classify, max_cells, len(template_rows), "--set template_size=N")
    max_squared_distance = estimate_max_squared_distance(backend, features, template_rows)
    incomplete_max_squared_distance = estimate_max_squared_distance(
        backend, clustering.normalizer.apply_weights(backend, standardized), template_rows
    )
    method_votes = [
        predict_method_labels(backend, embedding, column, template_rows, settings)
        for column in method_labels.T
    ]
    template = Template(
        values=clustering.values[template_rows],
        labels=np.column_stack([consensus[template_rows], *method_votes]).astype(np.int32),
        max_squared_distance=max_squared_distance,
        incomplete_max_squared_distance=incomplete_max_squared_distance,
        method_labels=method_labels[template_rows].astype(np.int32) if settings.safeguards else None,
        type_order=type_order,
    )
    network = None
    if settings.classify == NETWORK:
        training_set = select_training_set(
            backend,
            features,
            np.column_stack([consensus, method_labels]),
            type_order=type_order,
            min_squared_radius=max_squared_distance,
            seed=settings.seed,
        )
        network = train_network(training_set, settings.seed, **settings.get_method_parameters(NETWORK))
    notes = [
        f"{first!r} and {second!r} count as different types. If they are one, spell them alike."
        for first, second in vocabulary.find_similar_names()
    ]
    notes += _describe_outvoted_types(vocabulary, type_order[method_labels], type_order[consensus], settings)
    for note in notes:
        log.warning("%s", note)
    return Model(
        settings=settings,
        markers=clustering.markers,
        normalizer=clustering.normalizer,
        sample_keys=clustering.sample_keys,
        vocabulary=vocabulary,
        template=template.recode(type_order),
        notes=notes,
        network=network,
    )


def _embed_for_relabeling(
    backend: Backend, features: Array, voted_labels: np.ndarray, settings: Settings
) -> Array:
    """Return `features` in the space `settings.relabel`, which is fitted to cells with `voted_labels`."""
    if settings.relabel == "neighbours":
        return features
    training_rows = backend.asarray(np.unique(sample_per_class(voted_labels, settings, "relabel")))
    voting_embedding = fit_voting_embedding(backend, settings.relabel, features[training_rows], settings)
    embedding = voting_embedding.transform(features)
    embedding[training_rows] = voting_embedding.template_coordinates
    return embedding


def _describe_outvoted_types(
    vocabulary: Vocabulary, method_labels: np.ndarray, consensus: np.ndarray, settings: Settings
) -> list[str]:
    """Return a note for each type that occurs in `method_labels` but not in `consensus`."""
    notes = []
    for outvoted_code in np.setdiff1d(method_labels, np.append(consensus, vocabulary.unknown_index)):
        is_outvoted = method_labels == outvoted_code
        methods = " and ".join(compress(settings.methods, is_outvoted.any(axis=0)))
        replacement_type = vocabulary.types[np.bincount(consensus[is_outvoted.any(axis=1)]).argmax()]
        notes.append(
            f"{vocabulary.types[outvoted_code]!r}, named only under {methods}, was outvoted; "
            f"its cells are mostly {replacement_type!r}."
        )
    return notes
