// The viewer of a served report. OpenSeadragon shows the report's own thumbnail, and over it the server's tiles.
// Its viewport's coordinates are the slide's level-0 pixels, which is what keeps every layer in register.

const MICRONS_AT_1X = 10; // in a pixel, so that 0.5 microns a pixel is 20x
const MOST_ENLARGED = 2; // pixels of the screen in one of the slide's
const MOST_ENLARGED_THUMBNAIL = 16;
const TILES_AT_ONCE = 4;
const ASK_AGAIN = 1000; // milliseconds
const STEP = 0.15; // of the view, for an arrow key
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const SLIDE_IS_AWAY = [401, 403, 404, 409, 503]; // statuses of a tile
const NO_ANSWER = "The server does not answer, so only the thumbnail is shown. Load the page again to try once more.";
const SHUT_OUT = "Your link or your session has ended, so only the thumbnail is shown. Open the report again.";
const MISSING_TILES = "Some of the slide could not be read. Those parts stay blurred.";

const layout = JSON.parse(one("#map").dataset.layout);
const thumbnail = one("#map image");
const tileButtons = all(".tiles button");
const isLit = all(".mark").map((mark) => !mark.classList.contains("unlit"));
const marks = layout.tiles.map(([x, y], number) => ({ x, y, isLit: isLit[number] }));

let cells = null; // the layer of the server's tiles, while there is one
let mpp = layout.mpp; // along the ruler

// The controls go above the slide. On a laptop they would be off the screen, and the wheel zooms instead of scrolling.
one("#frame").before(one("#zoom-notice"), one(".tools"));
one("#frame").after(one(".key"));
one("#map").after(one("#deep"), one("#overlay"), one("#power"));
one("#fit").after(one("#powers"));
one("#opacity").parentElement.prepend(one("#heat-on"), " ");
one("#hint").replaceWith(one("#keys"));
one("#opacity").ariaLabel = "The heatmap's opacity";
one("#opacity").value = 0.5; // so that the cells show through

const overlay = new Overlay(one("#overlay"), layout.grid, marks);
const viewer = OpenSeadragon({
  element: one("#deep"),
  drawer: "canvas", // which needs no graphics card
  showNavigationControl: false,
  keyboardNavEnabled: false, // its keys also turn and flip the slide, which the overlay would not follow
  gestureSettingsMouse: { clickToZoom: false, dblClickToZoom: true },
  animationTime: matchMedia("(prefers-reduced-motion)").matches ? 0 : 0.6,
  zoomPerScroll: 1.4,
  minZoomImageRatio: 1,
  minPixelRatio: 0.71, // so that a tile is never enlarged by more than 1.4, short of full power
  imageLoaderLimit: TILES_AT_ONCE,
  immediateRender: true, // the thumbnail stands in for the coarser levels
  preserveImageSizeOnResize: true,
});
const viewport = viewer.viewport;

const say = (text) => (one("#zoom-notice").textContent = text);
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const addLayer = (layer) =>
  new Promise((resolve) => viewer.addTiledImage({ ...layer, success: (event) => resolve(event.item) }));

// Return OpenSeadragon's zoom at which a pixel of the screen spans this many of level 0.
const zoomFor = (slidePixels) => 1 / (viewport.getContainerSize().x * slidePixels);

function draw() {
  const view = viewport.getBounds(true);
  const slidePixels = view.width / viewport.getContainerSize().x;
  overlay.opacity = one("#heat-on").checked ? Number(one("#opacity").value) : 0;
  overlay.draw(view);
  drawRuler(mpp * slidePixels);
  const power = Number((MICRONS_AT_1X / (mpp * slidePixels)).toPrecision(2));
  one("#power").textContent = `${power}×${slidePixels < 0.99 ? ", enlarged" : ""}`;
}

function limitZoom() {
  const thumbnailPixel = layout.thumbnail.width / thumbnail.width.baseVal.value;
  const finest = cells ? 1 / MOST_ENLARGED : Math.max(thumbnailPixel / MOST_ENLARGED_THUMBNAIL, 1 / MOST_ENLARGED);
  viewport.maxZoomLevel = Math.max(zoomFor(finest), viewport.getHomeZoom());
  viewport.minZoomLevel = Math.min(zoomFor(1), viewport.getHomeZoom());
  viewport.applyConstraints();
  all("[data-power], #full").forEach((button) => (button.disabled = !cells));
}

function zoomTo(zoom) {
  viewport.zoomTo(clamp(zoom, viewport.getMinZoom(), viewport.getMaxZoom()));
  viewport.applyConstraints();
}

function move(across, down) {
  const view = viewport.getBounds();
  viewport.panBy(new OpenSeadragon.Point(across * STEP * view.width, down * STEP * view.height));
  viewport.applyConstraints();
}

