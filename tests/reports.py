"""A small analysed slide with awkward names, and ways to read the report's page."""

import json
import re
from functools import cache
from html.parser import HTMLParser

import numpy as np
from helpers import as_sdata
from objects import molecules, reference, simulated
from spatialdata.models import Image2DModel
from spatialdata.transformations import Affine

import spotfield as sf

SIZE = (240, 160)
GENE = "<b>x</b>"
TYPES = ["</script><img src=x onerror=alert(1)>", 'a"b&amp;c', "{{ 7 * 7 }}", "plain"]
#: Where the image is bright, in µm.
BRIGHT = (60, 40, 100, 60)


def turned_image():
    """In pixels of 0.5 µm, with x and y exchanged and a margin of 10 µm."""
    pixels = np.full((1, 520, 360), 100, np.uint16)
    pixels[0, 2 * BRIGHT[0] + 20 : 2 * BRIGHT[2] + 20, 2 * BRIGHT[1] + 20 : 2 * BRIGHT[3] + 20] = 3000
    placement = Affine([[0, 0.5, -10], [0.5, 0, -10], [0, 0, 1]], ("x", "y"), ("x", "y"))
    return Image2DModel.parse(pixels, c_coords=["DAPI"], transformations={"global": placement}, scale_factors=[2])


@cache
def awkward():
    """Guided, with domains, cells and an image. Tests must not change it."""
    signatures = reference(size=SIZE).set_axis(TYPES)
    renamed = {(signatures.iloc[0] - signatures.iloc[1:].max()).idxmax(): GENE}
    sdata = as_sdata(molecules(size=SIZE).replace({"gene": renamed}))
    sdata["nuclei"], sdata["stain"] = simulated(size=SIZE)["nucleus_boundaries"].copy(), turned_image()
    sf.tl.ssam(sdata, signatures=signatures.rename(columns=renamed), radius=30, n_domains=2)
    sf.tl.sparcle(sdata, cells_key="nuclei")
    return sdata


class Page(HTMLParser):
    """What a reader with no JavaScript gets: the tags, and the text of each section."""

    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.texts, self.open = path.read_text("utf-8"), [], {}, []
        self.feed(self.source)
        self.texts = {name: " ".join(text.split()) for name, text in self.texts.items()}

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag in ("section", "header"):
            self.open.append(dict(attributes).get("id", tag))

    def handle_endtag(self, tag):
        if tag in ("section", "header"):
            self.open.pop()
        self.handle_data(" " * (tag in ("td", "th", "li", "p", "h1", "text", "span")))

    def handle_data(self, text):
        for name in self.open:
            self.texts[name] = self.texts.get(name, "") + text

    @property
    def data(self):
        return json.loads(re.search(r'id="data">(.*?)</script>', self.source)[1])


def report(sdata, folder, **options):
    sf.io.export_report(sdata, folder / "report.html", **options)
    return Page(folder / "report.html")
