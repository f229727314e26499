// Numbers for people. What is unknown is a dash, never a zero.

export const UNKNOWN = "–";
const known = (show) => (value) => (value == null ? UNKNOWN : show(value));

export const count = known((n) => n.toLocaleString("en-US"));
export const percent = known((share) => `${Math.round(share * 100)}%`);
export const rate = known((n) => (n >= 100 ? n.toFixed(0) : n.toFixed(1)));
export const delay = known((s) => (s < 1 ? `${Math.round(s * 1000)} ms` : `${s.toFixed(s < 10 ? 2 : 1)} s`));
export const bytes = known((n) =>
  n >= 2 ** 30 ? `${(n / 2 ** 30).toFixed(2)} GiB` : `${Math.round(n / 2 ** 20)} MiB`,
);

export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

/** A time of day, with its date unless that is today. */
export function moment(seconds) {
  const day = new Date(seconds * 1000).toLocaleDateString();
  return day === new Date().toLocaleDateString() ? clock(seconds) : `${day} ${clock(seconds)}`;
}

export function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours >= 24) return `${Math.floor(hours / 24)} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes ? `${minutes} min` : `${Math.floor(seconds)} s`;
}
