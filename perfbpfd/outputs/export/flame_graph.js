// Draws the boxes that flame_graph.py has put into the page. Names only ever become text.
"use strict";

const ROW_HEIGHT = 18;
const NARROWEST = 0.5;
const UNITS = {
  nanoseconds: [[1e9, "s"], [1e6, "ms"], [1e3, "µs"], [1, "ns"]],
  bytes: [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]],
};
const data = JSON.parse(document.getElementById("data").textContent);
const [graph, detail, search, matched] = ["graph", "detail", "search", "matched"].map((id) => document.getElementById(id));

// A box comes after its parent.
const boxes = [];
for (const [parentNumber, nameNumber, weight] of data.boxes) {
  const [name, kind] = data.names[nameNumber];
  const parent = boxes[parentNumber];
  const box = { name, kind, weight, parent, children: [], depth: parent ? parent.depth + 1 : 0 };
  parent?.children.push(box);
  boxes.push(box);
}
boxes.forEach((box) => box.children.sort((first, second) => second.weight - first.weight));
const root = boxes[0];
let zoomed = root;

function amount(weight) {
  const [size, unit] = UNITS[data.unit]?.find(([least]) => weight >= least) ?? [1, data.unit === "count" ? "" : data.unit];
  const number = (weight / size).toLocaleString("en", { maximumFractionDigits: 2 });
  return `${number} ${unit}`.trim() + `, ${((100 * weight) / root.weight).toFixed(2)}%`;
}

// The same name always has the same colour: warm for a program, and cool for the kernel.
function hue(box) {
  const hash = [...box.name].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 9973, 0);
  return (box.kind === "kernel" ? 185 : 12) + (hash % 38);
}

function isMatch(box) {
  return search.value !== "" && box.name.toLowerCase().includes(search.value.toLowerCase());
}

// A match below another is counted once.
function matchedWeight(box) {
  return isMatch(box) ? box.weight : box.children.reduce((sum, child) => sum + matchedWeight(child), 0);
}

function element(box, left, width, isAbove) {
  const made = document.createElement("div");
  made.textContent = box.name;
  made.title = `${box.name} (${amount(box.weight)})`;
  made.classList.add(box.kind);
  made.classList.toggle("above", isAbove);
  made.classList.toggle("match", isMatch(box));
  made.style.cssText = `left:${left}%;width:${width}%;top:${box.depth * ROW_HEIGHT}px;--hue:${hue(box)}`;
  made.onclick = () => draw(box);
  made.onmouseenter = () => (detail.textContent = made.title);
  return made;
}

function draw(top) {
  if (!root.weight) {
    detail.textContent = "No hits yet.";
    return;
  }
  zoomed = top;
  const drawn = document.createDocumentFragment();
  const lightest = (top.weight * NARROWEST) / Math.max(graph.clientWidth, 1);
  let deepest = 0;

  function add(box, before) {
    drawn.append(element(box, (100 * before) / top.weight, (100 * box.weight) / top.weight, false));
    deepest = Math.max(deepest, box.depth);
    for (const child of box.children.filter((each) => each.weight >= lightest)) {
      add(child, before);
      before += child.weight;
    }
  }

  for (let above = top.parent; above; above = above.parent) {
    drawn.append(element(above, 0, 100, true));
  }
  add(top, 0);
  graph.replaceChildren(drawn);
  graph.style.height = `${(deepest + 1) * ROW_HEIGHT}px`;
  detail.textContent = `${top.name} (${amount(top.weight)}). Click a box to zoom.`;
  matched.textContent = search.value ? `Matched: ${amount(matchedWeight(root))}` : "";
}

search.oninput = window.onresize = () => draw(zoomed);
document.getElementById("reset").onclick = () => draw(root);
draw(root);
