"""A bounded sample of the slide's molecules, on which signatures are fitted.

Each molecule is labelled by its neighbours alone. Its own gene is then independent of its label given its true type,
so the genes that a label collects are an honest estimate of a signature.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spotfield._core.field.canvas import Canvas, gaussian_weights
from spotfield._core.field.type_channels import NEVER, channel_offsets, deposit
from spotfield._core.geometry.grid import Grid, Window
from spotfield._core.molecules.shards import BIN_MICRONS, SHARD_MICRONS, Neighborhood
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.arrays import positions_in
from spotfield._core.runtime.draws import lottery
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import LANES, lane_max, lanes_of, load, maximum, splat, tag_of, tagged
from spotfield._core.runtime.sorting import counting_order
from spotfield._core.runtime.tasks import run, task

SIDE = 64  # µm
_PER_SHARD = SHARD_MICRONS // SIDE

# A pixel is as wide as the kernel, and binning has already blurred a little. The kernel is wider than the map's, so
# that it spans a cell rather than its nucleus.
_PIXEL_BANDWIDTHS = 1.15
_WEIGHTS = gaussian_weights(0.92, 2.5)
_GAP = len(_WEIGHTS) // 2
_ABUNDANT = 0.015
_PIXELS_A_STRIP = 16_384


def choose_squares(
    tiles: Tiles, side: int, n_molecules: int, seed: int, wanted: np.ndarray | None = None
) -> np.ndarray:
    """The row and column of random squares of `side` µm with about `n_molecules` in all.

    The squares that hold the `wanted` coordinates are taken first.
    """
    bins, per_shard = side // BIN_MICRONS, SHARD_MICRONS // side
    counts = np.array(list(tiles.bin_counts.values())).reshape(-1, per_shard, bins, per_shard, bins).sum(axis=(2, 4))
    shard, row, column = np.nonzero(counts)
    squares = np.array(list(tiles.bin_counts))[shard] * per_shard + np.column_stack([row, column])
    rank = lottery(squares, seed)
    if wanted is not None:
        first = set(map(tuple, (wanted[:, 1::-1] // side).astype(int).tolist()))
        rank -= [tuple(square) in first for square in squares.tolist()]
    order = np.argsort(rank, kind="stable")
    n_squares = np.searchsorted(np.cumsum(counts[shard, row, column][order]), n_molecules) + 1
    return squares[np.sort(order[:n_squares])]


def _cut(near: Neighborhood, squares: np.ndarray, floor: float, size: float, side: int, planes: int) -> list[tuple]:
    pieces = []
    for row, column in squares.tolist():
        molecules = near.gather((column * SIDE, row * SIDE, (column + 1) * SIDE, (row + 1) * SIDE))
        corner = (column * SIDE, row * SIDE, floor)[: molecules.coords.shape[1]]
        canvas = Canvas(Grid(corner, size, (planes, side, side)[-len(corner) :]))
        canvas.move(Window(0, side, 0, side))
        # Copies of one row would vouch for each other, so they become one row with a count.
        x, y, genes = molecules.coords[:, 0], molecules.coords[:, 1], molecules.genes
        firsts = np.flatnonzero(np.append(True, (x[1:] != x[:-1]) | (y[1:] != y[:-1]) | (genes[1:] != genes[:-1])))
        pixels, counts = canvas.pixels(molecules.coords), molecules.counts
        if len(firsts) < len(genes):
            pixels, genes, counts = pixels[firsts], genes[firsts], np.add.reduceat(counts, firsts)
        pieces.append((pixels, genes, counts))
    return pieces


@kernel
def _deposit_corrections(
    layer: np.ndarray,
    pixels: np.ndarray,
    genes: np.ndarray,
    counts: np.ndarray,
    labels: np.ndarray,
    corrections: np.ndarray,
) -> None:
    for molecule in range(len(pixels)):
        if labels[molecule] >= 0:
            layer[pixels[molecule], labels[molecule]] += (
                counts[molecule] * corrections[labels[molecule], genes[molecule]]
            )


@kernel
def _label_by_others(
    layer: np.ndarray,
    pixels: np.ndarray,
    genes: np.ndarray,
    counts: np.ndarray,
    table: np.ndarray,
    offsets: np.ndarray,
    own_weight: float,
    labels: np.ndarray,
    fits: np.ndarray,
) -> None:
    width = len(offsets)
    for molecule in range(len(pixels)):
        at, row = pixels[molecule] * width, np.int64(genes[molecule]) * width
        weight, most = splat(own_weight * counts[molecule]), splat(NEVER)
        for lane in range(0, width, LANES):
            value = load(layer, at + lane) - weight * load(table, row + lane) + load(offsets, lane)
            most = maximum(most, tagged(value, lane))
        fits[molecule] = lane_max(most)
        labels[molecule] = tag_of(fits[molecule])


@kernel
def _count(halves: np.ndarray, labels: np.ndarray, genes: np.ndarray, counts: np.ndarray, result: np.ndarray) -> None:
    for molecule in range(len(labels)):
        if labels[molecule] >= 0:
            result[halves[molecule], labels[molecule], genes[molecule]] += counts[molecule]


@kernel
def _count_pairs(
    starts: np.ndarray,
    labels: np.ndarray,
    genes: np.ndarray,
    counts: np.ndarray,
    width: int,
    by_type: np.ndarray,
    pairs: np.ndarray,
    shared: np.ndarray,
) -> None:
    for pixel in range(len(starts) - 2 - 2 * width):
        for one in range(starts[pixel], starts[pixel + 1]):
            by_type[labels[one], genes[one]] += counts[one]
            alike = same = 0.0
            for there in (pixel + 2, pixel + 2 * width):
                for other in range(starts[there], starts[there + 1]):
                    weight = counts[other] * (labels[other] == labels[one])
                    alike += weight
                    same += weight * (genes[other] == genes[one])
            pairs[labels[one]] += alike * counts[one]
            shared[genes[one]] += same * counts[one]


@dataclass
class Patches:
    """Squares of tissue laid one under another in strips, with gaps that the kernel does not cross."""

    n_genes: int
    pixels: np.ndarray  # within the molecule's strip
    genes: np.ndarray
    counts: np.ndarray
    halves: np.ndarray  # 0 or 1, by square
    strips: list[slice]
    canvas: Canvas

    def label(
        self, table: np.ndarray, n_types: int, counted: tuple[np.ndarray, np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each molecule's likeliest type given its neighbours, and their evidence for it.

        If the table was estimated from these very molecules, `counted` has the labels under which they were counted
        and, types by genes, how the table changes without one such molecule. Otherwise labels would confirm
        themselves on large panels.
        """
        labels, fits = np.empty(len(self.genes), np.int32), np.empty(len(self.genes), np.float32)
        offsets = channel_offsets(n_types)
        own_weight = float(_WEIGHTS[_GAP]) ** self.canvas.grid.ndim
        for strip in self.strips:
            molecules = self.pixels[strip], self.genes[strip], self.counts[strip]
            layer = self.canvas.layer("evidence", len(offsets), clear=True)
            deposit(layer.reshape(-1, len(offsets)), *molecules, table)
            if counted is not None:
                _deposit_corrections(layer.reshape(-1, len(offsets)), *molecules, counted[0][strip], counted[1])
            self.canvas.blur(layer, layer, _WEIGHTS, _GAP)
            _label_by_others(layer, *molecules, table, offsets, own_weight, labels[strip], fits[strip])
        return labels, fits

    def crowding(self) -> np.ndarray:
        """The kernel-weighted number of molecules around each."""
        return self.label(lanes_of(np.ones((self.n_genes, 1))), 1)[1]

    @property
    def pixels_a_square_micron(self) -> float:
        return self.canvas.grid.planes / self.canvas.grid.pixel_size**2

    def dispersion(self, labels: np.ndarray) -> float:
        """How much more often than by chance two molecules of one label, two pixels apart, share a typical gene.

        That far apart they share a cell but hardly a nucleus, so this measures how cells of one type differ.
        """
        strips = self.strips[: np.searchsorted([strip.start for strip in self.strips], 150_000)]
        strip_size, n_types = int(np.prod(self.canvas.shape)), max(int(labels.max()) + 1, 1)
        by_type, pairs, shared = np.zeros((n_types, self.n_genes)), np.zeros(n_types), np.zeros(self.n_genes)
        for strip in strips:
            order, starts = counting_order(np.where(labels[strip] < 0, np.int32(-1), self.pixels[strip]), strip_size)
            columns = (labels[strip][order], self.genes[strip][order], self.counts[strip][order])
            _count_pairs(starts, *columns, self.canvas.shape[2], by_type, pairs, shared)
        sizes = by_type.sum(axis=1, keepdims=True)
        expected = (pairs[:, None] * by_type * (by_type - 1) / np.maximum(sizes * (sizes - 1), 1)).sum(axis=0)
        # Dispersion matters only to genes of which a cell has several molecules, and rare genes come in bursts.
        abundant = by_type.sum(axis=0) >= _ABUNDANT * by_type.sum()
        if np.count_nonzero(abundant) < 3 or expected[abundant].sum() < 500:
            return 0.0
        ratios = shared[abundant] / np.maximum(expected[abundant], 1e-9)
        return float(np.quantile(ratios, 0.5, weights=expected[abundant], method="inverted_cdf") - 1)

    def contacts(self, labels: np.ndarray, n_types: int) -> np.ndarray:
        """How often each two labels lie two pixels apart."""
        pairs = np.zeros((n_types + 1) ** 2)
        for strip in self.strips:
            image = np.zeros(self.canvas.shape, np.int32)
            image.ravel()[self.pixels[strip]] = labels[strip] + 1
            for here, there in (image[:, 2:], image[:, :-2]), (image[:, :, 2:], image[:, :, :-2]):
                pairs += np.bincount((here * (n_types + 1) + there).ravel(), minlength=len(pairs))
        table = pairs.reshape(n_types + 1, -1)[1:, 1:]
        return table + table.T

    def count(self, labels: np.ndarray, n_types: int) -> np.ndarray:
        """Molecules by half, type and gene. A label of -1 is left out."""
        result = np.zeros((2, n_types, self.n_genes), np.float32)
        _count(self.halves, labels, self.genes, self.counts, result)
        return result


