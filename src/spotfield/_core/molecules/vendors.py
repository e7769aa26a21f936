"""What instruments write besides genes, and how they spell it. Files and objects are read by these same rules."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

#: Control probes, unused codewords and rows marked as doubles. Case matters, so that NEGR1 and NANOG stay genes.
CONTROL_PATTERN = re.compile(
    r"NegControl|UnassignedCodeword|DeprecatedCodeword|Intergenic_?Region|BLANK_|antisense_"  # Xenium
    r"|(?i:blank)[-_]\d"  # MERSCOPE
    r"|NegPrb|Negative ?\d|SystemControl|FalseCode"  # CosMx
    r"|FP[-_ ]?\d{1,4}$|Duplicated$"  # Resolve, and MindaGap after it
    r"|NC[PS]-|(?i:gdna)(?![A-Za-z])"  # G4X
)

#: Xenium's own count matrix holds only molecules of at least this quality.
MIN_QV = 20
#: sopa's mark for poor rows. Where a table has it, it takes the place of `MIN_QV`.
LOW_QUALITY = "low_quality_transcript"
FILTER_COLUMNS = ("qv", "is_gene", LOW_QUALITY)

#: Columns that say how many molecules a row stands for. The plain names may mean something else.
GEM_COUNT_COLUMNS = ("MIDCount", "MIDCounts", "UMICount", "UMICounts")
COUNT_COLUMNS = (*GEM_COUNT_COLUMNS, "count", "counts")

NUCLEAR_COLUMNS = ("overlaps_nucleus", "CellComp", "in_nucleus", "nuclear")
FIELD_COLUMNS = ("fov_name", "fov", "FOV")
SAMPLE_COLUMNS = ("sample", "sample_id", "sample_name", "section", "section_id", "slide", "slide_id", "library_id")

GENE_COLUMNS = (
    *("gene", "feature_name", "target", "gene_name", "gene_symbol", "genes", "gene_id"),
    *("symbol", "feature", "target_name", "name"),
)

#: How pandas writes the bytes of older Xenium files into a CSV.
PRINTED_BYTES = r"^b'(.*)'$"


def as_text(value: Any) -> str:
    """A gene name or an id as text; older Xenium files hold bytes."""
    text = value.decode() if isinstance(value, bytes) else str(value)
    return re.sub(PRINTED_BYTES, r"\1", text) if text.startswith("b'") else text


def clean_name(value: Any) -> str:
    """The one spelling of a gene's or a type's name."""
    return unicodedata.normalize("NFC", as_text(value)).replace("\N{NO-BREAK SPACE}", " ").strip()


def is_control(name: str) -> bool:
    """Whether a feature name is a control rather than a gene."""
    return CONTROL_PATTERN.match(name) is not None


def are_mitochondrial(genes: Iterable[str]) -> np.ndarray:
    """By gene. Their share varies within a cell and with its health, so they tell no type."""
    return np.array([gene.upper().startswith("MT-") for gene in genes], bool)


def why_no_counts(column: str, sample: np.ndarray) -> str | None:
    """Why a column that merely has a count's name cannot be one: most places hold one molecule of a gene."""
    sample = sample[sample > 0]
    if find_column([column], GEM_COUNT_COLUMNS) or len(sample) < 200 or np.mean(sample <= 1) >= 0.01:
        return None
    return f"the column {column!r} is typically {np.median(sample):g} and hardly ever 1, so it may not count molecules"


def find_column(names: Iterable[str], candidates: Iterable[str]) -> str | None:
    """The column that the first possible candidate names, whatever its case, spaces and punctuation."""
    names = list(names)
    for candidate in candidates:
        if candidate in names:
            return candidate
        matches = [name for name in names if fold_name(name) == fold_name(candidate) != ""]
        if len(matches) > 1:
            raise ValueError(f"The columns {matches} could each be {candidate!r}. Name the one to use, or remove one.")
        if matches:
            return matches[0]
    return None


def fold_name(name: str) -> str:
    """A column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", str(name).casefold())
