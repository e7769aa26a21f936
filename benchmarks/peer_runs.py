"""Runs a peer in an environment of its own, which is made on first use in the folder SPOTFIELD_PEERS."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
FOLDER = Path(os.environ.get("SPOTFIELD_PEERS", HERE / ".venv"))
REQUIREMENTS = {
    "sainsc": ("3.12", "sainsc==0.4.1"),
    "ssam": ("3.11", "ssam==1.1.3"),
    "pciseq": ("3.11", "pciSeq==0.0.61", "numpy<2"),
    "p2r": ("3.11", "Points2Regions==0.0.6"),
}


def run_peer(name, **arrays):
    """The peer's report, and its labels if it gives any."""
    python = FOLDER / name / "bin" / "python"
    if not python.exists():
        version, *packages = REQUIREMENTS[name]
        subprocess.run([sys.executable, "-m", "uv", "venv", "-p", version, FOLDER / name], check=True)
        subprocess.run([sys.executable, "-m", "uv", "pip", "install", "-p", python, *packages], check=True)
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "input.npz"), Path(folder, "labels.npy")
        np.savez(source, **arrays)
        command = [python, (HERE / "peers" / f"run_{name}.py").resolve(), source, target]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{name} failed:\n{done.stderr[-2000:]}")
        return json.loads(done.stdout.splitlines()[-1]), np.load(target) if target.exists() else None
