// Wakes every view under `root` that is not awake yet.
function wakeTokenViews(root) {
  root.querySelectorAll(".locos-view[data-values]").forEach(wakeTokenView);
}

function wakeTokenView(view) {
  const { colours, measures, signed } = JSON.parse(view.dataset.values);
  delete view.dataset.values;
  const part = (selector) => view.querySelector(selector);
  const [measure, head, step] = view.querySelectorAll("select");
  const text = part(".text");
  const canvas = part("canvas");
  const spans = [...text.children];
  const needle = spans.map((span) => span.classList.contains("needle"));
  const n = spans.length;
  const steps = step.length - 1;
  const bytes = measures.map((m) => atob(m.data));
  const format = (x) => String(Number(x.toPrecision(3)));
  let rows = [];
  let pointedAt = -1;

  const half = (data, index) => {
    const bits = data.charCodeAt(2 * index) | (data.charCodeAt(2 * index + 1) << 8);
    const exponent = (bits >> 10) & 31;
    const size = ((bits & 1023) / 1024 + (exponent ? 1 : 0)) * 2 ** (Math.max(exponent, 1) - 15);
    return bits >> 15 ? -size : size;
  };

  const read = (m) => {
    const values = new Float64Array(n);
    const chosen = step.selectedIndex ? [step.selectedIndex - 1] : [...Array(steps).keys()];
    for (const s of chosen) {
      const row = head.selectedIndex * steps + s;
      const scale = measures[m].scales[row] / chosen.length;
      for (let i = 0; i < n; i++) values[i] += half(bytes[m], row * n + i) * scale;
    }
    return values;
  };

  const readOut = () => {
    if (pointedAt < 0) return;
    const numbers = rows.map((row, m) => `${measure.options[m].text} ${format(row[pointedAt])}`);
    const token = JSON.stringify(spans[pointedAt].textContent);
    text.title = `${pointedAt} ${token}: ${numbers.join(", ")}`;
    part(".readout").textContent = `token ${text.title}`;
  };

  const draw = () => {
    rows = measures.map((_, m) => read(m));
    readOut();
    const caption = part(".caption");
    const target = step.selectedIndex ? `step ${step.value}` : caption.dataset.answer;
    const way = measure.selectedIndex ? "on each token while writing" : "from each token toward";
    caption.textContent = `${measure.value} ${way} ${target}: ${head.value}`;
    const values = rows[measure.selectedIndex];
    const limit = values.slice(1).reduce((most, x) => Math.max(most, Math.abs(x)), 0) || 1;
    const share = (x) => Math.min(1, Math.abs(x) / limit);
    const colour = (x, alpha = 0.8 * share(x)) => `rgba(${colours[+(x > 0)]},${alpha.toFixed(2)})`;
    spans.forEach((span, i) => (span.style.background = colour(values[i])));
    [...part(".legend").children].forEach((key, i) => {
      const value = (signed[measure.selectedIndex] ? i / 2 - 1 : i / 4) * limit;
      key.textContent = format(value);
      key.style.background = colour(value);
    });
    const sum = (inside) => format(values.reduce((t, x, i) => t + x * (needle[i] === inside), 0));
    part(".totals").textContent = `sums to ${sum(true)}, and the rest to ${sum(false)}`;

    const pen = canvas.getContext("2d");
    const bar = (i, top, height) => pen.fillRect((i * 900) / n, top, Math.max(900 / n, 2), height);
    pen.clearRect(0, 0, 900, 44);
    pen.fillStyle = "#ddd";
    pen.fillRect(0, 20, 900, 1);
    values.forEach((x, i) => {
      pen.fillStyle = colour(x, 1);
      bar(i, 20, -20 * Math.sign(x) * share(x));
      pen.fillStyle = "#111";
      if (needle[i]) bar(i, 41, 3);
    });
  };

  const reveal = (i) => (text.scrollTop = spans[i].offsetTop - text.clientHeight / 2);
  let visited = -1;
  part("button").onclick = () => {
    const next = needle.findIndex((inside, i) => inside && !needle[i - 1] && i > visited);
    reveal((visited = next < 0 ? needle.indexOf(true) : next));
  };
  canvas.onclick = (e) => reveal(Math.min(n - 1, Math.floor((n * e.offsetX) / canvas.clientWidth)));
  text.onmouseover = ({ target }) => {
    if (target === text) return;
    pointedAt = spans.indexOf(target);
    readOut();
  };
  // After Back, a browser puts the menus as they were, and sends no change event.
  window.addEventListener("pageshow", () => setTimeout(draw));
  part(".controls").onchange = draw;
  part(".controls").style.display = "flex";
  canvas.style.display = "block";
  part(".readout").textContent = "Point at a token for its values.";
  draw();
  requestAnimationFrame(() => reveal(needle.indexOf(true)));
}
