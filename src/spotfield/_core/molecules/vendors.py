"""What instruments write besides genes, and how they spell it."""

import re

#: Control probes and unused codewords. Case matters, so that NEGR1 and NANOG stay genes.
CONTROL_PATTERN = re.compile(
    r"NegControl|UnassignedCodeword|DeprecatedCodeword|Intergenic_?Region|BLANK_|antisense_"
    r"|[Bb]lank[-_]\d|NegPrb|Negative ?\d|SystemControl|FalseCode"
)

#: Xenium's own count matrix holds only molecules of at least this quality.
MIN_QV = 20

#: Columns that say how many molecules a row stands for.
COUNT_COLUMNS = ("count", "MIDCount", "MIDCounts", "UMICount")

USUAL_SCALES = (
    "Usual values: CosMx 0.12028 (prototypes 0.18 or 0.169), Stereo-seq 0.5 or 0.715, Resolve 0.138; "
    "1 if the coordinates are µm already."
)

USUAL_PLANE_SPACINGS = "Usual spacings: MERSCOPE 1.5, CosMx 0.8, Resolve 0.3125."


def is_control(name: str) -> bool:
    """Whether a feature name is a control rather than a gene."""
    return CONTROL_PATTERN.match(name) is not None
