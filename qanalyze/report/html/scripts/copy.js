// A Copy button for each command.

const COPIED_MS = 1500;

async function copyText(code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    return true;
  } catch {
    // A page that is served over plain HTTP has no clipboard, but it can copy a selection.
    getSelection().selectAllChildren(code);
    return document.execCommand("copy");
  }
}

function addCopyButton(command) {
  const copy = button("Copy", async () => {
    copy.textContent = (await copyText(command.querySelector("code"))) ? "Copied" : "Press Ctrl-C";
    setTimeout(() => (copy.textContent = "Copy"), COPIED_MS);
  });
  command.append(filled(copy, { class: "copy", "aria-live": "polite" }, []));
}
