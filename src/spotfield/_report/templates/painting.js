// Draws a box of a scene on a canvas. A scene has the unpacked layers that are switched on, and their colours.

const OUTLINES_FROM = 0.9;  // CSS pixels a µm, under which outlines would hide the map
const SMALLEST_CELL = 3;  // CSS pixels, for a rare class that was chosen

function paint(canvas, box, scale, density, scene) {
  const perMicron = scale * density;
  canvas.width = Math.max(Math.round((box[2] - box[0]) * perMicron), 1);
  canvas.height = Math.max(Math.round((box[3] - box[1]) * perMicron), 1);
  const xScale = canvas.width / (box[2] - box[0]), yScale = canvas.height / (box[3] - box[1]);
  const context = canvas.getContext("2d");
  const pen = {context, box, perMicron, density, x: x => (x - box[0]) * xScale, y: y => (y - box[1]) * yScale};
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.globalCompositeOperation = "lighten";
  for (const {box, image} of scene.pictures) place(pen, image, box);
  context.globalCompositeOperation = "source-over";
  context.globalAlpha = scene.opacity;
  for (const patch of scene.classes?.patches ?? []) paintPatch(pen, scene, patch);
  if (scene.fills) paintCells(pen, scene.rings, scene.fills, scale);
  context.globalAlpha = 1;
  if (scene.outlines && scale >= OUTLINES_FROM) paintOutlines(pen, scene.rings, scale, () => true);
  if (scene.cell >= 0) paintOutlines(pen, scene.rings, 20, cell => cell === scene.cell, "#ffe600");
  for (const gene of [...scene.genes, ...scene.fates]) paintGene(pen, gene, scale);
}

// On whole pixels, so that no seam shows between two pieces.
function place(pen, image, box) {
  const [left, top, right, bottom] = [pen.x(box[0]), pen.y(box[1]), pen.x(box[2]), pen.y(box[3])].map(Math.round);
  if (right > 0 && bottom > 0 && left < pen.context.canvas.width && top < pen.context.canvas.height)
    pen.context.drawImage(image, left, top, right - left, bottom - top);
}

const scratch = document.createElement("canvas");

function paintPatch(pen, {classes: {origin, size}, field, colors, rare}, patch) {
  const corner = [origin[0] + patch.left * size, origin[1] + patch.top * size], perPixel = pen.perMicron * size;
  const edge = (axis, value, round) => Math.min(Math.max(round((value - corner[axis]) / size), 0), axis ? patch.height : patch.width);
  const left = edge(0, pen.box[0], Math.floor), right = edge(0, pen.box[2], Math.ceil);
  const top = edge(1, pen.box[1], Math.floor), bottom = edge(1, pen.box[3], Math.ceil);
  if (left >= right || top >= bottom) return;
  const stride = Math.max(Math.floor(0.6 / perPixel), 1), values = patch[field];
  const picture = new ImageData(Math.ceil((right - left) / stride), Math.ceil((bottom - top) / stride));
  const pixels = new Uint32Array(picture.data.buffer);
  for (let row = top, out = 0; row < bottom; row += stride)
    for (let at = row * patch.width + left, end = at + right - left; at < end; at += stride, out++)
      if (patch.classes[at]) pixels[out] = colors[values[at]];
  Object.assign(scratch, {width: picture.width, height: picture.height}).getContext("2d").putImageData(picture, 0, 0);
  pen.context.imageSmoothingEnabled = perPixel < 1;
  place(pen, scratch, [left, top, right, bottom].map((pixel, i) => corner[i % 2] + pixel * size));

  // A cell of 6 µm must not fall between the screen's pixels.
  const dot = SMALLEST_CELL * pen.density;
  if (!rare.size || 6 * pen.perMicron >= dot) return;
  for (const [number, color] of rare) {
    const done = new Set();
    pen.context.fillStyle = color;
    for (let at = values.indexOf(number); at >= 0; at = values.indexOf(number, at + 1)) {
      const x = Math.round(pen.x(corner[0] + at % patch.width * size) - dot / 2);
      const y = Math.round(pen.y(corner[1] + Math.floor(at / patch.width) * size) - dot / 2);
      if (!done.has(y * 65536 + x)) pen.context.fillRect(x, y, dot, dot);
      done.add(y * 65536 + x);
    }
  }
}

// Calls `draw` with the cell of each ring near the view, where its vertices begin, and a function that traces it.
function eachRing({context, box, x, y}, {sizes, vertices, cells}, draw) {
  const near = (value, axis) => value > box[axis] - 200 && value < box[axis + 2] + 200;
  for (let ring = 0, first = 0; ring < sizes.length; first += 2 * sizes[ring++]) {
    if (near(vertices[first], 0) && near(vertices[first + 1], 1)) draw(cells[ring], first, () => {
      context.beginPath();
      for (let i = first; i < first + 2 * sizes[ring]; i += 2) context.lineTo(x(vertices[i]), y(vertices[i + 1]));
      context.closePath();
      return context;
    });
  }
}

function paintOutlines(pen, rings, scale, isShown, strokeStyle = "#fff") {
  Object.assign(pen.context, {strokeStyle, lineWidth: pen.density * Math.min(0.25 + scale / 5, scale < 20 ? 1.4 : 2.5), lineJoin: "round"});
  eachRing(pen, rings, (cell, _, traced) => isShown(cell) && traced().stroke());
}

// From afar a cell is a dot, which is far quicker to draw.
function paintCells(pen, rings, fills, scale) {
  const dot = Math.max(11 * pen.perMicron, pen.density);
  eachRing(pen, rings, (cell, first, traced) => {
    pen.context.fillStyle = fills[cell];
    if (scale > OUTLINES_FROM / 2) traced().fill();
    else pen.context.fillRect(pen.x(rings.vertices[first]) - dot / 2, pen.y(rings.vertices[first + 1]) - dot / 2, dot, dot);
  });
}

function paintGene({context, box, density, x, y}, gene, scale) {
  const radius = density * Math.min(0.55 + scale / 3, 4);
  Object.assign(context, {fillStyle: gene.color, strokeStyle: "#000", lineWidth: density});
  for (let i = 0; i < gene.x.length; i++) {
    if (gene.x[i] < box[0] || gene.x[i] > box[2] || gene.y[i] < box[1] || gene.y[i] > box[3]) continue;
    if (scale < 3) {
      context.fillRect(x(gene.x[i]) - radius, y(gene.y[i]) - radius, 2 * radius, 2 * radius);
      continue;
    }
    context.beginPath();
    context.arc(x(gene.x[i]), y(gene.y[i]), radius, 0, 2 * Math.PI);
    context.stroke();
    context.fill();
  }
}
