// All that the walk needs to know of a tab. Text that is hidden counts too.
() => {
  const shows = (selector) => Boolean(document.querySelector(selector)?.checkVisibility());
  const textOf = (selector) => document.querySelector(selector)?.textContent ?? "";
  const typed = [...document.querySelectorAll("input, textarea")].map(({ value }) => value);
  return {
    is_page: Boolean(document.querySelector("#notices")),
    is_hidden: document.hidden,
    is_open: shows("#model"),
    everything: [document.documentElement.outerHTML, location.href, ...typed].join(" "),
    person: textOf("#person span"),
    notices: textOf("#notices"),
    box: document.querySelector("#text")?.value,
    files: [...document.querySelectorAll("#attached .file span")].map(({ textContent }) => textContent),
    is_uploading: textOf("#attached").includes("Sending…"),
    is_busy: shows("#stop"),
    messages: document.querySelectorAll("#log article").length,
    dialogs: document.querySelectorAll("dialog[open]").length,
    chats: [...document.querySelectorAll("#chats a")].map(({ hash }) => hash),
  };
};
