"""The grid and kernel that `pp.density` fixes for the later steps."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from spatialdata import SpatialData

from spotfield._core.checks import listed
from spotfield._core.grid import Grid
from spotfield._core.tiles import Tiles
from spotfield._elements.points import Slide
from spotfield._elements.records import Result, notes, results, write_note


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
        return Slide(sdata, self.points, ndim=self.grid.ndim, microns_per_unit=self.microns_per_unit, genes=self.genes)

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
    copies = {field.key: field for result in results(sdata) for field in fields_of(result)}
    return copies | {key: Field.from_dict(stored) for key, stored in notes(sdata, "fields").items()}


def find_field(sdata: SpatialData, density_key: str) -> Field:
    """The field of a density image, or an error that says what to run."""
    fields = known_fields(sdata)
    if density_key not in fields:
        choose = f", or name one of {listed(list(fields))} in `density_key`" if fields else ""
        raise ValueError(
            f"The object has no field {density_key!r}. Run `pp.density` or `pp.vector_field` first{choose}."
        )
    return fields[density_key]


def record_field(sdata: SpatialData, field: Field) -> None:
    """Make a field the current one under its key."""
    write_note(sdata, "fields", field.key, field.to_dict())
