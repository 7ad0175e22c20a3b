// Whatever comes from a person or from the server is set with textContent, never as markup.
const POLL_MS = 1000, POLL_DEADLINE_MS = 10_000, TRY_DEADLINE_MS = 600_000, HISTORY = 60;
const login = document.querySelector("#login"), views = new Map();
let key = "", timer;

async function call(path, body) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const signal = AbortSignal.timeout(body ? TRY_DEADLINE_MS : POLL_DEADLINE_MS);
  const response = await fetch(path, { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  if (!response.ok) throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
  return response;
}

function badge(element, text, isGood) {
  element.textContent = text;
  element.classList.toggle("good", isGood);
}

const TRIALS = {
  encoder: {
    label: "Encode",
    example: "a red fox in snow",
    async run(view, input) {
      const { data, usage } = await (await call("v1/embeddings", { model: view.name, input })).json();
      const vector = data[0].embedding, start = vector.slice(0, 6).map((x) => x.toFixed(4)).join(", ");
      return `${usage.prompt_tokens} tokens, ${vector.length} dimensions: ${start}, …`;
    },
  },
  voice: {
    label: "Speak",
    example: "A red fox in snow.",
    async run(view, input) {
      const response = await call("v1/audio/speech", { model: view.name, input, response_format: "flac" });
      const audio = view.find("audio");
      URL.revokeObjectURL(audio.src);
      Object.assign(audio, { src: URL.createObjectURL(await response.blob()), hidden: false });
      audio.play().catch(() => {}); // the browser may want a press of its own button
      return "spoken";
    },
  },
};

class View {
  constructor(name) {
    Object.assign(this, { name, rates: Array(HISTORY).fill(0), samples: new Map() });
    this.section = document.querySelector("#model").content.firstElementChild.cloneNode(true);
    this.find("h2").textContent = name;
    document.querySelector("#models").append(this.section);
  }

  find(selector) {
    return this.section.querySelector(selector);
  }

  introduce({ kind, plan }) {
    this.kind = this.find(".kind").textContent = kind;
    const picture = URL.createObjectURL(new Blob([plan], { type: "image/svg+xml" }));
    Object.assign(this.find("img"), { src: picture, hidden: false });
    const trial = TRIALS[kind], form = this.find("form"), button = this.find("button"), output = this.find("output");
    if (!trial) return;
    form.hidden = false;
    form.elements.text.value = trial.example;
    button.textContent = trial.label;
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      const text = form.elements.text.value, started = performance.now();
      button.disabled = true;
      try {
        const result = await trial.run(this, text);
        output.textContent = `“${text}” in ${Math.round(performance.now() - started)} ms\n${result}`;
        output.className = "";
      } catch (error) {
        output.textContent = error.message;
        output.className = "failed";
      }
      button.disabled = false;
    });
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
    badge(this.find(".badge"), model.ready ? "ready" : model.kind ? "recovering" : "loading", model.ready);
    for (const field of ["waiting", "running", "answered"]) this.find(`.${field}`).textContent = model[field];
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
  }
}

async function poll() {
  const state = document.querySelector("#state");
  try {
    const plans = !views.size || [...views.values()].some((view) => !view.kind);
    const models = await (await call(`status.json?plans=${plans}`)).json();
    for (const model of models) {
      if (!views.has(model.name)) views.set(model.name, new View(model.name));
      views.get(model.name).update(model);
    }
    const isReady = models.every((model) => model.ready);
    badge(state, isReady ? "ready" : "not ready", isReady);
    login.hidden = true;
  } catch (error) {
    if (error.status === 401) {
      login.hidden = false;
      return badge(state, key ? "wrong key" : "needs a key", false);
    }
    badge(state, error.status ? error.message : "unreachable", false);
  }
  clearTimeout(timer);
  timer = setTimeout(poll, POLL_MS);
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  key = login.elements.key.value.trim();
  login.reset();
  poll();
});
poll();
