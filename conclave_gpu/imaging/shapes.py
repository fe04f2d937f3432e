"""Shape measurements of the objects in a label image, as defined by scikit-image and ark-analysis."""

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached

# Columns of the array of shape sums.
N_SHAPE_SUMS = 11
AREA, _SUM_Y, _SUM_X, _SUM_YY, _SUM_XX, _SUM_XY = range(6)
_PERIMETER, _HULL_AREA, _HULL_SUM_Y, _HULL_SUM_X, _CONCAVITY_COUNT = range(6, N_SHAPE_SUMS)

# A background region inside the convex hull is a concavity if it exceeds the large area, or if it exceeds the
# small area and its perimeter² / area is below the limit.
_SMALL_CONCAVITY_AREA, _LARGE_CONCAVITY_AREA, _MAX_PERIMETER_RATIO = 10, 150, 60
_UNVISITED = -1
"""Marks the background pixels inside the convex hull until they are flood-filled."""

# The perimeter contribution of a border pixel, indexed by 1 + 2 × its edge-adjacent border pixels + 10 × its
# diagonally adjacent border pixels (Benkrid, Crookes and Benkrid 2000).
_PERIMETER_WEIGHTS = np.zeros(50)
_PERIMETER_WEIGHTS[[5, 7, 15, 17, 25, 27]] = 1
_PERIMETER_WEIGHTS[[21, 33]] = np.sqrt(2)
_PERIMETER_WEIGHTS[[13, 23]] = (1 + np.sqrt(2)) / 2


def compute_shape_columns(sums: np.ndarray, boxes: np.ndarray) -> dict[str, np.ndarray]:
    """Return ark-analysis's shape columns from the `sums` of `compute_shape_sums` and from `boxes`."""
    area, y, x, yy, xx, xy, perimeter, hull_area, hull_sum_y, hull_sum_x, concavity_count = sums.T
    top, _, left, _ = boxes.T
    # Convert the raw sums to the centroid and the second central moments.
    y, x = y / area, x / area
    yy, xx, xy = yy / area - y * y, xx / area - x * x, xy / area - x * y
    # The eigenvalues of the covariance matrix are midpoint ± half_range.
    midpoint, half_range = (yy + xx) / 2, np.hypot((yy - xx) / 2, xy)
    major_variance = midpoint + half_range
    minor_variance = np.where(midpoint - half_range > 1e-12 * midpoint, midpoint - half_range, 0)
    major_length, minor_length = 4 * np.sqrt(major_variance), 4 * np.sqrt(minor_variance)
    diameter = np.sqrt(4 * area / np.pi)
    return {
        "area": area.astype(np.int64),
        "eccentricity": np.sqrt(2 * half_range / np.where(major_variance > 0, major_variance, 1)),
        "major_axis_length": major_length,
        "minor_axis_length": minor_length,
        "perimeter": perimeter,
        "convex_area": hull_area.astype(np.int64),
        "equivalent_diameter": diameter,
        "centroid-0": top + y,
        "centroid-1": left + x,
        "major_minor_axis_ratio": major_length / np.where(minor_length > 0, minor_length, np.nan),
        "perim_square_over_area": perimeter**2 / area,
        "major_axis_equiv_diam_ratio": major_length / diameter,
        "convex_hull_resid": (hull_area - area) / hull_area,
        "centroid_dif": np.hypot(y - hull_sum_y / hull_area, x - hull_sum_x / hull_area) / np.sqrt(area),
        "num_concavities": concavity_count.astype(np.int64),
    }


@jit_cached
def compute_shape_sums(labels: np.ndarray, ids: np.ndarray, boxes: np.ndarray, sums: np.ndarray) -> None:
    """Fill a row of `sums` for each of `ids`; `boxes` are (top, bottom, left, right) in `labels`."""
    for index in range(len(ids)):
        top, bottom, left, right = boxes[index]
        mask = np.zeros((bottom - top + 2, right - left + 2), np.int32)  # zero-padded by one pixel
        row = sums[index]
        for y in range(bottom - top):
            for x in range(right - left):
                if labels[top + y, left + x] == ids[index]:
                    mask[y + 1, x + 1] = 1
                    row[AREA] += 1
                    row[_SUM_Y] += y
                    row[_SUM_X] += x
                    row[_SUM_YY] += y * y
                    row[_SUM_XX] += x * x
                    row[_SUM_XY] += x * y
        row[_PERIMETER] = _measure_perimeter(mask, 1, 1, len(mask) - 1)
        min_x, negated_max_x = _compute_hull_bounds(mask, 1), _compute_hull_bounds(mask, -1)
        for y in range(1, len(mask) - 1):
            for x in range(min_x[y], 1 - negated_max_x[y]):
                row[_HULL_AREA] += 1
                row[_HULL_SUM_Y] += y - 1
                row[_HULL_SUM_X] += x - 1
                mask[y, x] = mask[y, x] or _UNVISITED
        if row[_HULL_AREA] - row[AREA] > _SMALL_CONCAVITY_AREA:
            row[_CONCAVITY_COUNT] = _count_concavities(mask)


