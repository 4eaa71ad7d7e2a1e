// DOM helpers. Strings become text nodes; nothing on the page is parsed as HTML.

export const getElement = (id) => document.getElementById(id);
export const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);

export function createElement(tag, children = [], properties = {}) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Skips an unchanged `text`: replacing the node would clear a selection and repeat a live region.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Makes `node` equal to `target` and returns it, or replaces it and returns `target`.
// Reusing nodes preserves selections, scroll offsets and a click in progress.
function patchNode(node, target) {
  if (node.isEqualNode(target)) return node;
  if (node instanceof Text && target instanceof Text && target.data.startsWith(node.data)) {
    node.appendData(target.data.slice(node.length));
    return node;
  }
  if (!node.cloneNode().isEqualNode(target.cloneNode())) {
    node.replaceWith(target);
    return target;
  }
  patchNodes(node, [...node.childNodes], [...target.childNodes]);
  return node;
}

// Patches `nodes`, the trailing children of `parent`, to equal `targets`. Returns the result.
export function patchNodes(parent, nodes, targets) {
  for (const node of nodes.slice(targets.length)) node.remove();
  return targets.map((target, index) => (nodes[index] ? patchNode(nodes[index], target) : parent.appendChild(target)));
}

// The children of `parent`: one view for each item's `id`, reused across updates.
export class KeyedList {
  #parent;
  #createView;
  #views = new Map();

  constructor(parent, createView) {
    this.#parent = parent;
    this.#createView = createView;
  }

  // Returns the views, in the order of `items`.
  setItems(items) {
    const views = new Map(items.map(({ id }) => [id, this.#views.get(id) ?? this.#createView(id)]));
    for (const [id, view] of this.#views) if (!views.has(id)) view.element.remove();
    let cursor = this.#parent.firstElementChild;
    for (const { element } of views.values()) {
      if (element === cursor) cursor = cursor.nextElementSibling;
      else this.#parent.insertBefore(element, cursor);
    }
    this.#views = views;
    return [...views.values()];
  }
}
