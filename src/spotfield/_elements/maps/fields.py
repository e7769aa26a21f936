"""The grid and kernel that `pp.density` fixes for the later steps."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from spatialdata import SpatialData

from spotfield._core.field import kde
from spotfield._core.geometry.grid import Grid
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.checks import listed
from spotfield._elements.points.slide import Slide
from spotfield._elements.store.fingerprints import fingerprint_of
from spotfield._elements.store.frame import Frame
from spotfield._elements.store.freshness import is_cropped, staleness
from spotfield._elements.store.lookup import made_by, results
from spotfield._elements.store.migration import are_old_molecules
from spotfield._elements.store.rasters import PYRAMID
from spotfield._elements.store.record import Record

STEP = "pp.density"


@dataclass(frozen=True)
class Field:
    """The record of a density, which has all that is needed to evaluate the vector field from its molecules."""

    record: Record

    @classmethod
    def define(cls, slide: Slide, bandwidth: float, pixel_size: float, key: str) -> Field:
        """The field of a slide's molecules, with no image yet."""
        tiles = slide.tiles()
        grid = Grid.covering(tiles.low, tiles.high, pixel_size, margin=kde.REACH * bandwidth)
        params: dict[str, Any] = {"bandwidth": float(bandwidth), "pixel_size": grid.pixel_size, "ndim": grid.ndim}
        params |= {"microns_per_unit": slide.units.as_argument, "genes": slide.genes}
        record = Record(STEP, params, slide.keys, contents={"molecules": tiles.fingerprint}, key=key)
        record.geometry = {"grid": asdict(grid), "frame": slide.frame.to_dict()}
        record.fingerprint = fingerprint_of(tiles.fingerprint, float(bandwidth), asdict(grid))
        return cls(record)

    @property
    def key(self) -> str:
        return self.record.key

    @property
    def vector_field(self) -> str | None:
        """The image of all genes, if one was asked for."""
        return next((name for name in self.record.elements[1:] if name != self.key + PYRAMID), None)

    @property
    def points(self) -> list[str]:
        return self.record.points

    @property
    def bandwidth(self) -> float:
        return self.record.params["bandwidth"]

    @property
    def grid(self) -> Grid:
        return Grid.from_dict(self.record.geometry["grid"])

    def slide(self, sdata: SpatialData) -> Slide:
        params = self.record.params
        options: dict[str, Any] = {"ndim": params["ndim"], "genes": params["genes"]}
        slide = Slide(sdata, self.points, microns_per_unit=params["microns_per_unit"], **options)
        # A scale that was left out is 1, whatever a later step was given.
        if params["microns_per_unit"] is None and slide.units.scale != (1, 1, 1):
            return Slide(sdata, self.points, microns_per_unit=(1, 1, 1), **options)
        return slide

    def frame_now(self, sdata: SpatialData) -> Frame | None:
        """The µm space under the points' present transformations. It reads no molecule."""
        with suppress(ValueError):
            return self.slide(sdata).frame
        return None

    def has_its_image(self, sdata: SpatialData) -> bool:
        """False if the image is cropped or from another run."""
        is_ours = self.key not in sdata or self.key in made_by(sdata, self.record)
        return is_ours and not is_cropped(sdata, self.record) and not staleness(sdata, self.record)

    def has_molecules(self, tiles: Tiles) -> bool:
        """Whether it was made from these molecules."""
        molecules = self.record.contents["molecules"]
        return molecules == tiles.fingerprint or are_old_molecules(molecules, tiles)

    def open(self, sdata: SpatialData) -> tuple[Slide, Tiles]:
        """The molecules, checked to be the ones that the field was made from."""
        again = "Run `pp.density` and the steps after it again."
        if missing := [key for key in self.points if key not in sdata.points]:
            raise ValueError(f"{self.key!r} was made from the points {listed(missing)}, which are gone. {again}")
        slide = self.slide(sdata)
        if not self.has_molecules(slide.tiles()):
            raise ValueError(f"The points {listed(self.points)} have changed since {self.key!r} was made. {again}")
        return slide, slide.tiles()


def fields_of(record: Record) -> list[Field]:
    """The fields that a result was read from, one a sample."""
    return [Field(density) for density in record.densities]


def known_fields(sdata: SpatialData) -> dict[str, Field]:
    """Every field of the object, by its density's key."""
    return {record.key: Field(record) for record in results(sdata) if record.step == STEP}


def find_field(sdata: SpatialData, density_key: str, *, strict: bool = True) -> Field:
    """The field of a density image, or an error that says what to run. Views, which are not `strict`, take a crop."""
    fields = known_fields(sdata)
    if density_key in fields:
        if strict and not fields[density_key].has_its_image(sdata):
            raise ValueError(
                f"The pixels of {density_key!r} have changed since their record was made, as by a query or by "
                "`write_element` without `write_attrs`. Run `pp.density` again."
            )
        return fields[density_key]
    if density_key in sdata.images:
        raise ValueError(
            f"The object has no record of how {density_key!r} was made. If spotfield made it, that was in the attrs, "
            "which `concatenate` and `write_element` leave behind. Run `pp.density` again."
        )
    choose = f", or name one of {listed(list(fields))} in `density_key`" if fields else ""
    raise ValueError(f"The object has no field {density_key!r}. Run `pp.density` or `pp.vector_field` first{choose}.")
