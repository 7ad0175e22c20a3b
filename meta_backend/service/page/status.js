// Whatever comes from a person or from the server is set with textContent, never as markup.
import { offerTrial } from "./trials.js";

const POLL_MS = 1000, POLL_DEADLINE_MS = 5000, HISTORY = 60;
const FIGURES = ["waiting", "running", "answered"];
const login = document.querySelector("#login"), state = document.querySelector("#state");
const cards = new Map();
let key = "", timer, latestPoll = 0;

function refusal(status, message) {
  return Object.assign(new Error(message), { status });
}

// A body is an object for JSON, or a Blob. The server itself ends a request that has one at its deadline.
async function call(path, body, signal) {
  // No key of the server has other characters, and a header cannot hold them.
  if (!/^[ -~]*$/.test(key)) throw refusal(401, "wrong key");
  const headers = { Accept: "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const options = { headers, cache: "no-store", signal };
  if (body === undefined) {
    options.signal = AbortSignal.timeout(POLL_DEADLINE_MS);
  } else {
    const isFile = body instanceof Blob;
    headers["Content-Type"] = isFile ? "application/octet-stream" : "application/json";
    Object.assign(options, { method: "POST", body: isFile ? body : JSON.stringify(body) });
  }
  const response = await fetch(path, options);
  if (response.ok) return response;
  const answer = await response.json().catch(() => null); // a proxy's errors are not JSON
  throw refusal(response.status, answer?.error?.message ?? `HTTP ${response.status}`);
}

function badge(element, text, isGood) {
  element.textContent = text;
  element.classList.toggle("good", isGood);
}

class Card {
  constructor(name) {
    this.rates = Array(HISTORY).fill(0);
    this.samples = new Map();
    this.section = document.querySelector("#model").content.firstElementChild.cloneNode(true);
    this.find("h2").textContent = name;
    document.querySelector("#models").append(this.section);
  }

  find(selector) {
    return this.section.querySelector(selector);
  }

  introduce(model) {
    this.kind = this.find(".kind").textContent = model.kind;
    this.find(".plan img").src = URL.createObjectURL(new Blob([model.plan], { type: "image/svg+xml" }));
    this.find("details").hidden = false;
    offerTrial(this.section, model, call);
  }

  // The growth of a counter in each second, over its last few samples.
  rate(name, value, kept) {
    const now = performance.now() / 1000, samples = [...(this.samples.get(name) ?? []).slice(-3), [now, value]];
    kept.set(name, samples);
    const [then, before] = samples[0];
    return now > then ? Math.max(0, value - before) / (now - then) : 0;
  }

  update(model) {
    if (!this.kind && model.plan) this.introduce(model);
    this.section.classList.remove("stale");
    this.find("fieldset").disabled = false;
    badge(this.find(".badge"), model.ready ? "ready" : model.kind ? "recovering" : "loading", model.ready);
    for (const field of FIGURES) this.find(`.${field}`).textContent = model[field];
    const kept = new Map(), rate = this.rate("answered", model.answered, kept);
    this.find(".rate").textContent = rate.toFixed(1);
    this.rates = [...this.rates.slice(1), rate];
    const top = Math.max(1, ...this.rates);
    this.find("polyline").setAttribute("points", this.rates.map((y, x) => `${x},${20 - (20 * y) / top}`).join(" "));

    const rows = this.find("tbody");
    rows.replaceChildren();
    for (const { replica, devices } of model.replicas) {
      for (const device of devices) {
        const share = (field) => {
          const busy = this.rate(`${replica} ${device.rank} ${field}`, device[field], kept);
          return `${Math.min(100, Math.round(100 * busy))}%`;
        };
        const memory = `${Math.round(device.memory_bytes / 1e6)} MB`, row = rows.insertRow();
        const cells = [replica, `${device.rank}: ${device.name}`, memory, share("compute_seconds"), share("waiting_seconds")];
        for (const text of cells) row.insertCell().textContent = text;
      }
    }
    this.samples = kept;
    this.showSteps(model.replicas);
  }

  // A bar for each replica that is making a picture, whoever asked for it.
  showSteps(replicas) {
    const bars = replicas.filter(({ progress }) => progress).map(({ replica, progress: [done, total] }) => {
      const bar = document.querySelector("#steps").content.cloneNode(true);
      bar.querySelector("span").textContent = `Replica ${replica} has done ${done} of ${total} steps`;
      Object.assign(bar.querySelector("progress"), { max: total, value: done });
      return bar;
    });
    this.find(".steps").replaceChildren(...bars);
  }

  // The server is silent, so nothing is known of the model.
  markStale() {
    this.section.classList.add("stale");
    this.find("fieldset").disabled = true;
    badge(this.find(".badge"), "unknown", false);
    for (const field of [...FIGURES, "rate"]) this.find(`.${field}`).textContent = "–";
    this.find("polyline").removeAttribute("points");
    this.find("tbody").replaceChildren();
    this.showSteps([]);
    this.rates.fill(0);
    this.samples.clear();
  }

  remove() {
    for (const media of this.section.querySelectorAll("img, audio")) URL.revokeObjectURL(media.src);
    this.section.remove();
  }
}

// A restarted server may have another model, or another plan, under the same name.
function showModels(models) {
  const current = new Map(models.map((model) => [`${model.instance} ${model.name}`, model]));
  for (const [id, card] of cards) {
    if (current.has(id)) continue;
    card.remove();
    cards.delete(id);
  }
  for (const [id, model] of current) {
    if (!cards.has(id)) cards.set(id, new Card(model.name));
    cards.get(id).update(model);
  }
}

function showStale(reason) {
  badge(state, reason, false);
  for (const card of cards.values()) card.markStale();
}

async function poll() {
  clearTimeout(timer);
  const number = ++latestPoll;
  const plans = !cards.size || [...cards.values()].some((card) => !card.kind);
  let models, error;
  try {
    models = await (await call(`status.json?plans=${plans}`)).json();
  } catch (caught) {
    error = caught;
  }
  if (number !== latestPoll) return;
  if (error?.status === 401) {
    showModels([]);
    login.hidden = false;
    return badge(state, key ? "wrong key" : "needs a key", false);
  }
  timer = setTimeout(poll, POLL_MS);
  if (error) return showStale(error.status ? error.message : "unreachable");
  showModels(models);
  const isReady = models.every((model) => model.ready);
  badge(state, isReady ? "ready" : "not ready", isReady);
  login.hidden = true;
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  key = login.elements.key.value.trim();
  login.reset();
  poll();
});
// On Back, the browser may restore the page as it was left.
addEventListener("pageshow", (event) => {
  if (!event.persisted) return;
  showStale("connecting");
  poll();
});
poll();
