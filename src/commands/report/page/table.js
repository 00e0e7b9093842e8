// The table of functions. Only one page of rows is ever in the document, and a search gives way to
// the browser between chunks, so that typing stays smooth at any size.

const ROWS_PER_PAGE = 50;
/** A search that has worked for this many milliseconds shows what it has, and lets events in. */
const TIME_SLICE = 30;

/** By their numbers. The reasons for pinning follow. */
const FATES = [
  { name: "left", meaning: "Not chosen for rewriting" },
  { name: "forwarded", meaning: "It has a new body, but pointers to it keep the old address" },
  { name: "repointed", meaning: "It has a new body and a new address; the old body may still run" },
  { name: "reclaimed", meaning: "It has a new body and a new address, and nothing reaches the old body" },
];

/** @param {string} text */
function literal(text) {
  return text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
}

/** Lets the browser draw and handle events. Unlike a timer, this is not slowed down. */
function giveWay() {
  return new Promise((resolve) => {
    const channel = new MessageChannel();
    channel.port1.onmessage = resolve;
    channel.port2.postMessage(null);
  });
}

class FunctionTable {
  /** @param {Summary} summary */
  constructor(summary) {
    this.summary = summary;
    this.fates = [...FATES, ...summary.pinned.map(({ reason }) => ({ name: "pinned", meaning: reason }))];
    const column = () => new Float64Array(summary.listed);
    /** @type {Record<Column, Float64Array>} By row. Rows are numbered from the hottest. */
    this.columns = {
      address: column(),
      size: column(),
      fate: column(),
      output: column(),
      fragments: column(),
      calls: column(),
      instructions: column(),
    };
    /** @type {Names[]} The chunks unpacked so far. */
    this.chunks = [];
    /** @type {Promise<void>[]} Settled as each chunk is there. */
    this.arrivals = [];
    /** The rows that match, in the order in which they are shown. */
    this.matches = new Uint32Array(0);
    /** @type {string[]} */
    this.words = [];
    /** @type {{ column: Column, isAscending: boolean }} */
    this.order = summary.profile ? { column: "instructions", isAscending: false } : { column: "address", isAscending: true };
    this.firstOrder = this.order;
    this.page = 0;
    /** Counts searches, so that one which is overtaken stops. */
    this.searches = 0;
    this.input = /** @type {HTMLInputElement} */ (byId("search"));
    this.filter = /** @type {HTMLSelectElement} */ (byId("fate-filter"));
    this.sorters = Array.from(byId("table").querySelectorAll("button"));

    let previous = Promise.resolve();
    for (const script of embedded("chunk")) {
      previous = previous.then(async () => this.add(await unpack(script)));
      this.arrivals.push(previous);
    }
    this.listen();
  }

  listen() {
    this.filter.append(new Option("Any fate", "all"), new Option("Moved", "moved"), new Option("Pinned", "pinned"));
    this.fates.forEach(({ name, meaning }, number) => {
      this.filter.add(new Option(number < FATES.length ? `Only ${name}` : `Pinned: ${meaning}`, String(number)));
    });
    this.input.addEventListener("input", () => this.search());
    this.filter.addEventListener("change", () => this.search());
    for (const button of this.sorters) {
      const column = /** @type {Column} */ (button.dataset.column);
      button.addEventListener("click", () => {
        const isAddress = column === "address" || column === "output";
        this.order = { column, isAscending: column === this.order.column ? !this.order.isAscending : isAddress };
        this.search();
      });
    }
    Object.entries({ previous: -1, next: 1 }).forEach(([id, step]) => {
      byId(id).addEventListener("click", () => {
        this.page += step;
        this.show();
      });
    });
  }

  /** @param {Chunk} chunk */
  add(chunk) {
    const first = this.chunks.length ? this.chunks.length * (this.chunks[0].starts.length - 1) : 0;
    for (const [name, values] of Object.entries(this.columns)) values.set(chunk[/** @type {Column} */ (name)], first);
    const starts = [0];
    chunk.address.forEach((_, index) => starts.push(chunk.names.indexOf("\n", starts[index]) + 1));
    this.chunks.push({ first, names: chunk.names, starts });
  }

  /** @param {number} row */
  name(row) {
    const chunk = this.chunks.length && this.chunks[Math.floor(row / (this.chunks[0].starts.length - 1))];
    return chunk ? chunk.names.slice(chunk.starts[row - chunk.first], chunk.starts[row - chunk.first + 1] - 1) : "";
  }

  /**
   * @param {string} query
   * @param {string} fate
   */
  reveal(query, fate) {
    [this.input.value, this.filter.value] = [query, fate];
    this.search();
    byId("functions").scrollIntoView();
  }

