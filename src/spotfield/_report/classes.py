"""What the page says of each cell type and domain."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from matplotlib.colors import to_hex
from spatialdata import SpatialData

from spotfield import get
from spotfield._core.runtime.arrays import frequencies, standardize
from spotfield._core.type_map.calibration import SOUND_FIT
from spotfield._core.vectors.markers import profile_scores, top_markers
from spotfield._elements.maps.class_pixels import class_names
from spotfield._elements.maps.type_maps import in_tree_order
from spotfield._report.samples import Sample
from spotfield._report.survey import Survey

#: A type's best markers, whose molecules the map can show.
N_MAPPED = 3
_N_MARKERS = 6
_LOW_SCORE = 0.5  # such a label is more often wrong than right
_LEAST_FOLD = 2.0
_LEAST_PART = 0.05  # of a domain or of a type, to be named


@dataclass
class Marker:
    gene: str
    share: float  # of the type's molecules; NaN if the map keeps no frequencies
    fold: float  # over the mean of the other types


@dataclass
class InSample:
    """A type in one sample."""

    score: float
    contamination: float
    domains: dict[str, float] = field(default_factory=dict)  # the shares of the type that lie in each


@dataclass(eq=False)
class CellType:
    name: str
    color: str
    markers: list[Marker]
    share: float = 0.0  # of the labelled area
    shares: list[float] = field(default_factory=list)  # in each sample
    score: float = np.nan
    fit: float = np.nan  # to the reference
    known: bool = True
    alike: tuple[str, float, list[str]] | None = None  # the type with the nearest profile, r, and what it has less of
    by_sample: list[InSample] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    suggestion: str = ""  # a name, for as long as it has only a number
    evidence: str = ""

    @property
    def title(self) -> str:
        return f"Type {self.name}" if self.name.isdigit() else self.name

    @property
    def genes(self) -> list[str]:
        return [marker.gene for marker in self.markers[:N_MAPPED]]

    @property
    def hint(self) -> str:
        """Any suggested name, and the best markers unless the name has them."""
        markers = "" if all(gene in self.name for gene in self.genes) else ", ".join(self.genes)
        return f"{self.suggestion}? {markers}" if self.suggestion else markers


@dataclass(eq=False)
class Domain:
    name: str
    color: str
    share: float  # of the area of all domains
    shares: list[float]
    parts: list[tuple[CellType, float]]  # from the largest
    parts_by_sample: list[list[tuple[CellType, float]]]
    hint: str  # its main types, for as long as it has only a number

    @property
    def title(self) -> str:
        return f"Domain {self.name}" if self.name.isdigit() else self.name


def profiles_of(samples: list[Sample]) -> pd.DataFrame:
    """Types by genes, with relatives side by side. A user's own map may have no genes."""
    frames = []
    for types in (sample.types for sample in samples):
        table, names = types.table, pd.Index(list(types.names.values()))
        values = pd.DataFrame(index=names) if table.X is None else table.to_df().set_axis(names).astype(float)
        frames.append(values[~names.duplicated()].loc[in_tree_order(types, class_names(types))])
    joined = pd.concat(frames)
    return joined[~joined.index.duplicated()]


def name_types(samples: list[Sample], profiles: pd.DataFrame) -> list[CellType]:
    """The types with their colours, markers and nearest relatives, in the order of the profiles."""
    colors = {name: color for sample in samples for name, color in sample.types.colors.items()}
    types = [CellType(name, to_hex(colors[name]), []) for name in profiles.index]
    if profiles.empty:
        return types
    values, genes = profiles.to_numpy(), list(map(str, profiles.columns))
    are_counts = values.min() >= 0
    shares = frequencies(values) if are_counts else np.full(values.shape, np.nan)
    others = (shares.sum(axis=0) - shares) / (len(shares) - 1 or np.nan)
    for row, column in zip(*top_markers(profile_scores(values), _N_MARKERS), strict=True):
        fold = shares[row, column] / np.maximum(others[row, column], 1e-9)
        types[row].markers.append(Marker(genes[column], shares[row, column], fold))
    standard = standardize(np.sqrt(shares) if are_counts else values)
    correlations = standard @ standard.T - 2 * np.eye(len(types))
    for row, other in enumerate(correlations.argmax(axis=1) if len(types) > 1 else ()):
        apart = profile_scores(values[[row, other]])[0] if are_counts else values[row] - values[other]
        higher = [genes[column] for column in top_markers(apart[None], N_MAPPED)[1]]
        types[row].alike = types[other].title, correlations[row, other], higher
    return types


