"""Column name patterns of each program's export. To support another program, extend `EXPORT_FORMATS`.

Patterns match the entire name, case-insensitively. `EXPORT_FORMATS` is matched against raw headers, and the
other tables against `normalize_header(name)`: X_centroid, x.centroid and XCentroid all become "x centroid".
"""

import re
from typing import NamedTuple

from conclave_gpu.core.strings import casefold_name


class ExportFormat(NamedTuple):
    """An export format. A table has this format if every pattern of `signature` matches a header."""

    name: str
    signature: tuple[str, ...]
    marker_patterns: tuple[str, ...] = ()
    """Patterns of marker headers, with the group `name` and optionally `compartment` and `stat`.
    If empty, every column that matches no non-marker pattern is a marker."""
    has_catch_all_pattern: bool = False
    """Whether the last marker pattern matches any header, so that non-marker patterns must be checked too."""
    boundary_columns: tuple[str, str] | None = None
    """The headers immediately before and after the marker columns."""
    instrument: str | None = None
    """"mass" or "fluorescence", for cytometry."""


_COMPARTMENT = r"(?P<compartment>(entire |whole )?cell|nucleus|nuclear|nuclei|cytoplasm|membrane|roi)"
_STAT = r"(?P<stat>mean|median)"
_QUPATH = (
    rf"{_COMPARTMENT}: ?(?P<name>[^:]+?):? {_STAT}",
    rf"(?P<name>[^:]+): ?{_COMPARTMENT}: ?{_STAT}",
    rf"(?P<compartment>roi): [^:]* per pixel: (?P<name>[^:]+): +{_STAT}",
)
_QUPATH_NO_COMPARTMENT = rf"(?P<name>[^:]+): ?{_STAT}"  # for detections without compartments
_SEPARATOR = r"[ _.:]+"
_ANY_STAT = r"(?P<stat>mean|median|min|max|sum|sd|std(\W?dev)?|variance)"
_STATISTICS = (
    rf"{_COMPARTMENT}{_SEPARATOR}(?P<name>.+?){_SEPARATOR}{_ANY_STAT}",
    rf"(?P<name>.+?)({_SEPARATOR}{_COMPARTMENT})?({_SEPARATOR}intensity)?({_SEPARATOR}{_ANY_STAT}({_SEPARATOR}intensity)?)?",
)
_MCMICRO = rf"(?P<name>.+?)(_(?P<compartment>cell|nuclei|cyto)(ring)?(mask)?)?(_intensity_{_ANY_STAT})?"
_INFORM = rf"{_COMPARTMENT} (?P<name>.+) {_STAT}( \(.*(counts|weighting|units|density|od)[^()]*\))?"
_HALO = rf"(?P<name>.+?) {_COMPARTMENT} (intensity|od)", r"(?P<name>.+?) (average |mean )?intensity"
_CODEX = r"cyc_?\d+_ch_?\d+:(?P<name>.+)", r"(?P<name>.+?)( - .*)?:cyc_?\d+_ch_?\d+"
_CELLPROFILER = rf"((?P<compartment>[a-z]+)_)?intensity_{_STAT}(intensity)?_(?!.*_(edge|mask)$)(?P<name>.+)"

METAL_PATTERN = (
    r"(?:Y|Rh|Pd|Ag|Cd|In|Sn|Sb|Te|I|Xe|Cs|Ba|La|Ce|Pr|Nd|Sm|Eu|Gd|Tb|Dy|Ho|Er|Tm|Yb|Lu|Hf|Ta|W|Re|Os|Ir|Pt"
    r"|Au|Hg|Tl|Pb|Bi|Ru|Sr|Ar|ArAr|BCKG)"
)
ISOTOPE_PATTERN = (
    rf"\(?(?:{METAL_PATTERN}(?:8\d|9\d|1\d\d|20\d)|(?:8\d|9\d|1\d\d|20\d){METAL_PATTERN})\)?(?:D[id])?"
)
FLUOROPHORE_PATTERN = (
    r"(?:(?:FITC|PE|APC|PerCP|ECD|PC\d|Cy ?\d|Texas ?Red|Pac(?:ific)? ?(?:Blue|Orange)|AmCyan|TRITC|H7"
    r"|Vio(?:Blue|Green)"
    r"|(?:Alexa(?: ?Fluor)?™?|Opal|AF|BV|BUV|BB|V|RB|RY|CF|eF|eFluor|Qdot|Fire|Dazzle|Atto|Vio) ?\d{3})"
    r"(?:[.-]5)?[- /]?){1,3}"
)
MODIFICATION_PATTERN = r"(?i:p|phospho.*|cleaved.*|p-?[STY]\d+.*|(Ser|Thr|Tyr) ?\d+.*|K\d+(me|ac).*)"
"""A modification in parentheses is part of the name: Histone H3 (pS28) marks mitosis, not nuclei."""
REPORTER_PATTERN = r"e?[bcgry]fp|m(Cherry|Scarlet|Kate\d?|NeonGreen)|tdTomato|DsRed"
SCATTER_PATTERN = r"([a-z]?(fsc|ssc|bsc)\d*|fs|ss)( .*)?|(forward|side) scatter.*"

