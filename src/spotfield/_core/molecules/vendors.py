"""What instruments write besides genes, and how they spell it."""

import re
from collections.abc import Iterable

#: Control probes and unused codewords. Case matters, so that NEGR1 and NANOG stay genes.
CONTROL_PATTERN = re.compile(
    r"NegControl|UnassignedCodeword|DeprecatedCodeword|Intergenic_?Region|BLANK_|antisense_"
    r"|[Bb]lank[-_]\d|NegPrb|Negative ?\d|SystemControl|FalseCode"
)

#: Xenium's own count matrix holds only molecules of at least this quality.
MIN_QV = 20

#: Columns that say how many molecules a row stands for.
GEM_COUNT_COLUMNS = ("MIDCount", "MIDCounts", "UMICount", "UMICounts")
COUNT_COLUMNS = (*GEM_COUNT_COLUMNS, "count", "counts")

GENE_COLUMNS = (
    *("gene", "feature_name", "target", "gene_name", "gene_symbol", "genes", "gene_id"),
    *("symbol", "feature", "target_name", "name"),
)


def is_control(name: str) -> bool:
    """Whether a feature name is a control rather than a gene."""
    return CONTROL_PATTERN.match(name) is not None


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
