"""Make the README's picture: the pancreas's map, above the explorer at an islet.

    python benchmarks/readme_picture.py docs/pancreas.png [STORE]

The data is read from SPOTFIELD_DATA, and chromium must be on PATH. STORE holds an earlier analysis, to skip that.
"""

import io
import shutil
import sys

import geopandas as gpd
import tifffile
from PIL import Image
from playwright.sync_api import sync_playwright
from spatialdata import read_zarr
from spatialdata.models import Image2DModel, ShapesModel
from spatialdata.transformations import Scale
from tissues import DATA, FOLDERS, as_sdata, molecules

import spotfield as sf

WIDTH, HEIGHT = 1100, 520
CLOSE_UP = (4270, 715, 4660, 935)
FLAGS = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"


def analysed():
    sdata, folder = as_sdata(molecules("pancreas")), DATA / FOLDERS["pancreas"]
    sdata["nuclei"] = ShapesModel.parse(gpd.read_parquet(folder / "nuclei.parquet")[["geometry"]])
    placement = {"global": Scale([0.425, 0.425], ("x", "y"))}
    sdata["dapi"] = Image2DModel.parse(tifffile.imread(folder / "dapi.tif")[None], transformations=placement)
    sf.tl.ssam(sdata)
    sf.tl.annotate(sdata)
    sf.tl.sparcle(sdata, cells_key="nuclei")
    return sdata


def whole_slide(sdata):
    ax = sf.pl.cell_types(sdata)
    left, top, right, bottom = CLOSE_UP
    ax.plot([left, right, right, left, left], [top, top, bottom, bottom, top], color="white", linewidth=1.5)
    ax.set_title("A human pancreas with a tumour: types found and named with no segmentation")
    stream = io.BytesIO()
    ax.figure.savefig(stream, dpi=WIDTH / ax.figure.get_figwidth())
    return Image.open(stream)


def explorer(sdata):
    with sync_playwright() as driver:
        flags = [f"--{flag}" for flag in FLAGS.split()]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
        page.set_content(sf.pl.explore(sdata, zoom=CLOSE_UP).html)
        page.check("#image")
        page.fill("#opacity", "0.6")
        page.click("[data-list=genes]")
        page.locator("#genes b").get_by_text("INS", exact=True).click()
        page.click("[data-list=types]")
        page.click("#viewer", position={"x": 420, "y": 225})
        page.wait_for_selector("#explorer[aria-busy=false]")
        return Image.open(io.BytesIO(page.screenshot()))


if __name__ == "__main__":
    sdata = read_zarr(sys.argv[2]) if len(sys.argv) > 2 else analysed()
    above, below = whole_slide(sdata), explorer(sdata)
    picture = Image.new("RGB", (WIDTH, above.height + below.height), "white")
    picture.paste(above)
    picture.paste(below, (0, above.height))
    picture.quantize(256, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE).save(sys.argv[1], optimize=True)