// Fly to a gallery's tile: at full power, or as near to that as shows all of it.
function choose(number) {
  overlay.chosen = number;
  tileButtons.forEach((button, other) => button.classList.toggle("chosen", other === number));
  const side = layout.grid.pitch;
  const room = viewport.getContainerSize();
  viewport.panTo(new OpenSeadragon.Point(marks[number].x + side / 2, marks[number].y + side / 2));
  zoomTo(zoomFor(Math.max(1, (1.2 * side) / Math.min(room.x, room.y))));
  one("#frame").parentElement.scrollIntoView({ block: "nearest" });
  viewer.canvas.focus({ preventScroll: true });
  draw();
}

function chooseNext(step) {
  const last = overlay.chosen ?? (step > 0 ? -1 : 0);
  choose((last + step + marks.length) % marks.length);
}

// Return the server's account of the slide, or null once the page has said why there is none.
async function askForSlide() {
  try {
    for (;;) {
      const answer = await fetch("slide");
      if (answer.status === 200) return await answer.json();
      say([401, 403].includes(answer.status) ? SHUT_OUT : (await answer.json()).detail);
      if (![202, 503].includes(answer.status)) return null;
      await sleep(ASK_AGAIN);
    }
  } catch {
    say(NO_ANSWER);
    return null;
  }
}

// Fetch a tile ourselves, since only the status tells a damaged tile from a slide that can no longer be had.
async function loadTile(job) {
  try {
    const answer = await fetch(job.src);
    if (answer.ok) {
      job.finish(await createImageBitmap(await answer.blob()), null, "imageBitmap");
      return;
    }
    if (SLIDE_IS_AWAY.includes(answer.status)) reconnect();
    else say(MISSING_TILES);
  } catch {
    reconnect();
  }
  job.fail("The server gave no tile.", null);
}

function tileSource(slide) {
  return {
    width: slide.width,
    height: slide.height,
    tileSize: slide.tile_size,
    tileOverlap: slide.overlap,
    minLevel: slide.levels[0],
    maxLevel: slide.levels.at(-1),
    tileExists(level, column, row) {
      const count = this.getNumTiles(level);
      const isInside = column >= 0 && column < count.x && row >= 0 && row < count.y;
      return isInside && slide.levels.includes(level);
    },
    getTileUrl: (level, column, row) => `tiles/${level}/${column}_${row}.jpg`,
    downloadTileStart: loadTile,
  };
}

// Lay the server's tiles over the thumbnail, if it has the slide.
async function connect() {
  const slide = await askForSlide();
  if (slide) {
    say("");
    // The report's figure is the mean of the file's two, which may differ, or else it was given in their place.
    const [across, down] = slide.stated_mpp ?? [NaN, NaN];
    if (Math.abs((across + down) / 2 / layout.mpp - 1) < 1e-6) mpp = across;
    cells = await addLayer({ tileSource: tileSource(slide), x: slide.x, y: slide.y, width: slide.width });
  }
  limitZoom();
  draw();
}

// Start again with a new layer, since OpenSeadragon never asks twice for a tile.
async function reconnect() {
  if (!cells) return;
  viewer.world.removeItem(cells);
  cells = null;
  await sleep(ASK_AGAIN);
  await connect();
}

const KEYS = {
  "+": () => one("#in").click(),
  "=": () => one("#in").click(),
  "-": () => one("#out").click(),
  0: () => one("#fit").click(),
  f: () => one("#full").click(),
  h: () => one("#heat-on").click(),
  n: () => chooseNext(1),
  p: () => chooseNext(-1),
};

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || one("dialog").open) return;
  // Elsewhere, the arrows scroll the page or move the slider.
  const isOnViewer = event.target.matches("#deep *, .tools button");
  if (event.key in ARROWS && isOnViewer) move(...ARROWS[event.key]);
  else if (event.key.toLowerCase() in KEYS) KEYS[event.key.toLowerCase()]();
  else return;
  event.preventDefault();
}

function listen() {
  one("#in").onclick = () => zoomTo(viewport.getZoom() * 2);
  one("#out").onclick = () => zoomTo(viewport.getZoom() / 2);
  one("#fit").onclick = () => viewport.goHome();
  one("#full").onclick = () => zoomTo(zoomFor(1));
  all("[data-power]").forEach((button) => {
    button.onclick = () => zoomTo(zoomFor(MICRONS_AT_1X / button.dataset.power / mpp));
  });
  one("#screen").onclick = () =>
    document.fullscreenElement ? document.exitFullscreen() : one("#frame").parentElement.requestFullscreen();
  one("#heat-on").onchange = draw;
  one("#opacity").oninput = () => {
    one("#heat-on").checked = true;
    draw();
  };
  tileButtons.forEach((button, number) => {
    button.onclick = () => {
      choose(number);
      if (!cells) enlarge(button);
    };
  });
  document.addEventListener("keydown", onKey, { capture: true });
  viewer.addHandler("update-viewport", draw);
  viewer.addHandler("after-resize", limitZoom);
}

async function start() {
  await overlay.load();
  const picture = { type: "image", url: thumbnail.getAttribute("href"), buildPyramid: false };
  await addLayer({ tileSource: picture, ...layout.thumbnail });
  viewport.goHome(true);
  listen();
  limitZoom();
  draw();
  await connect();
}

start();
