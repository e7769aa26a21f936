// Unpacks what packing.py packed. Lengths are µm, and a box is [min x, min y, max x, max y].

async function inflate(text) {
  const letters = atob(text), bytes = new Uint8Array(letters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

async function unpackRows(text, width, Values) {
  const values = new Values(await inflate(text));
  for (let i = width; i < values.length; i++) values[i] += values[i - width];
  return values;
}

async function unpackNumbers(text) {
  const bytes = new Uint8Array(await inflate(text)), n = bytes.length / 4;
  return new Int32Array(n).map((_, i) => {
    const folded = bytes[i] | bytes[n + i] << 8 | bytes[2 * n + i] << 16 | bytes[3 * n + i] << 24;
    return folded >>> 1 ^ -(folded & 1);
  });
}

async function unpackClasses(layer) {
  if (!layer) return null;
  const patches = await Promise.all(layer.patches.map(async patch => ({
    ...patch,
    classes: await unpackRows(patch.classes, patch.width, layer.bytes === 1 ? Uint8Array : Uint16Array),
    score: patch.score && await unpackRows(patch.score, patch.width, Uint8Array),
  })));
  return {...layer, patches};
}

function unpackPicture(pieces) {
  return Promise.all(pieces.map(({box, source}) => new Promise((resolve, reject) => {
    const image = Object.assign(new Image(), {onload: () => resolve({box, image}), onerror: reject, src: source});
  })));
}

// As x, y, x, y, ...
async function unpackPlaces(text, box, ticks) {
  const steps = await unpackNumbers(text);
  for (let i = 2; i < steps.length; i++) steps[i] += steps[i - 2];
  return Float64Array.from(steps, (tick, i) => box[i % 2] + tick / ticks);
}

// The vertices, and by ring how many it has and which cell it belongs to.
async function unpackOutlines({outlines, box, ticks}) {
  const cells = await unpackNumbers(outlines.cells);
  for (let i = 1; i < cells.length; i++) cells[i] += cells[i - 1];
  return {cells, sizes: await unpackNumbers(outlines.sizes), vertices: await unpackPlaces(outlines.steps, box, ticks)};
}

async function unpackGene({genes, box, ticks}, number) {
  const x = await unpackNumbers(genes[number - 1].x), y = await unpackNumbers(genes[number - 1].y);
  for (let i = 1; i < y.length; i++) y[i] += y[i - 1];
  return {x: Float64Array.from(x, tick => box[0] + tick / ticks), y: Float64Array.from(y, tick => box[1] + tick / ticks)};
}

// Each layer is unpacked when it is first shown.
const unpacked = new Map();
function once(packed, unpack) {
  if (!unpacked.has(packed)) unpacked.set(packed, unpack(packed));
  return unpacked.get(packed);
}

function valuesAt(layer, x, y) {
  for (const patch of layer?.patches ?? []) {
    const column = Math.floor((x - layer.origin[0]) / layer.size) - patch.left;
    const row = Math.floor((y - layer.origin[1]) / layer.size) - patch.top, at = row * patch.width + column;
    if (column >= 0 && row >= 0 && column < patch.width && row < patch.height)
      return {number: patch.classes[at], score: patch.score?.[at]};
  }
  return {number: 0};
}
