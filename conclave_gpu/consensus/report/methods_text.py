"""Generating the methods paragraph of a run. A method without a phrase here is cited by its name."""

from collections.abc import Mapping
from typing import Any

from conclave_gpu.annotation.method_titles import METHOD_TITLES, get_method_title
from conclave_gpu.annotation.tables import ACCEPTED_PREFIX
from conclave_gpu.consensus.report.phrasing import format_count, join_with_and
from conclave_gpu.consensus.report.preprocessing_text import describe_preprocessing
from conclave_gpu.consensus.stages.network import NETWORK
from conclave_gpu.core.coordinates import TILE_SIDE

_REFERENCES = {
    "Nazari et al. 2025": "CONCLAVE: CONsensus CLustering with Annotation-Validation Extrapolation for "
    "cyclic multiplexed immunofluorescence data. bioRxiv, doi:10.1101/2025.11.13.688190.",
    "Levine et al. 2015": "Data-driven phenotypic dissection of AML reveals progenitor-like cells that "
    "correlate with prognosis. Cell 162:184–197.",
    "Van Gassen et al. 2015": "FlowSOM: using self-organizing maps for visualization and interpretation of "
    "cytometry data. Cytometry A 87:636–645.",
    "McInnes et al. 2018": "UMAP: uniform manifold approximation and projection for dimension reduction. "
    "arXiv:1802.03426.",
    "Lloyd 1982": "Least squares quantization in PCM. IEEE Transactions on Information Theory 28:129–137.",
    "Theorell et al. 2019": "Determination of essential phenotypic elements of clusters in high-dimensional "
    "entities: DEPECHE. PLOS ONE 14:e0203247.",
}
_STRATA = "from the 16 strata given by the quartiles of a two-dimensional UMAP (McInnes et al. 2018)"
_SAMPLINGS = {
    "balanced": "drawn from k-means groups in proportion to the square roots of their sizes and including "
    "the cells farthest from every group",
    "stratified_equal": f"drawn in equal numbers {_STRATA}",
    "stratified_proportional": f"drawn proportionally {_STRATA}",
    "random": "drawn at random",
}
_REDUCTIONS = {"pca": "PCA", "umap": "UMAP", "tsne": "t-SNE", "pacmap": "PaCMAP"}
_CLASSIFIERS = {
    NETWORK: "a neural network with one hidden layer, trained on the clustered cells",
    "neighbours": "the majority of its {k} nearest template cells in marker space",
    "umap_vote": "the majority of its {k} nearest template cells in a three-dimensional UMAP",
    "forest": "a random forest trained on the template",
    "svm": "a support vector machine trained on the template",
    "lda": "linear discriminant analysis of the template",
}
_ANNOTATION_SOURCES = {
    "markers": "by their highest markers",
    "overlap": "by overlap with another method's clusters",
    "signatures": "from a signature table",
    "starter": "from the program's model-written starter signatures",
    "column": "from a partly labelled column",
}
_CONSENSUS_CHECKS_SENTENCE = (
    "Samples were checked for confidence, for the share of cells to which all methods gave different "
    "types, and for the Jensen–Shannon divergence between the type proportions under each labelling."
)
_RENAMES_SENTENCE = "Some of the clusters' names were changed or merged by a table before the vote."
_APPLIED_MODEL_SENTENCE = (
    "No clustering was done on these cells: the classifier and its names came from an earlier run."
)


