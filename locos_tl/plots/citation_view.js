// Wakes every view on the page that is not awake yet.
for (const view of document.querySelectorAll(".locos-citations[data-values]")) {
  const { statements, unit } = JSON.parse(view.dataset.values);
  delete view.dataset.values;
  const spans = [...view.querySelectorAll(".statement")];
  const pieces = [...view.querySelectorAll(".source")];
  const prompt = view.querySelector(".prompt");
  const sourcesOf = (piece) => piece.dataset.sources.split(" ").map(Number);
  const format = (x) => String(Number(x.toPrecision(3)));

  const show = (chosen) => {
    const { scores, cited, drop } = statements[chosen];
    const best = Math.max(...scores);
    spans.forEach((span, i) => (span.style.background = i === chosen ? "#d7e9f7" : ""));
    for (const piece of pieces) {
      const score = Math.max(...sourcesOf(piece).map((source) => scores[source]));
      const share = score > 0 ? score / best : 0;
      piece.style.background = `rgba(230,159,0,${(0.6 * share).toFixed(2)})`;
      piece.title = `${format(score)} ${unit}`;
    }
    const parts = cited.map((source) => `[${source + 1}] ${format(scores[source])} ${unit}`);
    let readout = parts.join(", ") || "No source writes toward this statement";
    if (drop !== null) readout += `. Without them its log-probability drops by ${format(drop)}`;
    view.querySelector(".readout").textContent = `${readout}.`;
    const first = pieces.find((piece) => sourcesOf(piece).includes(cited[0]));
    if (first) prompt.scrollTop = first.offsetTop - prompt.clientHeight / 3;
  };

  spans.forEach((span, i) => {
    span.onmouseenter = () => show(i);
    span.onfocus = () => show(i);
  });
  requestAnimationFrame(() => show(0));
}
