// Brings the page to life. This file comes last, as it uses all the others.

const sortable = [...document.querySelectorAll("main table")].filter(
  (table) => table.querySelector("th button") && table.tBodies[0].rows.length,
);
const liveTables = sortable.map((table) => new LiveTable(table));
liveTables.find((table) => table.openable.length)?.addPlaces();
if (pageData.graph) new GraphView(document.getElementById("graph"), pageData.graph).addPlaces();
document.querySelectorAll(".command").forEach(addCopyButton);
document.querySelectorAll(".scroll").forEach(addScrollHint);
printEverything(liveTables);
followAddresses();
