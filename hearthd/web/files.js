// Attachments: sending one to the server, and showing one that is there.

import { button, download, el, icon, sizeInWords } from "./dom.js";

const SMALL_BYTES = 1 << 20;
const LONGEST_SIDE = 2048; // More than any model's budget, and a tenth of a phone photo's bytes.
export const MOST_BYTES = 20 << 20;
export const MOST_FILES = 64; // In one message.

export async function upload(api, holderUrl, blob, name, signal) {
  if (blob.size > MOST_BYTES)
    throw Object.assign(new Error(`${name} is over ${sizeInWords(MOST_BYTES)}. Send a smaller file.`), {
      file: name,
    });
  const path = `${holderUrl}/files?name=${encodeURIComponent(name)}`;
  return api.persist(() => api.call("POST", path, blob, { signal, seconds: 600 }), signal);
}

export const fileData = (api, chatUrl, file) => api.file(`${chatUrl}/files/${file.id}`);

// A picture that this browser cannot decode goes as it is. The server reads more formats.
export async function scaledDown(file) {
  // To the model a drawing is its source.
  if (file.type === "image/svg+xml") return new Blob([file], { type: "text/plain" });
  if (!file.type.startsWith("image/") || file.size <= SMALL_BYTES) return file;
  const picture = await createImageBitmap(file).catch(() => null);
  if (!picture) return file;
  const scale = Math.min(1, LONGEST_SIDE / Math.max(picture.width, picture.height));
  const [width, height] = [picture.width, picture.height].map((side) => Math.ceil(side * scale));
  const canvas = el("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
  pen.drawImage(picture, 0, 0, width, height);
  // Clear parts stay clear, since the server picks a ground on which the rest shows.
  const isClear = pen.getImageData(0, 0, width, height).data.some((value, at) => at % 4 === 3 && value < 255);
  const smaller = await new Promise((resolve) =>
    canvas.toBlob(resolve, isClear ? "image/webp" : "image/jpeg", 0.88),
  );
  return smaller && smaller.size < file.size ? smaller : file;
}

export const chip = (name, note) => [icon("file"), el("span", { dir: "auto" }, name), el("small", {}, note)];

export function fileView(session, chatUrl, file) {
  const save = () =>
    fileData(session.api, chatUrl, file).then((blob) => download(blob, file.name), session.complain);
  const node = Object.assign(button("", save, "file"), { title: file.name });
  node.append(...chip(file.name, sizeInWords(file.size)));
  if (file.picture) showPicture(session, node, chatUrl, file).catch(() => session.pictures.delete(file.id));
  return node;
}

async function showPicture(session, node, chatUrl, file) {
  const { api, pictures } = session;
  if (!pictures.has(file.id))
    pictures.set(
      file.id,
      fileData(api, chatUrl, file).then((blob) => session.addressOf(blob)),
    );
  const picture = el("img", { src: await pictures.get(file.id), alt: file.name });
  await picture.decode();
  node.className = "picture";
  node.onclick = () => node.classList.toggle("large");
  node.replaceChildren(picture);
}
