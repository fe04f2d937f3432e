"""The key of each array in clustering.npz and arrays.npz.

Keys are explicit, so that renaming an attribute cannot change a file.
"""

from typing import Any

import numpy as np

from conclave_gpu.backends.labeler import Network
from conclave_gpu.consensus.stages.class_profiles import ClassReference
from conclave_gpu.consensus.stages.findings import StainingFindings
from conclave_gpu.consensus.stages.normalize import Normalizer
from conclave_gpu.consensus.stages.template import Template

Arrays = dict[str, np.ndarray]


def pack_normalizer(normalizer: Normalizer) -> dict[str, Any]:
    return {
        "normalizer.method": normalizer.method,
        "normalizer.terms": normalizer.parameters,
        "normalizer.pooled": normalizer.pooled_parameters,
        "normalizer.radius": normalizer.radius,
        "normalizer.anchors": normalizer.anchors,
        "normalizer.levels": normalizer.intensity_reference,
        "normalizer.background": normalizer.has_background,
        **_pack_staining(normalizer),
        "normalizer.marker_background": normalizer.marker_background,
        "normalizer.marker_weights": normalizer.marker_weights,
    }


def unpack_normalizer(arrays: Arrays) -> Normalizer:
    return Normalizer(
        method=arrays["normalizer.method"].item(),
        parameters=arrays["normalizer.terms"],
        pooled_parameters=arrays["normalizer.pooled"],
        radius=arrays["normalizer.radius"].item(),
        anchors=arrays.get("normalizer.anchors"),
        intensity_reference=arrays.get("normalizer.levels"),
        has_background=arrays.get("normalizer.background"),
        marker_background=arrays.get("normalizer.marker_background"),
        marker_weights=arrays.get("normalizer.marker_weights"),
        class_reference=_unpack_class_reference(arrays),
        findings=_unpack_findings(arrays),
    )


def _pack_staining(normalizer: Normalizer) -> Arrays:
    arrays = {}
    if (reference := normalizer.class_reference) is not None:
        arrays["normalizer.class_means"] = reference.means
        arrays["normalizer.class_deviations"] = reference.deviations
        arrays["normalizer.class_origins"] = reference.origins
        arrays["normalizer.gain_spreads"] = reference.gain_spreads
        arrays["normalizer.shift_spreads"] = reference.shift_spreads
    if (findings := normalizer.findings) is not None:
        arrays["normalizer.large_shifts"] = findings.large_shifts
        arrays["normalizer.large_gains"] = findings.large_gains
        arrays["normalizer.no_signal"] = findings.has_no_signal
        arrays["normalizer.scale_factors"] = findings.scale_factors
    return arrays


def _unpack_class_reference(arrays: Arrays) -> ClassReference | None:
    if "normalizer.class_means" not in arrays:
        return None
    return ClassReference(
        means=arrays["normalizer.class_means"],
        deviations=arrays["normalizer.class_deviations"],
        origins=arrays["normalizer.class_origins"],
        gain_spreads=arrays["normalizer.gain_spreads"],
        shift_spreads=arrays["normalizer.shift_spreads"],
    )


def _unpack_findings(arrays: Arrays) -> StainingFindings | None:
    if "normalizer.large_shifts" not in arrays:
        return None
    return StainingFindings(
        large_shifts=arrays["normalizer.large_shifts"],
        large_gains=arrays["normalizer.large_gains"],
        has_no_signal=arrays["normalizer.no_signal"],
        scale_factors=arrays["normalizer.scale_factors"],
    )


def pack_template(template: Template) -> dict[str, Any]:
    return {
        "template.values": template.values,
        "template.labels": template.labels,
        "template.reach": template.max_squared_distance,
        "template.partial_reach": template.incomplete_max_squared_distance,
        "template.ballots": template.method_labels,
        "template.type_order": template.type_order,
    }


def unpack_template(arrays: Arrays) -> Template:
    return Template(
        values=arrays["template.values"],
        labels=arrays["template.labels"],
        max_squared_distance=arrays["template.reach"].item(),
        incomplete_max_squared_distance=arrays["template.partial_reach"].item(),
        method_labels=arrays.get("template.ballots"),
        type_order=arrays["template.type_order"],
    )


def pack_network(network: Network) -> Arrays:
    return {
        "network.origin": network.origin,
        "network.hidden_weights": network.hidden_weights,
        "network.hidden_bias": network.hidden_bias,
        "network.output_weights": network.output_weights,
        "network.output_bias": network.output_bias,
        "network.type_codes": network.type_codes,
        "network.centers": network.centers,
        "network.misfit_weights": network.misfit_weights,
        "network.prototypes": network.prototypes,
        "network.max_squared_distances": network.max_squared_distances,
    }


def unpack_network(arrays: Arrays) -> Network:
    return Network(
        origin=arrays["network.origin"],
        hidden_weights=arrays["network.hidden_weights"],
        hidden_bias=arrays["network.hidden_bias"],
        output_weights=arrays["network.output_weights"],
        output_bias=arrays["network.output_bias"],
        type_codes=arrays["network.type_codes"],
        centers=arrays["network.centers"],
        misfit_weights=arrays["network.misfit_weights"],
        prototypes=arrays["network.prototypes"],
        max_squared_distances=arrays["network.max_squared_distances"],
    )
