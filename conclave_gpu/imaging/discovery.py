"""Discovery of fields: classify TIFF files as channels, stacks or masks, and group them by field."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.core.strings import casefold_name, make_natural_sort_key, parse_number
from conclave_gpu.imaging.fields import ImageField, PlaneCache
from conclave_gpu.imaging.mibi.toffy import read_json
from conclave_gpu.imaging.tiff import Plane, open_planes
from conclave_gpu.io.small_tables import read_names, read_small_table

_TIFF_SUFFIX = re.compile(r"(\.ome)?\.(tiff?|qptiff|btf|tf8)$", re.IGNORECASE)
_CELL_MASK_SUFFIX = re.compile(
    r"(^|[_ .-])(whole_?cell(_mask)?|((cell|cp|seg|segmentation)_?)?(masks?|labels)|segmentation|cell"
    r"|feature_0)$"
)
_NUCLEAR_MASK_SUFFIX = re.compile(r"(^|[_ .-])(nuc(lear|lei|leus)(_?masks?)?|feature_1)$")
_IMAGE_SUFFIX = re.compile(r"[_ .-](imc|mibi|img|image|full|stack)$")
_MASK_DIRECTORY_NAME = re.compile(r"(\w+_)?masks?|segmentations?|deepcell_\w+")
_GENERIC_DIRECTORY_NAMES = ("channels", "tifs", "tiffs", "rescaled", "normalized")
"""A field in one of these directories is named after the parent directory."""
_MANIFEST_NAMES = ("run.json", "mibi.json")


def find_fields(
    images: str | Path,
    masks: str | Path | None = None,
    *,
    subfolder: str | None = None,
    channel_names: Sequence[str] = (),
    tile_side: int | None = None,
) -> list[ImageField]:
    """Return the fields in `images` in natural order, with their masks if `masks` is set.

    `images` is a multi-channel TIFF, a directory of such files, a directory with one TIFF per channel, or a
    parent of such directories. `channel_names` names the planes of multi-channel files. Reads only headers.
    """
    root = _resolve_existing_path(images)
    if (manifest_path := root / "mibi.json").is_file() and not read_json(manifest_path).get("finished"):
        raise InputError(f"The command that wrote {images} did not finish. Run it again.")
    mask_path = None if masks is None else _resolve_existing_path(masks)
    files, field_directories = [root], []
    if root.is_dir():
        files = _list_images(root, root.name, mask_path)
        if subfolder and (root / subfolder).is_dir():
            files, field_directories = [], [(_get_field_name(root), root / subfolder)]
        else:
            subdirectories = (path for path in _list_subdirectories(root) if path != mask_path)
            field_directories = [
                location for path in subdirectories if (location := _locate_field(path, subfolder))
            ]
    has_stacks = bool(files) and (root.is_file() or _count_planes(files[0]) > 1)
    if files and field_directories:
        first_name, first_directory = field_directories[0]
        if has_stacks and len(field_directories) > 1:
            raise InputError(
                f"{images} contains both multi-channel files, such as {files[0].name}, and directories of "
                f"images, such as {first_name}. Move those that are not fields elsewhere."
            )
        ignored_path = files[0] if len(field_directories) > 1 else first_directory
        log.warning(
            "%s contains both images and directories of images. Ignoring %s and other entries of that type.",
            images,
            ignored_path,
        )
    if has_stacks:
        fields = _open_stacks(_exclude_masks(files), channel_names)
    elif len(field_directories) > 1 or (field_directories and not files):
        fields = [
            _open_field_directory(directory, name, channel_names, mask_path)
            for name, directory in field_directories
        ]
    elif files and not subfolder:
        fields = [_open_field_directory(root, _get_field_name(root), channel_names, mask_path)]
    else:
        qualifier = f" in subdirectories named {subfolder}" if subfolder else ""
        raise InputError(
            f"{images} contains no TIFF images{qualifier}. Each field must be a multi-channel TIFF or a "
            "directory with one TIFF per channel."
        )
    _require_unique_names([field.name for field in fields], f"{images} has two fields named")
    cache = PlaneCache()
    fields = [replace(field, tile_side=tile_side, cache=cache) for field in fields]
    return fields if masks is None else attach_masks(fields, masks)


def attach_masks(fields: Sequence[ImageField], masks: str | Path) -> list[ImageField]:
    """Return copies of `fields` with the cell mask and optional nuclear mask in `masks` matched by name."""
    root = _resolve_existing_path(masks)
    if root.is_file():
        if len(fields) > 1:
            raise InputError(f"--masks must be a directory for {len(fields)} fields; got the file {masks}.")
        return [replace(fields[0], mask=open_mask(root, fields[0]))]
    image_paths = {plane.path for field in fields for plane in field.planes.values()}
    mask_paths = _index_mask_files(root, image_paths)

    def find_mask(field: ImageField, *, is_nuclear: bool) -> Plane | None:
        names = [casefold_name(field.name), _IMAGE_SUFFIX.sub("", casefold_name(field.name))]
        if len(fields) == 1:
            names += [casefold_name(next(iter(field.planes.values())).path.parent.name), ""]
        paths = next((mask_paths[name, is_nuclear] for name in names if (name, is_nuclear) in mask_paths), [])
        if len(paths) > 1:
            raise InputError(f"Both {paths[0]} and {paths[1]} could be the mask of {field.name}. Remove one.")
        if not (paths or is_nuclear):
            raise InputError(
                f"{masks} has no mask for field {field.name}. Name it {field.name}_whole_cell.tiff, "
                f"{field.name}_mask.tiff or {field.name}.tiff."
            )
        return open_mask(paths[0], field) if paths else None

    masked_fields = [
        replace(
            field, mask=find_mask(field, is_nuclear=False), nuclear_mask=find_mask(field, is_nuclear=True)
        )
        for field in fields
    ]
    field_name_by_mask: dict[Plane | None, str] = {}
    for field in masked_fields:
        if (first_name := field_name_by_mask.setdefault(field.mask, field.name)) != field.name:
            raise InputError(
                f"The fields {first_name} and {field.name} would share one mask in {masks}, so its cells "
                "would be counted twice. Remove one field, or name each mask with its full field name."
            )
    return masked_fields


def _index_mask_files(root: Path, image_paths: set[Path]) -> dict[tuple[str, bool], list[Path]]:
    """Return the TIFFs under `root`, except `image_paths`, by (casefolded field name, is_nuclear)."""
    mask_paths: dict[tuple[str, bool], list[Path]] = {}
    for directory in (root, *_list_subdirectories(root, include_masks=True)):
        for path in (path for path in _list_tiffs(directory) if path not in image_paths):
            stem = casefold_name(_get_stem(path))
            is_nuclear = bool(_NUCLEAR_MASK_SUFFIX.search(stem))
            prefix = (_NUCLEAR_MASK_SUFFIX if is_nuclear else _CELL_MASK_SUFFIX).sub("", stem)
            field_names = {prefix} if prefix else {casefold_name(directory.name), *[""] * (directory == root)}
            for key in {*((name, is_nuclear) for name in field_names), (stem, False)}:
                mask_paths.setdefault(key, []).append(path)
    return mask_paths


def read_channel_names(path: Path) -> list[str]:
    """Read one name per line from `path`, or the channels marked `keep` if it is a steinbock panel."""
    lines = read_names(path)
    if not re.match(r"channel\W*[,;\t]\W*name\b", lines[0], re.IGNORECASE):
        return lines
    panel = read_small_table(path, ("channel", "name"))
    keep_flags = next(
        (values for header, values in panel.items() if casefold_name(header) == "keep"),
        ["1"] * len(panel["name"]),
    )
    rows = zip(panel["channel"], panel["name"], keep_flags, strict=True)
    return [
        name or channel
        for channel, name, flag in rows
        if casefold_name(flag) == "true" or parse_number(flag) == 1
    ]


def open_mask(path: Path, field: ImageField) -> Plane:
    """Return the single plane of `path`, which must have the shape of `field`."""
    planes, _ = open_planes(path)
    if len(planes) > 1:
        raise InputError(f"A mask must have 1 plane; {path} has {len(planes)}. Save only the label image.")
    _require_shape(planes[0], field.shape, field.name)
    return planes[0]


def _require_shape(plane: Plane, expected_shape: tuple[int, int], field_name: str) -> None:
    if plane.shape != expected_shape:
        raise InputError(
            f"{plane.path} has {plane.shape[0]}×{plane.shape[1]} pixels, but field {field_name} has "
            f"{expected_shape[0]}×{expected_shape[1]}. Check that it belongs to this field and was not "
            "cropped or resized."
        )


def _resolve_existing_path(location: str | Path) -> Path:
    if not (path := Path(location).expanduser()).exists():
        raise InputError(f"There is no file or directory {location}. Check the path.")
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolve() would replace the names of symlinks)


def _count_planes(path: Path) -> int:
    planes, _ = open_planes(path)
    return len(planes)


def _get_stem(path: Path) -> str:
    return os.fsencode(_TIFF_SUFFIX.sub("", path.name)).decode(errors="replace")


def _list_entries(directory: Path) -> list[Path]:
    visible_paths = (path for path in directory.iterdir() if not path.name.startswith((".", "__")))
    return sorted(visible_paths, key=lambda path: make_natural_sort_key(_get_stem(path)))


def _list_tiffs(directory: Path) -> list[Path]:
    return [path for path in _list_entries(directory) if _TIFF_SUFFIX.search(path.name) and path.is_file()]


def _list_subdirectories(directory: Path, include_masks: bool = False) -> list[Path]:
    """List subdirectories, except output directories and, unless `include_masks`, those named like masks."""
    return [
        path
        for path in _list_entries(directory)
        if path.is_dir()
        and not any((path / name).exists() for name in _MANIFEST_NAMES)
        and (include_masks or not _MASK_DIRECTORY_NAME.fullmatch(casefold_name(path.name)))
    ]


def _is_mask(path: Path, field_name: str) -> bool:
    """Return whether `path` is named like a mask.

    Names such as Mast_cell and Nuclear can be channels, so these suffixes count only after `field_name`.
    """
    stem = casefold_name(_get_stem(path))
    suffix = _NUCLEAR_MASK_SUFFIX if _NUCLEAR_MASK_SUFFIX.search(stem) else _CELL_MASK_SUFFIX
    prefix = suffix.sub("", stem)
    return prefix != stem and (
        prefix == casefold_name(field_name) or bool(re.search("mask|whole|labels|segment", stem))
    )


def _list_images(directory: Path, field_name: str, mask_path: Path | None = None) -> list[Path]:
    """List the TIFFs in `directory`, except `mask_path` and those named like masks."""
    return [path for path in _list_tiffs(directory) if path != mask_path and not _is_mask(path, field_name)]


def _exclude_masks(stack_paths: list[Path]) -> list[Path]:
    """Return `stack_paths` without the single-plane files that have any mask suffix."""
    suffixes = (_CELL_MASK_SUFFIX, _NUCLEAR_MASK_SUFFIX)
    candidates = {
        path
        for path in stack_paths
        if any(suffix.search(casefold_name(_get_stem(path))) for suffix in suffixes)
    }
    return [path for path in stack_paths if path not in candidates or _count_planes(path) > 1]


def _get_field_name(directory: Path) -> str:
    return _get_stem(
        directory.parent if casefold_name(directory.name) in _GENERIC_DIRECTORY_NAMES else directory
    )


def _locate_field(directory: Path, subdirectory_name: str | None) -> tuple[str, Path] | None:
    """Return the name and channel directory of the field in `directory`, or None if it has no images."""
    subdirectories = [path for path in _list_subdirectories(directory) if _list_tiffs(path)]
    image_paths = _list_images(directory, directory.name)
    if not (image_paths or subdirectories):
        return None
    if subdirectory_name:
        if not (directory / subdirectory_name).is_dir():
            raise InputError(
                f"{directory} has no subdirectory {subdirectory_name}. Add it, or correct --subfolder."
            )
        return _get_field_name(directory), directory / subdirectory_name
    if len(subdirectories) > 1 and not image_paths:
        raise InputError(
            f"{directory} has images in both {subdirectories[0].name} and {subdirectories[1].name}. "
            "Select one with --subfolder."
        )
    return _get_field_name(directory), directory if image_paths else subdirectories[0]


def _open_field_directory(
    directory: Path, field_name: str, channel_names: Sequence[str], mask_path: Path | None
) -> ImageField:
    if not (paths := _list_images(directory, field_name, mask_path)):
        raise InputError(f"{directory} contains no TIFF images. Add them, or remove the directory.")
    planes_by_file = [planes for planes, _ in map(open_planes, paths)]
    if len(planes_by_file[0]) > 1 and all(planes == planes_by_file[0] for planes in planes_by_file):
        return replace(_open_stack(paths[0], channel_names), name=field_name)
    _require_unique_names(list(map(_get_stem, paths)), f"{directory} has two channels named")
    ((modal_shape, _),) = Counter(planes[0].shape for planes in planes_by_file).most_common(1)
    for planes in planes_by_file:
        if len(planes) > 1:
            raise InputError(
                f"{planes[0].path} has {len(planes)} channels, but a field directory must contain one TIFF "
                f"per channel. Move the file or, if each file is a field, pass {directory} as IMAGES."
            )
        _require_shape(planes[0], modal_shape, field_name)
    return ImageField(
        field_name, {_get_stem(path): planes[0] for path, planes in zip(paths, planes_by_file, strict=True)}
    )


def _open_stacks(paths: list[Path], channel_names: Sequence[str]) -> list[ImageField]:
    first_by_channel_set: dict[frozenset[str], tuple[Path, list[str]]] = {}
    for path in paths if channel_names else ():
        _, stored_names = open_planes(path)
        names = stored_names or []
        first_path, first_names = first_by_channel_set.setdefault(frozenset(names), (path, names))
        if first_names != names:
            raise InputError(
                f"{first_path} and {path} store their channels in different orders, so one list cannot name "
                "both. Omit --channel-names to use the names stored in the files."
            )
    fields = [_open_stack(path, channel_names) for path in reversed(paths)]
    # Every file of a multi-file OME-TIFF describes the entire field, so deduplicate by planes.
    return list({tuple(field.planes.values()): field for field in fields}.values())[::-1]


def _open_stack(path: Path, channel_names: Sequence[str]) -> ImageField:
    planes, stored_names = open_planes(path)
    default_names = [
        name or f"channel_{number}" for number, name in enumerate(stored_names or [""] * len(planes), 1)
    ]
    names = list(channel_names) or default_names
    if len(names) != len(planes):
        raise InputError(
            f"--channel-names must list the {len(planes)} channels of {path}; got {len(names)} names."
        )
    name_counts: Counter[str] = Counter()
    unique_names = []
    for name in names:  # cyclic imaging methods repeat the nuclear stain
        name_counts[casefold_name(name)] += 1
        occurrence = name_counts[casefold_name(name)]
        unique_names.append(name if occurrence == 1 else f"{name} ({occurrence})")
    return ImageField(_get_stem(path), dict(zip(unique_names, planes, strict=True)))


def _require_unique_names(names: list[str], message_prefix: str) -> None:
    counts = Counter(map(casefold_name, names))
    if duplicates := [name for name in names if counts[casefold_name(name)] > 1]:
        raise InputError(f"{message_prefix} {duplicates[0]!r}. Remove or rename one.")
