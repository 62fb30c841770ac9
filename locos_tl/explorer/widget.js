// The explorer's page. Python holds all state: this draws it, and asks for changes by message.
const PAGE = `
<style></style>
<div class="bar">
  <span role="radiogroup" aria-label="What a click does">A click
    <label><input type="radio" value="head" checked> shows a head</label>
    <label><input type="radio" value="toggle"> ablates it</label></span>
  <button class="clear" type="button">Restore all heads</button>
  <span class="busy" role="status"></span>
</div>
<div class="map"></div>
<div class="help">Keys: arrows move, Enter shows a head, and Space ablates or restores it.</div>
<div class="outcome" aria-live="polite"><span class="chance"></span> <span class="reply"></span></div>
<div class="error" role="alert"></div>
<div class="columns">
  <div class="reads"><b class="title"></b><div class="tokens"></div></div>
  <div class="side">
    <b class="what"></b><table class="writes"></table>
    <b>It is fed by</b><table class="feeds"></table><div class="help why"></div>
  </div>
</div>
<details class="editor"><summary>Choose or edit the prompt</summary>
  <select class="trials" aria-label="Trial"></select>
  <textarea rows="6" aria-label="Prompt" spellcheck="false"></textarea>
  <div class="bar">
    <label>Answer <input class="answer" type="text"></label>
    <button class="mark" type="button">Mark the selection as the needle</button>
    <button class="run" type="button">Run</button>
  </div>
</details>
<details class="circuit" open><summary>The circuit</summary><div class="graph"></div></details>
<div class="bar"><button class="repeat" type="button">Show the code</button></div>
<pre class="code" tabindex="0" hidden></pre>`;

const EDGES =
  "Edges into its query, and into the keys and values that it may share. A score is what the " +
  "answer's logit loses if that edge comes from a corrupted prompt, by estimate.";
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const INPUTS = { q: "query", k: "keys", v: "values" };

function fillTable(table, rows) {
  table.replaceChildren();
  for (const row of rows) {
    const line = table.insertRow();
    for (const text of row) line.insertCell().textContent = text;
  }
}

// The nearest head in that direction, as a hybrid has layers with none.
function neighbour(map, name, [right, down]) {
  const [layer, head] = name.match(/\d+/g).map(Number);
  for (let far = 1; far < 16; far++) {
    const cell = map.querySelector(`[data-head="L${layer + far * right}H${head + far * down}"]`);
    if (cell) return cell;
  }
}

function render({ model, el }) {
  el.classList.add("locos-explorer", "tex2jax_ignore", "mathjax_ignore");
  el.dataset.lmSuppressShortcuts = "true"; // or JupyterLab would take the keys for its own
  el.innerHTML = PAGE;
  const part = (name) => el.querySelector(name);
  const map = part(".map");
  const editor = part("textarea");
  const modes = [...el.querySelectorAll("[type=radio]")];
  const group = `mode-${Math.random()}`;
  modes.forEach((mode) => (mode.name = group));

  let waiting = 0;
  const ask = (message) => {
    waiting += 1;
    part(".busy").textContent = "Working…";
    model.send(message);
  };
  const answered = ({ error }) => {
    waiting = Math.max(0, waiting - 1);
    if (!waiting) part(".busy").textContent = "";
    part(".error").textContent = error;
  };

  const markCells = () => {
    const { ablated = [] } = model.get("outcome");
    for (const cell of el.querySelectorAll("[data-head]")) {
      cell.classList.toggle("chosen", cell.dataset.head === model.get("reading").head);
      cell.setAttribute("aria-pressed", ablated.includes(cell.dataset.head));
    }
  };

  const draw = {
    fixed({ map: cells, graph, names, picture }) {
      part("style").textContent = `.${picture} { display: none !important; }`;
      map.innerHTML = cells;
      map.querySelector("[data-head]").tabIndex = 0;
      part(".graph").innerHTML = graph;
      part(".circuit").hidden = !graph;
      part(".trials").replaceChildren(...names.map((name) => new Option(name)));
    },
    case({ index, prompt, answer }) {
      part(".trials").selectedIndex = index;
      editor.value = prompt;
      part(".answer").value = answer;
    },
    reading({ head, tokens, writes = [], feeds = [], no_edges: noEdges, from_needle: narrow }) {
      const measure = part("select[name=measure]")?.selectedIndex ?? 0;
      part(".title").textContent = head ? `Where ${head} reads, unablated` : "Click a head";
      part(".tokens").innerHTML = tokens;
      part("select[name=measure]").selectedIndex = measure;
      wakeTokenViews(el);
      part(".side").hidden = !head;
      part(".what").textContent = narrow ? "It writes, from the needle" : "It writes";
      fillTable(part(".writes"), writes.map(([text, x]) => [JSON.stringify(text), x.toFixed(2)]));
      fillTable(part(".feeds"), feeds.map(([name, to, x]) => [name, INPUTS[to], x.toFixed(3)]));
      part(".why").textContent = noEdges || EDGES;
      markCells();
    },
    outcome({ ablated, probability, unablated, reply }) {
      const now = probability.toPrecision(3);
      part(".chance").textContent = ablated.length
        ? `With ${ablated.join(", ")} ablated, the answer's probability goes from ` +
          `${unablated.toPrecision(3)} to ${now}.`
        : `The answer's probability is ${now}.`;
      part(".reply").textContent = `Reply: ${reply === undefined ? "…" : JSON.stringify(reply)}`;
      markCells();
    },
    code: (code) => (part(".code").textContent = code),
  };

  const focus = (cell) => {
    if (!cell || !map.contains(cell)) return;
    map.querySelector("[tabindex]").removeAttribute("tabindex");
    cell.tabIndex = 0;
    cell.focus();
  };
  el.addEventListener("click", ({ target }) => {
    if (!target.dataset.head) return;
    focus(target);
    ask({ [modes.find((mode) => mode.checked).value]: target.dataset.head });
  });
  map.addEventListener("keydown", (event) => {
    const name = event.target.dataset.head;
    if (event.key in ARROWS) focus(neighbour(map, name, ARROWS[event.key]));
    else if (event.key === "Enter") ask({ head: name });
    else if (event.key === " ") ask({ toggle: name });
    else return;
    event.preventDefault();
    event.stopPropagation();
  });

  const edits = () => ({ prompt: editor.value, answer: part(".answer").value });
  const characters = (end) => [...editor.value.slice(0, end)].length; // as Python counts them
  part(".run").onclick = () => ask(edits());
  part(".mark").onclick = () => {
    const needle = [editor.selectionStart, editor.selectionEnd].map(characters);
    if (needle[0] < needle[1]) ask({ ...edits(), needle });
    else part(".error").textContent = "Select the needle in the prompt first.";
  };
  part(".clear").onclick = () => ask({ clear: true });
  part(".trials").onchange = ({ target }) => ask({ index: target.selectedIndex });
  part(".repeat").onclick = () => (part(".code").hidden = !part(".code").hidden);

  model.on("msg:custom", answered);
  for (const [name, show] of Object.entries(draw)) {
    show(model.get(name));
    model.on(`change:${name}`, () => show(model.get(name)));
  }
}

export default { render };
