// Draws the heatmap, and a mark round each of the galleries' tiles, on a canvas that lies over the slide.

const HATCH_PERIOD = 10; // pixels of the screen
const HATCH_STRIPE = 3;

async function loadPicture(url) {
  const picture = new Image();
  picture.src = url;
  await picture.decode();
  return picture;
}

// Return a square of the stripes that cover the tiles which the model did not look at.
function hatching() {
  const square = new OffscreenCanvas(HATCH_PERIOD, HATCH_PERIOD);
  const pen = square.getContext("2d");
  for (let y = 0; y < HATCH_PERIOD; y++) {
    for (let x = 0; x < HATCH_PERIOD; x++) {
      pen.fillStyle = (x + y) % HATCH_PERIOD < HATCH_STRIPE ? "#464e5cd9" : "#ffffffd9";
      pen.fillRect(x, y, 1, 1);
    }
  }
  return square;
}

class Overlay {
  opacity = 0;
  chosen = null; // the number of a mark

  // `grid` has a pixel for each tile. It and the `marks` are placed in level-0 pixels.
  constructor(canvas, grid, marks) {
    this.canvas = canvas;
    this.pen = canvas.getContext("2d");
    this.grid = grid;
    this.marks = marks;
  }

  async load() {
    this.heat = await loadPicture(this.grid.heat);
    this.skipped = this.grid.skipped && (await loadPicture(this.grid.skipped));
    this.stripes = this.pen.createPattern(hatching(), "repeat");
  }

  // `view` is the part of the slide that the canvas covers, in level-0 pixels.
  draw(view) {
    const { canvas, pen } = this;
    // Setting the size also clears the canvas, and resets the pen.
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
    const scale = canvas.width / view.width;
    const place = (x, y) => ({ x: (x - view.x) * scale, y: (y - view.y) * scale });
    const corner = place(this.grid.x, this.grid.y);
    const side = this.grid.pitch * scale;

    if (this.skipped) {
      this.drawCells(this.skipped, corner, side);
      pen.globalCompositeOperation = "source-in";
      pen.globalAlpha = this.opacity;
      pen.fillStyle = this.stripes;
      pen.fillRect(0, 0, canvas.width, canvas.height);
      pen.globalCompositeOperation = "source-over";
    }
    pen.globalAlpha = this.opacity;
    this.drawCells(this.heat, corner, side);

    pen.globalAlpha = 1;
    this.marks.forEach((mark, number) => {
      const isChosen = number === this.chosen;
      if (!isChosen && !(mark.isLit && this.opacity)) return;
      const { x, y } = place(mark.x, mark.y);
      pen.strokeStyle = isChosen ? "#00c853" : "#111";
      pen.lineWidth = (isChosen ? 3 : 1.5) * devicePixelRatio;
      pen.strokeRect(x, y, side, side);
    });
  }

  // Draw only the cells that are in view, since a browser places a hugely enlarged picture inexactly.
  drawCells(picture, corner, side) {
    const left = clamp(Math.floor(-corner.x / side), 0, picture.width);
    const top = clamp(Math.floor(-corner.y / side), 0, picture.height);
    const columns = clamp(Math.ceil((this.canvas.width - corner.x) / side), 0, picture.width) - left;
    const rows = clamp(Math.ceil((this.canvas.height - corner.y) / side), 0, picture.height) - top;
    // Cells smaller than a pixel are blended, or a lone one could be dropped.
    this.pen.imageSmoothingEnabled = side < 1;
    const target = [corner.x + left * side, corner.y + top * side, columns * side, rows * side];
    this.pen.drawImage(picture, left, top, columns, rows, ...target);
  }
}

