import functools
import http.server
import shutil
import threading

import pandas as pd
import pooch
import pytest
import scipy.sparse

import spotfield as sf
from spotfield.datasets import _ca1


@pytest.fixture
def served(data_dir, tmp_path, monkeypatch):
    """The source repository's files on a loopback server, and an empty cache."""
    root = tmp_path / "repository"
    for name, (path, _) in _ca1._FILES.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(data_dir / "ca1_iss" / name, root / path)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(_ca1, "_SOURCE", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("SPOTFIELD_DATA", raising=False)
        yield root
        server.shutdown()


def test_download_is_cached(served, data_dir):
    sdata, reference = sf.datasets.ca1(), sf.datasets.ca1_reference()
    spots = pd.read_csv(data_dir / "ca1_iss" / "spots.csv")
    assert (sdata["transcripts"]["x"].compute() * 3).round().tolist() == spots["x"].tolist()
    assert sdata["segmentation"].shape == scipy.sparse.load_npz(data_dir / "ca1_iss" / "label_image.coo.npz").shape
    assert len(reference) == 71
    assert "Plp1" in reference
    shutil.rmtree(served)
    assert sf.datasets.ca1_reference().equals(reference)


def test_altered_or_missing_source_is_refused(served):
    source = served / _ca1._FILES["reference_means.csv"][0]
    source.write_text(",a\nb,1\n")
    with pytest.raises(ValueError, match="hash"):
        sf.datasets.ca1_reference()
    source.unlink()
    with pytest.raises(OSError, match="pass its folder"):
        sf.datasets.ca1_reference()


def test_folder_needs_no_download(served, data_dir, tmp_path, monkeypatch):
    shutil.rmtree(served)
    with pytest.raises(FileNotFoundError, match=r"spots\.csv"):
        sf.datasets.ca1(tmp_path)
    reference = sf.datasets.ca1_reference(data_dir / "ca1_iss")
    monkeypatch.setenv("SPOTFIELD_DATA", str(data_dir))
    assert sf.datasets.ca1_reference().equals(reference)