MASS_CYTOMETRY = ExportFormat(
    "mass cytometry",
    (r"(event|cell)[ _]length|time", rf"(.*[(_ ])?{ISOTOPE_PATTERN}([)_ ].*)?"),
    instrument="mass",
)
FLOW_CYTOMETRY = ExportFormat("flow cytometry", (r"(fsc|ssc)[-._ ]?[ahw]( .*)?",), instrument="fluorescence")
EXPORT_FORMATS = (
    ExportFormat("QuPath", ("|".join(re.sub(r"\?P<\w+>", "", pattern) for pattern in _QUPATH),), _QUPATH),
    ExportFormat("QuPath", (_QUPATH_NO_COMPARTMENT, "centroid x .*"), (_QUPATH_NO_COMPARTMENT,)),
    ExportFormat("inForm", (_INFORM, r"cell (id|x position)|sample name"), (_INFORM,)),
    ExportFormat("CODEX", (_CODEX[0],), _CODEX),
    ExportFormat("CODEX", (_CODEX[1],), _CODEX),
    ExportFormat("CODEX", ("x:x",), (r"(?P<name>.+?)(:(?P=name))?",), has_catch_all_pattern=True),
    ExportFormat("HALO", (_HALO[0],), _HALO),
    ExportFormat("HALO", (_HALO[1], "xmin", "object id"), _HALO),
    ExportFormat("CellProfiler", (_CELLPROFILER,), (_CELLPROFILER,)),
    ExportFormat("ark-analysis", ("cell_size", "label"), boundary_columns=("cell_size", "label")),
    ExportFormat("MCMICRO", ("cellid", "x_centroid"), (_MCMICRO,), has_catch_all_pattern=True),
    ExportFormat("steinbock", ("object", "centroid-0")),
    MASS_CYTOMETRY,
    FLOW_CYTOMETRY,
    ExportFormat(
        "table of statistics",
        (
            rf".+{_SEPARATOR}mean({_SEPARATOR}intensity)?",
            rf"(?!.*mean).+{_SEPARATOR}{_ANY_STAT}|(.*[ _.:])?{_COMPARTMENT}[ _.:].*mean",
        ),
        _STATISTICS,
        has_catch_all_pattern=True,
    ),
)
PLAIN_TABLE = ExportFormat("plain table", ())

COMPARTMENT_PATTERNS = {
    "cell": "cell|roi|^$",
    "nucleus": "nucle",
    "cytoplasm": "cyto",
    "membrane": "membrane",
}
"""In fallback order: a marker without the selected compartment is read from the first one that it has."""

_UNIT_SUFFIX = r"( (μm|um|px|pixels?|microns?|mm))?"
_ID_SUFFIX = r"( ?(id|name|number|nr|no))?"


def _make_axis_patterns(axis: str, skimage_index: int) -> tuple[str, ...]:
    position_word = r"(centroid|center|centre|position|pos|coord|coordinate|location|global|absolute|spatial)"
    return (
        rf"{axis}( {axis})?{_UNIT_SUFFIX}",
        rf"(cell )?({position_word} ?){{1,2}}{axis}{_UNIT_SUFFIX}"
        rf"|(cell )?{axis} ?{position_word}{_UNIT_SUFFIX}|cell {axis}",
        rf"(cells? )?(location|area shape) center {axis}",
        rf"centroid {skimage_index}",
        rf".* location center {axis}",
        rf"{axis} ?min",
    )


