// Asks the admin API, with the admin token if the router wants one.

import { query } from "./address.js";
import { card, h } from "./elements.js";

const TOKEN = "kvhome-admin-token";
const ANSWER_MS = 8000;

export class Refused extends Error {}
export class Locked extends Error {}

export async function get(path, fields = {}) {
  const token = sessionStorage.getItem(TOKEN);
  const reply = await fetch(`api/v1/${path}?${query(fields)}`, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(ANSWER_MS),
  });
  if (reply.status === 401) throw new Locked();
  const body = await reply.json();
  if (!reply.ok) throw new Refused(body.error.message);
  return body;
}

export function tokenForm(opened) {
  const refused = sessionStorage.getItem(TOKEN) !== null;
  sessionStorage.removeItem(TOKEN);
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(TOKEN, event.target.elements.token.value.trim());
    opened();
  };
  // A header can carry nothing but these characters.
  const field = { type: "password", name: "token", required: "", pattern: "[ -~]+" };
  return card(
    "This router asks for its admin token",
    refused ? "That token was refused." : "It is kept in this tab only, until the tab is closed.",
    h(
      "form.token",
      { onsubmit },
      h("input", { ...field, "aria-label": "Admin token" }),
      h("button.primary", "Open"),
    ),
  );
}
