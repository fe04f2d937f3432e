// SVG charts and HTML tables.
// `rows` and `columns` are arrays of categories: { name, color, isFlagged, onclick }.

const CONFIDENCE_SCALE = createColorScale("#0d0829", "#51127c", "#b73779", "#fc8961", "#fbe89c");
const ORANGE_SCALE = createColorScale("#fffaf5", "#fdd0a2", "#f58535", "#b93c0b", "#5f1d04");
const MAX_LABEL_LENGTH = 36;
const BOLD_WIDTH_FACTOR = 1.2;
const TEXT_CONTEXT = Object.assign(createHtml("canvas").getContext("2d"), {
  font: "12px system-ui, sans-serif",
});

// Return the margin in pixels that fits the labels of `categories`. Flagged labels are bold.
function measureLabelMargin(categories) {
  const widths = categories.map(({ name, isFlagged }) => {
    const { width } = TEXT_CONTEXT.measureText(truncateMiddle(name, MAX_LABEL_LENGTH));
    return width * (isFlagged ? BOLD_WIDTH_FACTOR : 1);
  });
  return 26 + getMaximum(widths);
}

function createAxisLabel({ name, isFlagged, onclick }, attributes) {
  const className = `${isFlagged ? "alert" : ""} ${onclick ? "clickable" : ""}`;
  return createSvg(
    "text",
    { class: className, tooltip: name, onclick, "dominant-baseline": "central", ...attributes },
    truncateMiddle(name, MAX_LABEL_LENGTH),
  );
}

// Return an SVG with `marks` in a plot area of `height` pixels and the labels of `columns` below it.
function createChart(columns, { left, columnWidth }, height, marks) {
  const labels = columns.map((column, columnIndex) => {
    const x = left + (columnIndex + 0.5) * columnWidth;
    const transform = `translate(${x},${height + (column.color ? 18 : 6)}) rotate(-60)`;
    return [
      column.color &&
        createSvg("rect", { x: x - 5, y: height + 3, width: 10, height: 10, rx: 3, fill: column.color }),
      createAxisLabel(column, { "text-anchor": "end", transform }),
    ];
  });
  const size = {
    width: left + columns.length * columnWidth + 10,
    height: height + 0.87 * measureLabelMargin(columns),
  };
  return createSvg("svg", size, marks, labels);
}

// `createMark(rowIndex, columnIndex, { x, y, width, height })` returns the element of one matrix entry.
function createMatrixChart(rows, columns, layout, createMark) {
  const { left, columnWidth, rowHeight = 18 } = layout;
  const marks = rows.map((row, rowIndex) => {
    const y = rowIndex * rowHeight;
    const fill = rowIndex % 2 ? "#fff" : "#f6f7f9";
    return [
      createSvg("rect", { x: left, y, width: columns.length * columnWidth, height: rowHeight, fill }),
      createSvg("rect", {
        x: left - 15,
        y: y + rowHeight / 2 - 5,
        width: 10,
        height: 10,
        rx: 3,
        fill: row.color,
      }),
      createAxisLabel(row, { x: left - 20, y: y + rowHeight / 2, "text-anchor": "end" }),
      columns.map((_, columnIndex) => {
        const bounds = { x: left + columnIndex * columnWidth, y, width: columnWidth, height: rowHeight };
        return createMark(rowIndex, columnIndex, bounds);
      }),
    ];
  });
  return createChart(columns, layout, rows.length * rowHeight, marks);
}

const createHeatmapCell = ({ x, y, width, height }, fill, tooltip) =>
  createSvg("rect", { x, y, width: width - 1, height: height - 1, fill, tooltip });

// The y axis runs from 0 to at least `maxValue`.
// `getSegments(columnIndex)` returns [{ value, color, tooltip }].
function createStackedBarChart(columns, layout, { height, maxValue, unit, getSegments }) {
  const { left, columnWidth } = layout;
  const magnitude = 10 ** Math.floor(Math.log10(maxValue / 4));
  const tickStep = magnitude * [1, 2, 2.5, 5, 10].find((factor) => 4 * factor * magnitude >= maxValue);
  const intervalCount = Math.ceil(maxValue / tickStep);
  const toY = (value) => height - (value / (tickStep * intervalCount)) * (height - 8);
  const gridLines = range(intervalCount + 1).map((tickIndex) => {
    const tick = tickIndex * tickStep;
    const y = toY(tick);
    return [
      createSvg("line", {
        x1: left,
        x2: left + columns.length * columnWidth,
        y1: y,
        y2: y,
        stroke: "#d9dee5",
      }),
      createSvg("text", { x: left - 6, y: y + 4, "text-anchor": "end" }, `${+tick.toPrecision(3)}${unit}`),
    ];
  });
  const bars = columns.map(({ onclick }, columnIndex) => {
    let cumulativeValue = 0;
    const segments = getSegments(columnIndex).filter(({ value }) => value > 0);
    return segments.map(({ value, color, tooltip }) => {
      cumulativeValue += value;
      const bounds = {
        x: left + columnIndex * columnWidth + 2,
        y: toY(cumulativeValue),
        width: columnWidth - 4,
        height: toY(0) - toY(value),
      };
      return createSvg("rect", { ...bounds, fill: color, tooltip, onclick });
    });
  });
  return createChart(columns, layout, height, [gridLines, bars]);
}

const createTableCell = (content, className = "") => createHtml("td", { class: className }, content);

function createTable(columnTitles, rows) {
  const headerRow = createHtml(
    "tr",
    {},
    columnTitles.map((title) => createHtml("th", {}, title)),
  );
  return createHtml(
    "table",
    {},
    headerRow,
    rows.map((cells) => createHtml("tr", {}, cells)),
  );
}