def sample_patches(
    slides: Sequence[Tiles],
    genes: Sequence[str],
    bandwidth: float,
    n_molecules: int,
    seed: int,
    wanted: Sequence[np.ndarray] | None = None,
) -> Patches:
    """Random squares with about `n_molecules` in all, of which those of `genes` are kept and numbered as there.

    `wanted` has, for each slide, coordinates whose squares are taken first.
    """
    size = _PIXEL_BANDWIDTHS * bandwidth
    side = int(np.ceil(SIDE / size))
    planes = max(int((tiles.high[2] - tiles.low[2]) / size) + 1 if tiles.ndim == 3 else 1 for tiles in slides)
    pieces = []
    for number, tiles in enumerate(slides):
        chosen = choose_squares(tiles, SIDE, n_molecules // len(slides), seed, wanted and wanted[number])
        shards = chosen // _PER_SHARD
        options = {"floor": float(tiles.low[-1]), "size": size, "side": side, "planes": planes}
        tasks = []
        for shard in np.unique(shards, axis=0):
            y, x = (shard * SHARD_MICRONS).tolist()
            near = tiles.around((x, y, x + SHARD_MICRONS, y + SHARD_MICRONS))
            tasks.append(task(_cut, near, squares=chosen[(shards == shard).all(axis=1)], **options))
        recoding = positions_in(genes, tiles.genes)
        pieces += [(pixels, recoding[codes], counts) for some in run(tasks) for pixels, codes, counts in some]
    return _lay_out(pieces, len(genes), side, planes, slides[0].ndim, size)


def _lay_out(pieces: list[tuple], n_genes: int, side: int, planes: int, ndim: int, size: float) -> Patches:
    per_strip = min(max(_PIXELS_A_STRIP // (planes * side**2), 1), len(pieces))
    height, width = per_strip * (side + _GAP) + _GAP, side + 2 * _GAP
    canvas = Canvas(Grid((0.0,) * ndim, size, (planes, height, width)[-ndim:]))
    canvas.move(canvas.grid.whole)
    z, y, x = np.indices((planes, side, side), np.int32).reshape(3, -1)
    in_first_square = (z * height + y + _GAP) * width + x + _GAP
    columns = []
    for number, (pixels, genes, counts) in enumerate(pieces):
        if genes.min(initial=0) < 0:
            pixels, genes, counts = pixels[genes >= 0], genes[genes >= 0], counts[genes >= 0]
        shift = np.int32(number % per_strip * (side + _GAP) * width)
        # Halves are made of half squares, so that even one square has both.
        halves = (y >= side // 2).view(np.uint8)[pixels]
        columns.append((in_first_square[pixels] + shift, genes.astype(np.uint16), counts, halves))
    edges = np.cumsum([0] + [len(one[0]) for one in columns])
    starts = [*edges[:-1:per_strip].tolist(), int(edges[-1])]
    pixels, genes, counts, halves = map(np.concatenate, zip(*columns, strict=True))
    return Patches(n_genes, pixels, genes, counts, halves, list(map(slice, starts[:-1], starts[1:])), canvas)


def learning_size(n_genes: int) -> int:
    """How many molecules signatures are learned from. A larger panel spreads them thinner."""
    return int(np.clip(150_000 * np.sqrt(n_genes), 800_000, 4_000_000))
