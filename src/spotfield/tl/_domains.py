"""Tissue domains and their curation."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.domains.partition import DomainOptions, find_domains, renumber
from spotfield._core.runtime.checks import as_seed, check_choice, check_correlation, check_positive
from spotfield._elements.maps.class_maps import label_dtype, read_class_map
from spotfield._elements.maps.class_pixels import class_names, derived_record, provenance, read_classes, spacing
from spotfield._elements.maps.domain_maps import as_found, count_types, read_states, store_domains, types_of
from spotfield._elements.maps.edits import Edits, Merges, Name, as_names
from spotfield._elements.store.changes import transaction
from spotfield._elements.store.fingerprints import fingerprint_of
from spotfield._elements.store.freshness import is_cropped, sources_of
from spotfield._elements.store.keys import claim
from spotfield._elements.store.lookup import lookup, results
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import find
from spotfield._settings import logger
from spotfield.tl._label import refresh_columns

_STEP = "tl.domains"
_MAX_DOMAINS = 200
_MAX_BINS = 20_000_000


def domains(
    sdata: SpatialData,
    *,
    labels_key: str | Sequence[str] = "cell_types",
    radius: float | None = None,
    step: float | None = None,
    n_domains: int | None = None,
    flavor: Literal["refined", "paper"] = "refined",
    merge_above: float | None = None,
    merge_touching_above: float | None = None,
    cells_only: bool | None = None,
    pixel_size: float | None = None,
    key_added: str | Sequence[str] = "domains",
    rng: int | np.random.Generator = 0,
) -> None:
    """Divide the tissue into domains, each with its own mix of cell types.

    Parameters
    ----------
    sdata
        An object with a cell-type map: ours, or any labels with a table that has the ``obs`` columns ``label`` and
        ``cell_type``.
    labels_key
        The map, in 2D or 3D. With a list, all maps share one set of domains.
    radius
        The radius of a window in µm, by default 100. Lower it for finer domains.
    step
        The distance between windows in µm, rounded to whole pixels. By default a fifth of `radius`, and never under
        a tenth; in the paper's flavor, 10.
    n_domains
        The number of domains, at most 200. By default it is chosen from the data; the paper's flavor starts from 15
        and merges similar ones.
    flavor
        ``"refined"`` fits a Potts model whose windows follow the layers. ``"paper"`` clusters the proportions of
        types in circular or spherical windows by Ward linkage.
    merge_above
        Afterwards merge domains whose compositions correlate above this. The paper's flavor takes 0.8 unless
        `n_domains` is given; 1 turns it off.
    merge_touching_above
        Then do the same for domains that touch. The paper's flavor takes 0.6 unless `n_domains` is given.
    cells_only
        Label only pixels that have a cell type, and not the tissue between them. By default only the paper's
        flavor does.
    pixel_size
        The side in µm of a pixel of your own map. By default its coordinate system is taken to be in µm.
    key_added
        The name of the result, or one for each map. With several maps it is by default ``{map}_domains``.
    rng
        Seed or generator.

    Returns
    -------
    Adds the labels ``domains``, numbered from the largest and 0 outside the tissue, and ``domains_table`` with a row
    for each domain: ``X`` holds the share of each cell type, and ``obs`` has ``label``, ``domain``,
    ``suggested_name`` (its main types), ``area`` and ``cell_area`` (µm², or µm³ in 3D).

    Examples
    --------
    >>> sf.tl.domains(sdata)
    >>> sf.tl.domains(sdata, n_domains=6, radius=50, key_added="layers")
    """
    options = _options(flavor, radius, step, n_domains, merge_above, merge_touching_above, cells_only)
    sources, keys = as_names(labels_key), as_names(key_added)
    if len(sources) > 1 and key_added == "domains":
        keys = [f"{source.removesuffix('_cell_types')}_domains" for source in sources]
    if not sources or not len(sources) == len(keys) == len(set(keys)):
        raise ValueError("`key_added` needs one distinct name for each map in `labels_key`.")
    maps = [read_class_map(sdata, source, pixel_size=pixel_size) for source in sources]
    points = [one.result.points if one.result else [] for one in maps]
    for class_map, key, own_points in zip(maps, keys, points, strict=True):
        claim(sdata, [key, f"{key}_table"], _STEP, own_points)
        _check_same_slide(sdata, key, class_map.key)
        sizes = spacing(class_map)
        if np.prod(np.multiply(class_map.grid.shape, sizes) / np.maximum(sizes, options.step)) > _MAX_BINS:
            raise ValueError(
                f"A step of {options.step:g} µm gives more than {_MAX_BINS:,} windows on {class_map.key!r}. "
                "Choose a larger `step` and `radius`, or check `pixel_size`."
            )
        if class_map.result is None:
            logger.info(f"{_STEP}: taking a pixel of {class_map.key!r} to be {class_map.grid.pixel_size:.4g} µm")

    types, seed = class_names(*maps), as_seed(rng)
    classes = [read_classes(one, types).data for one in maps]
    for source, array in zip(sources, classes, strict=True):
        if not array.any():
            raise ValueError(f"No pixel of {source!r} has a cell type. Map the cell types with lower thresholds.")
    of_classes = np.eye(len(types) + 1, dtype=np.int64)
    if flavor != "paper" and (states := read_states(sdata, maps, types)):
        classes, of_classes = states[0], of_classes[states[1]]
    painted, pixels = find_domains(classes, [spacing(one) for one in maps], len(of_classes) - 1, options, seed)
    pixels = pixels @ of_classes
    names = [str(number + 1) for number in range(pixels.shape[1])]
    if n_domains and len(names) < n_domains:
        logger.info(f"{_STEP}: only {len(names)} of the {n_domains} domains differ enough to be kept apart")
    with transaction(sdata):
        for class_map, key, labels, counts in zip(maps, keys, painted, pixels, strict=True):
            params = {"labels_key": class_map.key, **asdict(options), "rng": seed}
            record = derived_record(sdata, _STEP, params, class_map)
            record.inputs = provenance(*maps)
            record.model = {"found_pixels": counts, "found_in": fingerprint_of(keys, pixels)}
            store_domains(sdata, key, record, labels, class_map, names=names, types=types, pixels=counts)
            refresh_columns(sdata, key)


def curate_domains(
    sdata: SpatialData,
    *,
    domains_key: str = "domains",
    merge: Merges | None = None,
    drop: Name | Sequence[Name] | None = None,
    rename: Mapping[Name, str] | None = None,
    reset: bool = False,
) -> None:
    """Merge, drop and rename domains.

    Calls add up. A name means the domain that has it now or, if there is none, the domain as found. The edits of one
    call apply in the order of the parameters. Maps that share their domains are all changed alike.

    Parameters
    ----------
    sdata
        An object with domains from :func:`~spotfield.tl.domains`.
    domains_key
        The map of domains.
    merge
        Lists of names to join, each under its first name, or a dict from a new name to the names that it joins.
    drop
        Names whose pixels become background.
    rename
        New names by old name. Domains that end with the same name are one domain.
    reset
        Start again from the domains as found.

    Returns
    -------
    Replaces the labels ``domains`` and ``domains_table``. Labels again run from 1 with no gaps, so look a domain up
    by its name in ``obs["domain"]``.

    Examples
    --------
    >>> sf.tl.curate_domains(sdata, merge={"Pia": ["5", "7"]}, drop="8", rename={"1": "Layer 4"})
    >>> sf.tl.curate_domains(sdata, reset=True)
    """
    edits, model = Edits.parse(merge, drop, rename), find(sdata, domains_key, _STEP).model
    found = _names_as_found(model)
    edited = edits.apply(found if reset else _curated_names(model), found, "domain")
    if pd.isna(edited).all():
        raise ValueError("That would drop every domain. Keep at least one.")
    with transaction(sdata):
        for record in [one for one in results(sdata) if one.model.get("found_in") == model["found_in"]]:
            _store_curated(sdata, record, edited, types_of(sdata, record), is_cropped(sdata, record))


def follow_types(sdata: SpatialData, record: Record) -> None:
    """Keep domains whose maps have other types of the same states, and count their types again."""
    maps = {key: read_class_map(sdata, key) for key in record.inputs}
    anew = derived_record(sdata, _STEP, record.params, maps[record.params["labels_key"]])
    record.inputs, record.sources, record.legends = provenance(*maps.values()), anew.sources, anew.legends
    record.table.uns["spotfield"] = record.to_uns()
    _store_curated(sdata, record, _curated_names(record.model), class_names(*maps.values()), True)


def _names_as_found(model: dict) -> pd.Categorical:
    return pd.Categorical([str(number + 1) for number in range(len(model["found_pixels"]))])


def _curated_names(model: dict) -> pd.Categorical:
    return pd.Categorical([str(name) or None for name in model.get("curated_names", _names_as_found(model))])


def _store_curated(sdata: SpatialData, record: Record, edited: Any, types: list[str], recount: bool) -> None:
    """`edited` has a name, or none, for each domain as found."""
    codes, names = pd.factorize(edited)
    class_map = read_class_map(sdata, record.key, "domain")
    found_labels = as_found(class_map, record.model)
    if recount:
        record.model["found_pixels"] = count_types(sdata, class_map, found_labels, len(codes), types)
        record.sources = sources_of(sdata, [record.params["labels_key"]])
    record.model["curated_names"] = np.array([names[code] if code >= 0 else "" for code in codes])
    labels = renumber(found_labels, np.append(0, codes + 1).astype(label_dtype(len(names))))
    pixels = (codes == np.arange(len(names))[:, None]) @ record.model["found_pixels"]
    store_domains(sdata, record.key, record, labels, class_map, names=list(names), types=types, pixels=pixels)
    refresh_columns(sdata, record.key)


def _check_same_slide(sdata: SpatialData, key: str, labels_key: str) -> None:
    """A user's own maps have no points by which to tell one sample from another."""

    def origin(name: str) -> str:
        result = lookup(sdata, name)
        derived = result is not None and result.step in (_STEP, "tl.filter_map")
        return origin(result.params["labels_key"]) if result and derived else name

    old = lookup(sdata, key)
    if old is not None and not old.points and origin(key) in sdata.labels and origin(key) != origin(labels_key):
        raise ValueError(
            f"{key!r} holds the domains of {origin(key)!r}. Give those of {labels_key!r} their own name with "
            "`key_added`, or list both maps in `labels_key`."
        )


