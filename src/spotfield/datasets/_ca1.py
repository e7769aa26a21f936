"""Mouse hippocampus CA1 by in situ sequencing (Qian et al. 2020), as distributed with pciSeq."""

import os
from pathlib import Path

import pandas as pd
import pooch
from spatialdata import SpatialData

from spotfield._settings import settings
from spotfield.io._cells import read_cells
from spotfield.io._read import read_transcripts
from spotfield.io._signatures import read_signatures

_SOURCE = "https://raw.githubusercontent.com/acycliq/pciSeq/59f5379268bcba54b49f9d7e00eea73970f981a3/"
_FILES = {
    "spots.csv": (
        "pciSeq/data/mouse/ca1/iss/spots.csv",
        "bdc2b11d9cf3ead8bf1a941564267d263b7dfcaa5eddc39cae28dd3cb67b7da5",
    ),
    "label_image.coo.npz": (
        "pciSeq/data/mouse/ca1/segmentation/label_image.coo.npz",
        "8d53ebd39c0d49540b6e73ccac5165242f4d5c65f7eaf8e3e2e582f0a3e948fd",
    ),
    "reference_means.csv": (
        "tests/data/test_scRNAseq.csv",
        "d691c66a14d3198f4f572ce6735e42faaff8d510c43d961ed392c5178aa0dbc0",
    ),
}
# The files state no scale; this one makes the cells 12.5 µm wide.
_MICRONS_PER_PIXEL = 1 / 3


def ca1(folder: str | os.PathLike[str] | None = None) -> SpatialData:
    """Mouse hippocampus CA1 by in situ sequencing: 72,336 molecules of 92 genes, and 3,481 cells.

    The data are from Qian et al. (2020), Nature Methods 17, 101–106. The files state no scale; a pixel is taken to be
    1/3 µm.

    Parameters
    ----------
    folder
        A folder with ``spots.csv`` and ``label_image.coo.npz``, or with a folder ``ca1_iss`` that has them. By default
        the one in the environment variable ``SPOTFIELD_DATA``; without that, 2 MB are downloaded once from pciSeq's
        repository.

    Returns
    -------
    An object with ``points["transcripts"]`` in µm and ``labels["segmentation"]``.

    Examples
    --------
    >>> sdata = sf.datasets.ca1()
    """
    spots, cells = _file("spots.csv", folder), _file("label_image.coo.npz", folder)
    sdata = read_transcripts(spots, microns_per_unit=_MICRONS_PER_PIXEL)
    read_cells(sdata, cells, key_added="segmentation")
    return sdata


def ca1_reference(folder: str | os.PathLike[str] | None = None) -> pd.DataFrame:
    """Mean scRNA-seq expression of the genes of :func:`ca1` in 71 cell classes.

    Parameters
    ----------
    folder
        As in :func:`ca1`; the file is ``reference_means.csv``.

    Returns
    -------
    Classes by genes.

    Examples
    --------
    >>> sf.tl.ssam(sdata, signatures=sf.datasets.ca1_reference())
    """
    return read_signatures(_file("reference_means.csv", folder)).T


def _file(name: str, folder: str | os.PathLike[str] | None) -> Path:
    if local := folder or os.environ.get("SPOTFIELD_DATA"):
        for path in (Path(local, "ca1_iss", name).expanduser(), Path(local, name).expanduser()):
            if path.is_file():
                return path
        if folder:
            raise FileNotFoundError(f"{folder} has no {name}, nor a folder ca1_iss with that file.")
    source, checksum = _FILES[name]
    cache = pooch.os_cache("spotfield") / "ca1_iss"
    try:
        return Path(pooch.retrieve(_SOURCE + source, f"sha256:{checksum}", name, cache, progressbar=settings.progress))
    except OSError as error:
        raise OSError(
            f"Could not download {_SOURCE + source} ({error}). Fetch it some other way, save it as {name} and pass "
            "its folder as `folder`."
        ) from None
