"""The sentences of the methods paragraph on compensation, transform and normalization."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conclave_gpu.consensus.report.phrasing import format_count, join_with_and

_TRANSFORMS = {
    "arcsinh": "transformed by arcsinh with cofactor {cofactor:g}",
    "logicle": "transformed to the logicle scale with top {logicle_top:g}",
}
_NORMALIZATIONS = {
    "aligned": "centred on their median and divided by their standard deviation without outliers",
    "zscore": "z-scored and clipped to the 1st and 99th percentiles",
    "minmax": "scaled from 0 to 1 between the 1st and 99th percentiles",
    "log": "scaled to the 99th percentile and log-transformed",
    "iqr_zscore": "clipped to Tukey's fences and z-scored",
    "iqr_minmax": "clipped to Tukey's fences and scaled from 0 to 1",
}
_MAX_LISTED_FILES = 5


def describe_preprocessing(manifest: Mapping[str, Any]) -> list[str]:
    """Return the sentences on what was done to the marker values of the run that `manifest` describes."""
    settings, steps = manifest["settings"], _describe_compensation(manifest)
    input_settings, normalization = settings["input"], settings["normalize"]
    if (transform := input_settings.get("transform")) not in (None, "none"):
        steps.append(_TRANSFORMS.get(transform, f"transformed by {transform}").format(**input_settings))
    if normalization != "none":
        if settings["per_sample"] and normalization != "aligned":
            scope = "within each sample"
        else:
            scope = "over all samples" if "clusters" in manifest else "with the statistics of an earlier run"
        phrase = _NORMALIZATIONS.get(normalization, f"normalized by the method {normalization!r}")
        steps.append(f"{phrase} {scope}")
    sentences = [f"Marker values were {', then '.join(steps) or 'used as given'}."]
    applied_steps = manifest.get("applied_steps") or _infer_applied_steps(manifest)
    if applied_steps.get("intensity_rescaling"):
        sentences.append("Samples whose overall intensity was far from the usual one were rescaled first.")
    if applied_steps["alignment"]:
        sentences.append("Samples were aligned in gain and offset on the broad cell classes that they share.")
    if applied_steps.get("batch_alignment"):
        sentences.append("All samples of a batch received the same correction.")
    if applied_steps.get("failed_stain_masking"):
        sentences.append("A marker was treated as missing in samples in which its stain showed no signal.")
    if applied_steps.get("marker_weights"):
        sentences.append(
            "Each marker was weighted by the fraction of its variance that k-means groups explained, "
            "divided by its range."
        )
    if applied_steps["pattern_scaling"]:
        sentences.append("Bright cells were scaled toward unit length, so as to be compared by pattern.")
    return sentences


def _describe_compensation(manifest: Mapping[str, Any]) -> list[str]:
    """Return the phrase on compensation, or none if no matrix changed a marker."""
    setting = manifest["settings"]["input"].get("compensation")
    if setting in (None, "none"):
        return []
    matrix_phrase = "each file's own matrix" if setting == "file" else f"the matrix in {Path(setting).name}"
    if "compensation" not in manifest:  # not recorded before format 2
        return [] if setting == "file" else [f"compensated for spillover with {matrix_phrase}"]
    compensated_files, file_count = manifest["compensation"]["files"], manifest["compensation"]["n_files"]
    if not compensated_files:
        return []
    phrase = f"compensated for spillover with {matrix_phrase}"
    if len(compensated_files) < file_count:
        phrase += f" in {len(compensated_files):,} of the {format_count(file_count, 'file')}"
        if len(compensated_files) <= _MAX_LISTED_FILES:
            phrase += f" ({join_with_and(compensated_files)})"
    return [phrase]


def _infer_applied_steps(manifest: Mapping[str, Any]) -> dict[str, bool]:
    """Return the steps that a run of format 1, which did not record them, took under its settings."""
    settings = manifest["settings"]
    is_aligned_method = settings["normalize"] == "aligned"
    has_reference = len(manifest["samples"]) > 1 or "clusters" not in manifest
    return {
        "alignment": is_aligned_method and settings["per_sample"] and has_reference,
        "pattern_scaling": is_aligned_method and settings["input"].get("transform") in (None, "none"),
    }
