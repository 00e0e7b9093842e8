"use strict";
// Elements, embedded data and numbers. Text reaches the page only as text nodes, never as markup.

const LINE_SIZE = 64;

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

/** @param {(HTMLElement | string)[]} cells Finished cells, or the text of plain ones. */
function tableRow(cells) {
  return make("tr", "", ...cells.map((cell) => (typeof cell === "string" ? make("td", "", cell) : cell)));
}

/** @param {...(Node | string)} parts */
function nameCell(...parts) {
  const cell = make("td", "name code", ...parts);
  cell.tabIndex = -1;
  cell.title = cell.textContent || "";
  return cell;
}

/** @param {string} className */
function embedded(className) {
  return Array.from(document.scripts).filter((script) => script.className === className);
}

/**
 * @param {HTMLScriptElement} script
 * @returns {Promise<any>}
 */
async function unpack(script) {
  if (script.type === "application/json") return JSON.parse(script.text);
  const packed = atob(script.text);
  const bytes = new Uint8Array(packed.length);
  for (let index = 0; index < packed.length; index++) bytes[index] = packed.charCodeAt(index);
  const stream = /** @type {ReadableStream} */ (new Response(bytes).body);
  return new Response(stream.pipeThrough(new DecompressionStream("deflate"))).json();
}

/** @param {number} value */
function count(value) {
  return value.toLocaleString("en-US");
}

/**
 * @param {number} value
 * @param {string} noun
 */
function counted(value, noun) {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number} value */
function bytes(value) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  return `${count(Number((value / 1024 ** power).toFixed(1)))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** @param {number} value */
function hex(value) {
  return `0x${value.toString(16)}`;
}

/**
 * Rounds down, so that 100% means all.
 * @param {number} part
 * @param {number} whole
 */
function share(part, whole) {
  if (part <= 0) return "0%";
  const hundredths = Math.floor((10000 * part) / whole + 1e-6);
  if (hundredths === 0) return "<0.01%";
  return hundredths < 1000 ? `${(hundredths / 100).toFixed(2)}%` : `${Math.floor(hundredths / 10) / 10}%`;
}

/**
 * The change of something of which less is better.
 * @param {string} tag
 * @param {number[]} pair
 */
function change(tag, [before, after]) {
  if (before === after) return make(tag, "quiet", "same");
  const percent = Math.abs((100 * after) / before - 100).toFixed(1);
  if (after < before) return make(tag, "good", `−${percent}%`);
  return make(tag, "bad", before ? `+${percent}%` : "new");
}
