// The headline figures, of the fleet or of one session.

import { h, tile } from "./elements.js";
import { counted, energy, money, percent, short } from "./format.js";

/** `scope` is "Fleet" or "Session". */
export function tiles(scope, figures, ...more) {
  const counts = figures.hit_rate !== null;
  const hits = counts ? "of prompt tokens were cached" : "no engine has reported cached tokens";
  return h(
    "div.tiles",
    tile(`${scope} hit rate`, percent(figures.hit_rate), hits),
    tile(
      "Re-read tokens",
      short(counts ? figures.reread_tokens : null),
      `computed a second time, in ${counted(figures.breaks, "break")}`,
    ),
    tile("Stayed home", percent(figures.home_share), "of turns ran on their session's node"),
    more,
    Object.entries(figures.money).map(([currency, sums]) => costTile(figures, sums, currency)),
    figures.joules > 0 &&
      tile("Energy", energy(figures.joules), "spent by the GPUs on these turns"),
  );
}

function costTile(figures, { cost, saved, breaks }, currency) {
  const some = figures.priced_turns < figures.turns;
  return tile(
    some ? `Cost of ${counted(figures.priced_turns, "priced turn")}` : "Cost",
    money(cost, currency),
    `the cache saved ${money(saved, currency)}, and breaks cost ${money(breaks, currency)}`,
  );
}
