"use strict";

// The episode table. All rows stay in arrays and one page of them is drawn, so that its size hardly matters.
// Filters and order live in the address: that is how the overview links to them, and how they survive a reload.

const PAGE_ROWS = 100;
const MAX_CHOICES = 500;
const MISSING = "-";
const texts = new Map(Object.entries(EPISODES.texts));
const numbers = new Map(Object.entries(EPISODES.numbers));
const byId = (id) => document.getElementById(id);
const make = (tag, properties = {}) => Object.assign(document.createElement(tag), properties);
const text = (name, row) => texts.get(name).shown[texts.get(name).indices[row]];
const varies = (name) => texts.get(name).values.length > 1;
const collator = new Intl.Collator("en", { numeric: true });

const figure = (value) =>
  Math.abs(value) >= 99.95 ? Math.round(value).toLocaleString("en") : value ? value.toPrecision(3) : "0";
const ratio = (value) => `${figure(value)}×`;
const whole = (value) => value.toLocaleString("en");

const COLUMNS = [
  { name: "problem_label", heading: "Problem", fill: fillProblem },
  { name: "run", heading: "Run", hidden: !varies("run") },
  { name: "model", heading: "Model", fill: fillModel },
  { name: "variant", heading: "Variant" },
  { name: "device", heading: "Device", hidden: !varies("device") },
  { name: "sample", heading: "Sample", format: whole },
  { name: "outcome", heading: "Outcome", fill: fillOutcome },
  { name: "speedup", heading: "Speedup", format: ratio },
  { name: "speedup_vs_compile", heading: "vs compile", format: ratio },
  { name: "fusion_ratio", heading: "Fusion", format: ratio },
  { name: "sol_score", heading: "SOL", format: figure },
  { name: "turns", heading: "Turns", format: whole },
  { name: "tokens", heading: "Tokens", format: whole },
  { name: "cost_usd", heading: "Cost", format: (value) => `$${value >= 1 ? value.toFixed(2) : figure(value)}` },
  { name: "wall_s", heading: "Time", format: (value) => `${figure(value)} s` },
].filter(({ name, hidden, format }) => !hidden && (!format || numbers.get(name).some((value) => value !== null)));

const USUAL_FILTERS = ["run", "model", "variant", "device", "level", "problem_label", "outcome", "cause", "flagged"];
const SEARCHED = ["episode_id", "problem_label", "run", "model", "variant", "outcome", "cause", "flags", "review"];

let state = new URLSearchParams();
let matches = [];
let haystacks = null;

function fillProblem(cell, row) {
  cell.append(make("a", { href: `episodes/${EPISODES.pages[row]}.html`, textContent: text("problem_label", row) }));
}

function fillModel(cell, row) {
  const name = text("model", row);
  cell.textContent = text("scripted", row) === "true" && !name.includes("scripted") ? `${name} (scripted)` : name;
}

function fillOutcome(cell, row) {
  const badge = make("span", { className: "badge", textContent: text("outcome", row) });
  badge.dataset.outcome = text("outcome", row);
  const flagged = text("flagged", row) === "true";
  const detail = flagged ? `⚑ ${text("flags", row)}` : text("cause", row);
  cell.append(badge);
  if (detail !== MISSING) cell.append(" ", make("small", { className: "clip", textContent: detail, title: detail }));
}

function filtered() {
  let rows = EPISODES.pages.map((_, row) => row);
  for (const [name, value] of state) {
    if (!texts.has(name)) continue;
    const { values, indices } = texts.get(name);
    const wanted = values.indexOf(value);
    rows = rows.filter((row) => indices[row] === wanted);
  }
  for (const word of (state.get("q") ?? "").toLowerCase().split(/\s+/).filter(Boolean)) {
    haystacks ??= EPISODES.pages.map((_, row) => SEARCHED.map((name) => text(name, row)).join(" ").toLowerCase());
    rows = rows.filter((row) => haystacks[row].includes(word));
  }
  return rows;
}

function ranks(name) {
  const { values, indices } = texts.get(name);
  const rank = new Map([...values].sort(collator.compare).map((value, place) => [value, place]));
  return indices.map((index) => rank.get(values[index]));
}

function order() {
  const sort = state.get("sort") ?? "problem_label";
  return { name: sort.replace(/^-/, ""), sign: sort.startsWith("-") ? -1 : 1 };
}

