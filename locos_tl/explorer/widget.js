// The explorer's page. Python holds the state: this draws it, and asks for changes.
// `PAGE` is the content of widget.html.

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const PATIENCE = 20000; // milliseconds, after which the page says that it has had no answer
const DEAD = "The kernel has stopped or restarted. Run the cells again to go on.";
const ABOUT_THE_MAP = {
  roles: "A role is a group of heads that act at one token and look at one token. Read it upward.",
  heads: "Keys: the arrows move, Enter shows a head, and Space takes it out or puts it back.",
};
const WHAT = {
  head: "An attention head. At each token it looks at earlier ones, and writes what it reads there.",
  MLP: "An MLP. It works on each token alone, on what earlier parts wrote there.",
  mixer: "A recurrent layer. It mixes the tokens, with no attention heads.",
  embed: "The embedding: the vector of each token. The two prompts first differ here.",
  logits: "The logits: the model's score for each possible next token.",
};

const quoted = (text) => JSON.stringify(text);
const rounded = (x) => x.toFixed(2).replace("-0.00", "0.00");
const precise = (x) => (Math.abs(x) < 0.1 ? x.toPrecision(2) : x.toFixed(2));

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function tokenSpan(text) {
  return element("span", text.replace(/\n/g, "↵") || "·", "token");
}

function link(label, name) {
  const button = element("button", label, "link");
  button.dataset.opens = name;
  return button;
}

// The line to the kernel. One request is under way at a time, and later clicks overwrite earlier
// ones that are still waiting. When there are none, it asks for the next step of the work.
class Line {
  constructor(model, onChange) {
    Object.assign(this, { model, onChange, waiting: {}, sent: null, isDead: false, errors: {} });
    this.name = Math.random();
    this.count = 0;
  }

  ask(changes) {
    if (["index", "pair", "trial"].some((name) => name in changes)) {
      for (const name of ["index", "pair", "trial", "token"]) delete this.waiting[name];
    }
    if ("node" in changes) delete this.waiting.token;
    Object.assign(this.waiting, changes);
    this.goOn();
  }

  // What the user last asked for, until Python has confirmed it.
  wanted(name) {
    return this.waiting[name] ?? this.sent?.changes[name];
  }

  goOn() {
    const hasWork = Object.keys(this.waiting).length || this.model.get("status").doing;
    if (!this.sent && hasWork && !this.isDead) {
      this.sent = { id: `${this.name} ${++this.count}`, changes: this.waiting };
      this.sentAt = Date.now();
      this.waiting = {};
      this.model.send(this.sent);
    }
    this.onChange();
  }

  answered({ id, errors, wait }) {
    if (id !== this.sent?.id) return;
    this.isHeldUp = wait;
    if (wait) {
      setTimeout(() => this.isDead || this.model.send(this.sent), 300);
      this.sentAt = Date.now();
      return this.onChange();
    }
    if (Object.keys(this.sent.changes).length) this.errors = {};
    Object.assign(this.errors, errors);
    const done = this.sent.changes;
    this.sent = null;
    this.onChange(done);
    if (!errors.page) this.goOn();
  }

  async check() {
    const manager = this.model.widget_manager;
    const own = await manager?.get_model?.(this.model.get("scene").id).catch(() => null);
    const isGone = manager?.kernel === null || /dead|restarting/.test(manager?.kernel?.status);
    this.isDead ||= isGone || own === null || own?.comm_live === false;
    this.onChange();
  }

  words() {
    if (this.isDead) return DEAD;
    if (!this.sent) return "Ready.";
    if (this.isHeldUp) return "Waiting for the cell that is running…";
    const doing = Object.keys(this.sent.changes).length ? null : this.model.get("status").doing;
    const isLate = Date.now() - this.sentAt > PATIENCE;
    return `${doing ?? "Working"}…${isLate ? " No answer yet: the kernel may be busy." : ""}`;
  }
}

