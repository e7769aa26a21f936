"""Two objects on one store, against a plain model of what the store must hold."""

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
ACTIONS = {"read": 2, "step": 3, "edit": 4, "move": 1, "crop": 1, "save": 6}


def map_types(sdata, mark):
    """A map whose pixels and table both show which run made it."""
    signatures = SIGNATURES.set_axis([f"left{mark}", f"right{mark}"])
    sf.tl.map_cell_types(sdata, signatures=signatures[:: 1 if mark % 2 else -1], fit_reference=False, sharpen=False)


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    frame = scattered(1500, (0, 0), (40, 20))
    sdata = as_sdata(frame.assign(gene=np.where(frame.x < 20, "a", "b")))
    sdata["spots"] = sd.models.ShapesModel.parse(np.array([[5.0, 5], [35, 5]]), geometry=0, radius=1.0)
    sdata["spots"]["mark"] = sdata.attrs["mark"] = 0
    sf.pp.density(sdata, bandwidth=3)
    map_types(sdata, 0)
    sdata["cell_types_table"].obs["mark"] = 0
    folder = tmp_path_factory.mktemp("sequences")
    sdata.write(folder / "0.zarr")
    sf.io.save(sdata, folder / "1.zarr")
    return folder


def content(sdata):
    """What an object holds, after checking that its map is whole and fits its table."""
    table, labels = sdata["cell_types_table"].obs.set_index("label"), sdata["cell_types"].to_numpy()
    left, right = table["cell_type"][labels[len(labels) // 2, [18, -18]]]
    assert (left[:4], right[:5], len(sdata["spots"])) == ("left", "right", 2)
    return {
        "map": (int(left[4:]), int(table.get("mark", pd.Series([0])).iloc[0])),
        "spots": int(sdata["spots"]["mark"].iloc[0]),
        "attrs": sdata.attrs["mark"],
    }


class Notebook:
    """An object, with what it read and what it holds now."""

    def __init__(self, path, stored):
        self.sdata, self.path, self.is_crop = sd.read_zarr(path), path, False
        self.read, self.held = dict(stored), dict(stored)


def play(rng, path, n_actions):
    stored, seen = {"map": (0, 0), "spots": 0, "attrs": 0}, Counter()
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
        elif action == "step" and is_sound:
            map_types(one.sdata, mark)
            one.held["map"] = (mark, 0)
        elif action == "edit" and is_sound:
            part = rng.choice(list(stored))
            {"map": one.sdata["cell_types_table"].obs, "spots": one.sdata["spots"], "attrs": one.sdata.attrs}[part][
                "mark"
            ] = mark
            one.held[part] = (one.held["map"][0], mark) if part == "map" else mark
        elif action == "crop" and is_sound:
            one.sdata, one.is_crop = sd.bounding_box_query(one.sdata, ("x", "y"), [0, 0], [18, 18], "global"), True
        elif action == "save":
            changed = {part: value for part, value in one.held.items() if value != one.read[part]}
            if is_sound and all(stored[part] == one.read[part] for part in changed):
                sf.io.save(one.sdata, path)
                seen["merged" if stored != one.read else "saved"] += 1
                stored |= changed
                one.read, one.held = dict(stored), dict(stored)
                assert content(one.sdata) == stored
            else:
                with pytest.raises(ValueError, match="ead the store again"):
                    sf.io.save(one.sdata, path)
                seen["refused"] += 1
                notebooks[number] = Notebook(path, stored)
            assert content(sd.read_zarr(path, selection=("labels", "shapes", "tables"))) == stored
    return seen


@pytest.mark.parametrize("seed", range(4))
def test_the_store_holds_every_accepted_change_and_nothing_else(templates, tmp_path, seed):
    path = shutil.copytree(templates / f"{seed % 2}.zarr", tmp_path / "slide.zarr")
    seen = play(np.random.default_rng(seed), path, 30)
    assert seen["refused"]
    assert seen["saved"] + seen["merged"]
