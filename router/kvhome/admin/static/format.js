// Numbers as text. Percentages come spelled from the router, so that the terminal's agree.

export const ABSENT = "–";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const whole = (count) => (count == null ? ABSENT : count.toLocaleString("en"));
export const short = (count) => (count == null ? ABSENT : compact.format(count));
export const percent = (share) => share?.text ?? ABSENT;
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds == null) return ABSENT;
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 9.95 ? 1 : 0)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function money(amount, currency) {
  const digits = amount && Math.abs(amount) < 1 ? { maximumSignificantDigits: 2 } : {};
  return amount.toLocaleString("en", { style: "currency", currency, ...digits });
}

export const energy = (joules) =>
  joules < 1000 ? `${joules.toFixed(1)} J` : `${whole(Math.round(joules / 100) / 10)} kJ`;
