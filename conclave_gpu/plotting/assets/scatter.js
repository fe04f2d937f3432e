// Scatter plots of cells on canvases. Canvases of the same ScatterView zoom and pan together.

const MAX_COORDINATE = 65535;
const BACKGROUND_CELL_COLOR = "#d9dde3";
const HOVER_RADIUS = 8;

// Shows the `points` with indices in [start, end). Their x and y, from 0 to MAX_COORDINATE, are relative to
// `bounds`: [left, top, right, bottom].
class ScatterView {
  constructor(points, start = 0, end = points.x.length, bounds = [0, 0, 1, 1]) {
    Object.assign(this, { points, start, end, bounds, canvases: [] });
    const [left, top, right, bottom] = bounds;
    this.maxExtent = 1.04 * (Math.max(right - left, bottom - top) || 1);
    this.resetView();
  }

  static fromSample(tissue, sample) {
    return new ScatterView(tissue, tissue.starts[sample], tissue.starts[sample + 1], tissue.boxes[sample]);
  }

  get pointCount() {
    return this.end - this.start;
  }

  resetView() {
    const [left, top, right, bottom] = this.bounds;
    this.setView((left + right) / 2, (top + bottom) / 2, this.maxExtent);
  }

  // `extent` is the side length of the visible square, in data coordinates.
  setView(centerX, centerY, extent) {
    Object.assign(this, { centerX, centerY, extent: Math.min(extent, this.maxExtent) });
    this.requestRedraw();
  }

  requestRedraw() {
    cancelAnimationFrame(this.animationFrameId);
    this.animationFrameId = requestAnimationFrame(() => this.canvases.forEach((canvas) => canvas.paint()));
  }

  // Return functions from data coordinates, and from cell indices, to pixels of a canvas `canvasSize` wide.
  getProjection(canvasSize) {
    const scale = canvasSize / this.extent;
    const [left, top, right, bottom] = this.bounds;
    const projectX = (x) => (x - this.centerX) * scale + canvasSize / 2;
    const projectY = (y) => (y - this.centerY) * scale + canvasSize / 2;
    const getCellX = (cell) => projectX(left + ((right - left) * this.points.x[cell]) / MAX_COORDINATE);
    const getCellY = (cell) => projectY(top + ((bottom - top) * this.points.y[cell]) / MAX_COORDINATE);
    return { scale, projectX, projectY, getCellX, getCellY };
  }

  // `getColor(cell)` is falsy for background cells.
  // `drawUnderlay` and `drawOverlay` take (context, projection).
  createCanvas({ getColor, getTooltip, drawUnderlay, drawOverlay, label, radiusFactor = 0.42 }) {
    const canvas = createHtml("canvas", { class: "scatter", role: "img", "aria-label": label });
    canvas.paint = () => {
      const canvasSize = Math.round(canvas.clientWidth * Math.max(devicePixelRatio, 1.5));
      canvas.width = canvas.height = canvasSize;
      const context = canvas.getContext("2d");
      const projection = this.getProjection(canvasSize);
      drawUnderlay?.(context, projection);
      if (getColor) this.drawCells(context, projection, canvasSize, getColor, radiusFactor);
      drawOverlay?.(context, projection);
    };
    if (getTooltip) {
      canvas.tooltip = (event) => {
        const cell = this.findNearestCell(canvas, event);
        return cell < 0 ? "" : getTooltip(cell);
      };
    }
    this.enablePanAndZoom(canvas);
    this.canvases.push(canvas);
    this.requestRedraw();
    return canvas;
  }

  drawCells(context, { getCellX, getCellY, scale }, canvasSize, getColor, radiusFactor) {
    const spacing = (this.maxExtent * scale) / Math.sqrt(this.pointCount);
    const baseRadius = Math.max(0.9, Math.min(radiusFactor * spacing, canvasSize / 70));
    const foregroundCells = [];
    let currentColor;
    const drawCell = (cell, color, radius) => {
      const [x, y] = [getCellX(cell), getCellY(cell)];
      if (x < -radius || y < -radius || x > canvasSize + radius || y > canvasSize + radius) return;
      if (color !== currentColor) context.fillStyle = currentColor = color;
      if (radius < 2) return context.fillRect(x - radius, y - radius, 2 * radius, 2 * radius);
      context.beginPath();
      context.arc(x, y, radius, 0, 7);
      context.fill();
    };
    for (let cell = this.start; cell < this.end; cell++) {
      if (getColor(cell)) foregroundCells.push(cell);
      else drawCell(cell, BACKGROUND_CELL_COLOR, baseRadius);
    }
    const isSparse = foregroundCells.length < this.pointCount / 8;
    const foregroundRadius = isSparse ? Math.max(baseRadius, canvasSize / 170) : baseRadius;
    for (const cell of foregroundCells) drawCell(cell, getColor(cell), foregroundRadius);
  }

  // Return the index of the cell nearest to the pointer `event`, or -1 if none is within HOVER_RADIUS pixels.
  findNearestCell(canvas, event) {
    const { getCellX, getCellY } = this.getProjection(canvas.clientWidth);
    let nearestCell = -1;
    let minSquaredDistance = HOVER_RADIUS ** 2;
    for (let cell = this.start; cell < this.end; cell++) {
      const squaredDistance = (getCellX(cell) - event.offsetX) ** 2 + (getCellY(cell) - event.offsetY) ** 2;
      if (squaredDistance < minSquaredDistance) [nearestCell, minSquaredDistance] = [cell, squaredDistance];
    }
    return nearestCell;
  }

  enablePanAndZoom(canvas) {
    const zoomAtPointer = (event, factor) => {
      event.preventDefault();
      const extent = Math.min(this.extent * factor, this.maxExtent);
      const getShift = (offset) => (offset / canvas.clientWidth - 0.5) * (this.extent - extent);
      if (extent === this.maxExtent) this.resetView();
      else
        this.setView(this.centerX + getShift(event.offsetX), this.centerY + getShift(event.offsetY), extent);
    };
    canvas.ondblclick = (event) => zoomAtPointer(event, event.shiftKey ? 2 : 0.5);
    canvas.onwheel = (event) => {
      if (event.ctrlKey || event.metaKey) zoomAtPointer(event, event.deltaY > 0 ? 1.2 : 1 / 1.2);
    };
    canvas.onpointermove = (event) => {
      if (event.buttons !== 1) return;
      const unitsPerPixel = this.extent / canvas.clientWidth;
      this.setView(
        this.centerX - event.movementX * unitsPerPixel,
        this.centerY - event.movementY * unitsPerPixel,
        this.extent,
      );
    };
  }
}

addEventListener("resize", () => document.querySelectorAll(".scatter").forEach((canvas) => canvas.paint()));
