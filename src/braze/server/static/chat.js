// The page: connecting, the controls, and what the tab remembers.

import { Api } from "./api.js";
import { answer, newTurn } from "./conversation.js";
import { TurnView, copy } from "./turn.js";

const DEFAULT_TEMPERATURE = 0.7; // For a model that names none, as in `braze chat`.
const RECONNECT_MS = 1000;

const $ = (id) => document.getElementById(id);
const api = new Api();
const views = [];
let cards = []; // Those of /v1/models. It is empty unless the model can be asked.
let running = null; // The AbortController of the answer under way.
let isConnecting = false;

// Session storage ends with the tab, so the next program on this port does not get the key.
const storageName = (name) => `braze:${location.pathname}:${name}`;

function remember(name, value) {
  try {
    sessionStorage.removeItem(storageName(name));
    sessionStorage.setItem(storageName(name), JSON.stringify(value));
  } catch {
    // Storage is off or full. All still works until the page is reloaded.
  }
}

function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(storageName(name)));
  } catch {
    return null;
  }
}

// Connecting

async function connect() {
  if (isConnecting) return;
  isConnecting = true;
  cards = [];
  updateControls();
  while (!(await tryToConnect())) await new Promise((resume) => setTimeout(resume, RECONNECT_MS));
  isConnecting = false;
  updateControls();
}

/** Returns false if it is worth trying again. */
async function tryToConnect() {
  try {
    // Polling this route does not fill the log. A proxy may keep it to itself.
    await api.json("health").catch((error) => {
      if (isPassing(error)) throw error;
    });
    const { data } = await api.json("v1/models");
    remember("key", api.key);
    showKeyForm(false);
    showModels(data);
    await api.json("tokenize", { messages: [{ role: "user", content: "Hello" }] }).catch((error) => {
      if (error.status === 400) throw error;
    });
    cards = data;
    showStatus("");
    return true;
  } catch (error) {
    if (error.status === 401) {
      $("key-error").textContent = api.key && "The server did not accept that key.";
      remember("key", "");
      showKeyForm(true);
    }
    showStatus(describeFailure(error));
    return !isPassing(error);
  }
}

const isPassing = ({ status }) => !status || status >= 500;
const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

function describeFailure({ status, code, message }) {
  if (status === 401) return "";
  if (status === 400) return `This model cannot chat.\nThe server says: ${message}.`;
  if (code === "model_loading") return "The model is loading. You can write your message meanwhile.";
  return sentence(message) + (isPassing({ status }) ? " Trying again…" : "");
}

function showStatus(text) {
  if ($("status").textContent !== text) $("status").textContent = text;
  $("status").hidden = !text;
}

function showKeyForm(isShown) {
  const wasShown = !$("key-form").hidden;
  $("key-form").hidden = !isShown;
  $("composer").hidden = $("hint").hidden = isShown;
  if (isShown) {
    $("key").focus();
    $("key").select();
  } else if (wasShown) {
    $("key").value = "";
    $("message").focus();
  }
}

function showModels(models) {
  const chosen = recall("settings")?.model;
  const option = ({ id }) => new Option(id, id, false, id === chosen);
  $("model").replaceChildren(...models.map(option));
  $("model-choice").hidden = models.length < 2;
  $("temperature").placeholder = models[0].sampling_defaults.temperature ?? DEFAULT_TEMPERATURE;
  showModelName();
}

function showModelName() {
  const name = $("model").value;
  $("model-name").textContent = name.split(/[\\/]/).findLast(Boolean) ?? name;
  $("model-name").title = name;
  document.title = `${$("model-name").textContent} · Braze`;
}

// The conversation

const turns = () => views.map((view) => view.turn);

function addTurn(turn) {
  views.push(new TurnView(turn));
  $("turns").append(views.at(-1).root);
}

function removeLastTurn() {
  const { root, turn } = views.pop();
  root.remove();
  return turn;
}

function updateControls() {
  const hadFocus = [$("send"), $("stop")].includes(document.activeElement);
  $("send").disabled = !cards.length;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  if (hadFocus) $(running ? "stop" : "send").focus();
  $("welcome").hidden = views.length > 0 || !cards.length;
  const firstSeen = turns().findLast((turn) => turn.firstSeen !== undefined)?.firstSeen;
  views.forEach((view, index) => (view.startsContext = index > 0 && index === firstSeen));
}

/** Runs `change`, and keeps the end in view unless the reader has scrolled up. */
function following(change) {
  const box = $("scroller");
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}