PARENT_SAMPLE_PATTERNS = (
    rf"(slide|specimen){_ID_SUFFIX}",
    rf"(patients?|donor|subject|participant|mouse|animal){_ID_SUFFIX}",
)
SLIDE_PATTERNS = (PARENT_SAMPLE_PATTERNS[0], rf"(tma|block){_ID_SUFFIX}")
PATIENT_PATTERNS = (PARENT_SAMPLE_PATTERNS[1], rf"(case|individual){_ID_SUFFIX}")
"""Image, region or core ids may restart for each value of a slide or patient column."""

ROLE_PATTERNS = {
    "sample": (
        rf"sample{_ID_SUFFIX}",
        r"image( ?(id|name))?|img( ?id)?",
        r"file ?name|file( ?id)?|image (location|file name|tag)",
        rf"(fov|roi|point|acquisition|library|unique region){_ID_SUFFIX}",
        r"image ?(number|nr|nb)",
        rf"(region|reg|core|tma core|spots?){_ID_SUFFIX}|region region",
        r"orig ident",
        *PARENT_SAMPLE_PATTERNS,
    ),
    "x": _make_axis_patterns("x", 1),
    "y": _make_axis_patterns("y", 0),
    "id": (
        r"cell ?id( cell id)?",
        r"(object|event) ?(id|number)|object|obs names",
        r"(cell )?label( ?in image)?|cell (number|index)",
        r"id|cell",
    ),
}
"""Per role, the patterns of its conventional headers, in order of priority."""

FILE_SCOPED_SAMPLE_PATTERN = rf"image ?(number|nr|nb)|region region|(region|reg|roi|fov|point){_ID_SUFFIX}"
"""Sample columns whose numbering restarts in each file."""
SAMPLE_NUMBER_PATTERN = r"((region|reg|roi|fov|point)[ _-]?)?\d+"
IMAGE_ID_PATTERN = rf"(image|img|acquisition){_ID_SUFFIX}"
CORE_PATTERN = rf"(core|tma core|spots?){_ID_SUFFIX}"
"""Image and core columns are numbered per file in some cohorts, and across the files in others."""
COUNTER_PATTERN = r"((region|reg|roi|fov|point|core|spot|image|img|acquisition|sample)[ _-]?)?\d+(\.0)?"
GRID_POSITION_PATTERN = r"[a-z][ _-]?\d{1,2}|\d{1,2}[ _-]?[a-z]"
"""A core's row and column in a tissue microarray, such as A-1."""
ROI_SHAPE_PATTERN = r"polygon|geometry|ellipse|rectangle|points?|area( \(.*\))?"
"""Values of QuPath's ROI column, which is the cell's outline type and not a sample."""

NON_MARKER_STAIN_PATTERNS = {
    "nuclear stain": (
        r"(.* )?(dapi|hoechst|draq ?[57]|(ds ?)?dna|syto ?x?|to ?pro|iridium|intercalator) ?\d*"
        r"( (\d+|[a-z]\d*|(cyc|cycle|round) ?\d+|mean|median|int|intensity|nucleus|nuclear|cell|stain))*"
        r"|(total )?(hh3|histone( ?h? ?3)?|h3)|nucle(i|us|ar)( stain| ?\d+)?|ir ?19[13]|19[13] ?ir"
    ),
    "blank channel": (
        r"(blank|empty|unused|unstained|background|bckg|bg|noodle|autofluorescence|auto ?fluo) ?\d*[a-z]?"
        r"( .*)?|.* (background|blank|empty)|af( ?\d)?|(.* )?environ(ment(al)?)?|secondary only"
        r"|(80 ?)?ar ?ar ?(80)?|xe ?1[23]\d|1[23]\d ?xe"
    ),
    "viability stain": (
        r"(.* )?(live ?dead|l d|ld|live|dead|viability|viab|zombie|cisplatin|cis ?pt\d*|7 ?aad|fv[sd] ?\d*"
        r"|ghost)( .*)?|pi"
    ),
    "bead or barcode": r"(.* )?(beads?|eq ?\d? beads?|barcodes?|bc) ?\d*",
}
"""Channels that are measured like markers but are not informative about cell type, by rejection reason."""

