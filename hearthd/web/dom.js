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

export function svg(tag, attributes = {}) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

export function icon(name) {
  const node = svg("svg");
  node.append(svg("use", { href: `#i-${name}` }));
  return node;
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
    ($("dialog:last-of-type") ?? document.body).append(holder); // All outside a dialog is inert.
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

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

export function sizeInWords(bytes) {
  const unit = bytes >= 2 ** 30 ? 3 : bytes >= 2 ** 20 ? 2 : 1;
  const number = bytes / 1024 ** unit;
  return `${unit > 1 ? +number.toFixed(number < 10 ? 1 : 0) : Math.ceil(number)} ${" KMG"[unit]}iB`;
}
