// What an answer was given to go on. A source is always shown as plain text.

import { ask } from "./dialogs.js";
import { button, counted, download, el, icon } from "./dom.js";

const baseName = ({ name, url }) => (url ? name : name.replace(/^.*\//, ""));
const isOnTheWeb = ({ url }) => /^https?:\/\//.test(url ?? "") && URL.canParse(url);
const whereIn = (source) =>
  isOnTheWeb(source)
    ? new URL(source.url).hostname
    : source.page
      ? source.last_page > source.page
        ? `pages ${source.page} to ${source.last_page}`
        : `page ${source.page}`
      : (source.heading ?? "");

async function openFile(session, { library, file, page, ...source }) {
  // Only a PDF is shown. Anything else could be a page that runs with this one's keys.
  const tab = /\.pdf$/i.test(source.name) && navigator.pdfViewerEnabled && open();
  try {
    const holder = library ? `/libraries/${encodeURIComponent(library)}` : session.chat.url;
    const blob = await session.api.file(`${holder}/files/${encodeURIComponent(file)}`);
    if (!tab) return download(blob, baseName(source));
    tab.location = `${session.addressOf(new Blob([blob], { type: "application/pdf" }))}#page=${+page || 1}`;
  } catch (error) {
    if (tab) tab.close();
    throw error;
  }
}

async function showPassages(session, sources) {
  const [first] = sources;
  const link = { href: first.url, target: "_blank", rel: "noreferrer" };
  const parts = [
    el("small", { dir: "auto" }, whereIn(first)),
    el(
      "blockquote",
      { className: "passage", dir: "auto", tabIndex: 0 },
      sources.map(({ text }) => text).join("\n\n[…]\n\n"),
    ),
    first.unread && el("small", { dir: "auto" }, `Not read in this file: ${first.unread}.`),
    isOnTheWeb(first) && el("a", link, first.url),
  ];
  const leave = () => parts[0].closest("dialog")?.close(); // Back leads away from the chat that it is of.
  session.listen(window, "hashchange", leave);
  await ask(session, first.name, parts, first.file && "Open the file", () => openFile(session, first));
  removeEventListener("hashchange", leave);
}

// `readWhole` is given if the question can be asked again.
export function sourceViews(session, search, readWhole) {
  const { sources = [], excerpted = [], problems = [], done, would_fit: wouldFit } = search;
  const { unread = [], read_in_parts: inParts = [] } = search;
  if (!done) return unread.map((note) => el("p", {}, note));
  const byPlace = new Map();
  for (const source of sources) {
    const place = JSON.stringify([source.library, source.name, source.url, whereIn(source)]);
    byPlace.set(place, [...(byPlace.get(place) ?? []), source]);
  }
  const chips = [...byPlace.values()].map((alike) => {
    const node = button("", () => showPassages(session, alike), "file");
    const [name, where] = [baseName(alike[0]), whereIn(alike[0])];
    node.append(
      icon(alike[0].url ? "web" : "file"),
      el("span", { dir: "auto" }, name),
      el("span", { dir: "auto" }, el("small", {}, where)),
    );
    return node;
  });
  const notes = [
    ...problems,
    ...unread,
    ...excerpted.map((name) => {
      const count = sources.filter((source) => source.name === name && !source.library).length;
      return `The model read ${count ? `only ${counted(count, "passage")}` : "nothing"} of ${name}, which is long.`;
    }),
    inParts.length && `The model read all of ${inParts.join(", ")} in parts, and answered from its notes.`,
    sources.length ? "Sources:" : "No source fits this question, so the answer has none.",
  ];
  return [
    ...notes.filter(Boolean).map((note) => el("p", {}, note)),
    ...chips,
    ...(wouldFit && readWhole ? [button("Read all of it, which may take minutes", readWhole)] : []),
  ];
}
