// Where a chat's questions are looked up: in which libraries, and whether on the web.

import { account } from "./accounts.js";
import { connection } from "./connection.js";
import { $, setText } from "./dom.js";
import { complain } from "./notices.js";
import { recall, remember } from "./storage.js";

let chat = null;
let picked = null; // It holds until the chat's next answer, which may be asked for on another device.

const pickName = () => `draft.${account.slot}.search.${chat.id}.${chat.leaf}`;

export function searchIn() {
  if (picked?.name !== pickName()) picked = recall("sessionStorage", pickName());
  const last = chat.path().findLast(({ role }) => role === "assistant");
  const { libraries = [], web = false } = picked ?? last?.search ?? {};
  return {
    libraries: libraries.filter((id) => connection.me?.libraries?.some((each) => each.id === id)),
    web: web && Boolean(connection.me?.web_search),
  };
}

function pick(changes) {
  picked = { ...searchIn(), ...changes, name: pickName() };
  if (!chat.temporary) remember("sessionStorage", pickName(), picked);
  showSearchIn();
}

export function showSearchIn(shown = chat) {
  chat = shown;
  const [{ libraries: all = [], web_search: mayUseWeb }, { libraries, web }] = [
    connection.me ?? {},
    searchIn(),
  ];
  const names = all.filter(({ id }) => libraries.includes(id)).map(({ name }) => name);
  $("#search-in").hidden = chat.local || !(all.length || mayUseWeb);
  Object.assign($("#pick-libraries"), { hidden: !all.length, className: names.length ? "on" : "" });
  setText($("#pick-libraries span"), names.join(", ") || "Libraries");
  Object.assign($("#search-web"), { hidden: !mayUseWeb, ariaPressed: String(web) });
}

$("#search-web").onclick = () => pick({ web: !searchIn().web });
$("#pick-libraries").onclick = () =>
  import("./libraries.js")
    .then(({ pickLibraries }) => pickLibraries(searchIn().libraries, (libraries) => pick({ libraries })))
    .catch(complain);
addEventListener("me", () => showSearchIn());
