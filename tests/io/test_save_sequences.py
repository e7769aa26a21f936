"""Two objects and several writers on one store, against a plain model of what the store must hold."""

import os
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import spatialdata as sd
from helpers import as_sdata, scattered

import spotfield as sf

pytestmark = pytest.mark.filterwarnings("ignore")

SIGNATURES = pd.DataFrame([[9, 1], [1, 9]], columns=list("ab"))
ACTIONS = {"read": 2, "step": 3, "edit": 4, "rename": 2, "move": 1, "crop": 1, "save": 7}
ACTIONS |= {"write": 1, "write_element": 2, "link": 1}
FIRST = {"map": (0, 0), "spots": 0, "attrs": 0, "domain": "1"}


def map_types(sdata, mark, **options):
    """A map whose pixels and table both show which run made it."""
    signatures = SIGNATURES.set_axis([f"left{mark}", f"right{mark}"])[:: 1 if mark % 2 else -1]
    sf.tl.map_cell_types(sdata, signatures=signatures, fit_reference=False, sharpen=False, **options)


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    frame = scattered(1500, (0, 0), (40, 20))
    sdata = as_sdata(frame.assign(gene=np.where(frame.x < 20, "a", "b")))
    sdata["spots"] = sd.models.ShapesModel.parse(np.array([[5.0, 5], [35, 5]]), geometry=0, radius=1.0)
    sdata["spots"]["mark"] = sdata.attrs["mark"] = 0
    sf.pp.density(sdata, bandwidth=3)
    map_types(sdata, 0)
    sdata["cell_types_table"].obs["mark"] = 0
    sdata["drawn"] = sd.models.Labels2DModel.parse(np.ones((20, 40), np.uint16), dims=("y", "x"))
    legend = sdata["cell_types_table"][:1].copy()
    legend.obs["region"], legend.uns = pd.Categorical(["drawn"]), {}
    sdata["drawn_table"] = sd.models.TableModel.parse(legend, region="drawn", region_key="region", instance_key="label")
    sf.tl.domains(sdata, labels_key="drawn", n_domains=1)
    folder = tmp_path_factory.mktemp("sequences")
    sdata.write(folder / "0.zarr")
    sf.io.save(sdata, folder / "1.zarr")
    for file in folder.glob("0.zarr/**/*"):
        os.utime(file, (1e9, 1e9))  # as a store that was there before the notebooks were started
    return folder


def content(sdata):
    """What an object holds, after checking that its map is whole and fits its table."""
    table, labels = sdata["cell_types_table"].obs.set_index("label"), sdata["cell_types"].to_numpy()
    left, right = table["cell_type"][labels[len(labels) // 2, [18, -18]]]
    assert (left[:4], right[:5], len(sdata["spots"]), int(sdata["drawn"].sum())) == ("left", "right", 2, 800)
    return {
        "map": (int(left[4:]), int(table.get("mark", pd.Series([0])).iloc[0])),
        "spots": int(sdata["spots"]["mark"].iloc[0]),
        "attrs": sdata.attrs["mark"],
        "domain": sdata["domains_table"].obs["domain"].iloc[0],
    }


def read(path):
    return sd.read_zarr(path, selection=("labels", "shapes", "tables"))


class Notebook:
    """An object, with what it read and what it holds now."""

    def __init__(self, path, stored):
        self.sdata, self.path, self.is_crop = sd.read_zarr(path), path, False
        self.read, self.held = dict(stored), dict(stored)


def play(rng, path, n_actions, has_other_writers):
    stored, seen = dict(FIRST), Counter()
    notebooks = [Notebook(path, stored), Notebook(path, stored)]
    chances = np.array(list(ACTIONS.values())) / sum(ACTIONS.values())
    for mark, action in enumerate(rng.choice(list(ACTIONS), n_actions, p=chances), 1):
        number = rng.integers(2)
        one = notebooks[number]
        is_sound = one.path == path and not one.is_crop
        if action == "read":
            notebooks[number] = Notebook(path, stored)
        elif action == "move":
            path = path.rename(path.with_name(f"moved{mark}.zarr"))
            notebooks[number] = Notebook(path, stored)
        elif action == "link" and not (drawn := path / "labels/drawn").is_symlink():
            drawn.symlink_to(os.path.relpath(drawn.rename(path.with_name(f"shared{mark}")), drawn.parent))
        elif not is_sound and action != "save":
            continue
        elif action == "step":
            map_types(one.sdata, mark)
            one.held["map"] = (mark, 0)
        elif action == "rename" and one.read["domain"] == stored["domain"]:
            sf.tl.curate_domains(one.sdata, rename={one.held["domain"]: f"name{mark}"})
            one.held["domain"] = f"name{mark}"
        elif action == "edit":
            parts = {"map": one.sdata["cell_types_table"].obs, "spots": one.sdata["spots"], "attrs": one.sdata.attrs}
            parts[part := rng.choice(list(parts))]["mark"] = mark
            one.held[part] = (one.held["map"][0], mark) if part == "map" else mark
        elif action == "write_element":
            one.sdata["spots"]["mark"] = one.held["spots"] = one.read["spots"] = stored["spots"] = mark
            one.sdata.delete_element_from_disk("spots")
            one.sdata.write_element("spots")
            has_other_writers = True
        elif action == "write" and one.read == stored:
            one.sdata.write(path := path.with_name(f"written{mark}.zarr"))
            stored, has_other_writers = dict(one.held), True
            notebooks = [Notebook(path, stored), Notebook(path, stored)]
        elif action == "crop":
            one.sdata, one.is_crop = sd.bounding_box_query(one.sdata, ("x", "y"), [0, 0], [18, 18], "global"), True
        elif action == "save":
            changed = {part: value for part, value in one.held.items() if value != one.read[part]}
            is_safe = is_sound and all(stored[part] == one.read[part] for part in changed)
            try:
                sf.io.save(one.sdata, path)
            except ValueError as error:
                # Among saves alone, all that is safe is accepted. With other writers, a save may be unsure.
                assert "ead the store again" in str(error)
                assert not is_safe or has_other_writers
                seen["refused"] += 1
                notebooks[number] = Notebook(path, stored)
            else:
                assert is_safe
                seen["merged" if stored != one.read else "saved"] += 1
                stored |= changed
                one.read, one.held = dict(stored), dict(stored)
                assert content(one.sdata) == stored
            assert content(read(path)) == stored
    return seen


@pytest.mark.parametrize("seed", range(int(os.environ.get("SPOTFIELD_SEQUENCES", "2"))))
def test_the_store_holds_every_accepted_change_and_nothing_else(templates, tmp_path, seed):
    path = shutil.copytree(templates / f"{seed % 2}.zarr", tmp_path / "slide.zarr")
    assert play(np.random.default_rng(seed), path, 30, has_other_writers=seed % 2 == 0).total()
