"""The usual cell types of `known_types.csv`, or a user's own marker lists, and the names that they suggest."""

import csv
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from spotfield._core.runtime.arrays import frequencies

#: A type shows a gene if it has it this many times as often as the poorest quarter of the types, at this share of the
#: richest type's level, and with this many molecules in its usual unit.
_SHOWN_FOLD, _SHOWN_LEVEL, _SHOWN_MOLECULES = 6.0, 0.5, 0.15
_LEAST_SCORE = 0.4  # the share of a known type's markers that must be shown
_CLEAR_LEAD = 2.0  # times the evidence for an unrelated runner-up
_MANY_KINDS = 7
_ORGAN = "organ"  # the parent of the table's rows that list the signs of an organ


class KnownType(NamedTuple):
    """Genes are in upper case."""

    name: str
    markers: Sequence[str]
    telling: Sequence[str]  #: the markers that can tell it alone
    against: Sequence[str] = ()
    parent: str = ""
    organ: str = ""
    is_subtype: bool = False  #: whether its cells must show the parent's markers too


class Suggestion(NamedTuple):
    """A name, or "" where none can be trusted, and in words why."""

    name: str
    evidence: str


@cache
def usual_types() -> list[KnownType]:
    """Parents come before their children."""
    lines = files(__package__).joinpath("known_types.csv").read_text("utf-8").splitlines()
    types = []
    for name, parent, organ, markers, against in list(csv.reader(line for line in lines if line[0] != "#"))[1:]:
        genes = markers.removeprefix("+").split()
        telling = [gene[:-1] for gene in genes if gene.endswith("!")]
        genes = [gene.removesuffix("!") for gene in genes]
        types.append(KnownType(name, genes, telling, against.split(), parent, organ, markers[0] == "+"))
    return types


def broad_names() -> list[str]:
    """Those of the usual types that have many kinds, such as "immune cell"."""
    return [name for name, n_kinds in Counter(one.parent for one in usual_types()).items() if n_kinds >= _MANY_KINDS]


def families_of(names: Sequence[str]) -> np.ndarray:
    """For each name of a usual type, a number that all of its family have, such as all immune cells; else -1."""
    families: dict[str, int] = {}
    for number, one in enumerate(usual_types()):
        families[one.name] = families.get(one.parent, number)
    return np.array([families.get(name, -1) for name in names])


def from_lists(lists: Mapping[str, Sequence[str]]) -> list[KnownType]:
    """A user's marker lists. A gene that is all of a list tells its type alone."""
    lists = {name: [gene.upper() for gene in genes] for name, genes in lists.items()}
    return [KnownType(name, genes, genes if len(genes) == 1 else ()) for name, genes in lists.items()]


def membership(lists: Sequence[Sequence[str]], genes: Sequence[str]) -> np.ndarray:
    """Lists by genes: whether the gene is in the list, in any letter case."""
    columns = {gene.upper(): column for column, gene in enumerate(genes)}
    is_listed = np.zeros((len(lists), len(genes)), bool)
    for row, names in enumerate(lists):
        is_listed[row, [columns[name] for name in names if name in columns]] = True
    return is_listed


def markers_to_look_for(genes: Sequence[str]) -> np.ndarray:
    """The `membership` of the usual types' markers, for those that these genes can tell."""
    types = [one for one in usual_types() if one.parent != _ORGAN]
    markers = membership([one.markers for one in types], genes)
    return markers[(markers.sum(axis=1) > 1) | membership([one.telling for one in types], genes).any(axis=1)]


