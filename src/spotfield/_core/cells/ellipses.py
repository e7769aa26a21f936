"""Cells as ellipses that emit molecules, and the step that refits them one after another."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from spotfield._core.cells.candidates import Pairs, Points
from spotfield._core.cells.cell_mixture import Mixture
from spotfield._core.runtime.kernels import kernel

#: The radial profile is tabulated at this many steps a radius, out to four radii.
STEPS_PER_RADIUS, N_STEPS = 10, 40

# Columns of `Bodies.state`. The centre is relative to the anchor; the RAW moments are the molecules' own.
X, Y, Z, XX, XY, YY, ZZ, TOTAL, AREA, TYPE, RAW_XX, RAW_XY, RAW_YY, N_COLUMNS = range(14)

# A cell's gene frequencies are its own counts plus this many molecules of its type.
_TYPE_MOLECULES = 400.0
_DENSITY_MOLECULES = 2.0
_NEGLIGIBLE = 0.02


class Priors(NamedTuple):
    """What a cell is expected to be before its molecules are seen. Strengths are in molecules."""

    spreads: np.ndarray  #: cells by (xx, xy, yy, zz)
    spread_strength: float
    anchor_strength: float
    density: float


@dataclass
class Bodies:
    """Cells, and for each pair of a cell and a point the rate at which the cell emits that molecule there."""

    starts: np.ndarray
    point: np.ndarray
    distance: np.ndarray  #: by pair: from the cell's segment
    access: np.ndarray  #: by pair: a fixed factor on the rate
    spatial: np.ndarray  #: by pair: the rate, whatever the gene
    rate: np.ndarray
    anchors: np.ndarray  #: cells by (x, y, z)
    counts: sparse.csr_matrix  #: of segmented molecules
    moments: np.ndarray  #: of segmented molecules about the anchor: 1, x, y, z, xx, xy, yy, zz
    type_scores: np.ndarray  #: cells by types, from all but the dangling molecules
    state: np.ndarray
    alive: np.ndarray

    @classmethod
    def of(
        cls, pairs: Pairs, access: np.ndarray, rate: np.ndarray, anchors: np.ndarray, counts: sparse.csr_matrix
    ) -> "Bodies":
        """Cells that have not been fitted yet."""
        n = len(anchors)
        moments, scores, state = np.zeros((n, 8)), np.zeros((n, 1), np.float32), np.zeros((n, N_COLUMNS))
        spatial, alive = rate.copy(), np.ones(n, bool)
        return cls(*pairs, access, spatial, rate, anchors, counts, moments, scores, state, alive)

    def __len__(self) -> int:
        return len(self.anchors)

    @property
    def owner(self) -> np.ndarray:
        """The cell of each pair."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    @property
    def centres(self) -> np.ndarray:
        return self.anchors + self.state[:, : Z + 1]

    def refit(
        self,
        points: Points,
        total: np.ndarray,
        exposure: np.ndarray,
        mixture: Mixture,
        profile: np.ndarray,
        priors: Priors,
    ) -> np.ndarray:
        """Refit each cell to its share of the molecules, and keep `total`, the sum of rates at each point, in step.

        Returns two rows by step of the profile: the molecules there, and those expected if the profile were 1.
        """
        return _refit(
            (self.starts, self.point, self.access, self.spatial, self.rate),
            (points.x, points.y, points.z, points.gene, points.weight, exposure, total),
            (self.counts.indptr, self.counts.indices, self.counts.data, self.moments, self.type_scores),
            (mixture.overall, np.ascontiguousarray(mixture.ratios.T), np.log(mixture.ratios)),
            self.anchors,
            self.state,
            self.alive,
            profile.astype(np.float32),
            np.ascontiguousarray(priors.spreads),
            (*map(float, priors[1:]), points.thickness),
        )

    def drop_faint(self, total: np.ndarray, share: float, near: float) -> None:
        """Forget the pairs of dead cells, and those beyond `near` whose place gives under `share` of the total."""
        pairs = self.point, self.distance, self.access, self.spatial, self.rate
        n = _compact(self.starts, pairs, self.alive, total, share, near)
        self.point, self.distance, self.access, self.spatial, self.rate = (values[:n] for values in pairs)


