// One session, turn by turn.

import { chart, partsOf, swatch } from "./chart.js";
import { card, h, sessionLink, silence, table } from "./elements.js";
import { counted, duration, energy, money, percent, short, whole } from "./format.js";
import { tiles } from "./tiles.js";

const OUTCOMES = {
  cancelled: "The client left before the answer had ended.",
  rejected: "The engine found fault with the request.",
  refused: "No node would take it.",
  failed: "The engine failed before any output.",
  cut: "The engine broke off during the answer.",
};

const KINDS = {
  first: "The start of a conversation, so all but a shared beginning is new.",
  append: "It went on from the turn before, and lost nothing.",
  branch: "It went on from an earlier turn: a fork, a rewind or a setting switched back.",
  side_call: "A side call, such as for a title or a summary. It leaves the conversation as it was.",
};

const WAITS = {
  room: "for room",
  busy: "for a busy node",
  recovery: "for a move",
  response: "for a stored response",
};

export const backLink = () => h("a.back", { href: "#" }, "← The whole fleet");

export function sessionPage(session, view) {
  // Turns of a long session that are no longer kept still count.
  const gone = session.figures.turns - session.turns.length;
  const turns = session.turns.map((turn, index) => ({ ...turn, number: gone + index + 1 }));
  const breaks = turns.filter((turn) => turn.causes.length);
  const worst = breaks.toSorted((a, b) => b.reread_tokens - a.reread_tokens)[0];
  const chosen = turns.find((turn) => turn.started_at === view.chosen) ?? worst ?? turns.at(-1);
  const choose = (turn) => view.change({ chosen: turn.started_at });
  const facts = [
    `This session's ${counted(session.figures.turns, "turn")}`,
    session.client,
    `model ${session.model}`,
    session.tenant && `tenant ${session.tenant}`,
    `last on ${session.node}`,
  ];
  const parent = session.parent && [" · started by ", sessionLink(session.parent)];
  return [
    backLink(),
    h("h1", "Session ", h("span.id", session.session)),
    h("p.facts", facts.filter(Boolean).join(" · "), parent),
    silence(session.silent_replicas),
    tiles("Session", session.figures),
    card(
      "Prompt tokens, turn by turn",
      "A healthy turn computes only a sliver of new tokens. Choose a bar to see what happened.",
      chart(turns, chosen, choose),
      details(chosen),
    ),
    breaks.length > 0 && breakList(breaks),
  ];
}

function details(turn) {
  const place = turn.causes.length > 1 ? ` (${turn.differs_in})` : "";
  const differs =
    turn.differs_in &&
    ` The first difference is near token ${whole(turn.differs_at_token)}${place}.`;
  const unfinished = turn.outcome in OUTCOMES ? turn.outcome : turn.failed && "failed";
  const kind = unfinished || turn.kind.replace("_", " ");
  const story = turn.story || (OUTCOMES[unfinished] ?? KINDS[turn.kind]);
  const facts = [
    ...Object.entries(partsOf(turn)).map(([part, tokens]) => [swatch(part), whole(tokens)]),
    ["Hit rate", percent(turn.hit_rate)],
    turn.wait_reason && [`Waited ${WAITS[turn.wait_reason]}`, duration(turn.wait_seconds)],
    ["First token", duration(turn.first_token_seconds)],
    ["Node", turn.node],
    turn.money && ["Cost", money(turn.money.cost, turn.currency)],
    turn.joules !== null && ["Energy", energy(turn.joules)],
  ];
  return h(
    `div.details${turn.causes.length ? ".broken" : ""}`,
    h(
      "div",
      h("h3", `Turn ${turn.number}: ${turn.title || kind}`),
      h("p", story, differs),
      turn.fix && h("p", h("strong", "Fix: "), turn.fix),
    ),
    h(
      "dl",
      facts.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
    ),
  );
}

const breakList = (breaks) =>
  card(
    "Every break in this session",
    null,
    table(
      [
        [">Turn", (turn) => whole(turn.number)],
        ["What happened, and the fix", (turn) => [turn.story, h("p.note", turn.fix)]],
        [">Re-read", (turn) => h("strong", short(turn.reread_tokens))],
        [">First token", (turn) => duration(turn.first_token_seconds)],
      ],
      breaks,
    ),
  );
