// The chat box. The conversation lives in this page only.

import { events, request } from "./api.js";
import { $, following, h, keepEndInView, patch, setText, withCode } from "./dom.js";
import { count, delay, rate } from "./format.js";

let history = [];
let running = null;

export function offerModels(models) {
  const chatty = models.filter((model) => (model.plan?.mode ?? "chat") === "chat");
  const select = $("chat-model");
  const names = [...new Set(chatty.flatMap(({ name, presets }) => [name, ...(presets ?? [])]))];
  const chosen = names.find((name) => name === select.value) ?? chatty.find((m) => m.state === "ready")?.name;
  patch(select, names.map((name) => h("option", { value: name }, name)));
  if (chosen && select.value !== chosen) select.value = chosen;
  select.hidden = names.length < 2;
  $("chat").hidden = !chatty.length;
}

function summary({ timings, finish, wait }) {
  return [
    timings && `${count(timings.predicted_n)} tokens`,
    timings?.predicted_n > 1 && `${rate(timings.predicted_per_second)} tok/s`,
    wait != null && `first after ${delay(wait)}`,
    finish === "length" && "cut off by the output limit or a full context; Clear starts afresh",
  ]
    .filter(Boolean)
    .join(" · ");
}

function whatWentWrong(error) {
  if (error.type !== "exceed_context_size_error") return error.message;
  const advice = history.length ? "Clear starts a new one." : "Shorten the message.";
  return `The conversation no longer fits the model's context. ${advice}`;
}

async function ask(content) {
  const model = $("chat-model").value;
  const [thought, text, foot] = [h("p.thought"), h("p.text"), h("small.foot", null, "Waiting…")];
  const reply = h("div.message.assistant", { "aria-busy": true }, h("small.author", null, model), thought, text, foot);
  const box = $("messages");
  const question = h("div.message.user", null, content);
  box.querySelector(".dropped")?.remove();
  box.append(question, reply);
  box.scrollTop = box.scrollHeight;

  const turns = history;
  const messages = [...turns, { role: "user", content }];
  const body = { model, messages, stream: true };
  const started = performance.now();
  const seen = {};
  let keep = true;
  let ending;
  try {
    for await (const event of events(await request("../v1/chat/completions", { body, signal: running.signal }))) {
      const { delta, finish_reason: finish } = event.choices?.[0] ?? {};
      seen.timings = event.timings ?? seen.timings;
      seen.finish = finish ?? seen.finish;
      if (!delta?.content && !delta?.reasoning_content) continue;
      seen.wait ??= (performance.now() - started) / 1000;
      following(box, () => {
        if (delta.reasoning_content) thought.append(delta.reasoning_content);
        if (delta.content) text.append(delta.content);
        setText(foot, "");
      });
    }
    ending = summary(seen);
  } catch (error) {
    const stopped = error.name === "AbortError";
    keep = stopped && text.textContent !== "";
    ending = stopped ? "Stopped." : whatWentWrong(error);
    foot.classList.toggle("bad-text", !stopped);
  }
  if (turns !== history) return; // It was cleared meanwhile.
  reply.removeAttribute("aria-busy");
  following(box, () => {
    foot.replaceChildren(...withCode(keep ? ending : `${ending} Your message is back in the box.`));
    if (keep) return turns.push(messages.at(-1), { role: "assistant", content: text.textContent });
    // The model will not see this turn, so the page does not show it as one.
    question.remove();
    reply.classList.add("dropped");
    $("prompt").value = [content, $("prompt").value].filter(Boolean).join("\n");
  });
}

$("chat-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const content = $("prompt").value.trim();
  if (!content) return;
  $("prompt").value = "";
  running = new AbortController();
  setText($("send"), "Stop");
  await ask(content);
  running = null;
  setText($("send"), "Send");
});

// The second click of a double click would land on Stop.
$("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
// In a filter, a list or an input method, Esc has a meaning of its own.
document.addEventListener("keydown", ({ key, target, isComposing }) => {
  if (key === "Escape" && !isComposing && !target.closest("input, select")) running?.abort();
});
keepEndInView($("messages"));

$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("chat-form").requestSubmit();
});

export function clearChat() {
  running?.abort();
  history = [];
  $("messages").replaceChildren();
}

$("chat-clear").addEventListener("click", clearChat);
