const $ = (id) => document.getElementById(id);
const longest = runs.reduce((a, b) => (b.frames.length > a.frames.length ? b : a));
const allProbes = runs.flatMap((run) => run.frames.flatMap((frame) => Object.entries(frame.probes)));

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Returns a function that adds one tile of a sprite. The sprite becomes a CSS class, so the browser loads it once.
function spriteClass(sheet, sprite, scale) {
  const name = `sprite${sheet.cssRules.length}`;
  sheet.insertRule(`.${name} { background-image: url(${sprite.url}); width: ${sprite.width * scale}px;
    height: ${sprite.height * scale}px; background-size: ${sprite.across * 100}% ${sprite.down * 100}% }`);
  return (parent, place) => {
    const tile = add(parent, "div", { className: `tile ${name}` });
    const [column, row] = [place % sprite.across, Math.floor(place / sprite.across)];
    tile.style.backgroundPosition = `${-column * sprite.width * scale}px ${-row * sprite.height * scale}px`;
    return tile;
  };
}

// A run's frame for a position of the slider. A shorter run gives its last frame that is not later.
function frameOf(run, place) {
  const now = longest.frames[place];
  if (run.frames.length === longest.frames.length) return run.frames[place];
  const notLater = (frame) => (now.stage === "before" ? frame.step <= now.step : frame.epoch <= now.epoch);
  return run.frames.findLast(notLater) ?? run.frames[0];
}

// A probe's columns of maps. The map of a wrong prediction stands beside the label's.
function columnsOf(probe) {
  return Object.entries(probe?.maps ?? {}).flatMap(([name, sprite]) => {
    const ofMistakes = probe.mapsOfMistakes[name];
    const second = ofMistakes ? [{ name, sprite: ofMistakes, notes: ["for the prediction"], mistakesOnly: true }] : [];
    return [{ name, sprite, notes: sprite.trust }, ...second];
  });
}

function draw() {
  const place = Number($("epoch").value), now = longest.frames[place];
  const frames = runs.map((run) => frameOf(run, place));
  const probes = frames.map((frame) => frame.probes[$("probe").value]);
  const same = probes.every((probe) => probe?.samples === probes[0]?.samples);
  const sheet = new CSSStyleSheet(), table = $("samples");
  const widths = probes.flatMap(columnsOf).map((column) => column.sprite.width);
  const room = innerWidth - 60 - 160 * runs.length;
  const scale = Math.max(0.7, Math.min(1, room / (widths.reduce((a, b) => a + b + 5, 0) + (same ? 1 : 2) * (widths[0] ?? 0))));
  $("when").textContent = now.when;
  $("explains").textContent = [...new Set(probes.map((probe) => probe?.explains))].join(" ");
  $("differ").hidden = same;
  table.replaceChildren();
  const titles = add(table, "tr"), headings = add(table, "tr");
  const painters = probes.map((probe, side) => {
    if (!probe) return () => {};
    const input = probe.inputs && spriteClass(sheet, inputs[probe.inputs], scale);
    const showsInput = input && (side === 0 || !same);
    const maps = columnsOf(probe).map((column) => ({ ...column, paint: spriteClass(sheet, column.sprite, scale) }));
    const names = [{ name: "label → prediction" }, ...(showsInput ? [{ name: "input" }] : []), ...maps];
    if (runs.length > 1) add(titles, "th", { colSpan: names.length, className: `run${side}`, textContent: `${runs[side].name}: ${frames[side].when}` });
    for (const { name, notes = [] } of names) {
      const heading = add(headings, "th", { textContent: name });
      for (const note of notes) add(heading, "small", { textContent: note });
    }
    return (row, sample) => {
      const caption = probe.captions[sample];
      if (!caption) return add(row, "td", { colSpan: names.length });
      const prediction = caption.prediction && `\n${caption.mistaken ? "✗" : "→"} ${caption.prediction} ${caption.confidence}`;
      add(row, "td", { className: caption.mistaken ? "caption mistake" : "caption", textContent: caption.label + prediction });
      if (showsInput) input(add(row, "td"), sample);
      for (const map of maps) {
        const cell = add(row, "td");
        if (caption.mistaken || !map.mistakesOnly) map.paint(input ? input(cell, sample) : cell, sample);
      }
    };
  });
  const wanted = (sample) => (probe) => probe?.captions[sample] &&
    (!$("class").value || probe.classes[sample] === $("class").value) && (!$("mistakes").checked || probe.captions[sample].mistaken);
  const count = Math.max(...probes.map((probe) => probe?.captions.length ?? 0));
  for (let sample = 0; sample < count; sample++) {
    if (!probes.some(wanted(sample))) continue;
    const row = add(table, "tr", { className: "sample" });
    for (const paint of painters) paint(row, sample);
  }
  document.adoptedStyleSheets = [sheet];
  $("nothing").hidden = table.rows.length > 2;
  $("nothing").textContent = count ? "No sample passes the filters at this epoch." : "No maps were saved for this run.";
  for (const chart of document.querySelectorAll("svg")) {
    chart.firstElementChild.setAttribute("transform", `translate(${(100 * now.step) / chart.dataset.steps})`);
  }
}

for (const name of new Set(allProbes.map(([name]) => name))) add($("probe"), "option", { value: name, textContent: name });
for (const name of new Set(allProbes.flatMap(([, probe]) => probe.classes))) add($("class"), "option", { value: name, textContent: name });
$("probe-label").hidden = $("probe").length < 2;
$("epoch").max = longest.frames.length - 1;
$("epoch").value = $("epoch").max;
for (const id of ["epoch", "probe", "class", "mistakes"]) $(id).addEventListener("input", draw);
$("opacity").addEventListener("input", () => document.body.style.setProperty("--opacity", $("opacity").value / 100));
draw();