/** Drawing gets a fifth of the time at most, so the page responds however long an answer grows. */
function throttled(draw) {
  let isScheduled = false;
  let pause = 0;
  return () => {
    if (isScheduled) return;
    isScheduled = true;
    setTimeout(() => {
      const began = performance.now();
      draw();
      pause = Math.max(25, 4 * (performance.now() - began));
      isScheduled = false;
    }, pause);
  };
}

function requestOptions() {
  const temperature = Number($("temperature").value || $("temperature").placeholder);
  const fields = { model: $("model").value, temperature };
  if (!$("reasons").checked) fields.chat_template_kwargs = { enable_thinking: false };
  return { system: $("system").value, fields, contextTokens: cards[0].max_model_len };
}

async function ask(question, overflowedFrom) {
  const turn = newTurn(question);
  addTurn(turn);
  const view = views.at(-1);
  const { signal } = (running = new AbortController());
  const draw = () =>
    following(() => {
      view.update();
      updateControls();
    });
  draw();
  $("scroller").scrollTop = $("scroller").scrollHeight;
  try {
    await answer(api, turns(), { ...requestOptions(), overflowedFrom }, signal, throttled(draw));
    turn.state = "done";
    turn.canMakeRoom = turn.firstSeen < views.length - 1;
  } catch (error) {
    turn.state = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) {
      const isTooLong = error.code === "context_length_exceeded";
      turn.error = sentence(isTooLong ? `this message is too long: ${error.message}` : error.message);
      if ([0, 401, 404, 502, 503].includes(error.status)) connect();
    }
  }
  running = null;
  draw();
  remember("turns", turns());
}

const canAsk = () => cards.length > 0 && !running;

function setMessage(text) {
  $("message").value = text;
  fitMessageBox();
}

function fitMessageBox() {
  following(() => {
    $("message").style.height = "auto";
    $("message").style.height = `${$("message").scrollHeight}px`;
  });
}

// On a touch screen Enter adds a line, and focus would bring up a keyboard over the answer.
const isTouch = () => matchMedia("(pointer: coarse)").matches;

function returnToMessage() {
  if (!isTouch()) $("message").focus();
}

const actions = {
  copy: (button, turn) => copy(button, turn.content),
  "copy-code": (button) => copy(button, button.closest(".code").querySelector("code").textContent),
  retry() {
    if (!canAsk()) return;
    const { question, filledContext, firstSeen } = removeLastTurn();
    ask(question, filledContext ? firstSeen : undefined);
    returnToMessage();
  },
  edit() {
    setMessage([removeLastTurn().question, $("message").value].filter(Boolean).join("\n\n"));
    remember("turns", turns());
    updateControls();
    $("message").focus();
  },
};

// Events

$("turns").addEventListener("click", ({ target }) => {
  const view = views.find((each) => each.root.contains(target));
  actions[target.dataset.action]?.(target, view.turn);
});

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = $("message").value.trimEnd().replace(/^\n+/, ""); // Indentation stays.
  if (!question || !canAsk()) return;
  setMessage("");
  ask(question);
  returnToMessage();
});

// An input method uses Enter and Escape for itself. In Safari, only the code 229 shows that.
const isComposing = (event) => event.isComposing || event.keyCode === 229;

$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  if (isTouch() && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  $("composer").requestSubmit();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !isComposing(event)) running?.abort();
});

$("message").addEventListener("input", fitMessageBox);

$("stop").addEventListener("click", () => {
  running?.abort();
  returnToMessage();
});

$("new-chat").addEventListener("click", () => {
  running?.abort();
  while (views.length) removeLastTurn();
  remember("turns", []);
  updateControls();
  $("message").focus();
});

$("toggle-settings").addEventListener("click", ({ target }) => {
  $("settings").hidden = !$("settings").hidden;
  target.setAttribute("aria-expanded", !$("settings").hidden);
});

$("settings").addEventListener("input", () => {
  const [system, temperature, model] = ["system", "temperature", "model"].map((id) => $(id).value);
  remember("settings", { system, temperature, model, reasons: $("reasons").checked });
});

$("model").addEventListener("change", showModelName);

$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  api.key = $("key").value.trim();
  $("key-error").textContent = "";
  connect();
});

addEventListener("pagehide", () => remember("turns", turns()));

// Starting

const { system = "", temperature = "", reasons = true } = recall("settings") ?? {};
$("system").value = system;
$("temperature").value = temperature;
$("reasons").checked = reasons;
api.key = recall("key") ?? "";
for (const turn of recall("turns") ?? []) {
  addTurn({ ...turn, state: turn.state === "streaming" ? "stopped" : turn.state });
}
$("scroller").scrollTop = $("scroller").scrollHeight;
connect();
