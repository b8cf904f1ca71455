// Fetches what the address names, draws it, and keeps it fresh.

import { card, h } from "./elements.js";
import { fleetPage } from "./fleet.js";
import { backLink, sessionPage } from "./session.js";

const REFRESH_MS = 2000;
const TOKEN = "kvhome-admin-token";

const main = document.querySelector("main");
const offline = document.querySelector("#offline");

class Refused extends Error {}
class Locked extends Error {}

async function get(path) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const reply = await fetch(`api/v1/${path}`, { headers, signal: AbortSignal.timeout(10_000) });
  if (reply.status === 401) throw new Locked();
  const body = await reply.json();
  if (!reply.ok) throw new Refused(body.error.message);
  return body;
}

/** One address, from when it is opened until another is. It also holds what the reader chose. */
class View {
  static current;
  #id = new URLSearchParams(location.hash.slice(1)).get("session");
  #page;
  #drawn;

  static open() {
    View.current = new View();
    View.current.#refresh();
  }

  change(choices) {
    Object.assign(this, choices);
    this.#draw();
  }

  async #refresh() {
    if (this !== View.current) return;
    try {
      if (!document.hidden || !this.#page) await this.#load();
      offline.hidden = true;
    } catch (error) {
      if (error instanceof Locked) return main.replaceChildren(tokenForm());
      offline.hidden = false;
    }
    setTimeout(() => this.#refresh(), REFRESH_MS);
  }

  async #load() {
    let data;
    if (this.#id === null) {
      data = await Promise.all([get("report"), get("nodes")]);
      this.#page = () => fleetPage(...data, this);
    } else {
      try {
        data = await get(`session?id=${encodeURIComponent(this.#id)}`);
        this.#page = () => sessionPage(data, this);
      } catch (error) {
        if (!(error instanceof Refused)) throw error;
        data = error.message;
        this.#page = () => [backLink(), card("No such session", `${this.#id}: ${data}.`)];
      }
    }
    // Drawing again would take away text that the reader has selected.
    const selecting = this.#drawn && !getSelection().isCollapsed;
    if (this === View.current && !selecting && JSON.stringify(data) !== this.#drawn) {
      this.#drawn = JSON.stringify(data);
      this.#draw();
    }
  }

  #draw() {
    const focused = document.activeElement?.dataset.key;
    const scrolled = [...main.querySelectorAll(".scrolls")].map((each) => each.scrollLeft);
    main.replaceChildren(h("div", this.#page()));
    main.querySelectorAll(".scrolls").forEach((each, index) => (each.scrollLeft = scrolled[index]));
    if (focused) main.querySelector(`[data-key="${focused}"]`)?.focus({ preventScroll: true });
  }
}

function tokenForm() {
  const refused = sessionStorage.getItem(TOKEN) !== null;
  sessionStorage.removeItem(TOKEN);
  // A header can carry nothing but these characters.
  const input = h("input", {
    type: "password",
    required: "",
    pattern: "[ -~]+",
    "aria-label": "Admin token",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(TOKEN, input.value.trim());
    View.open();
  };
  return card(
    "This router asks for its admin token",
    refused ? "That token was refused." : "It is kept in this tab only, until the tab is closed.",
    h("form.token", { onsubmit }, input, h("button.primary", "Open")),
  );
}

document.querySelector("#find").onsubmit = (event) => {
  event.preventDefault();
  location.hash = new URLSearchParams({ session: new FormData(event.target).get("id").trim() });
};
addEventListener("hashchange", () => {
  scrollTo(0, 0);
  View.open();
});
View.open();
