"""Merging, dropping and renaming of named groups, such as clusters or domains."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from spotfield._core.runtime.checks import listed

Name = str | int
Merges = Sequence[Name] | Sequence[Sequence[Name]] | Mapping[str, Sequence[Name]]


@dataclass(frozen=True)
class Edits:
    """A user's edits, with every name as text."""

    merge: dict[str, list[str]]  # the names to join, by the name that they take
    drop: list[str]
    rename: dict[str, str]

    @classmethod
    def parse(cls, merge: Any, drop: Any, rename: Any) -> Edits:
        renamed = {str(old): new_name(new) for old, new in as_mapping("rename", rename).items()}
        return cls(_merges(merge), as_names(drop), renamed)

    def __bool__(self) -> bool:
        return bool(self.merge or self.drop or self.rename)

    def apply(self, current: pd.Categorical, found: pd.Categorical, kind: str) -> np.ndarray:
        """Each row's name after the edits, None where it has none. Names are sought in `current`, then in `found`."""

        def rows(name: str) -> np.ndarray:
            for groups in (current, found):
                if name in groups.categories:
                    return np.asarray(groups == name)
            raise ValueError(f"There is no {kind} {name!r}. The choices are: {listed(current.categories, 100)}.")

        merged_into = {member: name for name, members in self.merge.items() for member in members}
        merged_into |= {name: name for name in self.merge}
        if both := [name for name in self.drop if name in merged_into or name in self.rename]:
            raise ValueError(f"{listed(both)} cannot be both dropped and merged or renamed. Choose one.")
        labels = np.array([*current.categories, None], object)[current.codes]
        for name, members in self.merge.items():
            for member in members:
                labels[rows(member)] = name
        for name in self.drop:
            labels[rows(name)] = None
        # All are looked up first, so that two groups can swap names.
        targets = [labels == merged_into[old] if old in merged_into else rows(old) for old in self.rename]
        for selected, new in zip(targets, self.rename.values(), strict=True):
            labels[selected] = new
        return labels


def as_names(value: Any) -> list[str]:
    """No name, one or several, as a list of text."""
    return [] if value is None else [str(name) for name in (value if _is_list(value) else [value])]


def new_name(name: Any) -> str:
    """A name that a user gave, checked."""
    if _is_list(name) or pd.isna(name) or not str(name).strip():
        raise ValueError(f"A name must be text, not {name!r}. Use `drop` to remove a group.")
    return str(name)


def as_mapping(argument: str, value: Any) -> Mapping[Any, Any]:
    """An optional dict argument, checked."""
    if value is not None and not hasattr(value, "items"):
        raise ValueError(f"`{argument}` must be a dict, not {value!r}.")
    return {} if value is None else value


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _merges(merge: Any) -> dict[str, list[str]]:
    if hasattr(merge, "items"):
        merges = [(new_name(name), as_names(members)) for name, members in merge.items()]
    else:
        lists = merge if _is_list(merge) and all(map(_is_list, merge)) else [merge]
        merges = [(members[0], members) for members in map(as_names, lists) if members]
        if alone := [name for name, members in merges if len(members) < 2]:
            raise ValueError(f"`merge` needs lists of at least two names, but {listed(alone)} stands alone.")
    names = pd.Index([name for _, members in merges for name in dict.fromkeys(members)])
    if names.has_duplicates:
        raise ValueError(f"`merge` has {listed(names[names.duplicated()])} in several lists. Join those into one.")
    return dict(merges)
