// Paper cannot be clicked, so a printed report has every row and every folded card.

function printEverything(tables) {
  let folded = [];
  addEventListener("beforeprint", () => {
    folded = [...folded, ...document.querySelectorAll("details:not([open])")];
    folded.forEach((card) => (card.open = true));
    tables.forEach((table) => table.show(table.order));
  });
  addEventListener("afterprint", () => {
    folded.splice(0).forEach((card) => (card.open = false));
    tables.forEach((table) => table.draw());
  });
}