def measure_types(types: list[CellType], surveys: list[Survey]) -> None:
    """Add how much there is of each type, and what speaks against it."""
    names = [one.name for one in types]
    pixels = pd.DataFrame([survey.pixels for survey in surveys]).reindex(columns=names).fillna(0)
    scores = pd.DataFrame([survey.scores for survey in surveys]).reindex(columns=names)
    scores = (scores * pixels).sum(min_count=1) / pixels.where(scores.notna()).sum()
    shares, by_sample = frequencies(pixels.sum().to_numpy()), frequencies(pixels.to_numpy())
    maps = [survey.sample.types for survey in surveys]
    obs = pd.concat([one.table.obs.set_axis(list(one.names.values())) for one in maps])
    obs = obs[~obs.index.duplicated()]
    foreign = [_contamination(survey.sample) for survey in surveys]
    for index, one in enumerate(types):
        one.share, one.shares, one.score = shares[index], by_sample[:, index].tolist(), scores[one.name]
        one.fit, one.known = obs.loc[one.name].get("fit", np.nan), bool(obs.loc[one.name].get("in_reference", True))
        if one.name.isdigit() and isinstance(suggestion := obs.loc[one.name].get("suggested_name"), str):
            one.suggestion, one.evidence = suggestion, obs.loc[one.name].get("name_evidence", "")
        pairs = zip(surveys, foreign, strict=True)
        one.by_sample = [
            InSample(own.scores.get(one.name, np.nan), leaks.get(one.name, np.nan)) for own, leaks in pairs
        ]
        doubts = {
            "not in the reference": not one.known,
            "fits the reference poorly": one.known and one.fit < SOUND_FIT,
            "low mean score": one.score < _LOW_SCORE and is_probability(surveys[0].sample),
            "no marker of its own": bool(one.markers) and all(marker.fold < _LEAST_FOLD for marker in one.markers),
        }
        one.doubts = [words for words, holds in doubts.items() if holds and one.share > 0]


def _contamination(sample: Sample) -> dict[str, float]:
    """By type, the share of its average cell that cleaning removed."""
    record = sample.result("tl.decontaminate")
    if record is None or "cell_type" not in record.table.obs:
        return {}
    return record.table.obs.groupby("cell_type", observed=True)["contamination"].mean().to_dict()


def is_probability(sample: Sample) -> bool:
    """Whether the map's score is the probability that a label is right, and not a correlation."""
    return sample.origin is not None and sample.origin.params.get("method") == "likelihood"


def describe_domains(sdata: SpatialData, surveys: list[Survey], types: list[CellType]) -> list[Domain]:
    """The domains of all samples. The types learn in which of them they lie."""
    maps = [one for survey in surveys if (one := survey.sample.domains)]
    if not maps:
        return []
    areas = [_areas(sdata, survey.sample) for survey in surveys]
    pooled = pd.concat(areas).groupby(level=0, sort=False).sum()
    colors = {name: color for one in maps for name, color in one.colors.items()}
    pixels = pd.DataFrame([survey.domain_pixels for survey in surveys]).reindex(columns=pooled.index).fillna(0)
    shares, by_sample = frequencies(pixels.sum().to_numpy()), frequencies(pixels.to_numpy())
    guesses = (zip(one.names.values(), one.table.obs.get("suggested_name", ()), strict=False) for one in maps)
    hints = {name: guess for pairs in guesses for name, guess in pairs if name.isdigit()}
    by_name, domains = {one.name: one for one in types}, []

    def parts_of(name: str, frame: pd.DataFrame) -> list[tuple[CellType, float]]:
        row = frame.reindex([name]).iloc[0]
        parts = (row[row > 0] / row.sum()).sort_values(ascending=False)
        return [(by_name[key], share) for key, share in parts.items() if key in by_name]

    for index, name in enumerate(pooled.index):
        sizes, parts = (shares[index], by_sample[:, index].tolist()), [parts_of(name, one) for one in areas]
        domains.append(Domain(name, to_hex(colors[name]), *sizes, parts_of(name, pooled), parts, hints.get(name, "")))
    titles = {domain.name: domain.title for domain in domains}
    for number, frame in enumerate(areas):
        for name in by_name.keys() & set(frame.columns):
            largest = (frame[name] / frame[name].sum()).nlargest(3)
            by_name[name].by_sample[number].domains = largest[largest >= _LEAST_PART].rename(titles).to_dict()
    return domains


def _areas(sdata: SpatialData, sample: Sample) -> pd.DataFrame:
    """Domains by types."""
    if sample.domains is None:
        return pd.DataFrame()
    areas = get.domain_composition(sdata, domains_key=sample.domains.key, normalize=None)
    return areas.set_axis(list(sample.domains.names.values())).groupby(level=0, sort=False).sum()