def _options(
    flavor: Literal["refined", "paper"],
    radius: float | None,
    step: float | None,
    n_domains: int | None,
    merge_above: float | None,
    merge_touching_above: float | None,
    cells_only: bool | None,
) -> DomainOptions:
    check_choice("flavor", flavor, ("refined", "paper"))
    check_positive(radius=radius, step=step)
    if n_domains is not None and not (isinstance(n_domains, Integral) and 1 <= n_domains <= _MAX_DOMAINS):
        raise ValueError(f"`n_domains` must be a whole number from 1 to {_MAX_DOMAINS}, not {n_domains!r}.")
    check_correlation(merge_above=merge_above, merge_touching_above=merge_touching_above)
    radius, paper = float(radius or 100), flavor == "paper"
    if paper and n_domains is None:
        merge_above = 0.8 if merge_above is None else merge_above
        merge_touching_above = 0.6 if merge_touching_above is None else merge_touching_above
    # The refined flavor interpolates its borders, so a finer step would only cost time.
    step = float(step or min(10, radius)) if paper else max(step or radius / 5, radius / 10)
    if step > 2 * radius:
        raise ValueError(
            f"Windows of radius {radius:g} µm at steps of {step:g} µm leave gaps. Choose a smaller `step`."
        )
    cells_only = paper if cells_only is None else bool(cells_only)
    return DomainOptions(flavor, radius, step, n_domains, merge_above, merge_touching_above, cells_only)