// Keep every key inside the widget. JupyterLab takes a key for a command unless the very element
// that has the focus forbids it, and it takes the focus back if that element is redrawn.
function keepTheKeys(el) {
  el.tabIndex = -1;
  el.addEventListener("focusin", ({ target }) => (target.dataset.lmSuppressShortcuts = "true"));
  for (const kind of ["keydown", "keypress", "keyup", "mousedown"]) {
    el.addEventListener(kind, (event) => event.stopPropagation());
  }
  el.addEventListener("mousedown", () => {
    setTimeout(() => el.contains(document.activeElement) || el.focus({ preventScroll: true }));
  });
  return (draw) => {
    const focused = document.activeElement;
    const hadFocus = el.contains(focused);
    draw();
    if (hadFocus && document.activeElement !== focused) {
      const twin = el.querySelector(`.heads [data-nodes="${focused.dataset.nodes}"]`);
      twin?.setAttribute("tabindex", 0);
      (twin ?? el).focus({ preventScroll: true });
    }
  };
}

// A page that was reloaded no longer takes the kernel's updates of an output, so JupyterLab's own
// copy of the notebook is given the picture.
function keepThePicture(model) {
  const data = model.get("picture");
  for (const { outputs } of model.widget_manager?.context?.model?.cells ?? []) {
    for (let index = 0; index < (outputs?.length ?? 0); index++) {
      const html = String(outputs.get(index).data["text/html"]);
      if (html.includes(`locos-picture-${model.get("scene").id}`) && html !== data["text/html"]) {
        outputs.set(index, { output_type: "display_data", data, metadata: {} });
      }
    }
  }
}

