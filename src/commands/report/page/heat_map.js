// The address space of both files, at one scale.

/** From cool to hot. Lightness falls throughout, so the order shows without colour too. */
const RAMP = [
  [253, 226, 140],
  [252, 168, 62],
  [234, 88, 47],
  [176, 26, 84],
  [84, 10, 104],
];
/** The colours span this many powers of ten. */
const DECADES = 6;
const CELLS_AT_FIRST = 12000;
/** Browsers refuse much larger canvases. */
const MOST_ROWS = 16000;

const DARK = matchMedia("(prefers-color-scheme: dark)");

/** @param {number} level From 0 to 1. */
function colour(level) {
  const position = (DARK.matches ? 1 - level : level) * (RAMP.length - 1);
  const index = Math.min(Math.floor(position), RAMP.length - 2);
  const mix = RAMP[index].map((low, channel) => low + (RAMP[index + 1][channel] - low) * (position - index));
  return [...mix, 255];
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {(pixel: number) => number[] | null} colourOf
 */
function paint(canvas, colourOf) {
  const image = new ImageData(canvas.width, canvas.height);
  for (let pixel = 0; pixel < canvas.width * canvas.height; pixel++) {
    const channels = colourOf(pixel);
    if (channels) image.data.set(channels, 4 * pixel);
  }
  /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d")).putImageData(image, 0, 0);
}

/** One region, cut into cells. */
class Grid {
  /**
   * @param {Side} side
   * @param {Region} region
   * @param {number} cellSize
   */
  constructor(side, region, cellSize) {
    this.region = region;
    this.cellSize = cellSize;
    this.first = Math.floor(region.start / cellSize);
    this.sums = new Float64Array(Math.ceil(region.end / cellSize) - this.first);
    /** The row of the function that has each cell's hottest line. */
    this.functions = new Uint32Array(this.sums.length);
    const hottest = new Float64Array(this.sums.length);
    side.lines.forEach((line, index) => {
      if ((line + 1) * LINE_SIZE <= region.start || line * LINE_SIZE >= region.end) return;
      const cell = Math.floor((line * LINE_SIZE) / cellSize) - this.first;
      this.sums[cell] += side.instructions[index];
      if (side.instructions[index] > hottest[cell]) {
        hottest[cell] = side.instructions[index];
        this.functions[cell] = side.functions[index];
      }
    });
    /** Instructions that the rewrite removed are missing from the output's total. */
    this.total = side.instructions.reduce((all, one) => all + one, 0);
    this.peak = this.sums.reduce((peak, sum) => Math.max(peak, sum), 0);
  }
}

class HeatMap {
  /**
   * @param {Side[]} sides
   * @param {FunctionTable} table
   */
  constructor(sides, table) {
    this.sides = sides;
    this.table = table;
    this.extent = Math.max(...sides[1].regions.map((region) => region.end - region.start));
    this.columns = this.extent > 256 << 10 ? 128 : this.extent > 16 << 10 ? 64 : 32;
    const select = /** @type {HTMLSelectElement} */ (byId("cell-size"));
    for (let size = LINE_SIZE; ; size *= 2) {
      if (this.extent / size / this.columns < MOST_ROWS) select.add(new Option(bytes(size), String(size)));
      if (this.extent / size <= CELLS_AT_FIRST) break;
    }
    select.selectedIndex = select.length - 1;
    const show = () => this.show(Number(select.value));
    select.addEventListener("change", show);
    DARK.addEventListener("change", show);
    show();
  }

  /** @param {number} cellSize */
  show(cellSize) {
    const grids = this.sides.map((side) => side.regions.map((region) => new Grid(side, region, cellSize)));
    const peak = Math.max(1, ...grids.flat().map((grid) => grid.peak));
    const floor = Math.min(peak / 10, Math.max(1, peak / 10 ** DECADES));
    const level = (/** @type {number} */ sum) => Math.max(0, Math.log(sum / floor) / Math.log(peak / floor));
    ["map-before", "map-after"].forEach((id, side) => {
      byId(id).replaceChildren(...grids[side].map((grid) => this.figure(grid, level)));
    });
    const ramp = /** @type {HTMLCanvasElement} */ (byId("ramp"));
    paint(ramp, (pixel) => colour(pixel / (ramp.width - 1)));
    const percent = (/** @type {number} */ sum) =>
      (sum / grids[0][0].total).toLocaleString("en-US", { style: "percent", maximumSignificantDigits: 2 });
    byId("coolest").textContent = `≤ ${percent(floor)}`;
    byId("hottest").textContent = percent(peak);
  }

  /**
   * @param {Grid} grid
   * @param {(sum: number) => number} level
   */
  figure(grid, level) {
    const { region, sums } = grid;
    const canvas = /** @type {HTMLCanvasElement} */ (make("canvas", ""));
    [canvas.width, canvas.height] = [this.columns, Math.max(1, Math.ceil(sums.length / this.columns))];
    const idle = DARK.matches ? [38, 46, 58, 255] : [230, 233, 239, 255];
    paint(canvas, (cell) => (cell >= sums.length ? null : sums[cell] ? colour(level(sums[cell])) : idle));
    const cells = make("div", this.columns < 128 ? "cells ruled" : "cells", canvas);
    cells.style.setProperty("--columns", String(canvas.width));
    cells.style.setProperty("--rows", String(canvas.height));

    const cellAt = (/** @type {MouseEvent} */ event) => {
      const box = canvas.getBoundingClientRect();
      const [x, y] = [event.clientX - box.left, event.clientY - box.top].map((distance) =>
        Math.max(0, Math.floor((distance * canvas.width) / box.width)),
      );
      return y * canvas.width + Math.min(x, canvas.width - 1);
    };
    canvas.addEventListener("mousemove", (event) => this.explain(grid, cellAt(event), event));
    canvas.addEventListener("mouseleave", () => (byId("tip").hidden = true));
    canvas.addEventListener("click", (event) => {
      const cell = cellAt(event);
      if (sums[cell]) this.table.reveal(hex(this.table.columns.address[grid.functions[cell]]), "all");
    });
    const ran = sums.reduce((all, one) => all + one, 0);
    const title = `${region.name}, ${bytes(region.end - region.start)}: ${share(Math.min(ran, grid.total), grid.total)} of instructions`;
    const range = make("span", "code", `${hex(region.start)}–${hex(region.end)}`);
    return make("figure", "", make("figcaption", "", make("span", "", title), range), make("div", "viewport", cells));
  }

  /**
   * @param {Grid} grid
   * @param {number} cell
   * @param {MouseEvent} event
   */
  explain(grid, cell, event) {
    const tip = byId("tip");
    tip.hidden = cell >= grid.sums.length;
    const [start, sum] = [(grid.first + cell) * grid.cellSize, grid.sums[cell]];
    const heat = sum ? `${share(sum, grid.total)} of instructions` : "never ran";
    tip.replaceChildren(make("div", "quiet", `${hex(start)}: ${heat}`));
    if (sum) tip.append(make("div", "code", this.table.name(grid.functions[cell]).slice(0, 300)));
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
  }
}
