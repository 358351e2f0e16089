// An SVG overlay for editing the belt's ROI polygon and a reference length. Points are [x, y] in frame pixels.

const HIT_RADIUS_SCREEN_PX = 16;
const HANDLE_RADIUS_FRACTION = 1 / 80; // of the frame's width

export class ShapeEditor {
  /** The vertices of each shape. The keys are also CSS classes. */
  shapes = { roi: [], ruler: [] };
  /** The key of the shape to which a click adds a vertex, or null if vertices can only be dragged. */
  activeShape = null;

  #svg;
  #frameWidth;
  #frameHeight;
  #onChange;
  #draggedPoint = null;

  constructor(svg, frameWidth, frameHeight, onChange) {
    this.#svg = svg;
    this.#frameWidth = frameWidth;
    this.#frameHeight = frameHeight;
    this.#onChange = onChange;
    svg.setAttribute("viewBox", `0 0 ${frameWidth ?? 1} ${frameHeight ?? 1}`);
    svg.onpointerdown = (event) => this.#startDrag(event);
    svg.onpointermove = (event) => this.#continueDrag(event);
    svg.onpointerup = () => this.#endDrag();
    svg.onpointercancel = () => this.#endDrag();
  }

  /** Returns the ruler's length in frame pixels, or 0 if it does not have both ends. */
  getRulerLength() {
    const [start, end] = this.shapes.ruler;
    return end ? computeDistance(start, end) : 0;
  }

  render() {
    const radius = this.#frameWidth * HANDLE_RADIUS_FRACTION;
    this.#svg.replaceChildren();
    for (const [shapeName, points] of Object.entries(this.shapes)) {
      this.#appendElement("polygon", { class: shapeName, points: points.join(" ") });
      for (const [x, y] of points) this.#appendElement("circle", { class: shapeName, cx: x, cy: y, r: radius });
    }
  }

  #appendElement(tagName, attributes) {
    const element = document.createElementNS(this.#svg.namespaceURI, tagName);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    this.#svg.append(element);
  }

  #startDrag(event) {
    const position = this.#toFramePoint(event);
    const hitRadius = (HIT_RADIUS_SCREEN_PX * this.#frameWidth) / this.#svg.clientWidth;
    const candidates = this.activeShape ? this.shapes[this.activeShape] : Object.values(this.shapes).flat();
    this.#draggedPoint = candidates.find((point) => computeDistance(point, position) < hitRadius);
    if (!this.#draggedPoint && this.activeShape) {
      if (this.activeShape === "ruler" && this.shapes.ruler.length === 2) this.shapes.ruler = [];
      this.shapes[this.activeShape].push(position);
      this.#draggedPoint = position;
    }
    this.#svg.setPointerCapture(event.pointerId);
    this.#onChange();
  }

  #continueDrag(event) {
    if (!this.#draggedPoint) return;
    const [x, y] = this.#toFramePoint(event);
    this.#draggedPoint[0] = x;
    this.#draggedPoint[1] = y;
    this.#onChange();
  }

  #endDrag() {
    this.#draggedPoint = null;
  }

  #toFramePoint(event) {
    const bounds = this.#svg.getBoundingClientRect();
    return [
      toFrameCoordinate((event.clientX - bounds.left) / bounds.width, this.#frameWidth),
      toFrameCoordinate((event.clientY - bounds.top) / bounds.height, this.#frameHeight),
    ];
  }
}

function computeDistance([x0, y0], [x1, y1]) {
  return Math.hypot(x1 - x0, y1 - y0);
}

/** Converts a fraction of the frame's side to pixels, clamped to the frame and rounded to one decimal. */
function toFrameCoordinate(fraction, sideLength) {
  const clampedFraction = Math.min(1, Math.max(0, fraction));
  return Math.round(10 * clampedFraction * sideLength) / 10;
}
