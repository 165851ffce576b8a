// Small helpers for building the page. Strings always become text, never markup.

export const $ = (selector) => document.querySelector(selector);

export const isTouch = () => matchMedia("(pointer: coarse)").matches;

export function el(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

// Writing the same text again would still cost a layout.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const button = (label, onclick, className = "") =>
  el("button", { type: "button", onclick, className }, label);

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  use.setAttribute("href", `#i-${name}`);
  svg.append(use);
  return svg;
}

export function iconButton(name, label, onclick) {
  const node = Object.assign(button(icon(name), onclick, "icon"), { title: label });
  node.setAttribute("aria-label", label);
  return node;
}

export function copyButton(label, getText) {
  const node = iconButton("copy", label, async () => {
    if (!(await copy(getText()))) return;
    node.replaceChildren(icon("done"));
    setTimeout(() => node.replaceChildren(icon("copy")), 1500);
  });
  return node;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Plain HTTP on a LAN address has no navigator.clipboard.
    const focused = document.activeElement;
    const holder = el("textarea", { value: text, readOnly: true, className: "offscreen" });
    document.body.append(holder);
    holder.select();
    holder.setSelectionRange(0, text.length);
    const copied = document.execCommand("copy");
    holder.remove();
    focused?.focus();
    return copied;
  }
}

export function fitHeight(textarea) {
  if (CSS.supports("field-sizing", "content")) return;
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

// Safari ends a composition before its Enter arrives, and only the key code gives it away.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    if (isTouch() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}
