// Zooms and moves the slide in a report, and shows a gallery's tile when it is chosen.

const MOST_ZOOM = 16;
const TILES_ACROSS = 12; // in view, after a tile is chosen

const map = one("#map");
const view = map.viewBox.baseVal; // the part that is shown, in pixels of the thumbnail
const whole = { width: view.width, height: view.height };

const currentZoom = () => whole.width / view.width;
const currentCentre = () => ({ x: view.x + view.width / 2, y: view.y + view.height / 2 });
const screenPixelsInOne = () => map.getScreenCTM().a;
const showScale = () => drawRuler(map.dataset.microns / screenPixelsInOne());

// Centre the view on a point, as far as the slide's edges allow.
function show(x, y, wantedZoom) {
  const zoom = clamp(wantedZoom, 1, MOST_ZOOM);
  view.width = whole.width / zoom;
  view.height = whole.height / zoom;
  view.x = clamp(x - view.width / 2, 0, whole.width - view.width);
  view.y = clamp(y - view.height / 2, 0, whole.height - view.height);
  showScale();
}

// Zoom so that `point` stays where it is on the screen.
function zoomBy(step, point = currentCentre()) {
  const zoom = clamp(currentZoom() * step, 1, MOST_ZOOM);
  const shrink = currentZoom() / zoom;
  const centre = currentCentre();
  show(point.x + (centre.x - point.x) * shrink, point.y + (centre.y - point.y) * shrink, zoom);
}

// Find the tile on the slide, and open its close-up if it has one.
function choose(button, mark) {
  all(".chosen").forEach((element) => element.classList.remove("chosen"));
  button.classList.add("chosen");
  mark.classList.add("chosen");
  const tile = mark.getBBox();
  show(tile.x + tile.width / 2, tile.y + tile.height / 2, whole.width / tile.width / TILES_ACROSS);
  enlarge(button);
}

map.onwheel = (event) => {
  event.preventDefault();
  const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(map.getScreenCTM().inverse());
  zoomBy(event.deltaY < 0 ? 1.25 : 0.8, pointer);
};
map.onpointerdown = (event) => map.setPointerCapture(event.pointerId);
map.onpointermove = (event) => {
  if (!map.hasPointerCapture(event.pointerId)) return;
  const centre = currentCentre();
  const scale = screenPixelsInOne();
  show(centre.x - event.movementX / scale, centre.y - event.movementY / scale, currentZoom());
};

one("#in").onclick = () => zoomBy(2);
one("#out").onclick = () => zoomBy(0.5);
one("#fit").onclick = () => show(0, 0, 1);
one("#opacity").oninput = (event) => one("#heat").setAttribute("opacity", event.target.value);

const marks = all(".mark");
all(".tiles button").forEach((button, number) => {
  button.onclick = () => choose(button, marks[number]);
});

window.onresize = showScale;
showScale();
