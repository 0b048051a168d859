"use strict";
const RED = "#d92d20", MOST_LISTED = 300, MOST_SHARDS_LISTED = 500, MOST_COLUMNS = 256;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const volume = (shape) => shape.reduce((product, size) => product * size, 1);

const cuts = data.cuts.map((cut) => cut.map(([offset, shape, file, rank, flat, replica, lost]) => ({
  offset, shape, rank, flat, replica, lost,
  file: data.files[file],
  elements: flat ? flat[1] - flat[0] : volume(shape),
})));
const tensors = data.tensors.map(([name, kind, dtype, itemsize, shape, cut, damaged]) => ({
  name, kind, dtype, itemsize, shape, damaged,
  shards: cuts[cut],
  layer: (name.match(/^.*?(?:^|\.)\d+\./) || [""])[0],
  words: `${name} ${kind} ${dtype} ${damaged ? "damaged" : ""}`.toLowerCase(),
}));

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function pen(canvas, height) {
  const width = canvas.clientWidth, scale = devicePixelRatio;
  Object.assign(canvas, { width: width * scale, height: height * scale });
  const context = canvas.getContext("2d");
  context.scale(scale, scale);
  Object.assign(context, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
  return [context, width];
}

// Beyond MOST_COLUMNS ranks, neighbours share a column.
const ranksInColumn = Math.ceil(data.ranks / MOST_COLUMNS);
const columns = Math.ceil(data.ranks / ranksInColumn);

function layerRows() {
  const rows = new Map();
  for (const tensor of tensors) {
    if (!rows.has(tensor.layer)) {
      rows.set(tensor.layer, { layer: tensor.layer, bytes: new Float64Array(columns), lost: new Set(), damaged: false });
    }
    const row = rows.get(tensor.layer);
    row.damaged ||= tensor.damaged;
    for (const shard of tensor.shards) {
      const column = Math.min(Math.floor(shard.rank / ranksInColumn), columns - 1);
      row.bytes[column] += shard.elements * tensor.itemsize;
      if (shard.lost) row.lost.add(column);
    }
  }
  return [...rows.values()].sort((a, b) => a.layer.localeCompare(b.layer, "en", { numeric: true }));
}

const rows = layerRows();
const grid = { left: 74, top: 18, step: Math.max(Math.min(500 / rows.length, 22), 2) };
const rowLabel = (row) => row.layer.split(".").slice(-3, -1).join(".") || "others";

function drawMap() {
  const [context, width] = pen(byId("map"), grid.top + Math.ceil(rows.length * grid.step));
  const most = Math.max(...rows.map((row) => Math.max(...row.bytes)), 1);
  const cell = (width - grid.left) / columns, gap = cell > 5 && grid.step > 5 ? 1 : 0;
  context.fillStyle = "#5d6878";
  context.fillText("rank", 0, 8);
  for (let column = 0; column < columns; column += Math.ceil(30 / cell)) {
    context.fillText(column * ranksInColumn, grid.left + column * cell + 1, 8);
  }
  rows.forEach((row, number) => {
    const y = grid.top + number * grid.step;
    if (number % Math.ceil(13 / grid.step) === 0) {
      context.fillStyle = row.damaged ? RED : "#5d6878";
      context.fillText(rowLabel(row), 0, y + Math.max(grid.step / 2, 5), grid.left - 6);
    }
    row.bytes.forEach((bytes, column) => {
      // A gap that no shard accounts for shows where the layer has nothing.
      const isRed = row.lost.has(column) || (row.damaged && !row.lost.size && !bytes);
      context.fillStyle = isRed ? RED : bytes ? `hsl(219 70% ${88 - (48 * bytes) / most}%)` : "#f0f2f6";
      context.fillRect(grid.left + column * cell, y, cell - gap, grid.step - gap);
    });
  });
}

function pointedAt(event) {
  const cell = (byId("map").clientWidth - grid.left) / columns;
  return [rows[Math.floor((event.offsetY - grid.top) / grid.step)], Math.floor((event.offsetX - grid.left) / cell)];
}

// A flat range is a head, whole rows and a tail of its block.
function rectangles(shard, down, across) {
  const [top, left] = [down, across].map((axis) => shard.offset[axis] ?? 0);
  const [height, width] = [down, across].map((axis) => shard.shape[axis] ?? 1);
  if (!shard.flat) return [[top, left, height, width]];
  const [start, stop] = shard.flat.map((at) => (at * height * width) / volume(shard.shape));
  const first = Math.floor(start / width), last = Math.ceil(stop / width) - 1;
  if (first === last) return [[top + first, left + start - first * width, 1, stop - start]];
  return [
    [top + first, left + start - first * width, 1, (first + 1) * width - start],
    [top + first + 1, left, last - first - 1, width],
    [top + last, left, 1, stop - last * width],
  ];
}

function drawTensor(tensor) {
  const cutsOn = (axis) => new Set(tensor.shards.map((shard) => shard.offset[axis])).size;
  const axes = [...tensor.shape.keys()].sort((a, b) => cutsOn(b) - cutsOn(a)).slice(0, 2).sort();
  const across = axes.pop(), down = axes.pop();
  const height = down === undefined ? 40 : 260, [context, width] = pen(byId("picture"), height);
  const high = height / (tensor.shape[down] ?? 1), wide = width / (tensor.shape[across] ?? 1);
  context.fillStyle = tensor.damaged ? RED : "#c9d8f5";
  context.fillRect(0, 0, width, height);
  context.textAlign = "center";
  for (const shard of tensor.shards.filter((one) => !one.replica)) {
    for (const [top, left, rowCount, columnCount] of rectangles(shard, down, across)) {
      const box = [left * wide, top * high, columnCount * wide, rowCount * high];
      context.fillStyle = shard.lost ? RED : `hsl(${70 + ((shard.rank * 83) % 220)} 52% 76%)`;
      context.fillRect(...box);
      context.strokeStyle = "white";
      if (box[2] > 4 && box[3] > 4) context.strokeRect(...box);
      context.fillStyle = shard.lost ? "white" : "#1c2430";
      if (box[2] > 44 && box[3] > 13) context.fillText(`rank ${shard.rank}`, box[0] + box[2] / 2, box[1] + box[3] / 2);
    }
  }
  return down === undefined ? "" : `; axis ${down} runs down, axis ${across} across`;
}

let chosen = null;

function choose(tensor) {
  chosen = tensor;
  byId("name").textContent = tensor.name;
  const bytes = size(volume(tensor.shape) * tensor.itemsize);
  byId("about").textContent = `${tensor.kind}, ${tensor.dtype} [${tensor.shape.join(", ")}], ${bytes}${drawTensor(tensor)}`;
  byId("shards").replaceChildren(...tensor.shards.slice(0, MOST_SHARDS_LISTED).map((shard) => {
    const box = shard.offset.map((start, axis) => `${start}:${start + shard.shape[axis]}`).join(", ");
    const held = shard.lost ? "lost" : size(shard.elements * tensor.itemsize) + (shard.replica ? " replica" : "");
    const row = element("tr", "", shard.lost ? "damaged" : "");
    const cells = [`[${box}]${shard.flat ? ` flat ${shard.flat.join(":")}` : ""}`, shard.rank, shard.file, held];
    row.append(...cells.map((text) => element("td", text)));
    return row;
  }));
  for (const button of byId("list").children) button.classList.toggle("chosen", button.tensor === tensor);
}

function list(found) {
  const rest = found.length > MOST_LISTED ? `; the first ${MOST_LISTED} are listed` : "";
  byId("count").textContent = `${found.length.toLocaleString("en")} of ${tensors.length.toLocaleString("en")}${rest}`;
  byId("list").replaceChildren(...found.slice(0, MOST_LISTED).map((tensor) =>
    Object.assign(element("button", tensor.name, tensor.damaged ? "damaged" : ""), { tensor, onclick: () => choose(tensor) })));
  if (found.length) choose(found.find((tensor) => tensor.damaged) || found[0]);
}

document.title = `${data.title} - reshard`;
byId("title").textContent = data.title;
byId("facts").append(...data.facts.flatMap(([title, text]) => [element("dt", title), element("dd", text)]));
byId("problems").append(...data.problems.slice(0, MOST_LISTED).map((text) => element("li", text)));
byId("search").oninput = ({ target }) => {
  const words = target.value.toLowerCase().split(/\s+/);
  list(tensors.filter((tensor) => words.every((word) => tensor.words.includes(word))));
};
byId("map").onmousemove = (event) => {
  const [row, column] = pointedAt(event);
  if (row && column >= 0 && column < columns) {
    const held = row.lost.has(column) ? "missing" : size(row.bytes[column]);
    byId("cell").textContent = `${row.layer || "Outside the layers"} on rank ${column * ranksInColumn}: ${held}`;
  }
};
byId("map").onclick = (event) => {
  const [row] = pointedAt(event);
  if (row) {
    byId("search").value = row.layer;
    list(tensors.filter((tensor) => tensor.layer === row.layer));
  }
};
onresize = () => {
  drawMap();
  if (chosen) drawTensor(chosen);
};
drawMap();
list(tensors);
