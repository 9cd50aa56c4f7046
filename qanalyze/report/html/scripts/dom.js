// Making elements. Text from the model only ever enters the page as a text node.

// The namespace is read from an element, so that the page holds no web address.
const SVG_NAMESPACE = new DOMParser().parseFromString("<svg>", "text/html").body.firstChild.namespaceURI;

function filled(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}

function element(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function shape(tag, attributes = {}, ...children) {
  return filled(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

function button(text, action, attributes = {}) {
  const made = element("button", { type: "button", ...attributes }, text);
  made.addEventListener("click", action);
  return made;
}

function searchBox(label) {
  return element("input", { type: "search", placeholder: label, "aria-label": label });
}

// The words typed into a search box, without the quotes and commas that a finding puts around names.
function searchTerms(box) {
  const words = box.value.toLowerCase().split(/\s+/);
  return words.map((word) => word.replace(/^['"]|['"]?,?$/g, "")).filter(Boolean);
}

function plural(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

// What Python has written into the page: see `Details`, `findings_data` and `graph_data` there.
const pageData = JSON.parse(document.getElementById("page-data").textContent);
