
"use strict";
// Without this script, every section is shown and the tables link to them.
const rows = [...document.querySelectorAll("tr[data-section]")];

function openRow(chosen) {
  for (const row of rows) {
    row.classList.toggle("open", row === chosen);
    document.getElementById(row.dataset.section).hidden = row !== chosen;
  }
  const section = document.getElementById(chosen.dataset.section);
  const graph = section.querySelector(".graph"), blocker = graph.querySelector(".blocker");
  if (blocker) graph.scrollLeft += blocker.getBoundingClientRect().x - innerWidth / 2;
  return section;
}

for (const row of rows) {
  row.addEventListener("click", (event) => {
    event.preventDefault(); // in a notebook's frame, the link would load the notebook
    openRow(row).querySelector(".graph").scrollIntoView({ block: "nearest" });
  });
}
if (rows.length) openRow(rows.find((row) => "#" + row.dataset.section === location.hash) ?? rows[0]);

const filter = document.getElementById("filter");
filter.hidden = !rows.length;
filter.addEventListener("input", () => {
  for (const row of rows) row.hidden = !row.textContent.toLowerCase().includes(filter.value.toLowerCase());
});

// Pointing at a box, an instruction or a source line lights up its counterparts.
document.querySelector("main").addEventListener("mouseover", (event) => {
  for (const lit of document.querySelectorAll(".lit")) lit.classList.remove("lit");
  const target = event.target.closest("[data-name], [data-source]");
  if (!target) return;
  const section = target.closest("section"), key = "name" in target.dataset ? "name" : "source";
  const lines = [...section.querySelectorAll(".lines div")].filter((line) => line.dataset[key] === target.dataset[key]);
  const names = new Set(lines.map((line) => line.dataset.name)), sources = new Set(lines.map((line) => line.dataset.source));
  for (const each of section.querySelectorAll("[data-name]")) each.classList.toggle("lit", names.has(each.dataset.name));
  for (const each of section.querySelectorAll(".source div")) each.classList.toggle("lit", sources.has(each.dataset.source));
});
