// The link holds all state: the board, each kind of table's sort order, the filter and the open row.
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const plain = text => text.toLowerCase().replaceAll("×", "x");
const [scenario, filter, count] = ["scenario", "filter", "count"].map(id => document.getElementById(id));
const rowsOf = new Map(all("table").map(table => [table, [...table.tBodies[0].rows]]));
let state;

function set(name, value) {
  value ? state.set(name, value) : state.delete(name);
  show();
  history.replaceState(null, "", `#${state}`);
}

// An order is a column's heading, after a minus sign if it is descending.
function sort(table, order) {
  const sign = order.startsWith("-") ? -1 : 1, headings = all("th", table), rows = [...rowsOf.get(table)];
  const heading = headings.find(each => each.textContent === order.replace(/^-/, ""));
  for (const each of headings) each.ariaSort = each !== heading ? null : sign > 0 ? "ascending" : "descending";
  if (heading) {
    const cell = row => row.cells[heading.cellIndex], empty = row => Number(!cell(row).textContent);
    const compare = heading.matches(".number")
      ? (one, two) => one.dataset.value - two.dataset.value
      : (one, two) => one.textContent.localeCompare(two.textContent, "en", { numeric: true });
    rows.sort((one, two) => empty(one) - empty(two) || sign * compare(cell(one), cell(two)) || 0);
  }
  // Moving rows that are in place would take the keyboard's focus from them.
  if (rows.some((row, at) => row !== table.tBodies[0].rows[at])) table.tBodies[0].append(...rows);
}

function show() {
  const sections = all(".scenario"), boards = section => all(".board", section).map(each => each.dataset.board);
  const ids = section => [section.dataset.start, ...boards(section)];
  const section = sections.find(each => ids(each).includes(state.get("board"))) ?? sections[0];
  const board = ids(section).includes(state.get("board")) ? state.get("board") : section.dataset.start;
  scenario.value = section.dataset.start;
  for (const each of sections) each.hidden = each !== section;
  for (const each of all(".board", section)) each.hidden = each.dataset.board !== board;
  for (const tab of all(".tabs button", section)) tab.ariaPressed = String(tab.dataset.board === board);
  for (const table of all("table", section)) sort(table, state.get(table.dataset.kind) ?? "");

  const words = plain(state.get("filter") ?? "").split(/\s+/);
  for (const row of all("table:not([data-kind=classes]) tbody tr", section)) {
    const text = plain(all("td:not(.number)", row).map(cell => cell.textContent).join(" "));
    row.hidden = !words.every(word => text.includes(word));
  }
  const tally = (selector, what) => {
    const rows = all(`${selector} tbody tr`, section);
    return rows.length ? [`${rows.filter(row => !row.hidden).length} of ${rows.length} ${what}`] : [];
  };
  const tallies = [...tally(".board:not([hidden])", "ranked"), ...tally(".unranked", "not ranked")];
  count.value = state.has("filter") ? tallies.join(", ") : "";

  for (const dialog of all("dialog")) {
    const wanted = dialog.dataset.row === state.get("row") && section.contains(dialog);
    if (wanted !== dialog.open) wanted ? dialog.showModal() : dialog.close();
  }
}

function follow() {
  state = new URLSearchParams(location.hash.slice(1));
  filter.value = state.get("filter") ?? "";
  show();
}

for (const heading of all("th")) heading.addEventListener("click", () => {
  const name = heading.textContent, lowIsBest = ["rank", "δ", "p", "ms"].includes(name);
  const ascending = heading.ariaSort ? heading.ariaSort === "descending" : lowIsBest || !heading.matches(".number");
  set(heading.closest("table").dataset.kind, ascending ? name : `-${name}`);
});
for (const tab of all(".tabs button")) tab.addEventListener("click", () => set("board", tab.dataset.board));
for (const name of all("button[data-row]")) name.addEventListener("click", () => set("row", name.dataset.row));
for (const dialog of all("dialog")) dialog.addEventListener("close", () => {
  if (!dialog.open && state.get("row") === dialog.dataset.row) set("row", "");
});
scenario.addEventListener("change", () => set("board", scenario.value));
filter.addEventListener("input", () => set("filter", filter.value));
addEventListener("hashchange", follow);
follow();
