"""States too rare or faint for the graph, found by genes that come together where no state expects them."""

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.signatures.counting import depths, totals_by_gene, without_gaps
from spotfield._core.signatures.labelling import likeliest
from spotfield._core.signatures.pruning import LEAST_CELLS, LEAST_DRIFTS, nearest_mixture
from spotfield._core.vectors.groups import label_sums

_SURPRISE = 2.0  # nats by which a gene's count exceeds what the unit's state expects, in the units that it picks
_LEAST_UNITS = 20
_PARTNER_Z = 5.0  # past what 100,000 pairs of genes reach by chance; further markers need half of it
_PARTNER_FOLD = 3.0  # fields of view and gradients move many genes, but less than this
_MEMBER = 3.0  # nats of evidence from the markers that move a unit to the new state
_ROUNDS = 1
_MOST_LEADS = 500  # bounds the cost on large panels: the genes that pick most units are tried


def _marker_sets(
    counts: sparse.csr_matrix, picked: sparse.csr_matrix, profiles: np.ndarray
) -> list[tuple[int, np.ndarray]]:
    """Genes whose units are rich in other genes too, beyond any mixture of states, with those genes. Surest first."""
    n_picked, overall, found = np.diff(picked.indptr), profiles.mean(axis=0), []
    leads = np.argsort(-n_picked, kind="stable")[: min(_MOST_LEADS, np.count_nonzero(n_picked >= _LEAST_UNITS))]
    for gene, seen in zip(leads, (picked[leads] @ counts).toarray(), strict=True):
        others, total = np.arange(len(overall)) != gene, seen.sum()
        fitted = (
            nearest_mixture(seen * others / total, profiles * others, 0.1 * overall + 1 / total)[0] @ profiles * total
        )
        z = 2 * (np.sqrt(seen + 3 / 8) - np.sqrt(fitted + 3 / 8)) * (others & (seen > _PARTNER_FOLD * fitted))
        if z.max() > _PARTNER_Z:
            found.append((-z.max(), gene, np.flatnonzero((z > _PARTNER_Z / 2) | ~others)))
    return [one[1:] for one in sorted(found, key=lambda one: one[0])]


def add_rare_states(
    counts: sparse.csr_matrix, labels: np.ndarray, touching: sparse.csr_matrix, drift: float
) -> np.ndarray:
    """Labels with a state for each set of markers. One gene picks units and the others judge, so noise finds none."""
    pooled, totals, by_gene = label_sums(counts, labels), depths(counts), counts.T.tocsr()
    overall = frequencies(pooled.sum(axis=0) + 0.5)
    profiles = frequencies(frequencies(pooled) + 0.02 * overall)
    units, genes, seen = by_gene.indices, np.repeat(np.arange(len(overall)), np.diff(by_gene.indptr)), by_gene.data
    expected, picked = totals[units] * profiles[labels[units], genes], by_gene.copy()
    picked.data[:] = (seen > expected) & (seen * (np.log(seen / expected) - 1) + expected > _SURPRISE)
    picked.eliminate_zeros()

    result, used = labels.copy(), np.zeros(len(overall), bool)
    for gene, markers in _marker_sets(counts, picked, profiles):
        if used[gene] or used[markers].mean() >= 0.5:
            continue
        used[markers], members = True, picked[gene].indices
        have, usual = by_gene[markers].toarray().T, totals[:, None] * profiles[:, markers][labels]
        for _ in range(3):
            extra = np.outer(
                totals, np.maximum((have[members] - usual[members]).sum(axis=0), 0) / max(totals[members].sum(), 1)
            )
            members = np.flatnonzero(
                ((have * np.log1p(extra / usual) - extra).sum(axis=1) > _MEMBER) & (result == labels)
            )
        if len(members) >= _LEAST_UNITS and (1 / (1 + depths(touching[members][:, members]))).sum() >= LEAST_CELLS:
            own, known = (
                frequencies(totals_by_gene(counts[members])),
                frequencies(label_sums(counts, result)),
            )
            mixture, precision = nearest_mixture(own, known, 0.1 * overall + 1 / totals[members].sum())
            if ((own - mixture @ known) ** 2 * precision)[markers].sum() > LEAST_DRIFTS * drift:
                result[members] = result.max() + 1
    for _ in range(_ROUNDS):  # the new states take their further units; those that the markers chose stay
        result = np.where(result >= len(pooled), result, likeliest(counts, result))
    return without_gaps(result)
