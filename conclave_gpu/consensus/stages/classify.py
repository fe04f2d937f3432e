"""Cell type, confidence and flag from a single neighbour search of the template."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.labeler import LOW_CONFIDENCE_THRESHOLD, Flag
from conclave_gpu.backends.protocol import Array, Backend, NeighborVotes
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.classifiers import fit_voting_embedding, train_predictor
from conclave_gpu.consensus.stages.normalize import Normalizer
from conclave_gpu.consensus.stages.template import DISTANCE_WEIGHT, Template, compute_type_statistics
from conclave_gpu.core.cell_types import invert_order

FLAG_NAMES = tuple("" if flag is Flag.NONE else flag.name.lower() for flag in Flag)
"""The name of each flag in cells.parquet."""


class TemplateLabels(NamedTuple):
    """Host arrays with one row per cell."""

    types: np.ndarray  # int32 (cells, 1 + methods): the consensus, then each method's
    confidence: np.ndarray  # float32
    neighbour_share: np.ndarray  # float32
    flags: np.ndarray  # int8 indices into FLAGS


class TemplateClassifier:
    """Labels cells by comparison with a template that is loaded on a device."""

    def __init__(
        self,
        backend: Backend,
        normalizer: Normalizer,
        template: Template,
        unknown_code: int,
        settings: Settings,
    ) -> None:
        # Labels are canonical indices until they are returned, so that no tie depends on a type's name.
        self.type_order = template.get_type_order(unknown_code + 1)
        template = template.recode(invert_order(self.type_order))
        self.backend, self.normalizer, self.template = backend, normalizer, template
        self.unknown_code, self.settings = unknown_code, settings
        self.k = min(settings.n_neighbours, len(template.labels))
        self.labels = backend.asarray(template.vote_columns)
        standardized = backend.asarray(template.values)
        self.weighted = normalizer.apply_weights(backend, standardized)
        self.features = normalizer.compute_features(backend, standardized)
        centers, self.dispersions = compute_type_statistics(
            backend.to_host(self.features), template.labels[:, 0], unknown_code + 1
        )
        self.centers = backend.asarray(centers)
        self.embedding = fit_voting_embedding(backend, settings.classify, self.features, settings)
        self.predict = train_predictor(backend, self.features, template.labels, settings)

    def __call__(self, standardized: Array) -> TemplateLabels:
        """Label the cells `standardized`, each of which must have at least one marker."""
        has_missing = self.backend.to_host(self.backend.xp.isnan(standardized).any(axis=1))
        features = self.normalizer.compute_features(self.backend, standardized)
        vote = self._compute_vote(standardized, features, has_missing)
        vote_fractions = (vote.vote_counts[:, 0] / self.k).astype(np.float32)
        types, confidence = vote.majority_labels[:, : self.template.labels.shape[1]], vote_fractions
        is_novel = np.zeros(len(vote_fractions), np.bool_)
        if self.settings.safeguards:
            confidence = self._compute_confidence(features, vote, vote_fractions, has_missing)
            is_novel = vote.min_distances > np.where(
                has_missing, self.template.incomplete_max_squared_distance, self.template.max_squared_distance
            )
        is_unnamed = types[:, 0] == self.unknown_code
        types[is_novel, 0] = self.unknown_code
        confidence = np.where(is_novel | is_unnamed, np.float32(0), confidence)
        flags = np.zeros(len(vote_fractions), np.int8)
        flags[confidence < LOW_CONFIDENCE_THRESHOLD] = Flag.LOW_CONFIDENCE
        flags[has_missing] = Flag.MISSING_MARKERS
        flags[is_unnamed] = Flag.UNNAMED
        flags[is_novel] = Flag.UNLIKE_TEMPLATE
        return TemplateLabels(self.type_order[types], confidence, vote_fractions, flags)

    def _compute_vote(self, standardized: Array, features: Array, has_missing: np.ndarray) -> NeighborVotes:
        """Return the vote for every cell.

        Features and trained predictors need every marker, so for the cells in `has_missing` the neighbours
        are searched by the weighted values that are present.
        """
        backend = self.backend
        if not has_missing.any():
            return self._vote_on_complete_cells(features)
        weighted = self.normalizer.apply_weights(backend, standardized)
        if has_missing.all():
            return self._search_template(weighted, self.weighted)
        complete_rows, incomplete_rows = np.flatnonzero(~has_missing), np.flatnonzero(has_missing)
        votes = (
            self._vote_on_complete_cells(features[backend.asarray(complete_rows)]),
            self._search_template(weighted[backend.asarray(incomplete_rows)], self.weighted),
        )
        order = np.argsort(np.concatenate([complete_rows, incomplete_rows]))
        return NeighborVotes(*(np.concatenate(pair)[order] for pair in zip(*votes, strict=True)))

    def _search_template(self, queries: Array, references: Array) -> NeighborVotes:
        backend = self.backend
        return NeighborVotes(
            *map(backend.to_host, backend.count_neighbor_votes(queries, references, self.labels, self.k))
        )

    def _vote_on_complete_cells(self, features: Array) -> NeighborVotes:
        backend = self.backend
        vote = self._search_template(self.embedding.transform(features), self.embedding.template_coordinates)
        if self.settings.safeguards and self.embedding.template_coordinates is not self.features:
            # UMAP projects even an outlier among the template's cells, so use the distance between features.
            vote.min_distances[:] = backend.to_host(backend.find_neighbors(features, self.features, 1)[1])[
                :, 0
            ]
        if self.predict:
            types = self.predict(features)
            if len(changed_rows := np.flatnonzero(types[:, 0] != vote.majority_labels[:, 0])):
                self._recount_votes(vote, features, changed_rows, types[:, 0])
            vote.majority_labels[:, : types.shape[1]] = types
        return vote

    def _recount_votes(
        self, vote: NeighborVotes, features: Array, rows: np.ndarray, types: np.ndarray
    ) -> None:
        """Update `vote` at `rows` to count the neighbours that have the predicted `types`."""
        backend = self.backend
        neighbor_indices = backend.to_host(
            backend.find_neighbors(features[backend.asarray(rows)], self.features, self.k)[0]
        )
        for column, labels in enumerate(self.template.vote_columns.T):
            vote.agreement_counts[rows, column] = (labels[neighbor_indices] == types[rows, None]).sum(axis=1)
        vote.vote_counts[rows, 0] = vote.agreement_counts[rows, 0]

    def _compute_confidence(
        self, features: Array, vote: NeighborVotes, vote_fractions: np.ndarray, has_missing: np.ndarray
    ) -> np.ndarray:
        """Return `vote_fractions`, lowered where the methods disagree or a cell is far from its centre.

        Cells affected by the same artefact are each other's neighbours, so the vote alone is overconfident.
        """
        backend, winners = self.backend, vote.majority_labels[:, 0]
        agreement = vote.agreement_counts[:, -len(self.settings.methods) :].mean(axis=1) / self.k
        residuals = features - self.centers[backend.asarray(winners)]
        residuals *= residuals
        normalized_distances = (
            backend.to_host(residuals.sum(axis=1, dtype=np.float64)) / self.dispersions[winners]
        )
        divisors = 1 + DISTANCE_WEIGHT * np.where(has_missing, 1, normalized_distances)
        return (np.sqrt(vote_fractions * agreement) / divisors).astype(np.float32)
