"""The parts of the report, and the one HTML file that they become."""

import base64
import io
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.colors import to_hex
from PIL import Image

_DPI = 130


@dataclass
class Section:
    title: str
    parts: list[Any]


@dataclass
class Table:
    columns: list[str]
    rows: list[list[str]]
    is_number: list[bool]

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Table":
        rows = [list(map(as_text, row)) for row in frame.itertuples(index=False)]
        return cls(list(map(str, frame.columns)), rows, list(map(pd.api.types.is_numeric_dtype, frame.dtypes)))

    @classmethod
    def of_pairs(cls, pairs: Mapping[str, Any]) -> "Table":
        return cls([], [[name, as_text(value)] for name, value in pairs.items()], [False, False])


@dataclass
class Picture:
    name: str
    source: str
    width: int
    folded: bool

    @classmethod
    def of(cls, drawn: Any, name: str, file: Path | None = None, *, folded: bool = False) -> "Picture":
        """From what a plotting function returned. The figure is closed, and also written to `file`."""
        figure = np.ravel(list(drawn.values()) if isinstance(drawn, dict) else drawn)[0].figure
        stream = io.BytesIO()
        figure.savefig(stream, format="png", dpi=_DPI * (0.75 if folded else 1), bbox_inches="tight")
        plt.close(figure)
        if file is not None:
            file.write_bytes(stream.getvalue())
        image = Image.open(stream)
        # WebP keeps the page small enough to mail.
        return cls(
            name, _data_url(image.convert("RGB"), "webp", quality=88, method=1), round(image.width * 96 / _DPI), folded
        )


@dataclass
class Map:
    """A map that zooms. Lengths are µm from its corner."""

    width: float
    height: float
    tiles: list[dict[str, Any]]
    colors: dict[str, str]

    @classmethod
    def of(cls, draw: Callable[..., Any], colors: Mapping[str, str], n_pixels: int) -> "Map":
        """Take the pixels from the axes of `draw`. A map that it thins is drawn again in quarters."""
        ax = draw()
        shown = [ax.images[0]]
        left, right, bottom, top = shown[0].get_extent()
        if shown[0].get_array()[..., 0].size < n_pixels:
            xs, ys = (itertools.pairwise(np.linspace(low, high, 3)) for low, high in ((left, right), (top, bottom)))
            shown = [draw(zoom=(x0, y0, x1, y1), ax=ax).images[-1] for (x0, x1), (y0, y1) in itertools.product(xs, ys)]
        plt.close(ax.figure)
        tiles = []
        for image in shown:
            x0, x1, y1, y0 = image.get_extent()
            source = _data_url(_with_palette(np.asarray(image.get_array())), "png")
            tiles.append({"x": x0 - left, "y": y0 - top, "width": x1 - x0, "height": y1 - y0, "source": source})
        return cls(right - left, bottom - top, tiles, {name: to_hex(color) for name, color in colors.items()})


def write_page(path: Path, title: str, summary: str, warnings: Sequence[str], sections: Sequence[Section]) -> None:
    source = files("spotfield._report").joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    path.write_text(template.render(title=title, summary=summary, warnings=warnings, sections=sections), "utf-8")


def _with_palette(rgba: np.ndarray) -> Image.Image:
    """The same colours exactly, which the page looks names up by, in a quarter of the bytes."""
    codes, colors = pd.factorize(np.ascontiguousarray(rgba).view(np.uint32).ravel())
    if len(colors) > 256:
        return Image.fromarray(rgba)
    image = Image.fromarray(codes.astype(np.uint8).reshape(rgba.shape[:2]))
    image.putpalette(colors.tobytes(), "RGBA")
    return image


def _data_url(image: Image.Image, file_format: str, **options: int) -> str:
    stream = io.BytesIO()
    image.save(stream, file_format, **options)
    return f"data:image/{file_format};base64," + base64.b64encode(stream.getvalue()).decode()


def as_text(value: Any, digits: int = 3) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Real):
        number = float(value)
        if np.isnan(number):
            return ""
        return f"{number:,.0f}" if isinstance(value, Integral) or abs(number) >= 100 else f"{number:.{digits}g}"
    if isinstance(value, list | tuple | np.ndarray):
        return ", ".join(as_text(one, digits) for one in value)
    return "" if value is None else str(value)
