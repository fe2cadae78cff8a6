// Trees of plain objects, and how they get into the page. A string in one is only ever text.

export const element = (tag, children = [], attributes = {}) => ({ tag, children, attributes });

/**
 * Changes `parent`'s children from the nodes `before` to the nodes `after`. What is the same is
 * left alone, so a selection, the focus and a scrolled code block all survive a stream.
 */
export function patch(parent, before, after) {
  let child = parent.firstChild;
  after.forEach((node, index) => {
    const old = before[index];
    const next = child?.nextSibling ?? null;
    if (!child) {
      parent.append(create(node));
    } else if (typeof old === "string" && typeof node === "string" && node.startsWith(old)) {
      if (node.length > old.length) child.appendData(node.slice(old.length));
    } else if (node.tag && isSameElement(old, node)) {
      patch(child, old.children, node.children);
    } else {
      child.replaceWith(create(node));
    }
    child = next;
  });
  while (child) {
    const next = child.nextSibling;
    child.remove();
    child = next;
  }
}

function isSameElement(old, node) {
  return old?.tag === node.tag && JSON.stringify(old.attributes) === JSON.stringify(node.attributes);
}

function create(node) {
  if (typeof node === "string") return document.createTextNode(node);
  const made = document.createElement(node.tag);
  for (const [name, value] of Object.entries(node.attributes)) made.setAttribute(name, value);
  for (const child of node.children) made.append(create(child));
  return made;
}
