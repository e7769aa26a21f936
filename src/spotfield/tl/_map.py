"""The cell-type map."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.geometry.grid import Raster
from spotfield._core.model.guided import SAMPLE_SHARE, as_given, guide
from spotfield._core.model.reference import LEAST_FIT
from spotfield._core.model.tissue import Typed
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.molecules.vendors import are_mitochondrial
from spotfield._core.paper.correlation_map import correlation_map
from spotfield._core.runtime.arrays import positions_in
from spotfield._core.runtime.checks import as_seed, check_choice, listed
from spotfield._core.type_map.likelihood import Signatures, likelihood_map
from spotfield._core.vectors.markers import marker_texts
from spotfield._core.vectors.normalization import Normalization
from spotfield._elements.maps.class_maps import label_dtype
from spotfield._elements.maps.cluster_states import CuratedStates
from spotfield._elements.maps.clusters import Clusters
from spotfield._elements.maps.fields import Field, fields_of, find_field
from spotfield._elements.maps.names import rename_map
from spotfield._elements.maps.type_maps import Legend, output_names, store_type_map
from spotfield._elements.points.slide import holding_tiles
from spotfield._elements.references.matching import Reference, References, match_reference
from spotfield._elements.store.changes import transaction
from spotfield._elements.store.freshness import is_cropped, staleness
from spotfield._elements.store.keys import claim
from spotfield._elements.store.lookup import lookup, results
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import find
from spotfield._settings import logger
from spotfield.pp._maxima import add_maxima
from spotfield.pp._normalize import normalize
from spotfield.tl._domains import follow_types
from spotfield.tl._label import refresh_columns
from spotfield.tl._units import CellOptions, sample_units

_STEP = "tl.map_cell_types"
_MOST_TYPES = 2_000


def map_cell_types(
    sdata: SpatialData,
    *,
    signatures: References | None = None,
    groupby: str | None = None,
    method: Literal["likelihood", "correlation"] | None = None,
    sharpen: bool | None = None,
    fit_reference: bool | None = None,
    density_key: str | None = None,
    maxima_key: str = "maxima",
    key_added: str = "cell_types",
    rng: int | np.random.Generator = 0,
) -> None:
    """Give each pixel a cell type, from a reference (guided) or from the clusters of the maxima (de novo).

    Parameters
    ----------
    sdata
        An object on which :func:`~spotfield.pp.density` has run and, for a de novo map, :func:`~spotfield.tl.cluster`.
    signatures
        Mean or scaled profiles as a DataFrame of types by genes, either way round, or cells as an AnnData. A
        list is several references, of which the genes that all have are used.
    groupby
        The ``obs`` column of `signatures` that holds the types.
    method
        ``"likelihood"`` takes the type under which the molecules nearby are likeliest. ``"correlation"``, the paper's,
        takes the signature that correlates best with the normalised vector; for a guided map it adds and normalises
        the maxima if they are missing. The default is the likelihood unless the signatures have negative values.
    sharpen
        Refine the edges between cells of a likelihood map. On by default; False is one pass, which is faster.
    fit_reference
        For a guided likelihood map, adapt the reference to the slide, and give labels of their own to the types that
        it lacks. On by default; with False every pixel takes the likeliest of its types as given.
    density_key
        The density image. By default ``"density"``, or de novo the one that the maxima came from.
    maxima_key
        The maxima.
    key_added
        The name of the labels.
    rng
        The seed.

    Returns
    -------
    Nothing. It adds

    ``labels["cell_types"]``
        The types, with 0 for background.
    ``images["cell_types_score"]``
        The probability that a label is right, or else its correlation.
    ``tables["cell_types_table"]``
        A row a type: its signature in ``X``, and ``label``, ``cell_type``, ``n_pixels`` and ``markers`` in ``obs``.
        A guided likelihood map also has ``in_reference``, and ``fit``: from 0 to 1, how well a type's
        cells on the slide match it.
    ``labels["cell_types_states"]``, ``tables["cell_types_states_table"]``
        For a likelihood map, the states that the types are made of, each with its ``cell_type``.

    Examples
    --------
    >>> sf.pp.density(sdata)
    >>> sf.tl.map_cell_types(sdata, signatures=reference, groupby="cell_type")
    """
    if density_key is None and signatures is None:
        fields = fields_of(Clusters.find(sdata, maxima_key).result)
        if len(fields) > 1:
            raise ValueError(
                f"{maxima_key!r} has several samples. Choose with `density_key`: {listed([f.key for f in fields])}."
            )
        density_key = fields[0].key
    options: dict = {
        "method": method,
        "sharpen": sharpen,
        "fit_reference": fit_reference,
        "maxima_key": maxima_key,
        "rng": rng,
    }
    field = find_field(sdata, density_key or "density")
    with holding_tiles():
        reference = checked_reference(signatures, groupby, [field.open(sdata)[1]], method, sharpen, fit_reference)
        add_maps(sdata, {key_added: field}, reference, **options)


def checked_reference(
    signatures: References | None,
    groupby: str | None,
    slides: list[Tiles],
    method: str | None,
    sharpen: bool | None,
    fit_reference: bool | None,
) -> Reference | None:
    """Any signatures matched with the slides' genes, once it is sure that the map's options suit them."""
    check_choice("method", method, (None, "likelihood", "correlation"))
    if signatures is None and (groupby is not None or fit_reference is not None):
        raise ValueError("`groupby` and `fit_reference` are about `signatures`. Pass those too, or leave them out.")
    reference = None if signatures is None else match_reference(signatures, groupby, _genes_of(slides))
    if _valid_method(method, reference, sharpen) == "correlation" and fit_reference is not None:
        raise ValueError("Only a likelihood map can fit its reference. Leave out `fit_reference`.")
    return reference


def _genes_of(slides: list[Tiles]) -> list[str]:
    return list(dict.fromkeys(gene for tiles in slides for gene in tiles.genes))


@dataclass
class _Signatures:
    """What the maps of all samples are made from."""

    legend: Legend
    inputs: dict[str, str] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    # For a likelihood map:
    states: Typed | None = None
    fits: np.ndarray | float = 1.0  # by state: how well the reference's type fits it
    samples: list[str] = field(default_factory=list)  # the keys of the densities that the states were fitted on


@holding_tiles()
def add_maps(
    sdata: SpatialData,
    fields: Mapping[str, Field],
    reference: Reference | None,
    *,
    method: str | None,
    sharpen: bool | None,
    fit_reference: bool | None,
    maxima_key: str,
    rng: int | np.random.Generator,
    cells: CellOptions | None = None,
) -> None:
    """Add a map of each field, under its key in `fields`, with one set of signatures."""
    for key, one in fields.items():
        claim(sdata, output_names(key), _STEP, one.points)
    opened = [one.open(sdata) for one in fields.values()]
    slides, first, seed = [tiles for _, tiles in opened], next(iter(fields.values())), as_seed(rng)
    genes, method = _genes_of(slides), _valid_method(method, reference, sharpen)
    sharpen, fit_reference = method == "likelihood" and sharpen is not False, fit_reference is not False
    params = {
        "method": method,
        "sharpen": sharpen,
        "fit_reference": fit_reference,
        "maxima_key": maxima_key,
        "rng": seed,
    }

    with transaction(sdata):
        if method == "correlation":
            if reference is not None and lookup(sdata, maxima_key) is None:
                add_maxima(sdata, {maxima_key: first}, maxima_key, rng=seed)
            found = _normalized_signatures(sdata, maxima_key, reference, list(fields.values()), seed)
        elif reference is None:
            found = _curated_signatures(Clusters.find(sdata, maxima_key))
        else:
            found = _guided_signatures(sdata, reference, list(fields.values()), genes, fit_reference, seed, cells)
        for (key, one), (slide, tiles) in zip(fields.items(), opened, strict=True):
            inputs = {one.key: one.record.fingerprint, **found.inputs}
            described = {**params, "guided": reference is not None, "bandwidth": one.bandwidth}
            record = Record(_STEP, described, one.points, inputs, densities=[one.record], model=dict(found.model))
            record.contents = {} if reference is None else {"signatures": reference.fingerprint}
            states = found.states and found.states.of_sample(
                found.samples.index(one.key) if one.key in found.samples else 0
            )
            labels, scores = _classify(tiles, one, found, states, sharpen)
            store_type_map(sdata, key, record, Raster(one.grid, labels), scores, slide.frame, found.legend, states)
            refresh_columns(sdata, key)


def _valid_method(method: str | None, reference: Reference | None, sharpen: bool | None) -> str:
    scaled = reference is not None and reference.scaled
    if scaled and method == "likelihood":
        raise ValueError("The signatures have negative values, so they are not counts. Use `method='correlation'`.")
    method = method or ("correlation" if scaled else "likelihood")
    if sharpen and method == "correlation":
        raise ValueError("Only a likelihood map can be sharpened. Leave out `sharpen`.")
    if reference is not None and len(reference.names) > _MOST_TYPES:
        raise ValueError(
            f"The signatures have {len(reference.names):,} types, past the limit of {_MOST_TYPES:,}. "
            "If the rows are single cells, pass an AnnData and name its type column in `groupby`."
        )
    return method


def _normalized_signatures(
    sdata: SpatialData, maxima_key: str, reference: Reference | None, fields: list[Field], seed: int
) -> _Signatures:
    maxima = find(sdata, maxima_key, "pp.local_maxima")
    if {one.bandwidth for one in fields} != {one.bandwidth for one in fields_of(maxima)}:
        raise ValueError(f"{maxima_key!r} was sampled under another kernel. Run `pp.local_maxima` on this density.")
    if reference is not None and "normalize" not in maxima.stages:
        normalize(sdata, maxima_key=maxima_key, rng=seed)
        maxima = find(sdata, maxima_key, "pp.local_maxima")
    model_genes = list(maxima.table.var_names)
    if reference is None:
        clusters = Clusters.find(sdata, maxima_key)
        frame = clusters.signatures(clusters.groups(), normalized=True)
        found = _Signatures(
            Legend(list(frame.index), model_genes, frame.to_numpy(), clusters.colors()), {maxima.key: maxima.latest}
        )
    else:
        if [model_genes[i] for i in reference.positions if i < len(model_genes)] != reference.genes:
            raise ValueError(
                f"{maxima_key!r} has other genes than this density. Run `pp.local_maxima` on this density."
            )
        profiles = reference.normalized(Normalization.from_dict(maxima.model["normalization"]), maxima.table.X)
        inputs = {maxima.key: maxima.stages["normalize"]["fingerprint"]}
        found = _Signatures(Legend(reference.names, reference.genes, profiles), inputs)
    found.model = {
        "normalization": maxima.model["normalization"],
        "genes": np.array(model_genes, object),
        "threshold": maxima.params["total_threshold"],
    }
    return found


def _curated_signatures(clusters: Clusters) -> _Signatures:
    curated, maxima = CuratedStates.of(clusters), clusters.result
    legend = Legend(curated.names, list(clusters.table.var_names), curated.profiles, clusters.colors())
    samples = [density.key for density in maxima.densities]
    return _Signatures(legend, {maxima.key: maxima.latest}, {}, curated.typed, 1.0, samples)


def _guided_signatures(
    sdata: SpatialData,
    reference: Reference,
    fields: list[Field],
    genes: list[str],
    fit: bool,
    seed: int,
    cells: CellOptions | None,
) -> _Signatures:
    if fit:
        units, used = sample_units(sdata, fields, genes, cells, SAMPLE_SHARE), ~are_mitochondrial(reference.genes)
        guided = guide(units, genes, reference.profiles[:, used], reference.positions[used], seed)
    else:
        slides = [one.open(sdata)[1] for one in fields]
        totals = [np.append(tiles.gene_totals, 0)[positions_in(tiles.genes, genes)] for tiles in slides]
        guided = as_given(reference.profiles, reference.positions, np.array(totals))
    states, n_known = guided.model, len(reference.names)
    profiles = states.by_type(states.profiles, guided.types, len(guided.fit))
    unknown = pd.Series([f"unknown ({markers})" for markers in marker_texts(profiles, genes)[n_known:]], dtype=object)
    unknown += unknown.groupby(unknown).cumcount().map(lambda repeats: f" {repeats + 1}" if repeats else "")
    if len(unknown):
        logger.info(f"{_STEP}: the reference lacks these types: {'; '.join(unknown)}")
    in_reference = np.arange(len(profiles)) < n_known
    if poor := [name for name, fit in zip(reference.names, guided.fit, strict=False) if fit < LEAST_FIT]:
        logger.info(f"{_STEP}: {listed(poor)} fit their cells poorly, and so have low scores")
    obs = {"in_reference": in_reference, "fit": guided.fit}
    fits = np.where(in_reference, np.nan_to_num(guided.fit, nan=1), 1)[guided.types]
    legend, model = (
        Legend([*reference.names, *unknown], genes, profiles, obs=obs),
        {"efficiencies": guided.efficiencies},
    )
    return _Signatures(legend, {}, model, Typed.of(states, guided.types), fits, [one.key for one in fields])


def _classify(
    tiles: Tiles, field: Field, found: _Signatures, states: Typed | None, sharpen: bool
) -> tuple[np.ndarray, np.ndarray]:
    """States or, by correlation, types; and their scores."""
    place, legend, model = (tiles, field.grid, field.bandwidth), found.legend, found.model
    if states is not None:
        noise = states.model.drift, states.model.dispersion
        signatures = Signatures(legend.genes, states.model.ratios[0], states.types, found.fits, *noise)
        return likelihood_map(*place, signatures, sharpen=sharpen, dtype=label_dtype(len(states.types)))
    return correlation_map(
        *place,
        Normalization.from_dict(model["normalization"]),
        legend.profiles,
        shared=positions_in(model["genes"], legend.genes),
        genes=positions_in(model["genes"], tiles.genes),
        threshold=model["threshold"],
        dtype=label_dtype(len(legend.names)),
    )


@contextmanager
def curating(clusters: Clusters) -> Iterator[None]:
    """Around a change of the types, all or nothing. Their de novo maps take the new names, or else are made again."""
    sdata, maxima = clusters.sdata, clusters.result
    fingerprint, grouping, old_names = maxima.latest, clusters.grouping, clusters.groups().categories
    alike: dict[str, tuple[dict, dict]] = {}
    domains = [one for one in results(sdata) if one.step == "tl.domains" and one.params["flavor"] != "paper"]
    before = {one.key: _states_under(sdata, one) for one in domains if not staleness(sdata, one, read=False)}
    with transaction(sdata):
        yield
        for record in results(sdata):
            params = record.params
            if record.step != _STEP or params["guided"] or params["maxima_key"] != maxima.key:
                continue
            if clusters.grouping == grouping and record.inputs[maxima.key] == fingerprint:
                record.inputs[maxima.key] = maxima.latest
                record.table.uns["spotfield"] = record.to_uns()
                names = dict(zip(old_names, clusters.groups().categories, strict=True))
                rename_map(sdata, record, "cell_type", names, clusters.colors())
            else:
                options = {name: params[name] for name in ("method", "sharpen", "fit_reference", "rng")}
                fields = alike.setdefault(repr(options), (options, {}))[1]
                fields[record.key] = find_field(sdata, fields_of(record)[0].key)
        for options, fields in alike.values():
            add_maps(sdata, fields, None, maxima_key=maxima.key, **options)
        # Domains are found from the states, so they hold for as long as the same ones have a type.
        for record in (one for one in results(sdata) if before.get(one.key) and one.key in sdata.labels):
            if staleness(sdata, record, read=False) and before[record.key] == _states_under(sdata, record):
                follow_types(sdata, record)


def _states_under(sdata: SpatialData, domains: Record) -> list | None:
    """What tells the states of each map that some domains were found on, and which of them have a type."""
    models = [source.model if (source := lookup(sdata, key)) else {} for key in domains.inputs]
    if is_cropped(sdata, domains) or not all("tissue" in model for model in models):
        return None
    return [(model["tissue"]["sizes"].tolist(), (model["state_types"] >= 0).tolist()) for model in models]
