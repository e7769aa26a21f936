// Leaflet moves and zooms. Two canvases lie in it: the whole slide, and above that the part in view, drawn sharply.
// A latitude is y and a longitude is x, and at zoom 0 a µm is a CSS pixel.

const element = id => document.getElementById(id);
const asBounds = box => L.latLngBounds([box[1], box[0]], [box[3], box[2]]);

const map = L.map("viewer", {
  crs: L.extend({}, L.CRS.Simple, {transformation: new L.Transformation(1, 0, 1, 0)}),
  minZoom: -20, maxZoom: 5, zoomSnap: 0,
  maxBoundsViscosity: 1, bounceAtZoomLimits: false, attributionControl: false,
});

// Leaflet's overlay for SVG places any element.
const [wholeLayer, sharpLayer] = [0, 1].map(() => L.svgOverlay(document.createElement("canvas"), [[0, 0], [1, 1]]).addTo(map));
const pin = L.marker([0, 0], {icon: L.divIcon({className: "pin", iconSize: [18, 18]}), interactive: false, keyboard: false});
const marked = L.rectangle([[0, 0], [1, 1]], {color: "#fff", weight: 2, dashArray: "6", fill: false, interactive: false});
let slide = null, scene = null;

const ScaleBar = L.Control.Scale.extend({
  _updateMetric(most) {
    const length = this._getRoundNum(most);
    this._updateScale(this._mScale, length < 1000 ? `${length} µm` : `${length / 1000} mm`, length / most);
  },
});
new ScaleBar({imperial: false, maxWidth: 120}).addTo(map);

const wholeButton = L.DomUtil.create("a", "", map.zoomControl.getContainer());
Object.assign(wholeButton, {href: "#", role: "button", id: "whole", textContent: "All", title: "Whole slide", ariaLabel: "Whole slide"});
L.DomEvent.disableClickPropagation(wholeButton).on(wholeButton, "click", event => {
  L.DomEvent.stop(event);
  showWhole();
});

function showWhole() {
  map.setView(asBounds(slide).getCenter(), map.getMinZoom(), {animate: false});
}

function showBox(box) {
  marked.setBounds(asBounds(box)).addTo(map);
  map.fitBounds(asBounds(box).pad(0.5), {animate: false});
}

// The slide cannot be zoomed or moved out of sight.
function fence() {
  const size = map.getSize(), bounds = asBounds(slide);
  if (!size.x || !size.y) return;
  const wasWhole = !(map.getZoom() > map.getMinZoom() + 1e-6);
  map.options.minZoom = Math.min(Math.log2(0.97 * Math.min(size.x / (slide[2] - slide[0]), size.y / (slide[3] - slide[1]))), 5);
  if (wasWhole) showWhole();
  map.fire("zoomlevelschange");
  // Any spot can be brought to the middle.
  const half = size.divideBy(2 * 2 ** map.getZoom());
  map.options.maxBounds = L.latLngBounds([bounds.getSouth() - half.y, bounds.getWest() - half.x], [bounds.getNorth() + half.y, bounds.getEast() + half.x]);
}

function setSlide(box) {
  slide = box;
  map.options.maxBounds = undefined;
  map.options.minZoom = Infinity;
  pin.remove();
  marked.remove();
  fence();
}

function paintLayer(layer, box, scale, density) {
  paint(layer.getElement(), box, scale, density, scene);
  layer.setBounds(asBounds(box));
}

function paintView() {
  const seen = map.getBounds().pad(0.1);
  const box = [Math.max(seen.getWest(), slide[0]), Math.max(seen.getSouth(), slide[1]), Math.min(seen.getEast(), slide[2]), Math.min(seen.getNorth(), slide[3])];
  if (scene && box[0] < box[2] && box[1] < box[3]) paintLayer(sharpLayer, box, 2 ** map.getZoom(), Math.min(devicePixelRatio, 2));
}

function setScene(next) {
  scene = next;
  if (!map.getSize().x) return;
  paintLayer(wholeLayer, slide, 2 ** map.getMinZoom(), 1);
  paintView();
}

map.on("zoomend", fence).on("moveend", () => {
  const centre = map.getCenter(), clamp = (value, axis) => Math.min(Math.max(value, slide[axis]), slide[axis + 2]);
  const inside = L.latLng(clamp(centre.lat, 1), clamp(centre.lng, 0));
  if (map.distance(centre, inside) * 2 ** map.getZoom() > 2) map.panTo(inside, {animate: false});
  else paintView();
});

new ResizeObserver(() => {
  map.invalidateSize();
  if (slide) fence();
  if (scene) setScene(scene);
}).observe(element("viewer"));

// The wheel scrolls the page, unless the map was clicked since the pointer came, or Ctrl is down as in a trackpad's pinch.
let wheelZooms = false, hintTimer;
element("frame").addEventListener("pointerdown", () => { wheelZooms = true; }, {capture: true});
element("frame").addEventListener("pointerleave", () => { wheelZooms = false; });
element("frame").addEventListener("wheel", event => {
  const isPastWhole = event.deltaY > 0 && map.getZoom() <= map.getMinZoom() + 1e-6;
  // Leaflet's own rate differs sixfold between systems. A notch zooms by an eighth, and a pinch follows the fingers.
  const isPinch = event.ctrlKey && Math.abs(event.deltaY) < 50, pixels = event.deltaY * (event.deltaMode ? 33 : 1);
  map.options.wheelPxPerZoomLevel = (isPinch ? 72 : 420) * Math.abs(L.DomEvent.getWheelDelta(event) / pixels || 1);
  if (event.ctrlKey || event.metaKey || (wheelZooms && !isPastWhole)) return;
  event.stopPropagation();
  element("hint").hidden = wheelZooms;
  clearTimeout(hintTimer);
  hintTimer = setTimeout(() => { element("hint").hidden = true; }, 1200);
}, {capture: true, passive: true});