@jit_cached
def _is_border_pixel(image: np.ndarray, label: int, y: int, x: int) -> int:
    """Return 1 if the pixel has `label` and one of its four neighbours does not, else 0."""
    if image[y, x] != label:
        return 0
    is_interior_in_x = image[y, x - 1] == label and image[y, x + 1] == label
    return 0 if is_interior_in_x and image[y - 1, x] == label and image[y + 1, x] == label else 1


@jit_cached
def _measure_perimeter(image: np.ndarray, label: int, top: int, bottom: int) -> float:
    perimeter = 0.0
    for y in range(top, bottom):
        for x in range(1, image.shape[1] - 1):
            if _is_border_pixel(image, label, y, x):
                weight_index = -1  # the loop adds 2 for the centre pixel
                for dy in range(-1, 2):
                    for dx in range(-1, 2):
                        weight_index += _is_border_pixel(image, label, y + dy, x + dx) * (
                            10 if dy and dx else 2
                        )
                perimeter += _PERIMETER_WEIGHTS[weight_index]
    return perimeter


@jit_cached
def _compute_hull_bounds(mask: np.ndarray, sign: int) -> np.ndarray:
    """Return, per row, the minimum `sign * x` in the convex hull of the midpoints of the pixel edges."""
    height, width = mask.shape
    min_x = np.full(2 * height, 4 * width, np.int64)  # coordinates are doubled so that they stay integers
    for y in range(height):
        for x in range(width):
            if mask[y, x] == 1:
                for dy in range(-1, 2):
                    min_x[2 * y + dy] = min(min_x[2 * y + dy], 2 * sign * x - (dy == 0))
    vertices, vertex_count = np.empty(2 * height, np.int64), 0
    for y in range(2 * height):
        if min_x[y] < 4 * width:
            while vertex_count > 1:
                y0, y1 = vertices[vertex_count - 2], vertices[vertex_count - 1]
                if (min_x[y1] - min_x[y0]) * (y - y0) < (min_x[y] - min_x[y0]) * (y1 - y0):
                    break
                vertex_count -= 1
            vertices[vertex_count] = y
            vertex_count += 1
    bounds = np.zeros(height, np.int64)
    for index in range(vertex_count - 1):
        y0, y1 = vertices[index], vertices[index + 1]
        for y in range(y0 + y0 % 2, y1 + 1, 2):
            bounds[y // 2] = -(-(min_x[y0] * (y1 - y) + min_x[y1] * (y - y0)) // (2 * (y1 - y0)))
    return bounds


@jit_cached
def _count_concavities(mask: np.ndarray) -> int:
    """Flood-fill each `_UNVISITED` region of `mask` with a new label; count those that are concavities."""
    flat, width = mask.reshape(-1), mask.shape[1]
    queue, label, concavity_count = np.empty(len(flat), np.int64), 1, 0
    for start in range(len(flat)):
        if flat[start] != _UNVISITED:
            continue
        label += 1
        flat[start], queue[0] = label, start
        queue_head, area, last_index = 0, 1, start
        while queue_head < area:
            for offset in (-width, -1, 1, width):
                neighbor = queue[queue_head] + offset
                if flat[neighbor] == _UNVISITED:
                    flat[neighbor], queue[area] = label, neighbor
                    area, last_index = area + 1, max(last_index, neighbor)
            queue_head += 1
        if area > _LARGE_CONCAVITY_AREA:
            concavity_count += 1
        elif area > _SMALL_CONCAVITY_AREA:
            perimeter = _measure_perimeter(mask, label, start // width, last_index // width + 1)
            concavity_count += perimeter**2 / area < _MAX_PERIMETER_RATIO
    return concavity_count
