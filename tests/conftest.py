import gc
import os
from pathlib import Path

import matplotlib
import pytest

matplotlib.use("Agg")
# As the command does: with so many modules loaded, each search for cycles is slow.
gc.set_threshold(200_000)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data, which is not part of the repository."""
    folder = Path(os.environ.get("SPOTFIELD_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set SPOTFIELD_DATA to the folder of public data")
    return folder
