"""The grid and kernel that `pp.density` fixes for the later steps."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from spatialdata import SpatialData

from spotfield._core.field import kde
from spotfield._core.geometry.grid import Grid
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.checks import listed
from spotfield._elements.points.frame import Frame, matrices, shared_system
from spotfield._elements.points.slide import Slide
from spotfield._elements.store.keys import owners
from spotfield._elements.store.records import Result, fingerprint_of, notes, results, write_note
from spotfield._elements.store.stamps import Stamp, stamp_of, vector_field_of


@dataclass(frozen=True)
class Field:
    """All that is needed to evaluate a vector field from its molecules.

    It is kept in ``sdata.attrs["spotfield"]["fields"]`` under its density's key, and copied into the tables made
    from it, which outlive the attrs.
    """

    key: str  # the density image
    vector_field: str | None  # the image of all genes, if one was asked for
    points: list[str]
    microns_per_unit: Any
    genes: list[str] | None  # None for all
    bandwidth: float
    grid: Grid
    frame: dict[str, list]
    molecules: str  # their fingerprint
    fingerprint: str

    @classmethod
    def define(cls, slide: Slide, bandwidth: float, pixel_size: float, key: str, vector_field: str | None) -> "Field":
        """The field of a slide's molecules."""
        tiles = slide.tiles()
        grid = Grid.covering(tiles.low, tiles.high, pixel_size, margin=kde.REACH * bandwidth)
        return cls(
            key=key,
            vector_field=vector_field,
            points=slide.keys,
            microns_per_unit=slide.units.as_argument,
            genes=slide.genes,
            bandwidth=float(bandwidth),
            grid=grid,
            frame=slide.frame.to_dict(),
            molecules=tiles.fingerprint,
            fingerprint=fingerprint_of(tiles.fingerprint, float(bandwidth), asdict(grid)),
        )

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.grid.pixel_size, self.bandwidth, self.fingerprint)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Field":
        return cls(**{**stored, "grid": Grid.from_dict(stored["grid"])})

    @property
    def geometry(self) -> dict[str, Any]:
        """For `maps.placed`."""
        return {"grid": asdict(self.grid), "frame": self.frame}

    def slide(self, sdata: SpatialData) -> Slide:
        options: dict[str, Any] = {"ndim": self.grid.ndim, "genes": self.genes}
        slide = Slide(sdata, self.points, microns_per_unit=self.microns_per_unit, **options)
        # A scale that was left out is 1, whatever a later step was given.
        if self.microns_per_unit is None and slide.units.scale != (1, 1, 1):
            return Slide(sdata, self.points, microns_per_unit=(1, 1, 1), **options)
        return slide

    def frame_now(self, sdata: SpatialData) -> Frame | None:
        """The µm space under the points' present transformations. It reads no molecule."""
        with suppress(ValueError):
            return self.slide(sdata).frame
        return None

    def open(self, sdata: SpatialData) -> tuple[Slide, Tiles]:
        """The molecules, checked to be the ones that the field was made from."""
        again = "Run `pp.density` and the steps after it again."
        if missing := [key for key in self.points if key not in sdata.points]:
            raise ValueError(f"{self.key!r} was made from the points {listed(missing)}, which are gone. {again}")
        slide = self.slide(sdata)
        tiles = slide.tiles()
        if tiles.fingerprint != self.molecules:
            raise ValueError(f"The points {listed(self.points)} have changed since {self.key!r} was made. {again}")
        return slide, tiles


def fields_of(result: Result) -> list[Field]:
    """The fields that a result was read from, one a sample, with today's element names."""
    return [
        replace(
            field,
            key=result.current(field.key),
            vector_field=field.vector_field and result.current(field.vector_field),
            points=[result.current(key) for key in field.points],
        )
        for field in map(Field.from_dict, result.record.fields)
    ]


def known_fields(sdata: SpatialData) -> dict[str, Field]:
    """Every field of the object, by its density's key."""
    copies = [field for result in results(sdata) for field in fields_of(result)]
    fields = {}
    # Attrs and tables can be older or newer than the image, as each is written on its own.
    for field in [*copies, *map(Field.from_dict, notes(sdata, "fields").values())]:
        if stamp_of(sdata, field.key) in (None, field.stamp):
            image = vector_field_of(sdata, field.key, field.vector_field)
            absent = field.vector_field not in sdata.images
            fields[field.key] = replace(field, vector_field=image or (field.vector_field if absent else None))
    return fields


def find_field(sdata: SpatialData, density_key: str) -> Field:
    """The field of a density image, or an error that says what to run."""
    fields = known_fields(sdata)
    if (field := fields.get(density_key) or recovered_field(sdata, density_key)) is not None:
        return field
    if stamp_of(sdata, density_key) is not None:
        raise ValueError(
            f"The options of {density_key!r} were in the object's attrs, which `concatenate` and `write_element` "
            "leave behind. Run `pp.density` again."
        )
    others = [key for key in sdata.images if stamp_of(sdata, key)]
    choose = f", or name one of {listed(others)} in `density_key`" if others else ""
    raise ValueError(f"The object has no field {density_key!r}. Run `pp.density` or `pp.vector_field` first{choose}.")


def recovered_field(sdata: SpatialData, key: str) -> Field | None:
    """The field of a density whose note is lost, if it is that of all genes of one points element."""
    if (stamp := stamp_of(sdata, key)) is None:
        return None
    ndim, of_image, ours = sdata.images[key].ndim - 1, matrices(sdata.images[key]), owners(sdata)
    for name, points in sdata.points.items():
        if name in ours or (system := shared_system(of_image, matrices(points))) is None:
            continue
        with suppress(ValueError):
            pixels_per_unit = np.diag(np.linalg.solve(of_image[system], matrices(points)[system]))[:ndim]
            scale = [float(f"{value:.12g}") for value in pixels_per_unit * stamp.pixel_size]
            slide = Slide(sdata, name, ndim=ndim, microns_per_unit=scale)
            field = Field.define(slide, stamp.bandwidth, stamp.pixel_size, key, vector_field_of(sdata, key, None))
            if field.stamp == stamp:
                return field
    return None


def record_field(sdata: SpatialData, field: Field) -> None:
    """Make a field the current one under its key."""
    write_note(sdata, "fields", field.key, field.to_dict())
