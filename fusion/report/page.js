
"use strict";
// Without this script, every section is shown and the tables link to them.
document.body.classList.add("scripted");
const rows = [...document.querySelectorAll("tr[data-section]")];
const filter = document.getElementById("filter"), main = document.querySelector("main");
const hasAddress = location.protocol !== "about:"; // a notebook's frame has none of its own
let openedRow, held;

// Scrolls one box alone, since moving the page would take what the pointer is on away from under it.
function reveal(target, box, sideways) {
  const inner = target.getBoundingClientRect(), outer = box.getBoundingClientRect();
  const top = outer.top + (parseFloat(getComputedStyle(box).scrollPaddingTop) || 0);
  if (inner.top < top || inner.bottom > outer.top + box.clientHeight) {
    box.scrollTop += inner.top - top - Math.max(0, box.clientHeight - inner.height) / 3;
  }
  if (sideways && (inner.left < outer.left || inner.right > outer.right)) {
    box.scrollLeft += inner.left - outer.left - box.clientWidth / 2;
  }
}

function openRow(chosen) {
  hold(null);
  openedRow = chosen;
  for (const row of rows) {
    row.classList.toggle("open", row === chosen);
    document.getElementById(row.dataset.section).hidden = row !== chosen;
  }
  if (!chosen) return;
  reveal(chosen, chosen.closest(".list"));
  const graph = document.getElementById(chosen.dataset.section).querySelector(".graph");
  const subject = graph.querySelector(".blocker") ?? graph.querySelector(".reduction");
  if (subject) reveal(subject, graph, true);
}

function openFromAddress() {
  const row = rows.find((each) => "#" + each.dataset.section === location.hash) ?? rows[0];
  if (row?.hidden) {
    filter.value = "";
    applyFilter();
  }
  openRow(row);
}

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const text = [...[...row.cells].map((cell) => cell.textContent), row.dataset.keywords].join(" ").toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
  for (const table of document.querySelectorAll(".table")) table.hidden = !table.querySelector("tbody tr:not([hidden])");
  document.getElementById("no-match").hidden = rows.some((row) => !row.hidden);
}

for (const row of rows) {
  row.addEventListener("click", (event) => {
    event.preventDefault(); // in a notebook's frame, the link would load the notebook
    if (hasAddress && row !== openedRow) history.pushState(null, "", "#" + row.dataset.section);
    openRow(row);
  });
}
addEventListener("popstate", openFromAddress);
filter.hidden = !rows.length;
filter.addEventListener("input", () => {
  applyFilter();
  if (openedRow && !openedRow.hidden) return;
  openRow(rows.find((row) => !row.hidden));
  if (hasAddress && openedRow) history.replaceState(null, "", "#" + openedRow.dataset.section);
});

// A box, an instruction or a source line lights up its counterparts, and brings them into view.
function light(target) {
  for (const lit of document.querySelectorAll(".lit")) lit.classList.remove("lit");
  if (!target) return;
  const section = target.closest("section"), key = "name" in target.dataset ? "name" : "source";
  const lines = [...section.querySelectorAll(".lines div")].filter((line) => line.dataset[key] === target.dataset[key]);
  const names = new Set(lines.map((line) => line.dataset.name)), sources = new Set(lines.map((line) => line.dataset.source));
  for (const each of section.querySelectorAll("[data-name], [data-source], path")) {
    const { name, source, from, to } = each.dataset;
    each.classList.toggle("lit", name ? names.has(name) : from ? names.has(from) || names.has(to) : sources.has(source));
  }
  for (const box of section.querySelectorAll(".graph, .scrolled")) {
    const first = box.querySelector(".lit:not(path)");
    if (first && !box.contains(target)) reveal(first, box, box.matches(".graph"));
  }
}

function hold(target) {
  for (const box of document.querySelectorAll("[aria-pressed]")) box.removeAttribute("aria-pressed");
  held = target === held ? null : target;
  if (held?.matches(".node")) held.setAttribute("aria-pressed", "true");
  light(target);
}

const linked = (event) => event.target.closest("[data-name], [data-source]");
for (const type of ["mouseover", "focusin"]) main.addEventListener(type, (event) => held || light(linked(event)));
main.addEventListener("click", (event) => linked(event) && hold(linked(event)));
addEventListener("keydown", (event) => {
  if (event.key === "Escape") hold(null);
  if ((event.key === "Enter" || event.key === " ") && linked(event)) {
    event.preventDefault();
    hold(linked(event));
  }
});
openFromAddress();
