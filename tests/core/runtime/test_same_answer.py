"""One `rng` gives one result, however the work is cut up and wherever it runs."""

import os

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster, WorkerPlugin
from helpers import as_sdata
from spatialdata import read_zarr

import spotfield as sf


@pytest.fixture(scope="module")
def tissue():
    simulated = sf.datasets.simulate(size=(700, 150), n_genes=40, n_types=5, density=0.6, rng=4)
    molecules = simulated["transcripts"][["x", "y", "gene"]].compute()

    def fresh(npartitions=1):
        sdata = as_sdata(molecules, npartitions)
        sdata["nuclei"] = simulated["nucleus_boundaries"]
        return sdata

    return fresh


def analyse(sdata):
    sf.tl.ssam(sdata)
    sf.tl.ssam(sdata, flavor="paper", key_added="paper")
    sf.tl.sparcle(sdata)
    sf.tl.decontaminate(sdata)
    return sdata


def outcome(sdata):
    rasters = ["density", "cell_types", "cell_types_score", "domains", "paper_cell_types", "paper_cell_types_score"]
    transcripts = sdata["sparcle_transcripts"].compute()
    return {
        **{name: sdata[name].to_numpy() for name in rasters},
        "gene": sdata["vector_field"][3].to_numpy(),
        "maxima": sdata["maxima_table"].X.toarray(),
        "counts": sdata["sparcle_table"].X.toarray(),
        "clean counts": sdata["decontaminated_table"].X.toarray(),
        "contamination": sdata["decontaminated_table"].obs["contamination"].to_numpy(),
        "cells": transcripts["sparcle_cell"].astype(object).fillna("").to_numpy(str),
        "probabilities": transcripts["sparcle_probability"].to_numpy(float),
    }


@pytest.fixture(scope="module")
def expected(tissue):
    return outcome(analyse(tissue()))


def assert_same(found, expected):
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, err_msg=name)


@pytest.mark.parametrize(
    ("tile_size", "npartitions", "memory_budget", "config"),
    [(101, 7, 10**9, {"num_workers": 3}), (2048, 3, 0, {"scheduler": "synchronous"})],
)
def test_tiles_partitions_threads_and_spilling(
    tissue, expected, monkeypatch, tile_size, npartitions, memory_budget, config
):
    monkeypatch.setattr(sf.settings, "tile_size", tile_size)
    monkeypatch.setattr(sf.settings, "memory_budget", memory_budget)
    with dask.config.set(config):
        assert_same(outcome(analyse(tissue(npartitions))), expected)


def test_cluster_with_a_worker_killed_in_mid_run(tissue, expected, tmp_path):
    tissue(4).write(tmp_path / "input.zarr")
    marker = str(tmp_path / "killed")

    class DiesWhileSampling(WorkerPlugin):
        def transition(self, key, start, finish, **_):
            if finish == "executing" and str(key).startswith("vectors_window"):
                try:
                    os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
                except FileExistsError:
                    return
                os._exit(1)

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        client.register_plugin(DiesWhileSampling())
        sdata = analyse(read_zarr(tmp_path / "input.zarr"))
    assert os.path.exists(marker)
    # Read after the cluster has closed: no result may depend on its memory.
    assert_same(outcome(sdata), expected)
