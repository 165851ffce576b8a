// Reads large files a piece at a time: the members of a zip, and the chats in a JSON file.

import { DAMAGED } from "./backup.js";

const view = async (blob) => new DataView(await blob.arrayBuffer());
const long = (bytes, at) => Number(bytes.getBigUint64(at, true));

// Each member's `name`, `size` and `open()`, which gives a stream. Null if it is no zip.
export async function unzip(file) {
  if ((await file.slice(0, 2).text()) !== "PK") return null;
  const tail = await view(file.slice(-66_000));
  let end = tail.byteLength - 22;
  while (end >= 0 && tail.getUint32(end, true) !== 0x06054b50) end--;
  if (end < 0) throw new Error(DAMAGED);
  let [size, start] = [tail.getUint32(end + 12, true), tail.getUint32(end + 16, true)];
  if (end >= 20 && tail.getUint32(end - 20, true) === 0x07064b50) {
    const record = await view(file.slice(long(tail, end - 12)).slice(0, 56)); // Zip64, for over 4 GB.
    [size, start] = [long(record, 40), long(record, 48)];
  }
  const [directory, members] = [await view(file.slice(start, start + size)), []];
  for (let at = 0; at < size;) {
    const [nameLength, extraLength, commentLength] = [28, 30, 32].map((to) =>
      directory.getUint16(at + to, true),
    );
    const numbers = [24, 20, 42].map((to) => directory.getUint32(at + to, true));
    const extras = at + 46 + nameLength;
    for (
      let extra = extras;
      extra < extras + extraLength;
      extra += 4 + directory.getUint16(extra + 2, true)
    ) {
      if (directory.getUint16(extra, true) !== 1) continue;
      let next = extra - 4;
      numbers.forEach(
        (number, which) => number === 0xffffffff && (numbers[which] = long(directory, (next += 8))),
      );
    }
    const [[whole, packed, offset], deflated] = [numbers, directory.getUint16(at + 10, true)];
    const open = async () => {
      const header = await view(file.slice(offset, offset + 30));
      const from = offset + 30 + header.getUint16(26, true) + header.getUint16(28, true);
      const stream = file.slice(from, from + packed).stream();
      return deflated ? stream.pipeThrough(new DecompressionStream("deflate-raw")) : stream;
    };
    const name = new TextDecoder().decode(new Uint8Array(directory.buffer, at + 46, nameLength));
    members.push({ name, size: whole, open });
    at = extras + extraLength + commentLength;
  }
  return members;
}

// Yields each item of the lists that lie `depth` deep, and returns the rest, with those lists emptied.
export async function* itemsOf(stream, depth) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  const signs = /["\\[\]{}]/g;
  let [level, inString, escaped, held, outside] = [0, false, false, "", ""];
  for (let piece; !(piece = await reader.read()).done;) {
    const text = piece.value;
    let from = 0;
    signs.lastIndex = Number(escaped);
    escaped = false;
    for (let sign; (sign = signs.exec(text));) {
      const [character] = sign;
      if (character === "\\") escaped = ++signs.lastIndex > text.length;
      else if (character === '"') inString = !inString;
      else if (inString) continue;
      else if ("[{".includes(character) && level++ === depth) {
        outside = (outside + text.slice(from, sign.index)).replace(/,\s*$/, "");
        from = sign.index;
      } else if ("]}".includes(character) && --level === depth) {
        yield JSON.parse(held + text.slice(from, (from = sign.index + 1)));
        held = "";
      }
    }
    if (level > depth) held += text.slice(from);
    else outside += text.slice(from);
  }
  return JSON.parse(outside + held);
}