def describe_methods(manifest: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Return the methods paragraph for the run that `manifest` describes, and its references."""
    settings, markers = manifest["settings"], manifest["markers"]
    sentences = [
        f"We phenotyped {_count_analyzed_cells(manifest):,} cells in "
        f"{format_count(len(manifest['samples']), 'sample')} "
        f"with conclave-gpu {manifest['version']} (preset {settings['preset']}, seed {settings['seed']}), "
        f"which implements CONCLAVE (Nazari et al. 2025), on {format_count(len(markers), 'marker')}: "
        f"{', '.join(markers)}.",
        *_describe_cell_selection(manifest),
        *describe_preprocessing(manifest),
        *(_describe_consensus(manifest) if "clusters" in manifest else [_APPLIED_MODEL_SENTENCE]),
        _describe_classification(manifest),
        _CONSENSUS_CHECKS_SENTENCE
        if len(settings["methods"]) > 1
        else "Samples were checked for confidence.",
    ]
    if "tiles.parquet" in manifest["qc_files"]:
        sentences.append(
            f"Confidence was also averaged over tiles of {TILE_SIDE}×{TILE_SIDE} coordinate units."
        )
    paragraph = " ".join(sentences)
    return paragraph, [
        f"{key}. {citation}" for key, citation in sorted(_REFERENCES.items()) if key in paragraph
    ]


def _count_analyzed_cells(manifest: Mapping[str, Any]) -> int:
    """Return the number of cells that passed the gates and, in a subrun, have the parent type."""
    return sum(manifest["summary"]["types"].values())


def _describe_cell_selection(manifest: Mapping[str, Any]) -> list[str]:
    sentences = []
    if gates := manifest["settings"]["input"].get("gates"):
        sentences.append(
            f"Only cells with {join_with_and(gates)} were analysed, of {manifest['n_cells']:,} in the input."
        )
    if "within" in manifest:
        sentences.append(f"Only cells of the type {manifest['within']} were analysed, for subtypes.")
    return sentences


def _describe_consensus(manifest: Mapping[str, Any]) -> list[str]:
    settings, method_phrases = manifest["settings"], []
    for method, count in manifest["clusters"].items():
        details = [
            *METHOD_TITLES.get(method, ())[1:],
            *_format_options(settings, method),
            format_count(count, "cluster"),
        ]
        method_phrases.append(f"{get_method_title(method)} ({'; '.join(details)})")
    reduction = settings["reduce"]
    reduction_phrase = (
        "" if reduction == "none" else f"reduced by {_describe_method(settings, reduction, _REDUCTIONS)} and "
    )
    min_votes = settings["min_votes"] or min(2, len(method_phrases))
    sentences = [
        f"{_describe_subsample(manifest)} {reduction_phrase}clustered by {join_with_and(method_phrases)}.",
        *_describe_names(manifest),
    ]
    if manifest.get("cell_signatures"):
        return [
            *sentences,
            "Each clustered cell was assigned individually to a type of the signature table, by its marker "
            "rules and a linear discriminant, unless the name of its cluster had been changed by hand.",
        ]
    if len(method_phrases) > 1:
        sentences.append(
            f"A cell took the name given by a strict plurality and at least {min_votes} of the "
            f"{len(method_phrases)} methods."
        )
    relabel = settings.get("relabel", "neighbours")
    relabel_condition = "whose name was in doubt " * settings["safeguards"]
    if len(method_phrases) > 1 or not settings["safeguards"]:  # a single method leaves no name in doubt
        sentences.append(
            f"Each clustered cell {relabel_condition}was relabelled by "
            f"{_describe_method(settings, relabel, _CLASSIFIERS)}."
        )
    if len(method_phrases) > 1 and settings["safeguards"]:
        sentences.append("A clearly separate cluster kept its name if other methods had merely absorbed it.")
    return sentences


def _describe_subsample(manifest: Mapping[str, Any]) -> str:
    """Return the subject and verb of the sentence on clustering."""
    settings, sampled_count = manifest["settings"], manifest["n_sampled"]
    if sampled_count == _count_analyzed_cells(manifest):
        return "All cells were"
    if settings["sampling"] == "none" or sampled_count < settings["sample_size"]:
        return f"A subset of {sampled_count:,} cells that had every marker was"
    sampling_phrase = _SAMPLINGS.get(settings["sampling"], f"drawn by the method {settings['sampling']!r}")
    return f"A subset of {sampled_count:,} cells, {sampling_phrase}, was"


def _describe_names(manifest: Mapping[str, Any]) -> list[str]:
    """Return the sentences that credit the names of the clusters."""
    counts = manifest.get("named_by", {})
    phrases = [f"{_describe_annotation_source(source)} ({count})" for source, count in counts.items()]
    sentences = [f"Clusters were named {join_with_and(phrases)}."] if phrases else []
    if phrases and (unnamed_count := sum(manifest["clusters"].values()) - sum(counts.values())) > 0:
        sentences.append(f"No name was given to {format_count(unnamed_count, 'cluster')}.")
    return sentences + [_RENAMES_SENTENCE] * bool(manifest.get("hierarchy", {}).get("renames"))


def _describe_annotation_source(source: str) -> str:
    if source == "person":
        return "by the analyst"
    origin = source.removeprefix(ACCEPTED_PREFIX)
    phrase = _ANNOTATION_SOURCES.get(origin, f"by the method {origin!r}")
    return f"automatically {phrase}" if origin == source else f"{phrase}, as accepted suggestions"


def _describe_classification(manifest: Mapping[str, Any]) -> str:
    settings = manifest["settings"]
    classifier_phrase = _describe_method(settings, settings["classify"], _CLASSIFIERS)
    if settings["classify"] == NETWORK:
        outlier_clause = "; cells unlike the training cells were left Unknown" * settings["safeguards"]
        if not manifest.get("applied_steps", {}).get("missing_marker_vote", True):
            return f"Every cell was labelled by {classifier_phrase}{outlier_clause}."
        return (
            f"Every cell with all markers was labelled by {classifier_phrase}{outlier_clause}. Any cell that "
            f"lacked a marker took the majority of its {settings['n_neighbours']} nearest cells in a "
            f"template of up to {settings['template_size']:,} cells per type."
        )
    outlier_clause = "; cells unlike any template cell were left Unknown" if settings["safeguards"] else ""
    return (
        f"Up to {settings['template_size']:,} cells per type formed the template, and every cell was "
        f"labelled by {classifier_phrase}{outlier_clause}."
    )


def _describe_method(settings: Mapping[str, Any], name: str, phrases: Mapping[str, str]) -> str:
    """Return the entry of `phrases` for the method `name`, followed by its options in `settings`."""
    phrase = phrases[name].format(k=settings["n_neighbours"]) if name in phrases else f"the method {name!r}"
    return f"{phrase} ({'; '.join(options)})" if (options := _format_options(settings, name)) else phrase


def _format_options(settings: Mapping[str, Any], name: str) -> list[str]:
    custom_class = settings.get("clusterers", {}).get(name)
    parameters = settings["parameters"].get(name, {}).items()
    return [
        *filter(None, [custom_class]),
        *(f"{key} {value}" for key, value in parameters if value is not None),
    ]