function render({ model, el }) {
  el.classList.add("locos-explorer", "tex2jax_ignore", "mathjax_ignore");
  el.innerHTML = PAGE;
  const part = (name) => el.querySelector(name);
  const all = (name) => [...el.querySelectorAll(name)];
  const say = (name, text) => part(name).textContent === text || (part(name).textContent = text);
  const withFocus = keepTheKeys(el);
  const chosen = { tabs: "heads", modes: "node", measures: "attention" };
  let hasChosenAMap = false;
  const line = new Line(model, (done) => withFocus(() => drawTheRest(done)));
  const takenOut = () => line.wanted("out") ?? model.get("outcome").out;

  // The pair

  function drawScene() {
    const scene = model.get("scene");
    const [clean, corrupted] = scene.tokens;
    part("style").textContent = `.locos-picture-${scene.id} { display: none !important; }`;
    say(".model", scene.model);
    const options = scene.names.map((name, index) => new Option(`${index}: ${name}`, index));
    if (scene.index === null) options.push(new Option("Your own", "", true, true));
    part(".chooser").replaceChildren(...options);
    part(".chooser").value = scene.index ?? "";
    for (const [name, tokens] of Object.entries({ clean, corrupted })) {
      const spans = tokens.map((text, at) => {
        const marks = [clean[at] !== corrupted[at] && "changed", scene.needle.includes(at) && "needle"];
        return element("span", text, marks.filter(Boolean).join(" "));
      });
      part(`.${name}`).replaceChildren(...spans);
      part(`.${name}`).scrollTop = part(`.${name} .changed`).offsetTop - 4;
    }
    say(".answers", scene.answer + (scene.rival ? `, and not its rival ${scene.rival}` : ""));
    const needle = scene.is_a_trial ? "The underlined needle holds what the answer needs. " : "";
    say(
      ".terms",
      `${needle}The corrupted prompt changes the marked words, so that the answer no longer holds. ` +
        `The metric is ${scene.metric}; a logit is the model's score for a next token. ` +
        "The gap is the metric on the clean prompt less that on the corrupted one.",
    );
    part(".trial").hidden = !scene.is_a_trial;
    for (const [form, fields] of Object.entries(scene.fields)) {
      if (part(`.${form}`).dataset.isTypedIn) continue; // typed text stays until it has been run
      for (const [name, text] of Object.entries(fields)) part(`.${form} [name=${name}]`).value = text;
    }
    drawDetail();
  }

  // The maps

  function drawMaps() {
    const maps = model.get("maps");
    const roles = maps.roles || '<p class="help">The roles appear here once the circuit is found.</p>';
    for (const [name, html] of Object.entries({ roles, heads: maps.heads })) {
      if (part(`.${name}`).drawn !== html) part(`.${name}`).innerHTML = part(`.${name}`).drawn = html;
    }
    if (!part(".heads [tabindex]")) part(".heads [data-nodes]").tabIndex = 0;
    for (const box of all(".roles rect[data-nodes]")) box.tabIndex = 0;
    part(".tabs").hidden = !maps.has_a_task;
    el.classList.toggle("has-a-task", maps.has_a_task);
    if (!maps.has_a_task) chosen.tabs = "heads";
    turnToTheRoles();
    drawDetail();
  }

  // The map never changes under the pointer, nor once the user has begun with it.
  function turnToTheRoles() {
    if (model.get("maps").roles && !hasChosenAMap && !part(".stage").matches(":hover")) {
      chosen.tabs = "roles";
    }
  }

  // On a narrow page, the roles scroll sideways.
  function showTheLogits() {
    part(".stage").scrollLeft = part(".stage").scrollWidth;
  }

  // The chosen node

  function fillList(name, rows, help) {
    part(`.${name}`).hidden = rows === false;
    part(`.${name} .help`).textContent = rows?.length === 0 ? "Nothing to speak of: the corruption changes little here." : help;
    const table = part(`.${name} table`);
    table.replaceChildren();
    for (const [first, number] of rows || []) {
      const row = table.insertRow();
      row.insertCell().append(first);
      row.insertCell().textContent = precise(number);
    }
    if (!rows) table.insertRow().insertCell().textContent = "…";
  }

  function drawStrips({ token, look, kind }) {
    const values = look?.[chosen.measures];
    const seen = (values ?? []).flatMap((row) => row.slice(chosen.measures === "phi" ? 1 : 0));
    const largest = seen.reduce((most, x) => Math.max(most, Math.abs(x)), 1e-9);
    all(".strip").forEach((strip, run) => {
      const spans = model.get("scene").tokens[run].map((text, at) => {
        const span = tokenSpan(text);
        const value = values?.[run][at] ?? 0;
        const strength = 0.75 * Math.min(1, Math.abs(value) / largest);
        span.style.background = `rgba(${value > 0 ? "213,94,0" : "0,114,178"},${strength})`;
        span.classList.toggle("query", at === token);
        span.classList.toggle("unseen", at > token);
        Object.assign(span.dataset, { at, run });
        return span;
      });
      strip.replaceChildren(element("i", run ? "corrupted " : "clean "), ...spans);
      strip.hidden = run > 0 && kind !== "head";
      const best = values ? values[run].indexOf(Math.max(...values[run].slice(1))) : token;
      strip.scrollTop = (spans[best]?.offsetTop ?? 0) - 24;
    });
  }

  function named(at) {
    const { tokens, positions } = model.get("scene");
    const hasAName = !/^(other|before|after)$|\)$/.test(positions[at]);
    return quoted(tokens[0][at]) + ` (${hasAName ? positions[at] : `token ${at}`})`;
  }

  function inBrief({ name, kind, token, look }) {
    if (kind !== "head" || !look) return name ? `${name} is shown beside the map, or below it.` : "";
    const [clean, corrupted] = look.attention;
    const key = token ? clean.indexOf(Math.max(...clean.slice(1)), 1) : 0;
    return (
      `At ${named(token)}, ${name} looks at ${named(key)} with attention ${rounded(clean[key])}. ` +
      `In the corrupted prompt: ${rounded(corrupted[key])}.`
    );
  }

  function drawDetail() {
    const detail = model.get("detail");
    const { name, kind, token, look, why } = detail;
    const isHead = kind === "head";
    const hasTokens = isHead || kind === "MLP";
    el.classList.toggle("has-a-node", Boolean(name));
    say(".title", name ?? "Click a head, an MLP or a box");
    say(".what", WHAT[kind] ?? "");
    say(".brief", inBrief(detail));
    if (!name) return;
    part(".toggle").hidden = part(".looks").hidden = !hasTokens;
    part(".measures").hidden = !isHead;
    const acts = token === detail.acts_at ? ", where it acts" : "";
    say(".from", `${isHead ? "Its view from" : "At"} ${named(token)}${acts}`);
    drawStrips(detail);
    say(".readout", isHead ? "Point at a token for its numbers." : "");
    const meaning = {
      attention:
        "Attention is the share of its reading that comes from each token. " +
        "An idle head rests it on the first token.",
      phi: `φ is attention times how far that token's value pushes toward ${quoted(look?.toward ?? "")}.`,
    };
    say(
      ".looks > .help:last-child",
      `${isHead ? meaning[chosen.measures] : ""} A part acts at the token where its change matters ` +
        "most. Click any token to see it there. Nothing is taken out in this view.",
    );

    const links = (rows) => rows?.map(([opens, label, score]) => [link(label, opens), score]);
    const preference = why && `${named(why.key)} over ${named(why.other)}`;
    fillList(
      "points",
      isHead && links(why?.links),
      "The query says what to look for, and the keys say where that is. " +
        `Each number is a part's share in what makes it prefer ${preference ?? "that token"}.`,
    );
    const lost = "what the metric loses if that link comes from the corrupted prompt, by estimate.";
    const into = isHead ? "The parts that change its values, which are what it carries." : "The parts that change its input.";
    fillList("reads", kind !== "embed" && links(detail.reads), `${into} Each number is ${lost}`);
    fillList("feeds", kind !== "logits" && links(detail.feeds), `Each number is ${lost}`);
    fillList(
      "writes",
      hasTokens && look?.writes.map(([text, logit]) => [quoted(text), logit]),
      `The next tokens that its output${look?.from_needle ? " from the needle" : ""} raises most, ` +
        "in logits. An early part mostly writes for later parts, so these may be noise.",
    );
    const box = part(`.roles rect[data-nodes~="${name}"]`);
    const mates = (box?.dataset.nodes.split(" ") ?? []).filter((other) => other !== name);
    part(".mates").hidden = !mates.length;
    part(".mates div").replaceChildren(...mates.map((other) => link(other, other)));
  }

  // The outcome, the errors and the progress

  function drawOutcome() {
    const outcome = model.get("outcome");
    const out = takenOut();
    const { probability, gap, reply } = line.wanted("out") ? {} : outcome;
    const how = model.get("scene").is_a_trial
      ? "a head's query, or an MLP's output, is replaced by its mean"
      : "each writes what it does on the corrupted prompt";
    say(".taken", out.length ? `Taken out: ${out.join(" ")} (${how}).` : "Nothing is taken out.");
    part(".restore").hidden = !out.length;
    let left = "";
    if (gap) {
      const whole = gap.clean - gap.corrupted;
      left = `The metric is ${rounded(gap.clean)}, and ${rounded(gap.corrupted)} when corrupted: `;
      left += whole > 0 ? `a gap of ${rounded(whole)}.` : "this pair has no gap.";
      if (out.length && whole > 0) {
        const share = rounded((gap.score - gap.corrupted) / whole);
        left = `${share} of the gap is left: the metric goes from ${rounded(gap.clean)} to ${rounded(gap.score)}.`;
      }
    }
    say(".gap", left);
    say(".chance", `The answer's probability is ${probability?.toPrecision(3) ?? "…"}.`);
    say(".reply", `Reply: ${typeof reply === "string" ? quoted(reply) : "…"}`);
  }

  function drawErrors() {
    const errors = { ...line.errors };
    for (const name of ["maps", "detail", "outcome"]) {
      if (model.get(name).error) errors[name] = { text: model.get(name).error };
    }
    for (const place of all(".error")) {
      const error = place.dataset.for.split(" ").map((name) => errors[name]).find(Boolean);
      if (place.drawn === error) continue;
      place.drawn = error;
      const rows = (error?.tokens ?? []).map((tokens) => {
        const row = element("tr", "");
        for (const text of tokens) row.insertCell().append(tokenSpan(text));
        return row;
      });
      const table = element("table", "", "twins");
      table.append(...rows);
      place.replaceChildren(...(error ? [error.text, table] : []));
    }
  }

  function drawTheRest(done = {}) {
    for (const form of ["pair", "trial"]) {
      if (form in done && !line.errors[form] && quoted(fieldsOf(form)) === part(`.${form}`).dataset.sent) {
        delete part(`.${form}`).dataset.isTypedIn;
        hasChosenAMap = false;
        if (form === "pair") chosen.tabs = "roles";
        el.scrollIntoView({ block: "start" });
      }
    }
    const { doing, done: share } = model.get("status");
    say(".doing", line.words());
    el.classList.toggle("is-dead", line.isDead);
    part("progress").hidden = line.isDead || !(line.sent || doing);
    if (typeof share === "number") part("progress").value = share;
    else part("progress").removeAttribute("value");

    for (const [group, value] of Object.entries(chosen)) {
      for (const x of all(`.${group} button`)) x.setAttribute("aria-pressed", x.value === value);
    }
    for (const name of ["roles", "heads"]) part(`.${name}`).hidden = name !== chosen.tabs;
    const map = part(`.${chosen.tabs}`).drawn;
    if (part(".stage").shown !== map && chosen.tabs === "roles") showTheLogits();
    part(".stage").shown = map;
    const { data } = model.get("maps");
    const found = chosen.tabs === "roles" && data ? ` It was found on ${data}.` : "";
    say(".about-the-map", ABOUT_THE_MAP[chosen.tabs] + found);
    const name = line.wanted("node") ?? model.get("detail").name;
    const out = takenOut();
    for (const cell of all("[data-nodes]")) {
      const nodes = cell.dataset.nodes.split(" ");
      cell.classList.toggle("chosen", nodes.includes(name));
      cell.setAttribute("aria-pressed", nodes.every((node) => out.includes(node)));
    }
    say(".toggle", out.includes(model.get("detail").name) ? "Put it back" : "Take it out");
    drawOutcome();
    drawErrors();
  }

  // What the user does

  function toggle(nodes) {
    const out = takenOut();
    const parts = nodes.filter((node) => /^(L\d+H|MLP)\d+$/.test(node));
    if (!parts.length) return line.ask({ node: nodes[0] });
    const others = out.filter((node) => !parts.includes(node));
    line.ask({ out: parts.every((node) => out.includes(node)) ? others : [...others, ...parts] });
  }

  function act(cell, mode) {
    const nodes = cell.dataset.nodes.split(" ");
    hasChosenAMap = true;
    if (mode === "out") toggle(nodes);
    else line.ask({ node: nodes[0] });
  }

  function focusOn(cell) {
    if (!cell || !part(".heads").contains(cell)) return;
    for (const other of all(".heads [tabindex]")) if (other !== cell) other.tabIndex = -1;
    cell.tabIndex = 0;
    cell.focus({ preventScroll: true });
  }

  // The nearest square in that direction, as a hybrid has layers with no heads.
  function neighbour(cell, [right, down]) {
    const place = (x) => ["x", "y"].map((name) => Number(x.getAttribute(name)));
    const [x, y] = place(cell);
    const ahead = all(".heads [data-nodes]")
      .map((other) => [other, place(other)[0] - x, place(other)[1] - y])
      .filter(([, dx, dy]) => Math.sign(dx) === right && Math.sign(dy) === down);
    return ahead.sort((a, b) => Math.abs(a[1] + a[2]) - Math.abs(b[1] + b[2]))[0]?.[0];
  }

  function fieldsOf(form) {
    return Object.fromEntries(all(`.${form} [name]`).map((field) => [field.name, field.value]));
  }

  function submit(form, more = {}) {
    part(`.${form}`).dataset.sent = quoted(fieldsOf(form));
    line.ask({ [form]: { ...fieldsOf(form), ...more } });
  }

  el.addEventListener("click", ({ target }) => {
    const group = Object.keys(chosen).find((name) => target.matches(`.${name} button`));
    if (group) {
      chosen[group] = target.value;
      hasChosenAMap ||= group === "tabs";
      withFocus(drawDetail);
      line.onChange();
    } else if (target.dataset.nodes) {
      focusOn(target);
      act(target, chosen.modes);
    } else if (target.dataset.opens) line.ask({ node: target.dataset.opens });
    else if (target.dataset.at) line.ask({ token: Number(target.dataset.at) });
  });
  part(".stage").addEventListener("keydown", (event) => {
    if (!event.target.dataset.nodes) return;
    if (event.key in ARROWS) focusOn(neighbour(event.target, ARROWS[event.key]));
    else if (event.key === "Enter") act(event.target, "node");
    else if (event.key === " ") act(event.target, "out");
    else return;
    event.preventDefault();
  });
  part(".stage").onmouseleave = () => (turnToTheRoles(), line.onChange());
  part(".roles").onmouseover = part(".roles").onmouseleave = ({ target }) => {
    const box = target.closest("[data-box]")?.dataset.box;
    for (const route of all("[data-boxes]")) {
      route.classList.toggle("dim", Boolean(box) && !route.dataset.boxes.split(" ").includes(box));
    }
  };
  part(".looks").onmouseover = ({ target: { dataset: { at, run } } }) => {
    const { look } = model.get("detail");
    if (!at || !look?.attention) return;
    const numbers = `attention ${look.attention[run][at].toPrecision(3)}, φ ${look.phi[run][at].toPrecision(3)}`;
    say(".readout", `${quoted(model.get("scene").tokens[run][at])}: ${numbers}`);
  };
  part(".toggle").onclick = () => toggle([model.get("detail").name]);
  part(".restore").onclick = () => line.ask({ out: [] });
  part(".chooser").onchange = ({ target }) => target.value && line.ask({ index: Number(target.value) });
  for (const form of ["pair", "trial"]) {
    part(`.${form}`).oninput = () => (part(`.${form}`).dataset.isTypedIn = "true");
    part(`.${form} .run`).onclick = () => submit(form);
  }
  part(".mark").onclick = () => {
    const { value, selectionStart, selectionEnd } = part("[name=prompt]");
    const needle = [selectionStart, selectionEnd].map((end) => [...value.slice(0, end)].length); // as Python counts
    if (needle[0] < needle[1]) return submit("trial", { needle });
    line.errors.trial = { text: "Select the needle in the prompt first." };
    line.onChange();
  };

  const draw = {
    scene: drawScene,
    maps: drawMaps,
    detail: drawDetail,
    code: () => say(".code", model.get("code")),
    outcome: () => {},
    status: () => {},
  };
  for (const [name, drawIt] of Object.entries(draw)) {
    drawIt();
    model.on(`change:${name}`, () => (withFocus(drawIt), line.goOn()));
  }
  model.on("change:picture", () => keepThePicture(model));
  model.on("msg:custom", (reply) => line.answered(reply));
  line.goOn();
  const watch = setInterval(() => line.check(), 1000);
  const sizes = new ResizeObserver(() => chosen.tabs === "roles" && showTheLogits());
  sizes.observe(part(".stage"));
  return () => (clearInterval(watch), sizes.disconnect());
}

export default { render };
