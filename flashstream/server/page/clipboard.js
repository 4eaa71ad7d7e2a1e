import { createElement } from "./dom.js";

const FEEDBACK_MS = 1500;

// `navigator.clipboard` is undefined on plain HTTP from another machine; `execCommand` is not.
function copyFromSelection(text) {
  const focusedElement = document.activeElement;
  const textarea = createElement("textarea", [], { value: text, readOnly: true, className: "visually-hidden" });
  document.body.append(textarea);
  textarea.select();
  const isCopied = document.execCommand("copy");
  textarea.remove();
  focusedElement.focus({ preventScroll: true });
  return isCopied;
}

// Copies `text`, and shows the result in the label of `button`.
export function copyText(text, button) {
  button.textContent = copyFromSelection(text) ? "Copied" : "Copy failed";
  setTimeout(() => (button.textContent = "Copy"), FEEDBACK_MS);
}
