// Building and updating elements. Strings only ever become text nodes, so nothing shown can be markup.

const SVG = new Set(["svg", "path", "line", "rect", "title"]);

export const $ = (id) => document.getElementById(id);

/** h("p.muted", {title: "…"}, "text", child). Children that are null or false are left out. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(2).filter((child) => child != null && child !== false));
  return node;
}

const alike = (a, b) => a.nodeName === b.nodeName && a.dataset?.key === b.dataset?.key;

/** Make a node's children equal to `fresh` in place, so focus, selection and open sections survive. */
export function patch(parent, fresh) {
  fresh.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (!alike(old, next)) old.replaceWith(next);
    else if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== next.data) old.data = next.data;
    } else {
      for (const name of old.getAttributeNames()) {
        if (name !== "open" && !next.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of next.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      patch(old, [...next.childNodes]);
    }
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

/** Messages put commands and flags between backticks. */
export const withCode = (text) => text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", null, part) : part));

export function holdsSelection(node) {
  const selection = getSelection();
  return !selection.isCollapsed && node.contains(selection.anchorNode);
}

export const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 32;

/** Copy an element's text. A page that came over plain HTTP has no clipboard API, but may copy a selection. */
export async function copy(node) {
  getSelection().selectAllChildren(node);
  try {
    await navigator.clipboard.writeText(node.textContent);
    return true;
  } catch {
    return document.execCommand("copy");
  }
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** A box whose end is in view keeps it there when the window, or a neighbour, changes its size. */
export function keepEndInView(box) {
  let wasAtEnd = true;
  let size;
  const sizeNow = () => `${box.clientWidth} ${box.clientHeight}`;
  box.addEventListener("scroll", () => {
    if (size === sizeNow()) wasAtEnd = isAtEnd(box);
  });
  new ResizeObserver(() => {
    size = sizeNow();
    if (wasAtEnd) box.scrollTop = box.scrollHeight;
  }).observe(box);
}

/** Run a change, and keep the end in view unless the reader has scrolled away from it. */
export function following(box, change) {
  const atEnd = isAtEnd(box);
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}
