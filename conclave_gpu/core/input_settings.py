"""Settings that determine how input files are converted to marker values."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Self

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.settings import AllowBlank, Bounds, OneOf, ValidatedSettings

TRANSFORMS = ("none", "arcsinh", "logicle")
SAMPLE_SCOPES = ("auto", "file", "cohort")
COMPARTMENTS = ("cell", "nucleus", "cytoplasm", "membrane")

_String = Annotated[str, AllowBlank()]
_PositiveNumber = Annotated[float, Bounds(0, math.inf, is_exclusive=True)]


@dataclass(frozen=True)
class InputSettings(ValidatedSettings):
    """None lets the reader detect a value; "" disables a column. All fields are JSON-serializable."""

    setting_path = "input"

    markers: tuple[_String, ...] | None = None
    sample_column: _String | None = None
    x_column: _String | None = None
    y_column: _String | None = None
    transform: Annotated[str, OneOf(TRANSFORMS)] | None = None
    cofactor: _PositiveNumber | None = None
    """The divisor of the arcsinh transform."""
    logicle_top: _PositiveNumber | None = None
    """The top of the logicle scale."""
    id_column: _String | None = None
    compartment: Annotated[str, OneOf(COMPARTMENTS)] | None = None
    layer: _String | None = None
    """The matrix of an AnnData file: a layer name, "X" or "raw"."""
    sample_sheet: _String | None = None
    compensation: _String | None = None
    """"file" for each FCS file's own spillover matrix, "none", or the path of a matrix."""
    gates: tuple[_String, ...] = ()
    """Conditions that a cell must meet, such as "DNA1>100"."""
    sample_scope: Annotated[str, OneOf(SAMPLE_SCOPES)] | None = None
    """Whether an id in `sample_column` names a sample within its "file" or in the whole "cohort". "auto"
    decides from the rows, as for a detected column. With None, the header decides."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "markers", "gates":
            if entries := getattr(self, name):
                entry_counts = Counter(filter(None, entries))
                if duplicates := [entry for entry, count in entry_counts.items() if count > 1]:
                    raise InputError(f"input.{name} lists {duplicates[0]!r} more than once. List it once.")
                object.__setattr__(self, name, tuple(entry_counts))
        if self.markers == ():
            raise InputError("--markers is empty. List at least one marker, or omit it to detect them.")
        if self.cofactor is not None and self.transform not in (None, "arcsinh"):
            raise InputError(f"--cofactor requires --transform arcsinh; got {self.transform!r}.")
        if self.logicle_top is not None and self.transform != "logicle":
            raise InputError(f"--logicle-top requires --transform logicle; got {self.transform!r}.")

    def as_dict(self) -> dict[str, Any]:
        """Return the fields to store. `sample_scope` is an optional key, written only if it is set."""
        return {name: value for name, value in asdict(self).items() if name != "sample_scope" or value}

    def adapt_to_new_files(self, overrides: Mapping[str, Any]) -> Self:
        """Return a model's settings for other files, whose sample ids may restart where its own did not."""
        sample_scope = None if "sample_column" in overrides else "auto"
        return replace(self, **{"sample_sheet": None, "sample_scope": sample_scope, **overrides})
