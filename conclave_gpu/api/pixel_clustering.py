"""`conclave_gpu.jobs.cluster_pixels`: the pixel phase of Pixie."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from conclave_gpu.api.job_arguments import PathArgument, SettingsArgument, load_settings_layer, to_local_path
from conclave_gpu.backends import select_backend
from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.settings import parse_setting
from conclave_gpu.core.settings_layers import merge_layers
from conclave_gpu.results.directory import ENTIRE_DIRECTORY, ResultDirectory

if TYPE_CHECKING:
    from conclave_gpu.imaging.fields import ImageField
    from conclave_gpu.imaging.pixie.pixels import PixelClusters


class PixelClusteringResult:
    """The return value of `cluster_pixels`. Row `i` of each array describes node `i + 1` of the images.

    Attributes
    ----------
    field_names : list of str
        The fields of view, in natural order.
    channels : list of str
        The clustered channels.
    codes : float32 array of shape (n_nodes, n_channels)
        The nodes' code vectors, on the preprocessed scale.
    node_means : float64 array of shape (n_nodes, n_channels)
        The mean preprocessed values of each node's pixels; the code vector for an empty node.
    node_counts : int64 array of shape (n_nodes,)
        The number of pixels in each node.
    metaclusters : int32 array of shape (n_nodes,)
        Each node's metacluster, numbered from 1; 0 for an empty node.
    average_distance : float
        The mean distance from a pixel to its node's code vector.
    """

    def __init__(self, pixel_clusters: "PixelClusters", fields: Sequence["ImageField"]) -> None:
        self._pixel_clusters = pixel_clusters
        self._fields_by_name = {field.name: field for field in fields}
        self.field_names = list(self._fields_by_name)
        self.channels = pixel_clusters.clusters.features
        self.codes = pixel_clusters.clusters.codes
        self.node_means = pixel_clusters.clusters.means
        self.node_counts = pixel_clusters.clusters.counts
        self.metaclusters = pixel_clusters.clusters.metaclusters
        self.average_distance = pixel_clusters.mean_distance

    def read_nodes(self, field_name: str) -> np.ndarray:
        """Read a field's image of nodes from the output directory.

        Parameters
        ----------
        field_name : str
            One of `field_names`.

        Returns
        -------
        unsigned integer array of shape (height, width)
            Each pixel's node, numbered from 1; 0 for a pixel that preprocessing dropped.
        """
        if field_name not in self._fields_by_name:
            hint = format_suggestions(str(field_name), self.field_names)
            raise InputError(f"field_name must be in field_names; got {field_name!r}.{hint}")
        return self._pixel_clusters.open_node_plane(self._fields_by_name[field_name]).read()

    def read_metaclusters(self, field_name: str) -> np.ndarray:
        """Read a field's image of nodes, and map it to metaclusters.

        Parameters
        ----------
        field_name : str
            One of `field_names`.

        Returns
        -------
        unsigned integer array of shape (height, width)
            Each pixel's metacluster, numbered from 1; 0 for a pixel that preprocessing dropped.
        """
        return self._pixel_clusters.clusters.lookup[self.read_nodes(field_name)]


def cluster_pixels(
    images: PathArgument,
    output_directory: PathArgument,
    *,
    channels: Sequence[str] | None = None,
    masks: PathArgument | None = None,
    subfolder: str | None = None,
    settings: SettingsArgument = None,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
) -> PixelClusteringResult:
    """Cluster every pixel, as the first phase of `conclave pixie` does. Requires the extra `imaging`.

    Writes <field>_pixel_nodes.tiff for each field of view, replacing any file of that name.

    Parameters
    ----------
    images : path
        A multi-channel TIFF, or a directory with such a file or a subdirectory for each field.
    output_directory : path
        The directory for the images of nodes. It must not contain the input.
    channels : list of str, optional
        The channels to cluster; by default, `channels.lineage` of `settings`, or else all.
    masks : path, optional
        The segmentation masks. Only `channels.nuclear_include` and `channels.nuclear_exclude` require them.
    subfolder : str, optional
        The subdirectory of each field's directory that contains the images, such as "rescaled".
    settings : dict or path, optional
        A YAML imaging settings file, or a dict of its sections `channels` and `pixels`, such as
        ``{"pixels": {"metaclusters": 20}}``.
    seed : int
        The random seed.
    device : {"auto", "cpu", "cuda"}
        Where to compute.
    threads : int, optional
        The number of CPU threads; by default, all available.

    Returns
    -------
    PixelClusteringResult
        The nodes and metaclusters, with methods that read each field's images.
    """
    # Imported here, so that the other jobs work without the extra `imaging`.
    from conclave_gpu.imaging.cell_table import list_image_files
    from conclave_gpu.imaging.discovery import find_fields
    from conclave_gpu.imaging.pixie import pixels
    from conclave_gpu.imaging.settings import ImagingSettings, read_imaging_settings

    directory = to_local_path("output_directory", output_directory)
    layer: Mapping[str, Any]
    if isinstance(settings, str | os.PathLike):
        layer = asdict(read_imaging_settings(to_local_path("settings", settings)))
    else:
        layer = load_settings_layer(settings)
    overrides = {} if channels is None else {"channels": {"lineage": channels}}
    imaging_settings: ImagingSettings = parse_setting(
        ImagingSettings, merge_layers(ImagingSettings, layer, overrides)
    )
    channel_roles = imaging_settings.channels
    fields = find_fields(
        to_local_path("images", images),
        None if masks is None else to_local_path("masks", masks),
        subfolder=subfolder,
        channel_names=channel_roles.names,
    )
    ResultDirectory(directory).protect_inputs(list_image_files(fields), ENTIRE_DIRECTORY)
    pixel_clusters = pixels.cluster_pixels(
        select_backend(device, threads), fields, directory, channel_roles, imaging_settings.pixels, seed
    )
    return PixelClusteringResult(pixel_clusters, fields)
