// Each place in the report has an address, so that links, Back and reloading all reach it.
// An address is the id of an element, as in "#finding-1", or a kind and a name, as in "#row=/fc/Gemm".

const placeKinds = new Map(); // for each kind, the function that shows the place with a given name
const homeActions = []; // what undoes that, for the address of the whole page
const hasHistory = location.protocol !== "about:"; // a frame in a notebook has none

function addressOf(kind, name) {
  return `#${kind}=${encodeURIComponent(name).replaceAll("%2F", "/")}`;
}

function linkTo(kind, name, text = name) {
  return element("a", { href: addressOf(kind, name) }, text);
}

// Notes where the reader is now. With `replace`, Back skips the place before.
function remember(address, { replace = false } = {}) {
  if (!hasHistory || address === location.hash) return;
  const url = location.href.split("#")[0] + address;
  if (replace) history.replaceState(null, "", url);
  else history.pushState(null, "", url);
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // it was typed by hand, with a bare "%"
  }
}

function showPlace(address) {
  const [, kind, name] = address.match(/^#?([^=]*)(?:=(.*))?$/);
  if (!kind) {
    homeActions.forEach((action) => action());
  } else if (placeKinds.has(kind)) {
    placeKinds.get(kind)(decoded(name ?? ""));
  } else {
    const target = document.getElementById(kind);
    if (target instanceof HTMLDetailsElement) target.open = true;
    target?.scrollIntoView();
  }
}

function goTo(address) {
  remember(address);
  showPlace(address);
}

function followAddresses() {
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#']");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    goTo(link.getAttribute("href"));
  });
  addEventListener("popstate", () => showPlace(location.hash));
  if (location.hash) showPlace(location.hash);
}
