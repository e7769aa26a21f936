// Single cells: what cells.py packed, their colours, and the card of the chosen one. A cell is its place in the outlines.

const FATES = [["Segmented", "#ffffff"], ["Added", "#00f0ff"], ["Removed", "#ff3b30"]];

function startsOf(sizes) {
  const starts = new Int32Array(sizes.length + 1);
  sizes.forEach((size, i) => { starts[i + 1] = starts[i] + Math.max(size, 0); });
  return starts;
}

async function unpackCells({cells, box, ticks}) {
  const ids = new TextDecoder().decode(await inflate(cells.ids)).split("\n"), n = ids.length;
  const numbers = await unpackNumbers(cells.numbers), sizes = await unpackNumbers(cells.sizes), starts = startsOf(sizes);
  const [type, probability, rival, rivalProbability, contamination] = [0, 1, 2, 3, 4].map(i => numbers.subarray(i * n, (i + 1) * n));
  const gene = await unpackNumbers(cells.steps);
  for (let cell = 0; cell < n; cell++) for (let at = starts[cell] + 1; at < starts[cell + 1]; at++) gene[at] += gene[at - 1];
  const [total, added, removed] = await Promise.all(cells.counts.map(unpackNumbers));
  const fates = cells.fates && {
    starts: startsOf(await unpackNumbers(cells.fates.sizes)),
    kinds: await unpackNumbers(cells.fates.kinds),
    places: await unpackPlaces(cells.fates.steps, box, ticks),
  };
  return {ids, type, probability, rival, rivalProbability, contamination, sizes, starts, gene, total, added, removed, fates};
}

// The cell whose outline holds a place, or -1.
function cellAt({sizes, vertices, cells}, x, y) {
  for (let ring = 0, first = 0; ring < sizes.length; first += 2 * sizes[ring++]) {
    if (Math.abs(vertices[first] - x) > 300 || Math.abs(vertices[first + 1] - y) > 300) continue;
    let isInside = false;
    for (let i = first, last = first + 2 * sizes[ring] - 2; i < first + 2 * sizes[ring]; last = i, i += 2) {
      const [x0, y0, x1, y1] = [vertices[last], vertices[last + 1], vertices[i], vertices[i + 1]];
      if (y0 > y !== y1 > y && x < x0 + (y - y0) * (x1 - x0) / (y1 - y0)) isInside = !isInside;
    }
    if (isInside) return cells[ring];
  }
  return -1;
}

// By cell its clean count of a gene, or -1 if the page has none of its counts.
function countsOf(cells, gene) {
  return Array.from(cells.sizes, (size, cell) => {
    const at = cells.gene.subarray(cells.starts[cell], cells.starts[cell + 1]).indexOf(gene);
    return size < 0 ? -1 : at < 0 ? 0 : cells.total[cells.starts[cell] + at] - cells.removed[cells.starts[cell] + at];
  });
}

// The chosen cell's molecules, as one layer of dots for each fate.
function fatesOf({fates}, cell) {
  const rows = Array.from({length: fates.starts[cell + 1] - fates.starts[cell]}, (_, i) => fates.starts[cell] + i);
  return FATES.map(([, color], kind) => {
    const own = rows.filter(row => fates.kinds[row] === kind);
    return {color, x: own.map(row => fates.places[2 * row]), y: own.map(row => fates.places[2 * row + 1])};
  });
}

// A row for each gene of a cell, the commonest first: its name, and its segmented, added, removed and clean counts.
function geneRows(cells, cell, names) {
  const rows = Array.from({length: cells.sizes[cell]}, (_, i) => cells.starts[cell] + i);
  return rows.sort((a, b) => cells.total[b] - cells.total[a]).map(at => {
    const [total, added, removed] = [cells.total[at], cells.added[at], cells.removed[at]];
    return [names[cells.gene[at]], total - added, added, removed, total - removed];
  });
}
