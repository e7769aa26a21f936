// What the reader has chosen, the scene that follows from it, and the words for a spot.
// Names only ever enter the page as text nodes.

const data = JSON.parse(element("data").textContent);
const BRIGHT = ["#ffe600", "#00f0ff", "#ff5cf0", "#6bff4d", "#ff9633", "#ffffff", "#a8b8ff", "#ff8585"];
const SCORE_RAMP = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const MUTED = "#33363b", RARE_SHARE = 0.01;
const chosen = {types: new Map(), domains: new Map(), genes: new Map()};  // from number to colour
const all = selector => [...document.querySelectorAll(selector)];
let sample, maps = null, cells = null, pinned = null, latest = 0;

function node(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const swatch = (color, shape = "") => node("i", {className: `swatch ${shape}`, style: `background: ${color}`});
const asPixel = ([red, green, blue], opacity = 255) => opacity << 24 | blue << 16 | green << 8 | red;
const channels = hex => [1, 3, 5].map(at => parseInt(hex.slice(at, at + 2), 16));

function scoreColor(score) {
  const at = score * (SCORE_RAMP.length - 1), low = SCORE_RAMP[Math.floor(at)], high = SCORE_RAMP[Math.ceil(at)];
  return low.map((value, i) => value + (high[i] - value) * (at % 1));
}

function colorsOf(kind, onPicture) {
  if (kind === "score") return Uint32Array.from({length: data.scoreSteps + 1}, (_, step) => asPixel(scoreColor(step / data.scoreSteps)));
  const lit = chosen[kind], muted = asPixel(channels(MUTED), onPicture ? 0 : 255);
  const colorOf = ({color}, i) => lit.size && !lit.has(i + 1) ? muted : asPixel(channels(lit.get(i + 1) ?? color));
  return Uint32Array.from([0, ...data[kind].map(colorOf)]);
}

// A colour for each cell, and for a ramp the words at its ends.
function cellColors(kind) {
  if (kind === "cell-type") {
    const colorOf = number => chosen.types.size ? chosen.types.get(number) : data.types[number - 1]?.color;
    return {fills: Array.from(cells.type, number => colorOf(number) ?? MUTED)};
  }
  const name = element("gene").value.trim(), gene = panelGene(name), isGene = kind === "cell-gene";
  if (isGene && gene < 0) return {fills: Array.from(cells.type, () => MUTED), ends: [name ? `The panel has no gene ${name}` : "Type a gene's name"]};
  const values = isGene ? countsOf(cells, gene) : [...cells.contamination];
  const present = values.filter(value => value > 0).sort((a, b) => a - b), top = present[Math.floor(0.98 * present.length)] ?? 1;
  const fills = values.map(value => value < (isGene ? 1 : 0) ? MUTED : `rgb(${scoreColor(Math.min(value / top, 1))})`);
  return {fills, ends: isGene ? [`${sample.cells.genes[gene]} in a cell: 1`, `${top} or more`] : ["Removed: 0", `${top}% or more`]};
}

const panelGene = name => (sample.cells?.genes ?? []).findIndex(gene => gene.toLowerCase() === name.toLowerCase());

async function update() {
  const turn = ++latest, kind = element("colors").value, plane = sample.planes[element("plane").selectedIndex];
  const isOn = id => element(id).checked && !element(id).parentNode.hidden;
  element("explorer").ariaBusy = "true";
  const layers = {types: await once(plane.types, unpackClasses), domains: await once(plane.domains, unpackClasses)};
  const pictures = (await Promise.all(["density", "image"].filter(isOn).map(id => once(sample[id], unpackPicture)))).flat();
  const rings = sample.outlines && await once(sample.outlines, () => unpackOutlines(sample));
  const ofCells = kind.startsWith("cell-");
  const unpackedCells = sample.cells && (ofCells || pinned) ? await once(sample.cells, () => unpackCells(sample)) : null;
  const genes = await Promise.all([...chosen.genes].map(async ([number, color]) => (
    {...await once(sample.genes[number - 1], () => unpackGene(sample, number)), color}
  )));
  if (turn !== latest) return;

  const isSheer = kind !== "" && pictures.length + genes.length > 0;
  element("opacity").parentNode.hidden = !isSheer;
  element("gene").parentNode.hidden = kind !== "cell-gene";
  maps = layers;
  cells = unpackedCells;
  const found = cells && pinned ? cellAt(rings, pinned.lng, pinned.lat) : -1, cell = cells?.ids[found] ? found : -1;
  setScene({
    pictures, rings, genes, cell, outlines: isOn("outlines"),
    ...ofCells && cellColors(kind),
    fates: cell >= 0 && cells.fates ? fatesOf(cells, cell) : [],
    classes: kind && !ofCells ? layers[kind === "score" ? "types" : kind] : null,
    field: kind === "score" ? "score" : "classes",
    colors: kind && !ofCells && colorsOf(kind, pictures.length > 0),
    rare: new Map([...chosen[kind] ?? []].filter(([number]) => data[kind][number - 1].shares[element("sample").selectedIndex] < RARE_SHARE)),
    opacity: isSheer ? Number(element("opacity").value) : 1,
  });
  showChoices();
  showNotes();
  describe(pinned);
  showCell(cell);
  element("explorer").ariaBusy = "false";
}

function typeOfCell(types, probabilities, cell) {
  const type = data.types[types[cell] - 1], percent = probabilities[cell];
  return type ? [swatch(type.color), type.title, percent < 0 ? "" : ` (${percent}%)`] : ["none"];
}

function showCell(cell) {
  element("cell").hidden = cell < 0;
  if (cell < 0) return;
  const row = (tag, texts) => node("tr", {}, ...texts.map((text, i) => node(tag, {className: i ? "number" : ""}, ...[text].flat())));
  const rows = geneRows(cells, cell, sample.cells.genes), sums = [1, 2, 3, 4].map(i => rows.reduce((sum, one) => sum + one[i], 0));
  const heads = FATES.map(([name, color]) => cells.fates ? [swatch(color, "dot"), name] : name);
  const isGuessed = cells.fates && sums[2] > 0 && !sample.cells.fates.isExact;
  const remark = cells.sizes[cell] < 0 ? "The page has room for the counts of the middle of the slide only. Use pl.explore with zoom."
    : isGuessed ? "Of each gene, the outermost molecules are drawn as the removed ones." : "";
  element("cell").replaceChildren(
    node("button", {id: "close", ariaLabel: "Close", onclick: () => pinAt(null)}, "×"),
    node("b", {}, "Cell ", node("span", {className: "cell-id"}, cells.ids[cell])),
    node("dl", {},
      node("dt", {}, "Type"), node("dd", {className: "cell-type"}, ...typeOfCell(cells.type, cells.probability, cell)),
      node("dt", {}, "Runner-up"), node("dd", {className: "cell-rival"}, ...typeOfCell(cells.rival, cells.rivalProbability, cell))),
    node("small", {}, remark),
    node("table", {hidden: cells.sizes[cell] < 0}, row("th", ["Gene", ...heads, "Left"]), ...[["All", ...sums], ...rows].map(one => row("td", one))),
  );
}

function showChoices() {
  for (const button of all("[data-kind]")) {
    const {kind, number} = button.dataset, color = chosen[kind].get(Number(number));
    button.ariaPressed = String(Boolean(color));
    (button.querySelector(".swatch") ?? button).style.background = color ?? data[kind][number - 1].color ?? "";
  }
  element("clear").disabled = !Object.values(chosen).some(one => one.size);
}

// The key to what is lit, and what the page leaves out.
function showNotes() {
  const kind = element("colors").value, notes = [];
  const ramp = `background: linear-gradient(to right, ${SCORE_RAMP.map(color => `rgb(${color})`)})`;
  if (kind === "score") notes.push(["Score 0", node("i", {className: "ramp", style: ramp}), "1"]);
  if (scene?.ends) notes.push(scene.ends[1] ? [scene.ends[0], node("i", {className: "ramp", style: ramp}), scene.ends[1]] : scene.ends);
  if (kind === "cell-gene" && sample.cells.counted < 1) notes.push(["Only the middle of the slide has counts"]);
  if (maps && !maps.types.patches.length) notes.push(["There is no tissue in this view"]);
  for (const [number, color] of chosen[kind] ?? []) notes.push([swatch(color), data[kind][number - 1].title]);
  for (const [number, color] of chosen.genes) {
    const {shown} = sample.genes[number - 1];
    notes.push([swatch(color, "dot"), data.genes[number - 1], shown < 1 ? ` (a random ${Number((100 * shown).toPrecision(2))}%)` : ""]);
  }
  if (scene?.outlines && 2 ** map.getZoom() < OUTLINES_FROM) notes.push(["Zoom in for cell outlines"]);
  else if (scene?.outlines && sample.outlines.shown < 1) notes.push(["Only the middle of the slide has outlines"]);
  if (element("plane").selectedIndex && (scene?.outlines || scene?.pictures.length || chosen.genes.size)) notes.push(["Outlines, genes and images are of all planes"]);
  if (sample.step > 1) notes.push([`Thinned to pixels of ${Number(maps?.types.size.toPrecision(3))} µm`]);
  element("notes").replaceChildren(...notes.map(parts => node("div", {}, ...parts)));
}

function describe(place) {
  if (!place || !maps) return element("spot").replaceChildren("Click or tap a spot to name it.");
  // On a thinned map, the place told is that of the pixel that was kept.
  const {origin, size} = maps.types, kept = (value, axis) => origin[axis] + size * (Math.floor((value - origin[axis]) / size) + 0.5 / sample.step);
  const [x, y] = sample.step > 1 ? [place.lng, place.lat].map(kept) : [place.lng, place.lat];
  const {number, score} = valuesAt(maps.types, x, y), type = data.types[number - 1];
  const domain = data.domains[valuesAt(maps.domains, x, y).number - 1], {z} = sample.planes[element("plane").selectedIndex];
  const part = (name, text) => node("span", {className: `spot-${name}`}, text);
  const name = type && node("button", {className: "spot-type", title: "Light up this type", onclick: () => showOnly("types", number)}, type.title);
  const details = [
    type && score !== undefined && part("score", `Score ${(score / data.scoreSteps).toFixed(2)}`),
    data.domains.length > 0 && part("domain", domain?.title ?? "No domain"),
    place === pinned && scene.cell >= 0 && node("span", {className: "spot-cell"}, `Cell ${cells.ids[scene.cell]}: `, ...typeOfCell(cells.type, cells.probability, scene.cell)),
    part("place", `x ${x.toFixed(1)}, y ${y.toFixed(1)}${z === null ? "" : `, z ${z}`} µm`),
  ].filter(Boolean);
  element("spot").replaceChildren(
    node("div", {}, ...type ? [swatch(type.color), name, " ", part("markers", type.hint)] : [part("type", "No cell type")]),
    node("small", {}, ...details.flatMap((one, i) => i ? [" · ", one] : [one])),
  );
}

function pinAt(place) {
  pinned = place;
  if (place) pin.setLatLng(place).addTo(map);
  else pin.remove();
  describe(place);
  if (sample.cells) update();
}

function toggle(kind, number) {
  if (!chosen[kind].delete(number)) {
    const taken = Object.values(chosen).flatMap(one => [...one.values()]);
    chosen[kind].set(number, BRIGHT.find(color => !taken.includes(color)) ?? BRIGHT[taken.length % BRIGHT.length]);
    if (kind !== "genes" && !(kind === "types" && element("colors").value === "cell-type")) element("colors").value = kind;
  }
  update();
}

function showList(kind) {
  for (const tab of all("[data-list]")) {
    tab.ariaPressed = String(tab.dataset.list === kind);
    element(tab.dataset.list).hidden = tab.dataset.list !== kind;
  }
  explainSearch();
}

function find(words) {
  element("find").value = words;
  for (const item of all(".side li")) {
    const texts = [...item.querySelectorAll("button > span, td:first-child")].map(one => one.textContent.toLowerCase());
    item.hidden = !texts.some(text => text.includes(words.trim().toLowerCase()));
  }
  explainSearch();
}

function explainSearch() {
  const words = element("find").value.trim(), hasMatch = list => Boolean(list.querySelector("li:not([hidden])"));
  const elsewhere = all("[data-list]").filter(tab => hasMatch(element(tab.dataset.list)));
  const gene = data.panel.find(name => name.toLowerCase() === words.toLowerCase());
  const colorCells = node("button", {onclick: () => { element("gene").value = gene; element("colors").value = "cell-gene"; update(); }}, `Colour the cells by ${gene}`);
  const isFound = all(".side ul:not([hidden])").some(hasMatch), hasCounts = gene && panelGene(gene) >= 0;
  element("nothing").hidden = !words || (isFound && !hasCounts);
  element("nothing").replaceChildren(
    isFound ? "" : gene && !data.genes.includes(gene) ? `${gene} is on the panel, but the page holds the molecules of the best markers only. `
      : elsewhere.length ? `Look under ${elsewhere.map(tab => tab.textContent).join(" or ")}. `
      : `No type, domain or marker has “${words}” in its name, and the panel has no such gene.`,
    hasCounts ? colorCells : "",
  );
}

// Scrolls the list, and not the page, until an entry shows with its card.
function reveal(item) {
  showChoices();
  const list = item.parentNode, least = item.offsetTop + item.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(Math.max(list.scrollTop, least), item.offsetTop);
}

function showOnly(kind, number) {
  for (const one of Object.values(chosen)) one.clear();
  find("");
  showList(kind);
  toggle(kind, number);
  const button = element(kind).querySelector(`li > [data-number="${number}"]`);
  if (button) reveal(button.parentNode);
}

function showSample() {
  sample = data.samples[element("sample").selectedIndex];
  unpacked.clear();
  scene = maps = cells = pinned = null;
  element("plane").replaceChildren(...sample.planes.map(({z}) => node("option", {}, z === null ? "All planes" : `z ${z} µm`)));
  const has = {plane: sample.planes[1], image: sample.image[0], density: sample.density[0], outlines: sample.outlines};
  for (const [id, layer] of Object.entries(has)) element(id).parentNode.hidden = !layer;
  for (const text of all("[data-shares]")) text.textContent = text.dataset.shares.split(" ")[element("sample").selectedIndex];
  for (const part of all("[data-of]")) part.hidden = Number(part.dataset.of) !== element("sample").selectedIndex;
  for (const option of all("[value^=cell-]")) option.hidden = option.disabled = !sample.cells || (option.value === "cell-contamination" && !sample.cells.isClean);
  if (element("colors").selectedOptions[0].disabled) element("colors").value = "types";
  element("panel").replaceChildren(...(sample.cells?.genes ?? []).map(value => node("option", {value})));
  setSlide(sample.box);
  update();
}

element("sample").onchange = showSample;
for (const id of ["plane", "image", "density", "outlines", "opacity", "gene"]) element(id).oninput = update;
element("colors").oninput = ({target: {value}}) => {
  if (value in chosen) showList(value);
  update();
};
element("find").oninput = ({target}) => find(target.value);
element("clear").onclick = () => {
  for (const one of Object.values(chosen)) one.clear();
  update();
};
for (const tab of all("[data-list]")) tab.onclick = () => {
  showList(tab.dataset.list);
  if (tab.dataset.list !== "genes") element("colors").value = tab.dataset.list;
  update();
};
for (const button of all("[data-kind]")) button.onclick = () => {
  toggle(button.dataset.kind, Number(button.dataset.number));
  reveal(button.closest("li"));
};
for (const link of all("[data-show]")) link.onclick = () => {
  showOnly(link.dataset.show, Number(link.dataset.number));
  showWhole();
};
for (const link of all("[data-box]")) link.onclick = () => {
  element("sample").selectedIndex = data.samples.findIndex(({name}) => name === link.dataset.sample);
  showSample();
  showBox(JSON.parse(link.dataset.box));
};

const viewer = element("viewer");
map.on("click", ({latlng}) => pinAt(latlng));
map.on("mousemove", ({latlng}) => describe(latlng));
map.on("mouseout", () => describe(pinned));
map.on("moveend", () => {
  if (scene) showNotes();
  if (viewer.classList.contains("keyed")) describe(map.getCenter());
});
viewer.addEventListener("pointerdown", () => viewer.classList.remove("keyed"));
viewer.addEventListener("blur", () => viewer.classList.remove("keyed"));
viewer.addEventListener("keydown", event => {
  if (event.target !== viewer) return;
  if (/^(Arrow.*|Enter|[-+=])$/.test(event.key)) viewer.classList.add("keyed");
  if (event.key === "Enter") pinAt(map.getCenter());
});
showSample();
