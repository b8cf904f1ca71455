// The whole fleet: what is being lost, why, by whom, and on which nodes.

import { card, h, meter, notice, sessionLink, silence, table, tile } from "./elements.js";
import { ABSENT, counted, duration, percent, short, whole } from "./format.js";
import { tiles } from "./tiles.js";

const FEW_SESSIONS = 8;

export function fleetPage(report, fleet, view) {
  const { figures, first_token_seconds: times } = report;
  const since = new Date(report.since * 1000).toLocaleString([], {
    dateStyle: "medium",
    timeStyle: "short",
  });
  const states = fleet.nodes.map((node) => node.state).filter((state) => state !== "up");
  const out = [...new Set(states)].map((one) => `${states.filter((s) => s === one).length} ${one}`);
  const facts = [
    [counted(fleet.nodes.length, "node"), ...out].join(", "),
    counted(fleet.replicas.length, "router replica"),
    figures.turns > 0 && `${counted(figures.turns, "turn")} since ${since}`,
    figures.failed > 0 && `${whole(figures.failed)} failed`,
  ];
  const heading = [
    h("h1", "The whole fleet"),
    h("p.facts", facts.filter(Boolean).join(" · ")),
    silence(report.silent_replicas),
    Object.entries(fleet.queues).map(
      ([model, { waiting, nodes, nodes_needed: needed }]) =>
        waiting > 0 &&
        notice(
          `${counted(waiting, "request")} waiting for room on ${model}. ` +
            `Its load needs ${Math.ceil(needed)} nodes, and it has ${nodes}.`,
        ),
    ),
    fleet.etcd_fault && notice(`This replica cannot use etcd: ${fleet.etcd_fault}`),
    fleet.etcd_paused && notice(`This replica writes no sessions to etcd: ${fleet.etcd_paused}`),
  ];
  if (!figures.turns) return [heading, noTurns(), nodes(report, fleet)];
  const tail =
    times.p50 === null
      ? "only streamed turns are timed"
      : `median; 95% came within ${duration(times.p95)}`;
  return [
    heading,
    tiles("Fleet", figures, tile("First token", duration(times.p50), tail)),
    causes(report),
    sessions(report, view),
    nodes(report, fleet),
    clients(report),
  ];
}

const noTurns = () =>
  card(
    "No turns yet",
    "Send requests to the router's traffic port, and this page fills in by itself.",
    h(
      "p",
      "To try it with made-up agents: ",
      h("code", "kvhome loadtest --url ROUTER --inject all"),
    ),
  );

function causes(report) {
  const title = "Why tokens were re-read";
  if (!report.causes.length) return card(title, "No breaks: nothing has had to be computed twice.");
  const depths = Object.keys(report.causes[0].reread_tokens_by_depth);
  const most = Math.max(1, report.causes[0].reread_tokens);
  const cause = (row) => [
    h("strong", row.title),
    " ",
    h(`span.tag.${row.side}`, row.side),
    h("p.note", row.fix),
  ];
  const byDepth = depths.map((depth, index) => [
    `>${index ? "" : "In turns "}${depth.replace("-", "–")}`,
    ({ reread_tokens_by_depth: tokens }) =>
      h("span.faint", tokens[depth] ? short(tokens[depth]) : ABSENT),
  ]);
  return card(
    title,
    "A break makes an engine compute again what it had already read. The costliest cause is first.",
    table(
      [
        ["Cause, and its fix", cause],
        [">Times", (row) => whole(row.turns)],
        [">Re-read", (row) => h("strong", short(row.reread_tokens))],
        ["", (row) => meter(row.reread_tokens / most)],
        ...byDepth,
      ],
      report.causes,
    ),
  );
}

function sessions(report, view) {
  const titles = new Map(report.causes.map((row) => [row.cause, row.title]));
  const rows = report.sessions.slice(0, view.allSessions ? undefined : FEW_SESSIONS);
  const more = { onclick: () => view.change({ allSessions: true }) };
  return card(
    "Sessions that re-read the most",
    "Each row has that session's own figures. Open one to see it turn by turn.",
    table(
      [
        ["Session", (row) => sessionLink(row.session)],
        ["Client", (row) => row.client],
        rows.some((row) => row.tenant) && ["Tenant", (row) => row.tenant],
        ["Model", (row) => h("span.name", row.model)],
        [">Turns", (row) => whole(row.figures.turns)],
        [">Hit rate", (row) => percent(row.figures.hit_rate)],
        [">Breaks", (row) => whole(row.figures.breaks)],
        [
          ">Re-read",
          (row) => h("strong", short(row.figures.hit_rate && row.figures.reread_tokens)),
        ],
        ["Main cause", (row) => titles.get(row.causes[0]) ?? ABSENT],
      ],
      rows,
    ),
    rows.length < report.sessions.length && h("button.more", more, "Show more"),
  );
}

function nodes(report, fleet) {
  const served = new Map(report.nodes.map((row) => [row.node, row]));
  const state = ({ state, health, fault, drain }) => [
    h(`span.state.${state}`, state),
    fault && h("p.note", health === state ? fault : `${health}: ${fault}`),
    drain?.carried + drain?.pending > 0 &&
      h("p.note", `${drain.carried} carried, ${drain.pending} to go`),
  ];
  return card(
    "Nodes",
    "Queued is the time to compute the prompts that are waiting on it. The working set is the tokens of its active sessions.",
    table(
      [
        ["Node", (node) => node.name],
        ["State", state],
        [">Sessions", (node) => whole(node.sessions)],
        [">In flight", (node) => whole(node.in_flight)],
        [">Queued", (node) => duration(node.backlog_seconds)],
        [">Working set", (node) => short(node.working_set_tokens)],
        [">Capacity", (node) => short(node.capacity_tokens)],
        [">Turns", (node) => whole(served.get(node.name)?.figures.turns ?? 0)],
        [">Hit rate", (node) => percent(served.get(node.name)?.figures.hit_rate)],
        [">First token, p95", (node) => duration(served.get(node.name)?.first_token_seconds.p95)],
      ],
      fleet.nodes,
    ),
  );
}

const clients = (report) =>
  card(
    "Clients",
    "By User-Agent. Without a session id, a session is told from its prompt.",
    table(
      [
        ["Client", (row) => row.client],
        [">Turns", (row) => whole(row.figures.turns)],
        [">Uncached", (row) => percent(row.figures.uncached_share)],
        [">Breaks in 100 turns", (row) => row.figures.breaks_in_100_turns.toFixed(1)],
        [">No session id", (row) => percent(row.figures.without_session_id_share)],
      ],
      report.clients,
    ),
  );
