"use strict";
// Only one page of rows is ever in the document, which keeps 50,000 tensors quick.
const PAGE = 100;
const { columns, rows } = JSON.parse(document.getElementById("data").textContent);
const [filter, previous, next, count, table] =
  ["filter", "previous", "next", "count", "tensors"].map((id) => document.getElementById(id));
const collator = new Intl.Collator("en", { numeric: true });
const isText = columns.map((_, column) => rows.some((row) => typeof row[column] === "string"));
const searchable = new Map(rows.map((row) => [row, row.filter((_, c) => isText[c]).join(" ").toLowerCase()]));
let matching = rows;
let first = 0;

function spelled(value) {
  if (typeof value !== "number") return value ?? "";
  if (Number.isInteger(value) && Math.abs(value) < 1e12) return value.toLocaleString("en");
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e6 ? value.toExponential(2) : String(Number(value.toPrecision(3)));
}

function draw() {
  const body = document.createElement("tbody");
  for (const row of matching.slice(first, first + PAGE)) {
    const line = body.insertRow();
    row.forEach((value, column) => {
      const cell = line.insertCell();
      cell.textContent = spelled(value);
      const alarming = value > 0 && /(overflow|NaN|inf)$/.test(columns[column]);
      cell.className = isText[column] ? "text" : alarming ? "alarm" : value === 0 ? "zero" : "";
    });
  }
  table.tBodies[0].replaceWith(body);
  const last = Math.min(first + PAGE, matching.length);
  count.textContent = last ? `${spelled(first + 1)}–${spelled(last)} of ${spelled(matching.length)}` : "No tensor matches";
  previous.disabled = first === 0;
  next.disabled = last === matching.length;
}

function refilter() {
  const words = filter.value.toLowerCase().split(/[\s*]+/);
  matching = rows.filter((row) => words.every((word) => searchable.get(row).includes(word)));
  first = 0;
  draw();
}

function sortBy(column, heading) {
  const ascending = heading.ariaSort ? heading.ariaSort === "descending" : isText[column];
  for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
  heading.ariaSort = ascending ? "ascending" : "descending";
  const compare = isText[column] ? collator.compare : (a, b) => a - b;
  rows.sort(({ [column]: a }, { [column]: b }) =>
    a === null || b === null ? (a === null) - (b === null) : compare(a, b) * (ascending ? 1 : -1));
  refilter();
}

columns.forEach((title, column) => {
  const heading = table.tHead.rows[0].appendChild(document.createElement("th"));
  const button = heading.appendChild(document.createElement("button"));
  heading.className = isText[column] ? "text" : "";
  button.textContent = title;
  heading.addEventListener("click", () => sortBy(column, heading));
});
filter.addEventListener("input", refilter);
previous.addEventListener("click", () => { first -= PAGE; draw(); });
next.addEventListener("click", () => { first += PAGE; draw(); });
draw();