MIBI_ELEMENTS = {"c", "na", "si", "p", "k", "ca", "fe", "ta", "au"}

PROTEIN_PATTERN = (
    r"([xy] box|blood group|full length) ?.*|.* (antigen|protein|receptor|response factor)( \w{1,2})?"
)
"""Marker names that would otherwise match `NON_CHANNEL_PATTERNS`."""

NON_CHANNEL_PATTERNS = {
    "id": (
        r"|unnamed.*|(index|row|level|obs|event|cell|object)( ?\d)?|.* (id|ids|index|idx|nr|no|number|num)"
        r"|(cell|sample|image|patient|event|object|slide|roi|row|u|uu)(id|num|idx)|idx( .*)?|tile( .*)?|label"
        r"|mask.*|slice|frame"
        r"|(parent|children|number|metadata|file name|path name|index) .*"
    ),
    "coordinate": (
        r"[xyz]( .*|min|max)?|(.* )?(centroid|bbox|bounding box|location|position|distance)( .*)?|col|column"
        r"|[xy][mc]|c[xy]|(.* )?dist( to .*)?"
        r"|(tile|cell|global|local|absolute|center|centre|pos|spatial|nucleus|min|max) (.* )?[xyz]( .*)?"
        r"|(opt )?(umap|t ?sne|pca?|phate) ?[\dxy]+"
    ),
    "shape": (
        r"(.* )?(area|size|perimeter|eccentricity|solidity|extent|orientation|circularity|roundness|diameter"
        r"|caliper|compactness|convexity|concavit(y|ies)|elongation|volume|radius|axis|euler|form factor"
        r"|ratio|feret|length|width|height|homogeneity)( .*)?|(major|minor)axislength|cell(size|area)"
        r"|perim|circ|round|angle|(area|size)(um|px)\d?|(n|num)? ?pixels"
    ),
    "summary of a cell or its neighbours": (
        r"(log1p )?(total|n|pct) (counts?|genes|features?)( .*)?|(.* )?(neighbou?rs|touching)( .*)?"
        r"|((cell|local) )?density|sum|total|(mean|total) intensity|(raw )?int den"
    ),
    "time": r"(.* )?time(stamp|point)?( .*)?|date|hdr (t|ce|se|v)",
    "scatter": SCATTER_PATTERN,
    "pulse shape": r"center|offset|residual|amplitude",
    "call or earlier result": (
        r"(.* )?(positive|negative|positivity|pos|neg|classification|classifier|phenotype|(meta ?)?clusters?"
        r"|neighbou?rhood|leiden|louvain|phenograph|flow ?som|k ?means|cell ?type|population|annotation"
        r"|confidence|probability|prob|score|gate|qc|truth) ?\d*( .*)?|class|som|labels|neighbour share"
        r"|(.* )?(type|label)"
    ),
    "clinical": (
        r"(.* )?(patients?|donor|subject|outcome|survival|recurrence|relapse|response|responder|treatment"
        r"|diagnosis|condition|groups?|batch|cohort|grade|stage|sex|gender|status|censored|follow ?up|days"
        r"|months|years|replicate)( .*)?|(age|tma)( .*)?|bmi|case|os|pfs|dfs|rfs|dss|tissue|plate|well|run"
    ),
}
"""Columns that are not measured channels, by the rejection reason that `conclave inspect` reports."""


def normalize_header(name: str) -> str:
    """Return `name` as space-separated lowercase words, split at punctuation and camel-case boundaries."""
    spaced_name = re.sub(
        r"(?<=[A-Za-z])(?=[A-Z][a-z]{2})|(?<=[a-z]{2})(?=I[Dd]\b)|(?<=[a-z]{3})(?=[XY]$)", " ", name
    )
    return " ".join(re.findall(r"[^\W_]+", casefold_name(spaced_name)))


def match_pattern(pattern: str, text: str) -> re.Match[str] | None:
    """Match `pattern` against the entire `text`, case-insensitively."""
    return re.fullmatch(pattern, text, re.IGNORECASE)


def classify_name(name: str, patterns: dict[str, str]) -> str:
    """Return the first category whose pattern matches `name`, or ""."""
    normalized_name = normalize_header(name[:200])
    return next(
        (category for category, pattern in patterns.items() if match_pattern(pattern, normalized_name)), ""
    )
