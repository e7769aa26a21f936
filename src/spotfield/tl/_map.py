"""The cell-type map."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from spatialdata import SpatialData

from spotfield._core.geometry.grid import Raster, count_labels
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.arrays import positions_in
from spotfield._core.runtime.checks import as_seed, check_choice, listed
from spotfield._core.signatures.learning import Learner, Signatures
from spotfield._core.signatures.reference import as_ratios, find_unknown, fitted_ratios
from spotfield._core.signatures.training_sample import learning_size, sample_patches
from spotfield._core.type_map.correlation import correlation_map
from spotfield._core.type_map.likelihood import likelihood_map
from spotfield._core.type_map.refinement import refine_signatures
from spotfield._core.vectors.normalization import Normalization
from spotfield._elements.maps.class_maps import label_dtype, store_class_map
from spotfield._elements.maps.clusters import Clusters
from spotfield._elements.maps.fields import Field, fields_of, find_field
from spotfield._elements.points.slide import holding_tiles
from spotfield._elements.references.matching import Reference, match_reference
from spotfield._elements.store.changes import transaction
from spotfield._elements.store.keys import claim
from spotfield._elements.store.lookup import lookup, results
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import find
from spotfield._settings import logger
from spotfield.pp._maxima import add_maxima
from spotfield.pp._normalize import normalize

_STEP = "tl.map_cell_types"
_MOST_TYPES = 2_000


def map_cell_types(
    sdata: SpatialData,
    *,
    signatures: pd.DataFrame | AnnData | None = None,
    groupby: str | None = None,
    method: Literal["likelihood", "correlation"] | None = None,
    sharpen: bool | None = None,
    fit_reference: bool = True,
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
        Mean or scaled profiles as a DataFrame of types by genes, either way round, or cells as an AnnData.
    groupby
        The ``obs`` column of `signatures` that holds the types.
    method
        ``"likelihood"`` takes the type under which the molecules nearby are likeliest. ``"correlation"``, the paper's,
        takes the signature that correlates best with the normalised vector; for a guided map it adds and normalises
        the maxima if they are missing. The default is the likelihood unless the signatures have negative values.
    sharpen
        Refine the edges between cells of a likelihood map. On by default; False is one pass, which is faster.
    fit_reference
        For a guided likelihood map, fit an efficiency for each gene, and leave out types that the reference lacks.
    density_key
        The density image. By default ``"density"``, or de novo the one that the maxima came from.
    maxima_key
        The maxima.
    key_added
        The name of the labels.
    rng
        The seed for the sample of molecules that signatures are fitted on.

    Returns
    -------
    Adds the labels ``cell_types``, with 0 for background; the image ``cell_types_score``, the probability that a label
    is right or else its correlation; and the table ``cell_types_table``, a row a type, with the signatures in ``X``
    and ``label``, ``cell_type`` and ``n_pixels`` in ``obs``.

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
    add_maps(sdata, {key_added: find_field(sdata, density_key or "density")}, signatures, groupby, **options)


@dataclass
class _Signatures:
    names: list[str]
    genes: list[str]
    profiles: np.ndarray  # as stored: gene frequencies, or normalised values
    inputs: dict[str, str] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)


@holding_tiles()
def add_maps(
    sdata: SpatialData,
    fields: Mapping[str, Field],
    signatures: pd.DataFrame | AnnData | None,
    groupby: str | None,
    *,
    method: str | None,
    sharpen: bool | None,
    fit_reference: bool,
    maxima_key: str,
    rng: int | np.random.Generator,
) -> None:
    """Add a map of each field, under its key in `fields`, with one set of signatures."""
    check_choice("method", method, (None, "likelihood", "correlation"))
    for key, one in fields.items():
        claim(sdata, [key, f"{key}_score", f"{key}_table"], _STEP, one.points)
    opened = [one.open(sdata) for one in fields.values()]
    slides, first, seed = [tiles for _, tiles in opened], next(iter(fields.values())), as_seed(rng)
    genes = list(dict.fromkeys(gene for tiles in slides for gene in tiles.genes))
    reference = None if signatures is None else match_reference(signatures, groupby, genes)
    method = _valid_method(method, reference, sharpen)
    sharpen = method == "likelihood" and sharpen is not False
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
            found = _refined_signatures(sdata, Clusters.find(sdata, maxima_key), seed)
        else:
            found = _fitted_signatures(reference, slides, first.bandwidth, fit_reference, seed)
        for (key, one), (slide, tiles) in zip(fields.items(), opened, strict=True):
            labels, scores = _classify(tiles, one, found, sharpen)
            inputs = {one.key: one.record.fingerprint, **found.inputs}
            contents = {} if reference is None else {"signatures": reference.fingerprint}
            described = {**params, "guided": reference is not None, "bandwidth": one.bandwidth}
            store_class_map(
                sdata,
                key,
                Record(
                    _STEP, described, one.points, inputs, contents=contents, densities=[one.record], model=found.model
                ),
                Raster(one.grid, labels),
                slide.frame,
                names=found.names,
                column="cell_type",
                X=found.profiles.astype(np.float32),
                var_names=found.genes,
                obs={"n_pixels": count_labels(labels, len(found.names))[1:]},
                score=scores,
                content=found.profiles,
            )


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
        found = _Signatures(list(frame.index), model_genes, frame.to_numpy(), {maxima.key: maxima.latest})
    else:
        if [model_genes[i] for i in reference.positions if i < len(model_genes)] != reference.genes:
            raise ValueError(
                f"{maxima_key!r} has other genes than this density. Run `pp.local_maxima` on this density."
            )
        profiles = reference.normalized(Normalization.from_dict(maxima.model["normalization"]), maxima.table.X)
        inputs = {maxima.key: maxima.stages["normalize"]["fingerprint"]}
        found = _Signatures(reference.names, reference.genes, profiles, inputs)
    found.model = {
        "normalization": maxima.model["normalization"],
        "genes": np.array(model_genes, object),
        "threshold": maxima.params["total_threshold"],
    }
    return found


def _refined_signatures(sdata: SpatialData, clusters: Clusters, seed: int) -> _Signatures:
    groups, fields = clusters.groups(), fields_of(clusters.result)
    means, members = clusters.signatures(groups, normalized=False), clusters.members(groups)
    counts = (means.to_numpy() * np.bincount(members + 1, minlength=len(means) + 1)[1:, None]).astype(np.float32)
    slides, genes = [(one.open(sdata)[1], one.grid) for one in fields], list(means.columns)
    signatures, profiles = refine_signatures(slides, genes, counts, fields[0].bandwidth, seed)
    inputs = {clusters.result.key: clusters.result.latest}
    return _Signatures(list(means.index), genes, profiles, inputs, signatures._asdict())


def _fitted_signatures(
    reference: Reference, slides: list[Tiles], bandwidth: float, fit: bool, seed: int
) -> _Signatures:
    # On a small panel the sample must also show how cells of one type differ.
    n_molecules = 200_000 if len(reference.genes) < 100 else learning_size(len(reference.genes)) // 20 + 20_000
    learner = Learner(sample_patches(slides, reference.genes, bandwidth, n_molecules, seed))
    if fit:
        ratios, efficiencies = fitted_ratios(learner, reference.profiles)
        if len(unknown := find_unknown(learner, ratios)):
            logger.info(f"{_STEP}: some cells match none of the reference's types, and stay unlabelled")
        model = {"ratios": np.vstack([ratios, unknown]), "efficiencies": efficiencies}
    else:
        model = {"ratios": (ratios := as_ratios(learner, reference.profiles))}
    model["weights"] = learner.weights
    return _Signatures(reference.names, reference.genes, learner.frequencies(ratios), model=model)


def _classify(tiles: Tiles, field: Field, found: _Signatures, sharpen: bool) -> tuple[np.ndarray, np.ndarray]:
    place, dtype, model = (tiles, field.grid, field.bandwidth), label_dtype(len(found.names)), found.model
    if "ratios" in model:
        signatures = Signatures(model["ratios"], model["weights"])
        return likelihood_map(*place, signatures, found.genes, len(found.names), sharpen=sharpen, dtype=dtype)
    return correlation_map(
        *place,
        Normalization.from_dict(model["normalization"]),
        found.profiles,
        shared=positions_in(model["genes"], found.genes),
        genes=positions_in(model["genes"], tiles.genes),
        threshold=model["threshold"],
        dtype=dtype,
    )


def remap(sdata: SpatialData, maxima_key: str) -> None:
    """Make the de novo maps of some maxima again, after their types were curated or named."""
    maxima = find(sdata, maxima_key, "pp.local_maxima")
    alike: dict[str, tuple[dict, dict]] = {}
    for result in results(sdata):
        params = result.params
        if result.step == _STEP and not params["guided"] and params["maxima_key"] == maxima.key:
            options = {name: params[name] for name in ("method", "sharpen", "fit_reference", "rng")}
            alike.setdefault(repr(options), (options, {}))[1][result.key] = find_field(sdata, fields_of(result)[0].key)
    for options, fields in alike.values():
        add_maps(sdata, fields, None, None, maxima_key=maxima.key, **options)
