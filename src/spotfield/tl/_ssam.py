"""The whole of SSAM in one call."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from spatialdata import SpatialData

from spotfield._core.field.bandwidth import choose_bandwidth, choose_pixel_size
from spotfield._core.field.lazy_field import field_bytes
from spotfield._core.molecules.panels import shared_panel
from spotfield._core.runtime.checks import as_seed, check_choice, check_count, check_positive
from spotfield._elements.maps.type_maps import output_names
from spotfield._elements.points.derived import reading_bins, split_by_column
from spotfield._elements.points.slide import Slide, holding_tiles
from spotfield._elements.points.thickness import check_flat
from spotfield._elements.references.matching import References
from spotfield._elements.store.changes import transaction
from spotfield._elements.store.keys import claim
from spotfield._settings import logger
from spotfield.pp._field import add_field, add_vector_field, claim_density
from spotfield.pp._maxima import add_maxima
from spotfield.pp._normalize import normalize
from spotfield.tl._cluster import add_clusters, cluster
from spotfield.tl._domains import domains
from spotfield.tl._map import add_maps, checked_reference
from spotfield.tl._units import CellOptions

_PAPER_BANDWIDTH = 2.5
# The paper's 0.15 is in python-louvain's convention of the time, the inverse of everyone else's.
_PAPER_RESOLUTION = 1 / 0.15
_LARGEST_FIELD_ADDED = 4e9
_MAKERS = {
    **dict.fromkeys(output_names("cell_types"), "tl.map_cell_types"),
    **dict.fromkeys(("domains", "domains_table"), "tl.domains"),
}


@reading_bins
def ssam(
    sdata: SpatialData,
    *,
    signatures: References | None = None,
    groupby: str | None = None,
    flavor: Literal["refined", "paper"] = "refined",
    samples: Mapping[str, str | Sequence[str]] | str | None = None,
    points_key: str | Sequence[str] | None = None,
    cells_key: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
    cell_column: str | None = None,
    bandwidth: float | None = None,
    pixel_size: float | None = None,
    ndim: int | None = None,
    microns_per_unit: float | Sequence[float] | None = None,
    genes: Sequence[str] | None = None,
    mask_key: str | None = None,
    min_neighbor_density: float | None = None,
    n_types: int | None = None,
    min_bits: float | None = None,
    resolution: float | None = None,
    fit_reference: bool | None = None,
    sharpen: bool | None = None,
    radius: float | None = None,
    step: float | None = None,
    n_domains: int | None = None,
    key_added: str | None = None,
    rng: int | np.random.Generator = 0,
) -> None:
    """Find cell types and tissue domains without segmentation.

    Runs :func:`~spotfield.pp.vector_field`, :func:`~spotfield.pp.local_maxima`, :func:`~spotfield.pp.normalize`,
    :func:`~spotfield.tl.cluster` (de novo only), :func:`~spotfield.tl.map_cell_types` and
    :func:`~spotfield.tl.domains`. If any of them fails, the object is left as it was.

    Parameters
    ----------
    sdata
        An object with a points element.
    signatures, groupby
        A reference for a guided map, as in :func:`~spotfield.tl.map_cell_types`. Without one, types are found de novo.
    flavor
        ``"paper"`` is the published method with its published defaults. ``"refined"`` is the most accurate.
    samples
        ``{name: points_key}`` for several samples. They share one kernel, normalisation, set of signatures and set of
        domains. Their elements are ``{name}_cell_types`` and so on, and one ``maxima_table`` holds all their maxima.
        If their gene panels differ, the genes that all have are used. The name of a column of the points makes a
        sample of each of its values, with the points ``{name}_transcripts``.
    points_key, bandwidth, pixel_size, ndim, microns_per_unit, genes
        As in :func:`~spotfield.pp.density`.
    cells_key, cell_column
        Your cells, as in :func:`~spotfield.tl.sparcle`; for several samples `cells_key` is a dict by sample. The types
        are then learnt from those cells. Without them, no segmentation is used.
    mask_key, min_neighbor_density
        As in :func:`~spotfield.pp.local_maxima`. De novo types are not learnt from the places that they leave out.
    n_types, min_bits
        De novo, the level of the tree, as in :func:`~spotfield.tl.cluster`.
    resolution
        De novo, cluster with Louvain at this resolution, in scanpy's convention.
    fit_reference, sharpen
        As in :func:`~spotfield.tl.map_cell_types`.
    radius, step, n_domains
        As in :func:`~spotfield.tl.domains`.
    key_added
        A prefix for every element: ``"a"`` gives ``a_cell_types``.
    rng
        The seed.

    Returns
    -------
    Adds ``density``, ``maxima``, ``cell_types``, ``cell_types_states``, ``cell_types_score`` and ``domains`` with
    their tables, and ``vector_field`` if it would take at most 4 GB on disk.

    Examples
    --------
    >>> sf.tl.ssam(sdata)
    >>> sf.tl.ssam(sdata, signatures=reference, key_added="guided")
    """
    if isinstance(samples, str):
        given = dict(locals())
        with transaction(sdata):
            given.update(samples=split_by_column(sdata, points_key, samples), points_key=None)
            return ssam(**given)
    check_choice("flavor", flavor, ("refined", "paper"))
    check_positive(bandwidth=bandwidth, pixel_size=pixel_size, resolution=resolution)
    check_positive(radius=radius, step=step, n_domains=n_domains)
    if samples is not None and (points_key is not None or not isinstance(samples, Mapping) or not samples):
        raise ValueError("Pass `samples` as {name: points_key} with at least one entry, and no `points_key` beside it.")
    check_count(n_types=n_types)
    if signatures is not None and (n_types or min_bits or resolution):
        raise ValueError(
            "`n_types`, `min_bits` and `resolution` are for finding types de novo. Leave out them or `signatures`."
        )
    paper, seed = flavor == "paper", as_seed(rng)
    prefix = f"{key_added.removesuffix('_')}_" if key_added else ""
    parts = {prefix: points_key} if samples is None else {f"{prefix}{name}_": key for name, key in samples.items()}
    cells = None
    if cells_key is not None or cell_column is not None:
        if paper or resolution or fit_reference is False:
            raise ValueError(
                "Cells are evidence only for a model that is fitted. Leave out `cells_key` and `cell_column`."
            )
        if (
            samples is not None
            and cells_key is not None
            and (not isinstance(cells_key, Mapping) or set(cells_key) != set(samples))
        ):
            raise ValueError("With `samples`, pass `cells_key` as {name: cells_key} with the same names.")
        keys = (
            [cells_key[name] for name in samples]
            if samples and isinstance(cells_key, Mapping)
            else [cells_key] * len(parts)
        )
        cells = CellOptions({f"{name}density": key for name, key in zip(parts, keys, strict=True)}, cell_column)
    options: dict[str, Any] = {
        "ndim": 2 if ndim is None else ndim,
        "microns_per_unit": microns_per_unit,
        "genes": genes,
    }
    slides = {name: Slide(sdata, key, **options) for name, key in parts.items()}
    for name, slide in slides.items():
        if ndim is None:
            check_flat(slide)
        claim_density(sdata, f"{name}density", slide)
        for output, maker in _MAKERS.items():
            claim(sdata, [name + output], maker, slide.keys)

    with transaction(sdata), holding_tiles():
        tiles = [slide.tiles() for slide in slides.values()]
        totals = [dict(zip(one.genes, one.gene_totals, strict=True)) for one in tiles]
        if (shared := shared_panel(totals, "tl.ssam")) is not None:
            slides = {name: Slide(sdata, key, **{**options, "genes": shared}) for name, key in parts.items()}
            tiles = [slide.tiles() for slide in slides.values()]
        method = "correlation" if paper else None
        reference = checked_reference(signatures, groupby, tiles, method, sharpen, fit_reference)
        pixel_size = pixel_size or (1.0 if paper else min(map(choose_pixel_size, tiles)))
        if bandwidth is None:
            chosen = round(float(np.median([choose_bandwidth(one) for one in tiles])), 1)
            bandwidth = _PAPER_BANDWIDTH if paper else max(chosen, pixel_size / 2)
            logger.info(f"tl.ssam: the bandwidth is {bandwidth:g} µm")
        fields = {}
        for (name, slide), one in zip(slides.items(), tiles, strict=True):
            fields[name] = field = add_field(sdata, slide, bandwidth, pixel_size, f"{name}density", None)
            if (size := field_bytes(len(one.genes), field.grid)) > _LARGEST_FIELD_ADDED:
                call = f"sf.pp.vector_field(sdata, key_added='{name}vector_field')"
                logger.info(f"tl.ssam: the vector field would be {size / 1e9:,.0f} GB; `{call}` adds it lazily")
                if field.vector_field is not None:  # an earlier, smaller one, which `write` would compute
                    del sdata[field.vector_field]
            elif field.vector_field is None:
                fields[name] = add_vector_field(sdata, field, slide, f"{name}vector_field")

        maxima_key = f"{prefix}maxima"
        by_name = {f"{name}maxima": one for name, one in fields.items()}
        places: dict[str, Any] = {"mask_key": mask_key, "min_neighbor_density": min_neighbor_density}
        only_shown = not paper and resolution is None and not any(places.values())
        add_maxima(
            sdata, by_name, maxima_key, few=only_shown and not (reference and reference.scaled), rng=seed, **places
        )
        normalize(sdata, maxima_key=maxima_key, rng=seed)
        if signatures is None and cells is not None:
            level = {"min_bits": min_bits, "merge_above": None}
            add_clusters(sdata, maxima_key, "mixture", level, n_types, seed, cells)
        elif signatures is None:
            resolution = resolution or (_PAPER_RESOLUTION if paper else None)
            cluster(sdata, maxima_key=maxima_key, n_types=n_types, min_bits=min_bits, resolution=resolution, rng=seed)
        maps = {f"{name}cell_types": one for name, one in fields.items()}
        add_maps(
            sdata,
            maps,
            reference,
            method=method,
            sharpen=sharpen,
            fit_reference=fit_reference,
            maxima_key=maxima_key,
            rng=seed,
            cells=cells,
        )
        domain_keys = [f"{name}domains" for name in fields]
        options = {"flavor": flavor, "radius": radius, "step": step, "n_domains": n_domains, "rng": seed}
        domains(sdata, labels_key=list(maps), key_added=domain_keys, **options)
