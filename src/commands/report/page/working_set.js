// How many lines and pages hold a share of the executed instructions.

const PAGE_SIZE = 4096;
const UNITS = [
  { name: "Cache lines of 64 B", size: LINE_SIZE },
  { name: "Pages of 4 KiB", size: PAGE_SIZE },
  { name: "Huge pages of 2 MiB", size: 2 << 20 },
];

/**
 * The share of all instructions in the hottest unit of `size` bytes, in the hottest two, and so on.
 * @param {Side} side
 * @param {number} size
 */
function cumulativeShares(side, size) {
  /** @type {number[]} */
  const sums = [];
  let last = -1;
  side.lines.forEach((line, index) => {
    const unit = Math.floor((line * LINE_SIZE) / size);
    if (unit !== last) sums.push(0);
    sums[sums.length - 1] += side.instructions[index];
    last = unit;
  });
  const total = sums.reduce((all, one) => all + one, 0);
  let sum = 0;
  return Float64Array.from(sums)
    .sort()
    .reverse()
    .map((one) => (sum += one) / total);
}

/**
 * @param {Float64Array} shares
 * @param {number} wanted
 */
function unitsFor(shares, wanted) {
  return wanted < 1 ? shares.findIndex((reached) => reached >= wanted) + 1 : shares.length;
}

/**
 * Returns all the cache lines and all the pages that ran, before and after.
 * @param {Side[]} sides
 */
function showWorkingSet(sides) {
  const curves = UNITS.map((unit) => sides.map((side) => cumulativeShares(side, unit.size)));
  UNITS.forEach((unit, index) => {
    [0.9, 0.99, 1].forEach((wanted, row) => {
      const pair = curves[index].map((shares) => unitsFor(shares, wanted));
      const cells = [row ? "" : unit.name, share(wanted, 1), ...pair.map(count), change("td", pair)];
      byId("working-set-rows").append(tableRow(cells));
    });
  });
  drawCurves(curves[1]);
  const [lines, pages] = curves.map((pair) => pair.map((shares) => shares.length));
  return { lines, pages };
}

/**
 * @param {string} tag
 * @param {Record<string, number | string>} attributes
 * @param {string} text
 */
function draw(tag, attributes, text = "") {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => shape.setAttribute(name, String(value)));
  shape.textContent = text;
  byId("curves").append(shape);
}

/** @param {Float64Array[]} curves */
function drawCurves(curves) {
  const [left, right, top, bottom, steps] = [44, 520, 12, 246, 240];
  const most = Math.max(2, ...curves.map((curve) => curve.length));
  const x = (/** @type {number} */ pages) => left + ((right - left) * Math.log(pages)) / Math.log(most);
  const y = (/** @type {number} */ reached) => bottom - (bottom - top) * reached;
  for (let reached = 0; reached <= 1; reached += 0.25) {
    draw("line", { x1: left, x2: right, y1: y(reached), y2: y(reached) });
    draw("text", { x: left - 8, y: y(reached) + 4, "text-anchor": "end" }, share(reached, 1));
  }
  for (let pages = 1; pages <= most; pages *= most > 256 ? 10 : 2) {
    draw("line", { x1: x(pages), x2: x(pages), y1: top, y2: bottom });
    draw("text", { x: x(pages), y: bottom + 17, "text-anchor": "middle" }, count(pages));
  }
  const caption = "Share of executed instructions in the hottest N pages of 4 KiB";
  draw("text", { x: (left + right) / 2, y: bottom + 38, "text-anchor": "middle" }, caption);
  for (const curve of curves) {
    const points = Array.from({ length: steps + 1 }, (_, step) => {
      const pages = Math.round(most ** (step / steps));
      return `${x(pages)},${y(pages < curve.length ? curve[pages - 1] : 1)}`;
    });
    draw("polyline", { points: points.join(" ") });
  }
}
