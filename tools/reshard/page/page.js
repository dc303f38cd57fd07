"use strict";

// Everything from the plan reaches the page as a text node or through a canvas, never as markup.
const byId = (id) => document.getElementById(id);
const plan = JSON.parse(byId("plan").textContent);
const SIDES = ["source", "target"];
const FONT = "11px system-ui, sans-serif";

/** Undoes encode() in page.cpp: a column of integers is stored as triples of first value, step and count. */
function decode(runs) {
  const values = [];
  for (let run = 0; run < runs.length; run += 3) {
    for (let at = 0; at < runs[run + 2]; at++) values.push(runs[run] + at * runs[run + 1]);
  }
  return values;
}

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children) element.append(child);
  return element;
}

const quiet = (text) => make("span", { className: "quiet" }, text);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b));
const countOf = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function formatBytes(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  let unit = 0;
  for (; bytes >= 1024 && unit + 1 < units.length; unit++) bytes /= 1024;
  return `${bytes.toFixed(unit === 0 || bytes >= 100 ? 0 : bytes >= 10 ? 1 : 2)} ${units[unit]}`;
}

/** "rank 3" or "ranks 0-3, 8", cut short if there are many stretches. */
function formatRanks(ranks) {
  const stretches = [];
  for (const rank of [...new Set(ranks)].sort((a, b) => a - b)) {
    const last = stretches.at(-1);
    if (last && last[1] + 1 === rank) last[1] = rank;
    else stretches.push([rank, rank]);
  }
  const words = stretches.map(([first, last]) => (first === last ? `${first}` : `${first}-${last}`));
  if (words.length > 6) words.splice(3, words.length - 4, "\u2026");
  return `${words.length === 1 && stretches[0][0] === stretches[0][1] ? "rank" : "ranks"} ${words.join(", ")}`;
}

/** Clears a canvas, and returns a pen that draws on it in CSS pixels. */
function penFor(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(pen, { font: FONT, textBaseline: "middle" });
}

function write(pen, text, x, y, textAlign, fillStyle = colour("quiet")) {
  Object.assign(pen, { textAlign, fillStyle }).fillText(text, x, y);
}

/** Fills whole pixels, so that neighbours meet without a seam and nothing is too thin to see. */
function fill(pen, x, y, width, height, gap = 0) {
  const [left, top] = [Math.round(x), Math.round(y)];
  const side = (length) => Math.max(1, length > 4 ? length - gap : length);
  pen.fillRect(left, top, side(Math.round(x + width) - left), side(Math.round(y + height) - top));
}

/** Shows what `describe(x, y)` says of the point under the pointer. It gets -1, -1 when the pointer leaves. */
function explain(canvas, describe) {
  const tip = byId("tip");
  canvas.onpointermove = (event) => {
    tip.textContent = describe(event.offsetX, event.offsetY) ?? "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
  };
  canvas.onpointerleave = () => {
    describe(-1, -1);
    tip.hidden = true;
  };
}

/** Divides `ranks` among at most `limit` cells, a power of two to each. */
function cellsFor(ranks, limit) {
  const each = 2 ** Math.max(0, Math.ceil(Math.log2(ranks / limit)));
  const ranksOf = (cell) => Array.from({ length: Math.min(each, ranks - cell * each) }, (_, at) => cell * each + at);
  return { each, count: Math.ceil(ranks / each), ranksOf };
}

/** Calls `draw(rank, position)` for as many of the cells as there is room to number. */
function numberCells(cells, cellSize, room, draw) {
  const every = 2 ** Math.max(0, Math.ceil(Math.log2(room / cellSize)));
  for (let cell = 0; cell < cells.count; cell += every) draw(cell * cells.each, (cell + 0.5) * cellSize);
}

const flows = Object.fromEntries(Object.entries(plan.flows).map(([key, runs]) => [key, decode(runs)]));

function showSummary() {
  document.title = `${plan.source.spec} to ${plan.target.spec}: reshard plan`;
  byId("model").textContent = `reshard plan for ${plan.config}`;
  for (const side of SIDES) byId(`${side}-spec`).textContent = plan[side].spec;
  byId("summary").textContent =
    `${countOf(plan.tensors, "tensor")}, from ${countOf(plan.source.ranks, "rank")} to ` +
    `${countOf(plan.target.ranks, "rank")}, ${plan.placement}. Every target element is written exactly once.`;

  const bars = [
    ["Gathering every tensor on every target rank", plan.bytes_if_gathered, "muted"],
    ["This plan", plan.bytes_moved, "target"],
    ["of which between processes", plan.bytes_between_processes, "source"],
  ];
  const longest = largest(bars.map(([, bytes]) => bytes));
  for (const [label, bytes, name] of bars) {
    const bar = make("div");
    Object.assign(bar.style, { width: `${(100 * bytes) / longest}%`, background: `var(--${name})` });
    byId("moved").append(make("span", {}, label), bar, make("b", {}, formatBytes(bytes)));
  }
  const ratio = plan.bytes_if_gathered / plan.bytes_moved;
  byId("saving").textContent =
    ratio < 1.05
      ? "The target ranks need nearly all of every tensor, so gathering would deliver about as much."
      : `Gathering would deliver ${ratio.toFixed(1)} times as many bytes.`;
}

