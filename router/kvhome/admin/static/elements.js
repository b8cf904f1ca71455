// The page's building blocks. Strings become text nodes, so nothing a client sends can be markup.

/** `h("a.big", { href }, "text")`. Children that are null, false or empty are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    const { style, ...rest } = children.shift();
    Object.assign(element.style, style);
    for (const [name, value] of Object.entries(rest)) {
      if (name.startsWith("on")) element[name] = value;
      else element.setAttribute(name, value);
    }
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

export const card = (title, note, ...content) =>
  h("section.card", h("h2", title), note && h("p.note", note), content);

export const tile = (label, value, note) =>
  h("div.tile", h("div.label", label), h("div.value", value), h("div.note", note));

export const notice = (text) => h("p.notice", { role: "status" }, text);

export const sessionLink = (id) => h("a.id", { href: `#session=${id}`, "data-key": id }, id);

export const meter = (share) => h("div.meter", h("div", { style: { width: `${100 * share}%` } }));

/** A column is `[heading, cell of a row]`. A heading that starts with `>` is aligned right. */
export function table(columns, rows) {
  const shown = columns.filter(Boolean);
  const align = (heading) => (heading.startsWith(">") ? ".right" : "");
  const head = shown.map(([heading]) => h(`th${align(heading)}`, heading.replace(">", "")));
  const cells = (row) => shown.map(([heading, cell]) => h(`td${align(heading)}`, cell(row)));
  const body = h(
    "tbody",
    rows.map((row) => h("tr", cells(row))),
  );
  return h("div.scrolls", h("table", h("thead", h("tr", head)), body));
}

export const silence = (replicas) =>
  replicas.length > 0 &&
  notice(`Replica ${replicas.join(", ")} did not answer, so its turns are missing here.`);
