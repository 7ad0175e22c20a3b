// The form on each card that tries its model. Text is set with textContent, never as markup.
const MOST_ECHOED = 60, SHOWN_NUMBERS = 6;

function echo(text) {
  const letters = [...text];
  return `“${letters.slice(0, MOST_ECHOED).join("")}${letters.length > MOST_ECHOED ? "…" : ""}”`;
}

// Each `run` gives a `summary`, the `subject` that it is about, and perhaps `audio` or a `picture` with a `filename`.
function encoderTrial(model, call) {
  const takesIds = Array.isArray(model.example);
  return {
    label: "Encode",
    working: "Encoding…",
    field: takesIds ? "Token ids to try" : "Text to try",
    example: takesIds ? model.example.join(", ") : model.example,
    async run({ text }) {
      const input = takesIds ? text.split(/[\s,]+/).filter(Boolean).map(Number) : text;
      const route = model.embeds ? "v1/embeddings" : "v1/encode";
      const answer = await (await call(route, { model: model.name, input })).json();
      // Without embeddings, the first token's hidden state is shown.
      const vector = model.embeds ? answer.data[0].embedding : (answer.last_hidden_state ?? answer.hidden_states[0])[0][0];
      const tokens = model.embeds ? answer.usage.prompt_tokens : answer.input_ids[0].length;
      const cut = model.embeds && answer.truncated ? " (the rest was cut)" : "";
      const start = vector.slice(0, SHOWN_NUMBERS).map((x) => (x ?? NaN).toFixed(4)).join(", ");
      return { summary: `${tokens} tokens${cut}, ${vector.length} dimensions: ${start}, …`, subject: echo(text) };
    },
  };
}

function voiceTrial(model, call) {
  return {
    label: "Speak",
    working: "Speaking…",
    field: "Text to try",
    example: model.example,
    async run({ text }) {
      const request = { model: model.name, input: text, response_format: "wav", stream: false };
      const audio = await (await call("v1/audio/speech", request)).blob();
      return { summary: "Spoken", subject: echo(text), audio, filename: "speech.wav" };
    },
  };
}

function codecTrial(model, call) {
  async function decode(codes, subject) {
    const audio = await (await call("v1/audio/decode", { model: model.name, codes, stream: false })).blob();
    return { summary: `${codes.length} frames of ${codes[0].length} codes`, subject, audio, filename: "decoded.wav" };
  }
  if (!model.encodes_audio) {
    return { label: "Decode", working: "Decoding…", run: () => decode(model.example, "example codes") };
  }
  return {
    label: "Encode and decode",
    working: "Encoding and decoding…",
    takesFile: true,
    async run({ file }) {
      const audio = file ?? (await (await call("example.wav")).blob());
      const { codes } = await (await call(`v1/audio/encode?model=${encodeURIComponent(model.name)}`, audio)).json();
      return decode(codes, file ? echo(file.name) : "a test tone");
    },
  };
}

function pipelineTrial(model, call) {
  const numberOf = (field) => (field.value === "" ? null : Number(field.value));
  const { prompt, ...defaults } = model.example;
  return {
    label: "Generate",
    working: "Generating…",
    field: prompt && "Prompt to try", // a pipeline that reads no text has an empty example
    example: prompt,
    settings: defaults,
    canStop: true,
    async run({ text, fields, signal }) {
      const request = {
        model: model.name,
        prompt: text,
        size: fields.size.value.trim() || "auto",
        steps: numberOf(fields.steps),
        seed: numberOf(fields.seed),
      };
      const answer = await (await call("v1/images/generations", request, signal)).json();
      const { b64_json: encoded, seed } = answer.data[0];
      const bytes = Uint8Array.from(atob(encoded), (letter) => letter.charCodeAt(0));
      return {
        summary: [`${answer.size}, ${answer.steps} steps, seed ${seed}`, ...answer.warnings].join("\n"),
        subject: text ? echo(text) : "no prompt",
        picture: new Blob([bytes], { type: "image/png" }),
        filename: `picture-${seed}.png`,
      };
    },
  };
}

const TRIALS = { encoder: encoderTrial, voice: voiceTrial, codec: codecTrial, pipeline: pipelineTrial };

export function offerTrial(section, model, call) {
  const trial = TRIALS[model.kind](model, call);
  const find = (selector) => section.querySelector(selector);
  const form = find("form"), button = find("button"), output = find("output");
  const player = find("audio"), frame = find(".picture"), download = find(".download");
  const { text, file, stop } = form.elements;
  let request;

  form.hidden = false;
  button.textContent = trial.label;
  if (!trial.takesFile) file.parentElement.remove();
  if (trial.field) Object.assign(text, { ariaLabel: trial.field, value: trial.example });
  else text.remove();
  if (trial.settings) {
    for (const [name, value] of Object.entries(trial.settings)) form.elements[name].value = value;
  } else {
    for (const setting of form.querySelectorAll(".setting")) setting.remove();
  }
  if (!trial.canStop) stop.remove();

  function show(message, state) {
    output.textContent = message;
    output.className = state;
    button.disabled = state === "working";
    stop.hidden = state !== "working";
  }

  function clearResult() {
    URL.revokeObjectURL(download.href);
    frame.replaceChildren();
    player.removeAttribute("src");
    player.load();
    player.hidden = download.hidden = true;
  }

  function offerDownload(blob, filename) {
    download.href = URL.createObjectURL(blob);
    download.download = filename;
    download.textContent = `Download ${filename}`;
    download.hidden = false;
    return download.href;
  }

  function play({ audio, filename }) {
    player.src = offerDownload(audio, filename);
    player.hidden = false;
    player.play().catch(() => {}); // the browser may want a press of its own button
  }

  function display({ picture, filename, subject }) {
    frame.append(Object.assign(new Image(), { src: offerDownload(picture, filename), alt: `The picture for ${subject}` }));
  }

  stop.addEventListener("click", () => request.abort());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const started = performance.now();
    request = new AbortController();
    clearResult();
    show(trial.working, "working");
    try {
      const result = await trial.run({ text: text.value, file: file.files[0], fields: form.elements, signal: request.signal });
      show(`${result.summary}\n${Math.round(performance.now() - started)} ms for ${result.subject}`, "");
      if (result.audio && section.isConnected) play(result);
      if (result.picture && section.isConnected) display(result);
    } catch (error) {
      if (request.signal.aborted) return show("Stopped.", "");
      show(error.status ? error.message : `The server did not answer (${error.message}).`, "failed");
    }
  });
}