// How a tensor is cut.

/** The bounds of a box in its tensor's own indices, and its text. An interleaved axis counts as two in `box`. */
function outlineOf(box, [axis, ways]) {
  const bounds = [...box];
  let step = "";
  if (ways > 1) {
    const [[begin, end], [first, last]] = box.slice(axis);
    bounds.splice(axis, 2, [begin * ways + first, (end - 1) * ways + last]);
    const run = last - first;
    if (end - begin > 1 && run < ways) step = run === 1 ? `:${ways}` : ` (${run} of every ${ways})`;
  }
  const ranges = bounds.map(([begin, end], at) => `${begin}:${end}${at === axis ? step : ""}`);
  return { bounds, text: `[${ranges.join(", ")}]` };
}

/** The boxes of a tensor on one side, each with the ranks that hold it. */
function partsOf(form) {
  const [begins, ends] = [form.begins.map(decode), form.ends.map(decode)];
  const ranks = decode(form.ranks);
  let used = 0;
  return decode(form.copies).map((copies, part) => {
    const box = begins.map((column, axis) => [column[part], ends[axis][part]]);
    return { box, ...outlineOf(box, form.interleave), ranks: ranks.slice(used, (used += copies)) };
  });
}

/** The axes to draw down and across: the first and the last, unless one between them shows more of the cuts. */
function axesToDraw(shape, parts) {
  const isCut = (axis) => parts.some(({ bounds }) => bounds[axis][1] - bounds[axis][0] < shape[axis]);
  const [first, last] = [0, shape.length - 1];
  const between = shape.findIndex((_, axis) => first < axis && axis < last && isCut(axis));
  if (between < 0 || (isCut(first) && isCut(last))) return [first, last];
  return isCut(last) ? [between, last] : [first, between];
}

const overlap = (a, b) => a.every(([begin, end], axis) => begin < b[axis][1] && b[axis][0] < end);