class _Evidence:
    """For each of a slide's types, and each known type."""

    def __init__(
        self, clean: np.ndarray, seen: np.ndarray, depths: np.ndarray, genes: Sequence[str], known: Sequence[KnownType]
    ) -> None:
        markers, telling, against = (
            membership([getattr(one, part) for one in known], genes) for part in ("markers", "telling", "against")
        )
        # Against uncleaned profiles, since cleaning leaves zeros that any gene would exceed.
        poor = np.quantile(frequencies(seen), 0.25, axis=0, method="lower") + 0.01 / depths.mean()
        # False calls raise all of a type's rare genes alike.
        noise = np.median((frequencies(seen) + poor) / poor, axis=1, keepdims=True)
        poor = poor * np.maximum(noise / np.median(noise), 1)
        molecules, log_folds = clean * depths[:, None], np.log(clean / poor + 1e-9).clip(0)
        level = clean / (_SHOWN_LEVEL * clean.max(axis=0) + 1e-12)
        #: Types by genes, from 0 to 1: how far the gene marks the type.
        self.shown = (log_folds / np.log(_SHOWN_FOLD)).clip(max=1) ** 2 * level.clip(max=1)
        self.shown *= (molecules / _SHOWN_MOLECULES).clip(max=1)
        self.markers, weights = markers, markers * (1.0 + telling)
        #: The share of the markers that are shown, and less as a gene that speaks against it nears the best of them.
        self.scores = self.shown @ weights.T / weights.sum(axis=1).clip(1)
        best, worst = (
            np.stack([clean[:, one].max(axis=1, initial=1e-9) for one in some], 1) for some in (markers, against)
        )
        self.scores *= np.where(against.any(axis=1), 1.5 * (1 - worst / best), 1).clip(0, 1)
        #: What the markers tell in a usual unit.
        self.nats = (self.shown * molecules * log_folds) @ markers.T
        is_shown = self.shown > 0.5
        self.is_supported = (self.scores >= _LEAST_SCORE) & (is_shown @ weights.T > 1)
        rows = {one.name: row for row, one in enumerate(known)}
        for row, one in enumerate(known):
            if one.organ and (is_shown.any(axis=0) & markers[rows[one.organ]]).sum() < 2:
                self.scores[:, row], self.is_supported[:, row] = 0, False
            if one.is_subtype:
                self.is_supported[:, row] &= self.is_supported[:, rows[one.parent]]


def suggest(
    clean: np.ndarray, seen: np.ndarray, depths: np.ndarray, genes: Sequence[str], known: Sequence[KnownType]
) -> list[Suggestion]:
    """For each type, the finest known type that its genes support and that no unrelated one rivals.

    `clean` and `seen` are types by genes, with and without cleaning. `depths` are the molecules of their usual units.
    """
    evidence, names = _Evidence(clean, seen, depths, genes, known), [one.name for one in known]
    parents = np.array([one.parent for one in known])
    descends = np.eye(len(known), dtype=bool)  # known types by their ancestors, themselves included
    for row, one in enumerate(known):
        descends[row] |= descends[names.index(one.parent)] if one.parent in names else False

    def described(row: int, one: int) -> str:
        shown = np.flatnonzero(evidence.markers[one] & (evidence.shown[row] > 0.3))
        shown = shown[np.argsort(-clean[row, shown], kind="stable")[:4]]
        return f"{names[one]} {evidence.scores[row, one]:.2f} ({', '.join(genes[gene] for gene in shown)})"

    suggestions = []
    for row, nats in enumerate(evidence.nats * evidence.scores):
        # Down the tree, into the branch that has clearly the best support anywhere in it.
        support, name = ((nats * evidence.is_supported[row])[:, None] * descends).max(axis=0), ""
        while len(children := np.flatnonzero((parents == name) & (support > 0))):
            if (support[children] * _CLEAR_LEAD > support[children].max()).sum() > 1:
                break
            name = names[children[support[children].argmax()]]
        is_listed = (evidence.scores[row] > _LEAST_SCORE / 2) & (parents != _ORGAN)
        ranked = [one for one in np.lexsort([-nats, ~evidence.is_supported[row]]) if is_listed[one]]
        first = [one for one in ranked if not name or descends[one, names.index(name)]][:1]
        first = [names.index(name)] if name and evidence.is_supported[row, names.index(name)] else first
        second = [one for one in ranked if first and not descends[first[0], one]][:1]
        suggestions.append(Suggestion(name, "; runner-up ".join(described(row, one) for one in first + second)))
    return suggestions
