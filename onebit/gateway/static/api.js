// Requests to the server that sent this page. Paths are relative, so a proxy may add a prefix.

const KEY = "onebit-key";

/** Storage can be switched off, and the page then remembers until it is reloaded. */
export function remembered(area, name) {
  let value = null;
  try {
    value = window[area].getItem(name);
  } catch {}
  return {
    get: () => value,
    set(next) {
      value = next;
      try {
        if (next == null) window[area].removeItem(name);
        else window[area].setItem(name, next);
      } catch {}
    },
  };
}

export const key = remembered("sessionStorage", KEY);

export class ApiError extends Error {
  constructor(status, body) {
    const error = body?.error ?? {};
    super([error.message ?? `The server answered ${status}.`, error.hint].filter(Boolean).join(" "));
    this.status = status;
    this.type = error.type;
  }
}

export async function request(path, { body, signal } = {}) {
  const headers = key.get() ? { Authorization: `Bearer ${key.get()}` } : {};
  const sent = body && {
    method: "POST",
    body: JSON.stringify(body),
    headers: { ...headers, "Content-Type": "application/json" },
  };
  const response = await fetch(path, { headers, signal, cache: "no-store", ...sent }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer. See `onebit status`.");
  });
  if (!response.ok) throw new ApiError(response.status, await response.json().catch(() => null));
  return response;
}

export const get = async (path) => (await request(path, { signal: AbortSignal.timeout(10_000) })).json();

/** The events of a streamed answer. One that ends without [DONE] has failed. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch((error) => {
      if (error.name === "AbortError") throw error;
      return { done: true };
    });
    if (done) throw new Error("The answer broke off before its end.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice(5).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new ApiError(response.status, event);
      yield event;
    }
  }
}