@kernel
def add_up(point: np.ndarray, rate: np.ndarray, total: np.ndarray) -> None:
    """Add the pairs' rates to their points."""
    for j in range(len(point)):
        total[point[j]] += rate[j]


@kernel
def _compact(starts: np.ndarray, pairs: tuple, alive: np.ndarray, total: np.ndarray, share: float, near: float) -> int:
    point, distance, access, spatial, rate = pairs
    n = 0
    for cell in range(len(alive)):
        first, starts[cell] = starts[cell], n
        if alive[cell]:
            for j in range(first, starts[cell + 1]):
                point[n], distance[n], access[n] = point[j], distance[j], access[j]
                spatial[n], rate[n] = spatial[j], rate[j]
                n += (spatial[j] >= share * total[point[j]]) | (distance[j] < near)
    starts[-1] = n
    return n


@kernel(fastmath=True, error_model="numpy")
def _refit(
    pairs: tuple,
    points: tuple,
    segmented: tuple,
    types: tuple,
    anchors: np.ndarray,
    state: np.ndarray,
    alive: np.ndarray,
    profile: np.ndarray,
    spreads: np.ndarray,
    constants: tuple,
) -> np.ndarray:
    starts, all_point, all_access, all_spatial, all_rate = pairs
    x, y, z, gene, weight, exposure, total = points
    count_starts, count_genes, count_values, moments, type_scores = segmented
    overall, ratios, log_ratios = types
    spread_strength, anchor_strength, usual_density, thickness = constants
    f = np.float32
    longest = 0
    for cell in range(len(alive)):
        longest = max(longest, starts[cell + 1] - starts[cell])
    dx, dy, dz, share = np.empty(longest, f), np.empty(longest, f), np.empty(longest, f), np.empty(longest, f)
    steps, owned = np.empty(longest, f), np.empty(longest + 1, np.uint32)
    own, score = np.zeros(len(overall), f), np.empty(len(ratios), f)
    histogram = np.zeros((2, N_STEPS + 1))

    for cell in range(len(alive)):
        if not alive[cell]:
            continue
        run = slice(starts[cell], starts[cell + 1])
        point, access, spatial, rate = all_point[run], all_access[run], all_spatial[run], all_rate[run]
        ax, ay, az = f(anchors[cell, 0]), f(anchors[cell, 1]), f(anchors[cell, 2])
        n_owned = 0
        for j in range(len(point)):
            i = point[j]
            dx[j], dy[j], dz[j] = x[i] - ax, y[i] - ay, z[i] - az
            part = weight[i] * rate[j] / max(total[i], rate[j], f(1e-20))
            share[j] = part if part > f(_NEGLIGIBLE) else f(0)
            owned[n_owned] = j
            n_owned += part > f(_NEGLIGIBLE)

        # Genes: the cell's own counts, and its two likeliest types.
        for j in range(count_starts[cell], count_starts[cell + 1]):
            own[count_genes[j]] += count_values[j]
        for k in range(len(score)):
            score[k] = type_scores[cell, k]
        for j in owned[:n_owned]:
            part, g = share[j], gene[point[j]]
            own[g] += part
            for k in range(len(score)):
                score[k] += part * log_ratios[g, k]
        first = second = 0
        for k in range(1, len(score)):
            if score[k] > score[first]:
                first, second = k, first
            elif second == first or score[k] > score[second]:
                second = k
        doubt = f(_TYPE_MOLECULES / (1 + np.exp(min(score[first] - score[second], 30.0))))
        belief, first_ratios, second_ratios = f(_TYPE_MOLECULES) - doubt, ratios[first], ratios[second]

        # Shape: the moments of its molecules, shrunk to the prior.
        n = sx = sy = sz = sxx = sxy = syy = szz = f(0)
        for j in range(len(point)):
            n += share[j]
            sx += share[j] * dx[j]
            sy += share[j] * dy[j]
            sz += share[j] * dz[j]
            sxx += share[j] * dx[j] * dx[j]
            sxy += share[j] * dx[j] * dy[j]
            syy += share[j] * dy[j] * dy[j]
            szz += share[j] * dz[j] * dz[j]
        fixed, now = moments[cell], state[cell]
        count = n + fixed[0]
        scale = 1 / max(count, 1e-6)
        mx, my, mz = (sx + fixed[1]) * scale, (sy + fixed[2]) * scale, (sz + fixed[3]) * scale
        now[RAW_XX], now[RAW_YY] = (sxx + fixed[4]) * scale - mx * mx, (syy + fixed[6]) * scale - my * my
        now[RAW_XY] = (sxy + fixed[5]) * scale - mx * my
        pull, trust = anchor_strength / (count + anchor_strength), count / (count + spread_strength)
        xx = trust * (now[RAW_XX] + (pull * mx) ** 2) + (1 - trust) * spreads[cell, 0]
        xy = trust * (now[RAW_XY] + pull * pull * mx * my) + (1 - trust) * spreads[cell, 1]
        yy = trust * (now[RAW_YY] + (pull * my) ** 2) + (1 - trust) * spreads[cell, 2]
        zz = trust * ((szz + fixed[7]) * scale - mz * mz) + (1 - trust) * spreads[cell, 3]
        determinant = max(xx * yy - xy * xy, 1e-4)
        area = 4 * np.pi * np.sqrt(determinant)
        now[X], now[Y], now[Z] = (1 - pull) * mx, (1 - pull) * my, (1 - pull) * mz
        now[XX], now[XY], now[YY], now[ZZ], now[TOTAL], now[AREA], now[TYPE] = xx, xy, yy, zz, count, area, first
        density = f((count + _DENSITY_MOLECULES) / (area + _DENSITY_MOLECULES / usual_density))

        # New rates. A filled ellipse reaches two standard deviations.
        unit = STEPS_PER_RADIUS**2 / (4 * determinant)
        a, b, c, cx, cy = f(yy * unit), f(-2 * xy * unit), f(xx * unit), f(now[X]), f(now[Y])
        for j in range(len(point)):
            u, v = dx[j] - cx, dy[j] - cy
            steps[j] = min(np.sqrt(max(a * u * u + b * u * v + c * v * v, f(0))), f(N_STEPS - 1.001))
            spatial[j] = density * access[j]
        if thickness > 0:
            # Along z: flat with soft ends, relative to an even spread through the section.
            half = f(np.sqrt(3 * max(zz, 0.1)))
            for j in range(len(point)):
                squared = ((dz[j] - f(now[Z])) / half) ** 2
                spatial[j] *= f(thickness) / (f(2.1) * half * (f(1) + squared**5) + f(1e-9))
        others = f(count + _TYPE_MOLECULES)
        for j in range(len(point)):
            i, step = point[j], np.uint32(steps[j])
            g, part = gene[i], share[j]
            if exposure[i] > 0:
                histogram[1, np.uint32(steps[j] + f(0.5))] += spatial[j] * exposure[i]
            spatial[j] *= profile[step] + (steps[j] - f(step)) * (profile[step + 1] - profile[step])
            expected = max(own[g] - part, f(0)) / overall[g] + belief * first_ratios[g] + doubt * second_ratios[g]
            new = spatial[j] * expected / (others - part)
            total[i] += new - rate[j]
            rate[j] = new
        for j in owned[:n_owned]:
            histogram[0, np.uint32(steps[j] + f(0.5))] += share[j]
            own[gene[point[j]]] = 0
        for j in range(count_starts[cell], count_starts[cell + 1]):
            own[count_genes[j]] = 0
    return histogram
