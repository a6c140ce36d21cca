"use strict";
// Only one page of rows is ever in the document, which keeps 50,000 tensors quick.
const PAGE = 100;
const collator = new Intl.Collator("en", { numeric: true });
const isText = (kind) => ["name", "text", "choice"].includes(kind);
const counted = (count) => count.toLocaleString("en");

// A column has one style, whatever its values, so that they can be compared at a glance.
function spelled(value, kind) {
  if (typeof value !== "number") return value ?? "";
  if (kind !== "figure" || value === 0) return counted(value);
  return value.toExponential(2).replace(/(?<=e[-+])\d$/, "0$&");
}

// A long name wraps after a dot or a slash, and not in the middle of a word.
const breakable = (name) => name.split(/(?<=[./])/).flatMap((part) => [part, document.createElement("wbr")]);

function tone(value, kind) {
  if (isText(kind)) return kind;
  if (value === 0) return "zero";
  return kind === "alarm" || typeof value === "string" ? "alarm" : "";
}

// "inf", "-inf" and "nan" arrive as text.
const sized = (value) => (typeof value === "number" ? value : value === "-inf" ? -Infinity : Infinity);
const bySize = (a, b) => (sized(a) > sized(b)) - (sized(a) < sized(b));

function setUp(box) {
  const { noun, columns, rows } = JSON.parse(box.querySelector("script").textContent);
  const [filter, pages, previous, next, count, scroll, table] =
    ["input", ".pages", ".previous", ".next", ".count", ".scroll", "table"].map((s) => box.querySelector(s));
  const kinds = columns.map(([, kind]) => kind);
  const choices = kinds.flatMap((kind, column) => (kind === "choice" ? [column] : []));
  const menus = new Map();
  let matching = rows;
  let first = 0;

  function draw() {
    const body = document.createElement("tbody");
    for (const row of matching.slice(first, first + PAGE)) {
      const line = body.insertRow();
      row.forEach((value, column) => {
        const cell = line.insertCell();
        cell.append(...(column ? [spelled(value, kinds[column])] : breakable(value)));
        cell.className = tone(value, kinds[column]);
      });
    }
    table.tBodies[0].replaceWith(body);
    scroll.scrollTop = 0;
    const last = Math.min(first + PAGE, matching.length);
    count.textContent = last ? `${counted(first + 1)}–${counted(last)} of ${counted(matching.length)}` : `No ${noun} matches`;
    previous.disabled = first === 0;
    next.disabled = last === matching.length;
    previous.hidden = next.hidden = rows.length <= PAGE;
  }

  // A word may be any part of a name, but only the whole of a choice: float16 is not bfloat16.
  function refilter() {
    const words = filter.value.toLowerCase().split(/[\s*]+/);
    const has = (row, word) =>
      row[0].toLowerCase().includes(word) || choices.some((column) => row[column]?.toLowerCase() === word);
    const picked = [...menus].filter(([, menu]) => menu.selectedIndex > 0);
    matching = rows.filter((row) =>
      picked.every(([column, menu]) => (row[column] ?? "") === menu.value) && words.every((word) => has(row, word)));
    first = 0;
    draw();
  }

  function sortBy(column, heading) {
    const ascending = heading.ariaSort ? heading.ariaSort === "descending" : isText(kinds[column]);
    for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
    heading.ariaSort = ascending ? "ascending" : "descending";
    const compare = isText(kinds[column]) ? collator.compare : bySize;
    rows.sort(({ [column]: a }, { [column]: b }) =>
      a === null || b === null ? (a === null) - (b === null) : compare(a, b) * (ascending ? 1 : -1));
    refilter();
  }

  for (const column of choices) {
    const values = [...new Set(rows.map((row) => row[column] ?? ""))].sort(collator.compare);
    if (values.length < 2) continue;
    const [title] = columns[column];
    const menu = document.createElement("select");
    menu.ariaLabel = title;
    menu.autocomplete = "off";
    menu.append(new Option(`${title}: any`), ...values.map((value) => new Option(value || "(blank)", value)));
    menu.addEventListener("change", refilter);
    pages.before(menu);
    menus.set(column, menu);
  }
  columns.forEach(([title, kind], column) => {
    const heading = table.tHead.rows[0].appendChild(document.createElement("th"));
    heading.appendChild(document.createElement("button")).textContent = title;
    heading.className = isText(kind) ? kind : "";
    heading.addEventListener("click", () => sortBy(column, heading));
  });
  filter.addEventListener("input", refilter);
  previous.addEventListener("click", () => { first -= PAGE; draw(); });
  next.addEventListener("click", () => { first += PAGE; draw(); });
  draw();
}

// Says when columns lie out of view, and keeps the keyboard's focus clear of the pinned one.
function watchWidth(scroll) {
  const pinned = scroll.querySelector("th");
  const cue = document.createElement("p");
  cue.className = "note more";
  cue.textContent = "Scroll for more columns →";
  scroll.before(cue);
  const update = () => {
    const hidden = scroll.scrollWidth - scroll.clientWidth;
    cue.hidden = hidden < 2;
    cue.style.visibility = hidden - scroll.scrollLeft < 2 ? "hidden" : "";
    scroll.style.scrollPaddingLeft = `${pinned.offsetWidth}px`;
  };
  update();
  const observer = new ResizeObserver(update);
  [scroll, scroll.firstChild, pinned].forEach((box) => observer.observe(box));
  scroll.addEventListener("scroll", update);
  scroll.addEventListener("focusin", ({ target }) => {
    if (target.matches("button:focus-visible")) target.parentNode.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
}

document.querySelectorAll(".sortable").forEach(setUp);
document.querySelectorAll(".scroll").forEach(watchWidth);
