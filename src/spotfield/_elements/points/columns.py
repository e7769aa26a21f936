"""Which column of a points element plays which role, and one set of columns for pieces that name them differently."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.dataframe as dd
import pandas as pd
from pandas.api.types import is_bool_dtype, is_integer_dtype, is_numeric_dtype, is_unsigned_integer_dtype
from spatialdata.models import PointsModel

from spotfield._core.molecules.vendors import (
    COUNT_COLUMNS,
    FIELD_COLUMNS,
    FILTER_COLUMNS,
    GENE_COLUMNS,
    NUCLEAR_COLUMNS,
    SAMPLE_COLUMNS,
    find_column,
)
from spotfield._core.runtime.checks import listed

#: By role, a column's name. x, y and gene are always there.
#: z, count, nuclear, field, sample, pixel_x and `FILTER_COLUMNS` may be.
Roles = dict[str, str]


def roles_of(points: dd.DataFrame, key: str) -> Roles:
    """The columns that an analysis reads."""
    names = list(points.columns)
    declared = points.attrs.get(PointsModel.ATTRS_KEY, {}).get(PointsModel.FEATURE_KEY)
    gene = declared if declared in names else find_column(names, GENE_COLUMNS)
    if gene is None:
        raise ValueError(
            f"The points {key!r} have no gene column among {listed(names)}. "
            "Name it with `PointsModel.parse(..., feature_key=...)`."
        )
    optional = {
        # spatialdata-io makes CosMx points flat, and keeps their planes as z_raw.
        "z": next((name for name in ("z", "z_raw") if name in names), None),
        "count": find_column(names, COUNT_COLUMNS),
        "nuclear": next((name for name in NUCLEAR_COLUMNS if name in names), None),
        "field": next((name for name in FIELD_COLUMNS if name in names), None),
        "sample": next((name for name in names if name.lower() in SAMPLE_COLUMNS), None),
        "pixel_x": find_column(names, ["x_global_px"]),
        **{role: find_column(names, [role]) for role in FILTER_COLUMNS},
    }
    return {"x": "x", "y": "y", "gene": gene} | {role: name for role, name in optional.items() if name is not None}


@dataclass(frozen=True)
class JointColumns:
    """The columns of all pieces of a slide. A role has its name in the first piece that has it."""

    roles: Roles
    dtypes: dict[str, Any]

    @classmethod
    def of(cls, pieces: Mapping[str, dd.DataFrame], roles: Mapping[str, Roles]) -> JointColumns:
        joint = {role: name for own in reversed(list(roles.values())) for role, name in own.items()}
        frames = [_renamed(dd.utils.make_meta(points), roles[key], joint) for key, points in pieces.items()]
        names = dict.fromkeys(name for frame in frames for name in frame.columns)
        dtypes = {
            name: _holding([frame[name].dtype for frame in frames if name in frame], len(frames)) for name in names
        }
        if not _are_alike(dtypes[joint["gene"]], frames[0][joint["gene"]].dtype):
            dtypes[joint["gene"]] = pd.CategoricalDtype()
        return cls(joint, dtypes)

    def conformed(self, frame: pd.DataFrame, roles: Roles) -> pd.DataFrame:
        """Rows of a piece with these `roles`, under the joint columns."""
        frame = _renamed(frame, roles, self.roles)
        if "count" in self.roles and "count" not in roles:
            frame = frame.assign(**{self.roles["count"]: 1})
        if list(frame.columns) != list(self.dtypes):
            frame = frame.reindex(columns=list(self.dtypes))
        other = {name: dtype for name, dtype in self.dtypes.items() if not _are_alike(frame[name].dtype, dtype)}
        return frame.astype(other) if other else frame


def _renamed(frame: pd.DataFrame, roles: Roles, joint: Roles) -> pd.DataFrame:
    names = {own: joint[role] for role, own in roles.items() if own != joint[role]}
    displaced = {name: f"{name}_input" for name in names.values() if name in frame}
    return frame.rename(columns=displaced | names) if names else frame


def _are_alike(first: Any, second: Any) -> bool:
    """Partitions may each have their own categories."""
    return first == second or first.name == second.name == "category"


def _holding(dtypes: Sequence[Any], n_pieces: int) -> Any:
    """A dtype for the values of every piece, and for the gaps of those that lack the column."""
    if len(dtypes) == n_pieces and all(_are_alike(dtype, dtypes[0]) for dtype in dtypes):
        return dtypes[0]
    if all(map(is_bool_dtype, dtypes)):
        return pd.BooleanDtype()
    if all(map(is_integer_dtype, dtypes)):
        return pd.UInt64Dtype() if all(map(is_unsigned_integer_dtype, dtypes)) else pd.Int64Dtype()
    return pd.api.types.pandas_dtype("float64" if all(map(is_numeric_dtype, dtypes)) else "string[pyarrow]")
