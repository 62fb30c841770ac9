// Wakes every view on the page that is not awake yet.
for (const view of document.querySelectorAll(".locos-citations[data-values]")) {
  const { statements, documents, highest, unit } = JSON.parse(view.dataset.values);
  delete view.dataset.values;
  const spans = [...view.querySelectorAll(".statement")];
  const pieces = [...view.querySelectorAll(".source")];
  const quotes = view.querySelector(".quotes");
  const sourcesOf = (piece) => piece.dataset.sources.split(" ").map(Number);
  const format = (x) => String(Number(x.toPrecision(3)));
  // One scale serves all statements, so that a weak source never looks like a strong one.
  const colour = (score) => `rgba(230,159,0,${((0.6 * Math.max(score, 0)) / highest).toFixed(2)})`;
  let held = null;
  let pointing;  // the timer that shows the statement under the pointer

  const add = (parent, tag, text, style = "") => {
    const child = parent.appendChild(document.createElement(tag));
    child.textContent = text;
    child.style.cssText = style;
    return child;
  };

  // Enter and Space act as a click. The notebook around the view must not get those keys too.
  const pressable = (element, press, escape) => {
    element.tabIndex = 0;
    element.onclick = press;
    element.onkeydown = (event) => {
      const action = { Enter: press, " ": press, Escape: escape }[event.key];
      if (!action) return;
      event.preventDefault();
      event.stopPropagation();
      action();
    };
  };

  const quote = (statement, source, score) => {
    const own = pieces.filter((piece) => sourcesOf(piece).includes(source));
    const name = source in documents ? ` ${documents[source]},` : "";
    const head = `[${source + 1}]${name} ${format(score)} ${unit}`;
    add(quotes, "div", head, "color:#0072b2;margin-top:6px").className = "readout";
    const text = own.map((piece) => piece.textContent).join("");
    const style = `margin:0;padding:0;border:0;cursor:pointer;background:${colour(score)}`;
    const block = add(quotes, "blockquote", text, style);
    block.dir = "auto";
    block.title = "Show it in the prompt";
    const back = () => {
      statement.focus({ preventScroll: true });
      statement.scrollIntoView({ block: "nearest" });
    };
    const goThere = () => {
      if (held === null) hold(spans.indexOf(statement));
      own[0].title = "Back to the statement";
      pressable(own[0], back, back);
      own[0].focus({ preventScroll: true });
      own[0].scrollIntoView({ block: "center" });
    };
    pressable(block, goThere, back);
  };

  const show = (chosen) => {
    clearTimeout(pointing);
    const { scores, cited, support, drop } = statements[chosen];
    spans.forEach((span, i) => {
      span.style.background = i === chosen ? "#d7e9f7" : "";
      span.style.outline = i === held ? "2px solid #0072b2" : "";
      span.ariaPressed = String(i === held);
    });
    for (const piece of pieces) {
      const score = Math.max(...sourcesOf(piece).map((source) => scores[source]));
      piece.style.background = colour(score);
      piece.onclick = piece.onkeydown = null;
      piece.removeAttribute("tabindex");
      piece.title = `${format(score)} ${unit}`;
    }
    quotes.replaceChildren();
    add(quotes, "div", spans[chosen].innerText, "font-style:italic").className = "chosen";
    const verdict = cited.length ? "" : "Unsupported. ";
    add(quotes, "b", `${verdict}Support: ${support.toFixed(2)}`, cited.length ? "" : "color:#b3261e");
    cited.forEach((source) => quote(spans[chosen], source, scores[source]));
    if (drop !== null && cited.length) {
      add(quotes, "div", `Without them its log-probability drops by ${format(drop)}.`);
    }
    // Beside a long reply, the quotes stand level with their statement.
    const reply = view.querySelector(".reply").getBoundingClientRect();
    const box = quotes.getBoundingClientRect();
    const level = spans[chosen].getBoundingClientRect().top - reply.top;
    const room = box.left === reply.left ? 0 : Math.max(0, reply.height - box.height);
    quotes.style.marginTop = `${Math.max(0, Math.min(level, room))}px`;
  };

  const hold = (i) => {
    held = held === i ? null : i;
    show(i);
  };

  spans.forEach((span, i) => {
    // The pointer must move onto a statement and rest there. Passing over one, on the way to the
    // quotes or as the page scrolls, changes nothing.
    span.onmousemove = () => {
      clearTimeout(pointing);
      if (held === null) pointing = setTimeout(() => show(i), 120);
    };
    span.onmouseleave = () => clearTimeout(pointing);
    span.onfocus = () => {
      if (held !== i && span.matches(":focus-visible")) held = null;
      if (held === null) show(i);
    };
    pressable(span, () => hold(i), () => held !== null && hold(held));
    span.addEventListener("keydown", (event) => {
      const firstQuote = quotes.querySelector("blockquote");
      if (event.key !== "Tab" || event.shiftKey || held !== i || !firstQuote) return;
      event.preventDefault();
      firstQuote.focus();
    });
  });
  const legend = view.querySelector(".legend");
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    add(legend, "span", format(share * highest), `padding:1px 7px;background:${colour(share * highest)}`);
  }
  add(legend, "span", ` ${unit} written toward the statement`, "color:#58606e");
  requestAnimationFrame(() => show(0));
}
