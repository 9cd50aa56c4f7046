// A table that sorts, filters and opens its rows.

const FIRST_ROWS = 200; // a longer table shows the rest on request, so that it stays quick
const FILTER_FROM = 12;
const collator = new Intl.Collator("en", { numeric: true });

function sortKey(cell) {
  if (cell.dataset.key) return Number(cell.dataset.key);
  return ["", "-"].includes(cell.textContent) ? null : cell.textContent;
}

function compareKeys(a, b) {
  if (typeof a === "number" && typeof b === "number") return (a > b) - (a < b);
  return collator.compare(a, b);
}

// A row that can be opened has its place in `pageData.rows` as `data-row`.
const placeOfRow = (row) => Number(row.dataset.row);

class LiveTable {
  constructor(table) {
    this.table = table;
    this.headers = [...table.tHead.rows[0].cells];
    this.rows = [...table.tBodies[0].rows];
    this.order = this.rows;
    this.limit = FIRST_ROWS;
    this.finding = null; // if set, only its rows show
    this.details = new Map(); // for each open row, the row below it
    this.words = new Map(this.rows.map((row) => [row, this.searchedText(row)]));
    this.openable = this.rows.filter((row) => "row" in row.dataset);
    this.addTools();
    this.headers.forEach((header, column) => header.addEventListener("click", () => this.sortBy(column)));
    this.openable.forEach((row) => this.makeOpenable(row));
    this.draw();
    table.classList.add("live");
  }

  searchedText(row) {
    const cells = [...row.cells].map((cell) => cell.textContent);
    return [...cells, ...otherNames(placeOfRow(row))].join(" ").toLowerCase();
  }

  addTools() {
    this.filter = searchBox("Filter rows");
    this.filter.addEventListener("input", () => this.draw());
    this.status = element("span", { class: "quiet", role: "status" });
    this.showAll = button("Show all", () => {
      if (this.finding) remember("#table");
      this.finding = null;
      this.limit = Infinity;
      this.draw();
    });
    if (this.rows.length > FILTER_FROM || this.table.closest(".main")) {
      this.table.parentElement.before(element("div", { class: "tools" }, this.filter, this.status, this.showAll));
    }
  }

  makeOpenable(row) {
    filled(row, { tabindex: 0, "aria-expanded": false }, []);
    row.addEventListener("click", () => getSelection().isCollapsed && this.toggle(row));
    row.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault(); // or the space bar would scroll
      this.toggle(row);
    });
  }

  show(rows) {
    const lines = rows.flatMap((row) => (this.details.has(row) ? [row, this.details.get(row)] : [row]));
    this.table.tBodies[0].replaceChildren(...lines);
  }

  draw() {
    const terms = searchTerms(this.filter);
    const chosen = this.order.filter((row) => !this.finding || this.finding.rows.includes(placeOfRow(row)));
    const kept = chosen.filter((row) => terms.every((term) => this.words.get(row).includes(term)));
    const shown = kept.slice(0, this.limit);
    this.show(shown);
    const part = shown.length < this.rows.length ? `${shown.length.toLocaleString("en")} of ` : "";
    this.status.replaceChildren(part + plural(this.rows.length, "row"));
    if (this.finding) this.status.append(": those of ", element("a", { href: `#finding-${this.finding.rank}` }, this.finding.title));
    this.status.append(this.openable.length ? ". Click one to open it, or a header to sort." : ".");
    this.showAll.hidden = shown.length === kept.length && !this.finding;
  }

  sortBy(column) {
    const header = this.headers[column];
    const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    this.headers.forEach((other) => other.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const keyed = this.rows.map((row) => [sortKey(row.cells[column]), row]);
    const known = keyed.filter(([key]) => key !== null).sort(([a], [b]) => sign * compareKeys(a, b));
    this.order = [...known, ...keyed.filter(([key]) => key === null)].map(([, row]) => row);
    this.draw();
    this.table.parentElement.scrollTop = 0;
  }

  open(row) {
    if (this.details.has(row)) return;
    const panel = detailPanel(placeOfRow(row), tableLinks(placeOfRow(row)));
    this.details.set(row, element("tr", { class: "detail" }, element("td", { colspan: this.headers.length }, panel)));
    row.after(this.details.get(row));
    row.setAttribute("aria-expanded", true);
  }

  close(row) {
    this.details.get(row).remove();
    this.details.delete(row);
    row.setAttribute("aria-expanded", false);
  }

  toggle(row) {
    const address = addressOf("row", pageData.rows[placeOfRow(row)].name);
    if (!this.details.has(row)) {
      this.open(row);
      remember(address);
      return;
    }
    this.close(row);
    if (location.hash === address) remember("#table", { replace: true });
  }

  // Opens a row and brings it into view, even if a filter hides it.
  reveal(name) {
    const row = this.openable.find((each) => placeOfRow(each) === placeOfName.get(name));
    if (!row) return;
    if (!row.isConnected) {
      this.limit = Math.max(this.limit, this.order.indexOf(row) + FIRST_ROWS);
      this.showOnly(null);
    }
    this.open(row);
    row.scrollIntoView({ block: "start", inline: "start" });
    this.table.closest("section").scrollIntoView({ block: "nearest" });
    row.focus({ preventScroll: true });
  }

  // Shows the rows of one finding, or with null all rows.
  showOnly(finding) {
    this.finding = finding;
    this.filter.value = "";
    this.draw();
  }

  // Gives its rows their addresses. A page has one such table.
  addPlaces() {
    placeKinds.set("row", (name) => this.reveal(name));
    placeKinds.set("rows-of-finding", (rank) => {
      this.showOnly(pageData.findings[rank - 1] ?? null);
      this.table.closest("section").scrollIntoView();
    });
    homeActions.push(() => {
      [...this.details.keys()].forEach((row) => this.close(row));
      this.showOnly(null);
    });
  }
}

// A phone draws no scroll bar, so a table that is too wide says that it has more columns.
function addScrollHint(frame) {
  const hint = element("p", { class: "scroll-hint", hidden: "" }, "Scroll sideways for more columns.");
  frame.after(hint);
  new ResizeObserver(() => (hint.hidden = frame.scrollWidth <= frame.clientWidth + 1)).observe(frame);
}
