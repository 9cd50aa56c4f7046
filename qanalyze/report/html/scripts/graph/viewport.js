// Panning and zooming a drawing: by dragging, with the wheel, or with two fingers.

const LEAST_SCALE = 0.02;
const MOST_SCALE = 3;
const FIT_MARGIN = 12;
const DRAG_PIXELS = 4; // a pointer that has moved further is dragging, and ends in no click

class Viewport {
  // `plane` is the group inside `svg` that moves.
  constructor(svg, plane) {
    Object.assign(this, { svg, plane, x: 0, y: 0, scale: 1 });
    this.pointers = new Map(); // for each pointer that is down: where it started, and where it is
    svg.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    svg.addEventListener("pointerdown", (event) => {
      if (event.isPrimary) this.pointers.clear();
      this.pointers.set(event.pointerId, { start: this.pointOf(event), now: this.pointOf(event) });
    });
    svg.addEventListener("pointermove", (event) => this.onPointerMove(event));
    for (const type of ["pointerup", "pointercancel"]) {
      svg.addEventListener(type, (event) => this.pointers.delete(event.pointerId));
    }
  }

  get middle() {
    return { x: this.svg.clientWidth / 2, y: this.svg.clientHeight / 2 };
  }

  move(x, y, scale = this.scale) {
    Object.assign(this, { x, y, scale });
    this.plane.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }

  centre({ x, y }, scale) {
    this.move(this.middle.x - x * scale, this.middle.y - y * scale, scale);
  }

  // The point `fixed` of the frame stays where it is.
  zoom(factor, fixed = this.middle) {
    const scale = Math.min(Math.max(this.scale * factor, LEAST_SCALE), MOST_SCALE);
    const ratio = scale / this.scale;
    this.move(fixed.x - (fixed.x - this.x) * ratio, fixed.y - (fixed.y - this.y) * ratio, scale);
  }

  // The scale at which a rectangle just fits the frame. Nothing is enlarged.
  scaleFor({ width, height }) {
    const room = (side) => side - 2 * FIT_MARGIN;
    return Math.min(room(this.svg.clientWidth) / width, room(this.svg.clientHeight) / height, 1);
  }

  fit(bounds) {
    this.centre(bounds, Math.max(this.scaleFor(bounds), LEAST_SCALE));
  }

  // Moves a drawing that is taller than the frame, so that no room is wasted above or below it.
  fill({ y, height }) {
    const highest = FIT_MARGIN - (y - height / 2) * this.scale;
    const lowest = this.svg.clientHeight - FIT_MARGIN - (y + height / 2) * this.scale;
    if (lowest < highest) this.move(this.x, Math.min(Math.max(this.y, lowest), highest));
  }

  pointOf(event) {
    const frame = this.svg.getBoundingClientRect();
    return { x: event.clientX - frame.left, y: event.clientY - frame.top };
  }

  onWheel(event) {
    if (document.activeElement !== this.svg && !event.ctrlKey) return; // or the page could not scroll past it
    event.preventDefault();
    this.zoom(Math.exp(-event.deltaY / 500), this.pointOf(event));
  }

  // The middle of the pointers that are down, and their mean distance from it.
  grip() {
    const points = [...this.pointers.values()].map((pointer) => pointer.now);
    const mean = (figure) => points.reduce((sum, point) => sum + figure(point), 0) / points.length;
    const [x, y] = [mean((point) => point.x), mean((point) => point.y)];
    return { x, y, spread: mean((point) => Math.hypot(point.x - x, point.y - y)) };
  }

  onPointerMove(event) {
    const pointer = this.pointers.get(event.pointerId);
    if (!pointer || !event.buttons) return;
    const before = this.grip();
    pointer.now = this.pointOf(event);
    const after = this.grip();
    const moved = Math.hypot(pointer.now.x - pointer.start.x, pointer.now.y - pointer.start.y);
    if (moved > DRAG_PIXELS) this.svg.setPointerCapture(event.pointerId);
    this.move(this.x + after.x - before.x, this.y + after.y - before.y);
    if (before.spread && after.spread) this.zoom(after.spread / before.spread, after);
  }
}