// What was not measured comes last in both directions.
function sorted(rows) {
  const { name, sign } = order();
  const keys = numbers.get(name) ?? ranks(texts.has(name) ? name : "problem_label");
  return rows.sort((a, b) => (keys[a] === null) - (keys[b] === null) || sign * (keys[a] - keys[b]));
}

function rowElement(row) {
  const element = make("tr");
  const lead = numbers.has(order().name) ? order().name : "speedup"; // the one number that a narrow window shows
  for (const { name, fill, format } of COLUMNS) {
    const cell = element.appendChild(make("td", { className: format ? "n" : "" }));
    cell.classList.toggle("lead", name === lead);
    if (fill) fill(cell, row);
    else if (!format) cell.textContent = text(name, row);
    else cell.textContent = numbers.get(name)[row] === null ? MISSING : format(numbers.get(name)[row]);
  }
  return element;
}

const pageCount = () => Math.max(1, Math.ceil(matches.length / PAGE_ROWS));
const pageNumber = () => Math.min(pageCount(), Math.max(1, parseInt(state.get("page"), 10) || 1));

function draw() {
  matches = sorted(filtered());
  const page = pageNumber();
  const shown = matches.slice((page - 1) * PAGE_ROWS, page * PAGE_ROWS);
  byId("episodes").tBodies[0].replaceChildren(...shown.map(rowElement));
  byId("count").textContent = `${whole(matches.length)} of ${whole(EPISODES.pages.length)} episodes`;
  byId("place").textContent = `Page ${page} of ${pageCount()}`;
  byId("pager").hidden = pageCount() === 1;
  byId("previous").disabled = page === 1;
  byId("next").disabled = page === pageCount();
  byId("clear").hidden = ![...state.keys()].some((name) => name === "q" || (texts.has(name) && varies(name)));
  const { name, sign } = order();
  COLUMNS.forEach((column, index) => {
    const direction = column.name !== name ? "none" : sign > 0 ? "ascending" : "descending";
    byId("episodes").tHead.rows[0].cells[index].setAttribute("aria-sort", direction);
  });
}

function change(name, value) {
  if (name !== "page") state.delete("page");
  if (value === null) state.delete(name);
  else state.set(name, value);
  history.replaceState(null, "", `#${state}`);
  draw();
}

function filterElement(name) {
  const { values, shown } = texts.get(name);
  const places = values.map((_, place) => place).filter((place) => values.length <= MAX_CHOICES || values[place] === state.get(name));
  const select = make("select", { name });
  select.append(new Option("all", ""));
  for (const place of places.sort((a, b) => collator.compare(values[a], values[b]))) {
    select.append(new Option(shown[place], values[place], false, values[place] === state.get(name)));
  }
  select.addEventListener("change", () => change(name, select.selectedIndex ? select.value : null));
  const label = make("label", { className: "filter", textContent: name === "problem_label" ? "problem" : name });
  label.append(select);
  return label;
}

function load() {
  state = new URLSearchParams(location.hash.slice(1));
  byId("search").value = state.get("q") ?? "";
  const names = [...new Set([...USUAL_FILTERS, ...EPISODES.keys, ...state.keys()])].filter(
    (name) => texts.has(name) && varies(name) && (texts.get(name).values.length <= MAX_CHOICES || state.has(name)),
  );
  document.querySelectorAll(".filter").forEach((element) => element.remove());
  byId("filters").append(...names.map(filterElement));
  draw();
}

for (const { name, heading, format } of COLUMNS) {
  const button = make("button", { type: "button", textContent: heading });
  button.addEventListener("click", () => {
    const descending = order().name === name ? order().sign > 0 : Boolean(format);
    change("sort", descending ? `-${name}` : name);
  });
  byId("episodes").tHead.rows[0].appendChild(make("th", { scope: "col", className: format ? "n" : "" })).append(button);
}
for (const [id, step] of [["previous", -1], ["next", 1]]) {
  byId(id).addEventListener("click", () => {
    change("page", pageNumber() + step);
    byId("count").scrollIntoView({ block: "nearest" });
  });
}
byId("search").addEventListener("input", (event) => change("q", event.target.value || null));
byId("clear").addEventListener("click", () => {
  history.replaceState(null, "", state.has("sort") ? `#sort=${encodeURIComponent(state.get("sort"))}` : "#");
  load();
  byId("search").focus();
});
addEventListener("hashchange", load);
load();