  /**
   * Reads the controls. The result calls `found` with each row of a chunk that matches them.
   * @returns {(chunk: Names, found: (row: number) => void) => void}
   */
  scanner() {
    const { address, size, output, fate } = this.columns;
    const [query, wanted] = [this.input.value.trim(), this.filter.value];
    const allowed = this.fates.map(({ name }, number) => {
      const group = name === "left" || name === "pinned" ? name : "moved";
      return ["all", group, String(number)].includes(wanted);
    });
    const place = /^0x[0-9a-f]+$/i.test(query) ? Number(query) : 0;
    const isAtPlace = (/** @type {number} */ row) => (address[row] <= place && place < address[row] + size[row]) || output[row] === place;
    const words = place ? [] : query.split(/\s+/).filter(Boolean);
    this.words = words.sort((a, b) => b.length - a.length).map(literal);
    const [longest, ...others] = this.words.map((word, index) => new RegExp(word, index ? "i" : "gi"));
    return ({ first, names, starts }, found) => {
      for (let index = 0; index < starts.length - 1; index++) {
        if (longest) {
          // One search of the whole text passes over all the names that lack the longest word.
          longest.lastIndex = starts[index];
          if (!longest.test(names)) return;
          while (starts[index + 1] < longest.lastIndex) index++;
        }
        const row = first + index;
        if (allowed[fate[row]] && (!place || isAtPlace(row)) && others.every((word) => word.test(this.name(row)))) found(row);
      }
    };
  }

  async search() {
    const [number, scan] = [++this.searches, this.scanner()];
    const isInFirstOrder = this.order.column === this.firstOrder.column && this.order.isAscending === this.firstOrder.isAscending;
    const found = new Uint32Array(this.summary.listed);
    let [length, shown, pause] = [0, 0, performance.now() + TIME_SLICE];
    this.page = 0;
    byId("table").setAttribute("aria-busy", "true");
    for (const [index, arrival] of this.arrivals.entries()) {
      if (index > 0 && (performance.now() > pause || index >= this.chunks.length)) {
        if (isInFirstOrder && shown < Math.min(length, ROWS_PER_PAGE)) {
          [this.matches, shown] = [found.subarray(0, length), length];
          this.show();
        }
        byId("status").textContent = `Searching… ${count(length)} so far`;
        await giveWay();
        pause = performance.now() + TIME_SLICE;
      }
      await arrival;
      if (number !== this.searches) return;
      scan(this.chunks[index], (row) => (found[length++] = row));
    }
    this.matches = isInFirstOrder ? found.subarray(0, length) : this.sorted(found.subarray(0, length));
    this.page = 0;
    this.show();
    byId("table").setAttribute("aria-busy", "false");
  }

  /**
   * Sorts each value and row as one integer, which is many times quicker than with a comparison.
   * @param {Uint32Array} rows
   */
  sorted(rows) {
    const { column, isAscending } = this.order;
    const values = this.columns[column];
    const range = { lowest: Infinity, highest: 0 };
    for (const row of rows) {
      if (values[row]) range.lowest = Math.min(range.lowest, values[row]);
      range.highest = Math.max(range.highest, values[row]);
    }
    const keys = new BigUint64Array(rows.length);
    const [halves, floats] = [new Uint32Array(keys.buffer), new Float32Array(keys.buffer)];
    // Values too far apart for 32 bits are rounded to floats, whose bits order as they do.
    const isWide = range.highest - range.lowest >= 2 ** 32 - 2;
    rows.forEach((row, index) => {
      const high = 2 * index + 1;
      if (isWide) floats[high] = values[row];
      else halves[high] = values[row] ? values[row] - range.lowest + 1 : 0;
      // Rows without a new address come last either way.
      if (!isAscending || (column === "output" && !values[row])) halves[high] = ~halves[high];
      halves[high - 1] = row;
    });
    keys.sort();
    return rows.map((_, index) => halves[2 * index]);
  }

  /** @param {number} row */
  element(row) {
    const { address, size, fate, output, fragments, calls, instructions } = this.columns;
    const name = this.name(row);
    const parts = this.words.length ? name.split(new RegExp(`(${this.words.join("|")})`, "i")) : [name];
    const { name: fateName, meaning } = this.fates[fate[row]];
    const fateCell = make("td", `fate-${fateName}`, fateName);
    fateCell.title = meaning;
    return tableRow([
      nameCell(...parts.map((part, index) => (index % 2 ? make("mark", "", part) : part))),
      make("td", "profiled", instructions[row] ? share(instructions[row], this.summary.instructions) : ""),
      make("td", "profiled", calls[row] ? count(calls[row]) : ""),
      count(size[row]),
      make("td", "code", hex(address[row])),
      make("td", "code", output[row] ? hex(output[row]) : ""),
      fragments[row] ? count(fragments[row]) : "",
      fateCell,
    ]);
  }

  show() {
    const [start, total] = [this.page * ROWS_PER_PAGE, this.matches.length];
    const rows = Array.from(this.matches.subarray(start, start + ROWS_PER_PAGE));
    byId("rows").replaceChildren(...rows.map((row) => this.element(row)));
    byId("status").textContent = total ? `${count(start + 1)}–${count(start + rows.length)} of ${counted(total, "function")}` : "No function matches";
    byId("previous").toggleAttribute("disabled", start === 0);
    byId("next").toggleAttribute("disabled", start + ROWS_PER_PAGE >= total);
    for (const button of this.sorters) {
      const header = /** @type {HTMLElement} */ (button.parentElement);
      if (button.dataset.column !== this.order.column) header.removeAttribute("aria-sort");
      else header.setAttribute("aria-sort", this.order.isAscending ? "ascending" : "descending");
    }
  }
}