/** Fills one side's figure. A vector lies on its side. */
function showCut(side, form, parts, [down, across]) {
  const canvas = make("canvas", { role: "img", ariaLabel: `The parts of the tensor in the ${side}` });
  const row = (tag, ...cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  const table = make("table", {}, row("th", "part", "held by"));
  for (const part of parts) table.append(row("td", part.text, formatRanks(part.ranks)));
  const caption = make(
    "figcaption",
    {},
    make("b", { className: side }, side === "source" ? "Source " : "Target "),
    quiet(`${parts.length === 1 ? "whole" : countOf(parts.length, "part")}, ${form.dtype}, in`),
    make("br"),
    make("code", {}, form.buffers.join(", ")),
  );
  byId(`${side}-cut`).replaceChildren(caption, canvas, make("div", { className: "parts" }, table));

  const height = form.shape.length > 1 ? 256 : 56;
  const rectangle = (box) => {
    const span = (axis, length) =>
      [box[axis][0], box[axis][1] - box[axis][0]].map((n) => (n * length) / form.shape[axis]);
    const [x, width] = span(across, canvas.clientWidth);
    const [y, depth] = box.length > 1 ? span(down, height) : [0, height];
    return [x, y, width, depth];
  };
  const draw = (lit = () => true, outline = null) => {
    const pen = penFor(canvas, height);
    for (const part of parts) {
      const [x, y, width, depth] = rectangle(part.bounds);
      const hue = (side === "source" ? 200 : 70) + (110 * part.ranks[0]) / plan[side].ranks;
      pen.globalAlpha = lit(part) ? 1 : 0.25;
      pen.fillStyle = `hsl(${hue} 55% ${Math.min(width, depth) < 3 ? 72 : 68 + 10 * (part.ranks[0] % 2)}%)`;
      fill(pen, x, y, width, depth, 1);
      const fits = (text) => depth >= 13 && pen.measureText(text).width + 1 <= width;
      const words = formatRanks(part.ranks);
      // Equal parts are all numbered or none is.
      const label = fits(plan[side].ranks - 1) && [words, words.replace(/^\w+ /, "")].find(fits);
      if (label) write(pen, label, x + width / 2, y + depth / 2, "center", "#1b2230");
    }
    Object.assign(pen, { globalAlpha: 1, strokeStyle: colour("ink"), lineWidth: 1.5 });
    if (outline) pen.strokeRect(...rectangle(outline));
  };
  const partAt = (x, y) =>
    parts.find((part) => {
      const [left, top, width, depth] = rectangle(part.bounds);
      return left <= x && x < left + width && top <= y && y < top + depth;
    });
  return { side, parts, canvas, draw, partAt };
}

const groups = plan.groups.map((group) => {
  const [numbers, source, target] = [group.numbers.map(decode), decode(group.source), decode(group.target)];
  const members = source.map((form, at) => ({
    numbers: numbers.map((column) => column[at]),
    source: plan.source.forms[form],
    target: plan.target.forms[target[at]],
  }));
  return { pattern: group.pattern, members };
});

function nameOf(group, member) {
  let next = 0;
  return group.pattern.replaceAll("*", () => member.numbers[next++]);
}

let redrawCuts = () => {};

/** Shows the member of `group` that has the most of `wanted`, from the left, as its numbers. */
function showTensor(group, wanted) {
  const labels = group.pattern.split(".").filter((_, at, steps) => steps[at + 1] === "*");
  let members = group.members;
  const selects = labels.map((_, place) => {
    const choices = [...new Set(members.map((member) => member.numbers[place]))];
    const chosen = choices.includes(wanted[place]) ? wanted[place] : choices[0];
    members = members.filter((member) => member.numbers[place] === chosen);
    const select = make("select", {}, ...choices.map((number) => new Option(number, number, false, number === chosen)));
    select.onchange = () => {
      choose();
      byId("numbers").querySelectorAll("select")[place].focus();
    };
    return select;
  });
  byId("numbers").replaceChildren(...selects.map((select, place) => make("label", {}, `${labels[place]} `, select)));
  byId("pattern").selectedIndex = groups.indexOf(group);
  byId("tensor-name").textContent = nameOf(group, members[0]);
  byId("tensor-shape").textContent = `[${members[0].source.shape.join(", ")}]`;

  const parts = SIDES.map((side) => partsOf(members[0][side]));
  const axes = axesToDraw(members[0].source.shape, parts.flat());
  const cuts = SIDES.map((side, at) => showCut(side, members[0][side], parts[at], axes));
  redrawCuts = () => cuts.forEach((cut) => cut.draw());
  redrawCuts();
  for (const [cut, other] of [cuts, [...cuts].reverse()]) {
    explain(cut.canvas, (x, y) => {
      const part = cut.partAt(x, y);
      if (!part) return redrawCuts();
      const meets = (candidate) => overlap(candidate.box, part.box);
      cut.draw((candidate) => candidate === part, part.bounds);
      other.draw(meets, part.bounds);
      const ranks = other.parts.filter(meets).flatMap((candidate) => candidate.ranks);
      return `${part.text}\n${cut.side} ${formatRanks(part.ranks)}\n${other.side} ${formatRanks(ranks)}`;
    });
  }
}

/** Follows the controls. The address keeps the choice, so that it can be shared. */
function choose() {
  const numbers = [...byId("numbers").querySelectorAll("select")].map((select) => Number(select.value));
  showTensor(groups[byId("pattern").selectedIndex], numbers);
  history.replaceState(null, "", `#${byId("tensor-name").textContent}`);
}

function showLinkedTensor() {
  const steps = location.hash.slice(1).split(".");
  const isNumber = (step) => /^\d+$/.test(step);
  const pattern = steps.map((step) => (isNumber(step) ? "*" : step)).join(".");
  const group =
    groups.find((candidate) => candidate.pattern === pattern) ??
    groups.find((candidate) => candidate.pattern.endsWith("o_proj.weight"));
  showTensor(group ?? groups[0], steps.filter(isNumber).map(Number));
}

// Traffic and load.

function showTraffic() {
  const canvas = byId("traffic");
  const [left, top, legend] = [56, 36, 34];
  const room = canvas.clientWidth - left - 12;
  const [across, down] = [cellsFor(plan.source.ranks, room), cellsFor(plan.target.ranks, 256)];
  const width = Math.min(120, room / across.count);
  const depth = Math.max(2, Math.min(32, Math.floor(384 / down.count)));
  const bytes = new Float64Array(across.count * down.count);
  flows.bytes.forEach((count, at) => {
    const [column, row] = [Math.floor(flows.source[at] / across.each), Math.floor(flows.target[at] / down.each)];
    bytes[row * across.count + column] += count;
  });
  const most = largest(bytes);
  const grouped = across.each * down.each > 1;
  byId("traffic-note").textContent =
    `Bytes pass between ${countOf(flows.bytes.length, "pair")} of ranks, ` +
    `of ${(plan.source.ranks * plan.target.ranks).toLocaleString("en")}.` +
    (grouped ? ` A cell sums ${countOf(across.each, "source rank")} and ${countOf(down.each, "target rank")}.` : "");

  const bottom = top + depth * down.count;
  const pen = penFor(canvas, bottom + legend);
  const [ink, empty, card, text] = ["source", "page", "card", "ink"].map(colour);
  const shade = (share) =>
    Object.assign(pen, { fillStyle: share ? ink : empty, globalAlpha: share ? 0.15 + 0.85 * share : 1 });
  bytes.forEach((count, cell) => {
    const [x, y] = [left + (cell % across.count) * width, top + Math.floor(cell / across.count) * depth];
    fill(shade(count / most), x, y, width, depth, 1);
    pen.globalAlpha = 1;
    if (count && width >= 56 && depth >= 14) {
      write(pen, formatBytes(count), x + width / 2, y + depth / 2, "center", count > 0.6 * most ? card : text);
    }
  });
  for (let step = 1; step <= 120; step++) fill(shade(step / 120), left + 12 + step, bottom + 16, 1, 10);
  pen.globalAlpha = 1;
  write(pen, "0", left, bottom + 21, "left");
  write(pen, formatBytes(most), left + 140, bottom + 21, "left");
  write(pen, "source rank", left, 8, "left", ink);
  numberCells(across, width, 40, (rank, x) => write(pen, rank, left + x, top - 9, "center"));
  numberCells(down, depth, 14, (rank, y) => write(pen, rank, left - 8, top + y, "right"));
  pen.rotate(-Math.PI / 2);
  write(pen, "target rank", -(top + bottom) / 2, 8, "center", colour("target"));

  explain(canvas, (x, y) => {
    const [column, row] = [Math.floor((x - left) / width), Math.floor((y - top) / depth)];
    if (column < 0 || column >= across.count || row < 0 || row >= down.count) return null;
    const count = formatBytes(bytes[row * across.count + column]);
    return `source ${formatRanks(across.ranksOf(column))} to target ${formatRanks(down.ranksOf(row))}\n${count}`;
  });
}

/** A bar for each rank; where they are too many, for the highest of some neighbours. */
function showBars(side, verb, bytes) {
  const [least, most] = [smallest(bytes), largest(bytes)];
  const range = formatBytes(least) === formatBytes(most) ? "" : `${formatBytes(least)} to `;
  const canvas = make("canvas", { role: "img", ariaLabel: `The bytes that each ${side} rank ${verb}` });
  const title = make("b", { className: side }, `A ${side} rank ${verb} `);
  byId("ranks").append(make("figure", {}, make("figcaption", {}, title, range + formatBytes(most)), canvas));

  return () => {
    const [margin, height] = [8, 72];
    const room = canvas.clientWidth - 2 * margin;
    const cells = cellsFor(bytes.length, room);
    const width = Math.min(64, room / cells.count);
    const highest = (cell) => largest(cells.ranksOf(cell).map((rank) => bytes[rank]));
    const pen = penFor(canvas, height + 18);
    Object.assign(pen, { fillStyle: colour(side), globalAlpha: 0.8 });
    for (let cell = 0; cell < cells.count; cell++) {
      const bar = (height * highest(cell)) / most;
      if (bar) fill(pen, margin + cell * width, height - bar, width, bar, 1);
    }
    pen.globalAlpha = 1;
    numberCells(cells, width, 40, (rank, x) => write(pen, rank, margin + x, height + 10, "center"));
    explain(canvas, (x) => {
      const cell = Math.floor((x - margin) / width);
      if (cell < 0 || cell >= cells.count) return null;
      const amount = `${cells.each > 1 ? "up to " : ""}${formatBytes(highest(cell))}`;
      return `${side} ${formatRanks(cells.ranksOf(cell))}\n${amount}`;
    });
  };
}

function loadOf(side) {
  const bytes = new Array(plan[side].ranks).fill(0);
  flows[side].forEach((rank, at) => (bytes[rank] += flows.bytes[at]));
  return bytes;
}

showSummary();
byId("pattern").append(...groups.map((group) => new Option(group.pattern)));
byId("pattern").onchange = choose;
showLinkedTensor();
const charts = [
  ...SIDES.map((side) => showBars(side, "holds", decode(plan[side].bytes_by_rank))),
  showBars("source", "sends", loadOf("source")),
  showBars("target", "receives", loadOf("target")),
];
const redraw = () => [redrawCuts, showTraffic, ...charts].forEach((draw) => draw());
redraw();
addEventListener("resize", redraw);
addEventListener("hashchange", showLinkedTensor);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
