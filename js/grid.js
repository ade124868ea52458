// The (block, step) grid: time runs to the right and steps downwards.

import { ENDLESS_COLUMNS } from "./run.js";

// Okabe and Ito's colours, which stay apart for colour-blind eyes.
const COLOURS = ["#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#f0e442", "#d55e00", "#0072b2"];
const WAITING = "#8884";
const MARKER = 4;

export const deviceColour = (device) => COLOURS[device % COLOURS.length];

export function shownBlocks(run) {
  const { blocks } = run.state.grid;
  const first = run.firstBlock ?? 0;
  if (blocks) return { first, count: blocks - first };
  return { first: Math.max(first, run.lastBlock + 1 - ENDLESS_COLUMNS), count: ENDLESS_COLUMNS };
}

/** `playing` is the block on the screen, if that is known. */
export function drawGrid(canvas, run, playing) {
  canvas.width = 2 * canvas.clientWidth;
  canvas.height = 2 * canvas.clientHeight;
  const pen = canvas.getContext("2d");
  const { first, count } = shownBlocks(run);
  const { steps } = run.state.grid;
  const [width, height] = [canvas.width / count, (canvas.height - 2 * MARKER) / steps];
  const gap = (side) => (side > 6 ? 2 : 0);
  const stride = Math.ceil(1 / width); // an hour has more blocks than the canvas has pixels
  for (let column = 0; column < count; column += stride) {
    const devices = run.cells.get(first + column) ?? [];
    for (let step = 0; step < steps; step++) {
      pen.fillStyle = step in devices ? deviceColour(devices[step]) : WAITING;
      pen.fillRect(column * width, step * height, stride * width - gap(width), height - gap(height));
    }
  }
  pen.fillStyle = getComputedStyle(canvas).color;
  pen.fillRect((playing - first) * width, canvas.height - MARKER, Math.max(width - 2, 4), MARKER);
}
